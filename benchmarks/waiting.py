"""How long a user waits: the wall-clock time of whole commands, with an empty and a warm cache.

The cache is that of compiled code. Each time is also given as a multiple of the time that importing
TorchRL takes, which varies less between machines.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import DOOR_KEY, ROOT, cache_in, in_new_process, table

COLD = "`train`, empty cache"
WARM = "the same, warm"
FIVE_SEEDS = f"train {DOOR_KEY} --seeds 0-4 --train.total-steps 5e5"
# The commands that answer a typical question: does the exploration bonus help?
QUESTION = (
    f"{FIVE_SEEDS} --out q/bonus",
    f"{FIVE_SEEDS} --out q/no-bonus --ppo.explore none",
    "report q --out report",
)

_FIRST_STEPS = """
import json, multiprocessing, time, torch, torchgrid, torchgrid.env.factory
from torchgrid.game.multi_agent import agent_shape

def first_step(env_id):
    start = time.perf_counter()
    sim = torchgrid.make(env_id, 256).sim
    sim.reset()
    sim.step(torch.zeros(256, *agent_shape(sim.game), dtype=torch.int64))
    return time.perf_counter() - start

ids = torchgrid.list_envs()
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(dict(zip(ids, pool.map(first_step, ids, chunksize=1)))))
"""

_LONGEST_UPDATE = """
import sys, tempfile, torchgrid.trainers as trainers
from torchgrid.trainers.run_files import read_metrics
with tempfile.TemporaryDirectory() as folder:
    settings = {{"train.total_steps": 1e6, "train.stop_at": None, "log.progress": False}}
    rows = read_metrics(trainers.train({env_id!r}, folder, settings=settings))
spent = [row["cpu_seconds"] for row in rows]
print(max(after - before for before, after in zip(spent, spent[1:])))
"""


class _Timing(NamedTuple):
    seconds: float
    in_torchrl_imports: float


class _User:
    """Runs commands in a new folder inside `parent_folder`, with a cache that starts empty."""

    def __init__(self, parent_folder: str) -> None:
        self._folder = tempfile.mkdtemp(dir=parent_folder)
        self._environment = dict(os.environ) | cache_in(self._folder)
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def run(self, *command: str) -> float:
        """Run a program, and return the seconds that it took."""
        start = time.perf_counter()
        subprocess.run(
            command, env=self._environment, cwd=self._folder, check=True, capture_output=True
        )
        return time.perf_counter() - start

    def run_torchgrid(self, arguments: str) -> float:
        """Run the `torchgrid` command, and return the seconds that it took."""
        return self.run(sys.executable, "-m", "torchgrid", *arguments.split())

    def time_commands(self, *argument_lines: str) -> _Timing:
        """Time some `torchgrid` commands together. TorchRL's import is timed before and after."""
        import_torchrl = (sys.executable, "-c", "import torchrl.envs")
        import_before = self.run(*import_torchrl)
        seconds = sum(self.run_torchgrid(arguments) for arguments in argument_lines)
        import_after = self.run(*import_torchrl)
        return _Timing(seconds, seconds / statistics.mean((import_before, import_after)))


def _time_commands(folder: str) -> Iterator[tuple[str, _Timing]]:
    """Yield the name and the timing of each job. Each job finds the cache as the last left it."""
    user = _User(folder)
    train = f"train {DOOR_KEY}"
    # This eager run fills Python's bytecode cache, and leaves that of compiled code empty.
    user.run_torchgrid(f"{train} --env.compile no --train.total-steps 1")
    yield COLD, user.time_commands(train)
    _, median, _ = sorted(user.time_commands(train) for _ in range(3))
    yield WARM, median
    for changed, flags in (
        ("`hidden` and `rollout_steps`", "--train.hidden 96,96 --ppo.rollout-steps 24"),
        ("learning rate", "--ppo.learning-rate 0.003"),
        ("seed", "--seed 1"),
        ("`num_envs`", "--env.num-envs 384"),
    ):
        yield f"then with another {changed}", user.time_commands(f"{train} {flags}")
    user.run_torchgrid(f"cache fill {DOOR_KEY} --ppo.explore none")
    yield (
        "ten runs (two settings × five seeds) and their report, warm",
        user.time_commands(*QUESTION),
    )
    one_update = "train BabyAI-GoToLocal-v0 --train.total-steps 1 --eval.episodes 0"
    yield (
        "`train` on GoToLocal for one update, empty cache",
        _User(folder).time_commands(one_update),
    )


def _time_longest_pauses(folder: str) -> Iterator[tuple[str, float]]:
    """Yield the longest waits inside a program, in seconds. WFC's levels are slow to generate."""
    seconds_by_id = in_new_process(_FIRST_STEPS, **cache_in(tempfile.mkdtemp(dir=folder)))
    for name, is_wfc in (("the slowest task outside WFC", False), ("the slowest WFC task", True)):
        longest = max(
            seconds for env_id, seconds in seconds_by_id.items() if ("WFC" in env_id) == is_wfc
        )
        yield f"from `torchgrid.make` to the first step, empty cache: {name}", longest
    for name in ("MazeSimple", "RoomsFabric"):
        longest = in_new_process(_LONGEST_UPDATE.format(env_id=f"MiniGrid-WFC-{name}-v0"))
        yield f"the longest update in a million steps of WFC-{name}", longest


def whole_run() -> str:
    """Return the table of the waits for whole commands, and of the longest pauses."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            (name, f"{timing.seconds:.1f} s", f"{timing.in_torchrl_imports:.1f}")
            for name, timing in _time_commands(folder)
        ]
        rows += [(name, f"{seconds:.1f} s", "") for name, seconds in _time_longest_pauses(folder)]
    return table(("job", "time", "÷ the time to import TorchRL"), rows)


def whole_tests() -> str:
    """Return a sentence on how long `make test` takes."""
    with tempfile.TemporaryDirectory() as folder:
        minutes = _User(folder).run("make", "-C", str(ROOT), "test") / 60
    return (
        f"`make test` takes {minutes:.1f} minutes on two cores, with an empty cache of compiled "
        "code."
    )
