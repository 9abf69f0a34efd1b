"""Training on BabyAI's hard tasks, for the tables of docs/mazes.md and docs/babyai.md.

The runs are kept in `runs/mazes`, so a second call does only what is left.
"""

import collections
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence

import torchgrid
from benchmarks.harness import IMAGES, RUNS, table
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.videos import film
from torchgrid.render.views import RenderView
from torchgrid.trainers import load_policy
from torchgrid.trainers.run_files import MetricsRow, read_metrics

FOLDER = RUNS / "mazes"
_ONE_ROOM = "GoToObj GoToRedBallGrey GoToRedBall GoToLocal PutNextLocal PickupLoc PutNextS7N4"
_MAZES = "GoToObjMaze GoTo Pickup UnblockPickup Open Unlock Synth SynthLoc GoToSeq SynthSeq"
_PAPER = f"{_ONE_ROOM} {_MAZES} GoToImpUnlock BossLevel".split()  # the BabyAI paper's tasks
_WEIGHTS = ",".join("1" if name in _ONE_ROOM.split() else "4" for name in _PAPER)
_DAGGER = "--algo bc --bc.dagger"
_ONCE = "--eval.interval 1e12 --eval.videos 0"  # Evaluate only at the end.
_SHORT = f"BossLevel {_DAGGER} --train.total-steps 2e6 {_ONCE} --eval.curve-episodes 0"
COMMANDS = {
    "boss": f"BossLevel {_DAGGER} --train.total-steps 2e7",
    "general": f"BossLevel {_DAGGER} --train.recipe general --train.total-steps 3.5e7 {_ONCE} "
    "--eval.curve-episodes 0",
    "paper": f"{','.join(_PAPER)} {_DAGGER} --train.total-steps 1e7 --env.weights {_WEIGHTS} "
    f"{_ONCE} --eval.curve-episodes 0",
    "pickup": f"Pickup {_DAGGER} --train.total-steps 2e6 {_ONCE}",
    "go-to": f"GoTo {_DAGGER} --train.total-steps 2e6 {_ONCE}",
    "unlock": f"Unlock {_DAGGER} --train.total-steps 6e6 {_ONCE}",
    "put-next": "PutNextLocal",
    "unlock-pickup": "UnlockPickup",
    "unlock-to-unlock": "UnlockToUnlock",
    "maze": _SHORT,
    "plain": f"{_SHORT} --train.encoder mlp",
    "wide": f"{_SHORT} --train.encoder mlp --train.hidden 256,256 --train.previous",
    "long": f"{_SHORT} --env.num-envs 64 --ppo.rollout-steps 128",
}
"""For each run's name, its tasks and then the flags of `torchgrid train`."""
_BY_THE_RECIPE = "put-next", "unlock-pickup", "unlock-to-unlock"
_ABLATIONS = {
    "plain": "the standard network, 64 wide",
    "wide": "the standard network, 256 wide, with the previous action",
    "maze": "the maze network",
    "long": "the same with sequences of 128 steps, in 64 environments",
}


def final_metrics(name: str) -> MetricsRow:
    """Return the last metrics of one of `COMMANDS`, after training it if it is not finished."""
    run = FOLDER / name
    metrics = read_metrics(run) if run.exists() else []
    if not metrics or not metrics[-1].get("finished"):
        tasks, *flags = COMMANDS[name].split()
        env_ids = ",".join(map(_id_of, tasks.split(",")))
        flags += ["--train.threads", "1", "--eval.episodes", "512", "--out", str(run)]
        if run.exists():
            flags.append("--resume")
        subprocess.run([sys.executable, "-m", "torchgrid", "train", env_ids, *flags], check=True)
    return read_metrics(run)[-1]


