"""Language-model agents: the speed of the sentences, and the example with flan-t5-small."""

import itertools
import runpy
import tempfile
import time

import torchgrid
from benchmarks.harness import IMAGES, ROOT, Run, in_turns, one_core, peer_runs, table
from benchmarks.peer import steps_per_cpu_second
from torchgrid.cli.bench import rate
from torchgrid.cli.measuring import Case, Timer, random_actions

_ROWS = 1024


def _describing(env_id: str) -> Run:
    sim, env = Timer(Case(env_id, _ROWS)).sim, torchgrid.make(env_id, compile=False)
    actions = random_actions(sim)

    def work() -> int:
        return sum(len(env.describe(sim.step(each))) for each in itertools.islice(actions, 8))

    return lambda: steps_per_cpu_second(work)


@one_core()
def describing() -> str:
    rows = []
    for env_id in ("BabyAI-GoToLocal-v0", "BabyAI-BossLevel-v0"):
        with peer_runs("peer.py", ("minigrid", env_id), (1,)) as peer:
            theirs, ours = in_turns({"peer": peer[1], "ours": _describing(env_id)}, 11).values()
        rows.append((env_id, rate(theirs), rate(ours), f"{ours / theirs:.0f}×"))
    return table(("task", "MiniGrid, with no words", "`sim.step` and `describe`", "ratio"), rows)


def flan_t5() -> str:
    """It also films an episode of the tuned model."""
    example, start = runpy.run_path(str(ROOT / "docs" / "flan_t5.py")), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        found = example["experiment"](example["Model"](), folder)
    minutes, scores = (time.process_time() - start) / 60, found["after"].per_episode
    shown = int((scores["length"] * scores["success"] * (scores["length"] < 10)).argmax())
    torchgrid.film(found["evaluator"].episode(shown), IMAGES / "flan.gif", frame_size=320, fps=2)
    rows = (
        (name, f"{x.success_rate:.2f}", "{:.2f} to {:.2f}".format(*x.interval("success")))
        for name in ("random play", "before", "after")
        for x in [found[name]]
    )
    return (
        f"{table(('policy', 'success', '95% interval'), rows)}\n\nIt all takes {minutes:.0f} "
        f"CPU-minutes. torchgrid's share of the first evaluation is {found['share']:.2%}, running "
        f"eager, and it asks {found['calls']:.2f} prompts for each live step."
    )