def maze_results() -> str:
    """Make the table of each task's success rate."""
    rows = []
    for name in ("boss", "paper", "pickup", "go-to", "unlock", *_BY_THE_RECIPE):
        metrics = final_metrics(name)
        task = "19 tasks, one network: their mean" if name == "paper" else COMMANDS[name].split()[0]
        teacher = "rewards, by the recipe" if name in _BY_THE_RECIPE else "DAgger"
        rows.append((task, teacher, f"{metrics['step'] / 1e6:.0f} M", *_cost_and_success(metrics)))

    paper_metrics = final_metrics("paper")
    success = {task: paper_metrics[f"eval/{_id_of(task)}/success_rate"] for task in _PAPER}
    weakest_tasks = sorted(_PAPER, key=lambda task: success[task])[:5]
    weakest = ", ".join(f"{task} {success[task]:.2f}" for task in weakest_tasks)
    header = "task", "learnt from", "steps", "CPU-minutes", "success"
    return f"{table(header, rows)}\n\nThe lowest of the 19 are {weakest}."


def maze_ablation() -> str:
    """Make the table that compares the maze network with the standard one."""
    rows = [(label, *_cost_and_success(final_metrics(name))) for name, label in _ABLATIONS.items()]
    return table(("2 M steps of DAgger on BossLevel", "CPU-minutes", "success"), rows)


def boss_kinds() -> str:
    """Make the table of BossLevel's success by kind of mission, and the page's two pictures."""
    final_metrics("boss")
    evaluator = Evaluator("BabyAI-BossLevel-v0", 512)
    scores = evaluator.score(load_policy(FOLDER / "boss")).per_episode
    missions = evaluator.missions()

    shutil.copy(FOLDER / "boss" / "curve.png", IMAGES / "boss_curve.png")
    # The video shows a success of moderate length, on a mission of several clauses.
    suits_video = scores["success"] & (scores["length"] > 50) & (scores["length"] < 90)
    shown = next(
        index
        for index, mission in enumerate(missions)
        if suits_video[index] and "then put" in mission
    )
    film(
        evaluator.episode(shown),
        IMAGES / "boss.gif",
        RenderView.FULL_SIM_STATE,
        caption=True,
        frame_size=352,
    )
    return _success_by_kind(missions, scores["success"].tolist())


def general_boss() -> str:
    """Make the tables of the general network on BossLevel: its result, and that by mission."""
    metrics = final_metrics("general")
    policy = load_policy(FOLDER / "general")
    greedy = Evaluator("BabyAI-BossLevel-v0", 512, greedy=True).score(policy).per_episode
    greedy_success = f"{greedy['success'].float().mean():.3f}"
    row = f"{metrics['step'] / 1e6:.0f} M", *_cost_and_success(metrics), greedy_success
    header = "steps", "CPU-minutes", "success, with sampled actions", "with the likeliest actions"

    evaluator = Evaluator("BabyAI-BossLevel-v0", 512)
    successes = evaluator.score(policy).per_episode["success"].tolist()
    return f"{table(header, [row])}\n\n{_success_by_kind(evaluator.missions(), successes)}"


def _success_by_kind(missions: Sequence[str], successes: Sequence[bool]) -> str:
    """Make the table of the success rate for each kind of mission."""
    outcomes_by_kind = collections.defaultdict(list)
    for mission, success in zip(missions, successes, strict=True):
        for kind in _kinds_of(mission):
            outcomes_by_kind[kind].append(success)
    rows = [
        (kind, len(outcomes), f"{statistics.mean(outcomes):.2f}")
        for kind, outcomes in sorted(outcomes_by_kind.items())
    ]
    return table(("the mission has", "levels", "success"), rows)


def _id_of(task: str) -> str:
    """Return the task's earliest id, which is the one that the published runs played."""
    return min(env_id for env_id in torchgrid.list_envs() if env_id.startswith(f"BabyAI-{task}-v"))


def _kinds_of(mission: str) -> list[str]:
    """Return the rows of the table in which a mission counts."""
    verbs = re.findall("go to|pick up|open|put", mission)
    location = "a location" if re.search("your|behind|front", mission) else "no location"
    if len(verbs) == 1:
        return ["1 clause", f'only "{verbs[0]}"', location]
    return [f"{len(verbs)} clauses", location]


def _cost_and_success(metrics: MetricsRow) -> tuple[str, str]:
    return f"{metrics['cpu_seconds'] / 60:.1f}", f"{metrics['eval/success_rate']:.3f}"
