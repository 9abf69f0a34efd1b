"""What the trainers reach, and how soon."""

import math
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from matplotlib.figure import Figure

import torchgrid
from benchmarks.tools import DOOR_KEY, IMAGES, ROOM, from_peers_venv, one_core, table
from torchgrid.trainers import train
from torchgrid.trainers.config import ini
from torchgrid.trainers.run.log import RecentMeans, read_metrics

SEEDS = (0, 1, 2)
SMALL_DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
RETURN, SUCCESS, LENGTH = "eval/mean_return", "eval/success_rate", "eval/mean_length"
_SCORES = {RETURN: "return", SUCCESS: "success", LENGTH: "steps to the goal"}
Rows = list[dict[str, Any]]

RESULTS: list[tuple[str, str, str, float | None, dict[str, Any]]] = [
    ("PPO", DOOR_KEY, RETURN, 0.95, {"eval.interval": 3e4}),
    ("PPO", "MiniGrid-Empty-Random-5x5-v0", RETURN, 0.948, {}),
    ("PPO", SMALL_DOOR_KEY, RETURN, 0.944, {}),
    ("PPO", "MiniGrid-Unlock-v0", RETURN, 0.943, {}),
    ("PPO", "MiniGrid-KeyCorridorS3R1-v0", RETURN, 0.929, {}),
    ("PPO", "MiniGrid-FourRooms-v0", RETURN, 0.553, {}),
    ("PPO", "MiniGrid-MultiRoom-N4-S5-v0", SUCCESS, 0.9, {}),
    ("PPO", "MiniGrid-Fetch-5x5-N2-v0", SUCCESS, 0.9, {}),
    ("PPO, minimal GRU", "MiniGrid-MemoryS7-v0", SUCCESS, 0.9, {}),
    ("PPO, GRU", "MiniGrid-MemoryS7-v0", SUCCESS, 0.9, {"train.memory": "gru"}),
    ("PPO, no memory", "MiniGrid-MemoryS7-v0", SUCCESS, None, {"train.recurrent": False}),
    ("PPO", "GridWorlds-DoorKeyDirected-v0", RETURN, None, {}),
    ("PPO", "GridWorlds-GoToTargetUndirected-v0", RETURN, None, {}),
    ("PPO", "GridWorlds-Catcher-v0", RETURN, None, {}),
    ("ES", ROOM, LENGTH, 8, {"train.algo": "es"}),
    ("ES", SMALL_DOOR_KEY, RETURN, 0.9, {"train.algo": "es"}),
]
"""(trainer, id, score, target, settings besides the preset's)"""


def _run(job: tuple[str, int, dict[str, Any]]) -> Rows:
    """The metrics of one run, scored on 1,024 new levels a dozen times unless it says otherwise."""
    env_id, seed, settings = job
    settings = {"eval.videos": 0, "eval.episodes": 1024, "log.progress": False} | settings
    config = ini.resolve(ini.with_preset(ini.read_flags(settings | {"env.id": env_id})))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"eval.interval": config.train.total_steps // 12} | settings
        return read_metrics(train(env_id, folder, seed=seed, settings=settings))


def over_seeds(*jobs: tuple[str, dict[str, Any]]) -> list[list[Rows]]:
    """For each job its runs, one on each core at a time."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), spawn) as pool:
        runs = list(
            pool.map(_run, [(env_id, seed, more) for env_id, more in jobs for seed in SEEDS])
        )
    return [runs[start : start + len(SEEDS)] for start in range(0, len(runs), len(SEEDS))]


def time_to(rows: Rows, score: str, target: float) -> float:
    scored = (row for row in rows if score in row)
    return next((r["cpu_seconds"] for r in scored if reaches(score, r[score], target)), math.inf)


def reaches(score: str, value: float, target: float) -> bool:
    return value <= target if score == LENGTH else value >= target


def median_and_each(values: list[float], digits: int) -> str:
    """The median, then every seed."""
    median, *each = (
        f"{v:.{digits}f}".replace("inf", "never") for v in (statistics.median(values), *values)
    )
    return f"**{median}** ({', '.join(each)})"


def results() -> str:
    figure, rows = Figure(figsize=(12, 9), layout="constrained"), []
    everything = over_seeds(*((env_id, settings) for _, env_id, _, _, settings in RESULTS))
    for axes, (trainer, env_id, score, target, _), runs in zip(
        figure.subplots(4, 4).flat, RESULTS, everything, strict=True
    ):
        what, name = _SCORES[score], env_id.split("-", 1)[1][:-3]
        for run in runs:
            axes.plot(*zip(*((r["cpu_seconds"], r[score]) for r in run if score in r), strict=True))
        axes.set_title(f"{name}\n{trainer}", fontsize=10)
        axes.set(xlabel="CPU-seconds", ylabel=what)
        random = torchgrid.Evaluator(env_id, 1024).run().summary()[score.removeprefix("eval/")]
        rows.append(
            (
                trainer,
                env_id,
                what,
                f"{random:.3f}",
                median_and_each([run[-1][score] for run in runs], 3),
                target or "",
                median_and_each([time_to(run, score, target) for run in runs], 1) if target else "",
                f"{statistics.median(run[-1]['cpu_seconds'] for run in runs):.0f}",
            )
        )
    figure.savefig(IMAGES / "results.png", dpi=100)
    header = (
        "trainer",
        "id",
        "score",
        "random",
        "at the end",
        "target",
        "CPU-seconds to it",
        "in all",
    )
    return table(header, rows)


@one_core()
def against_sb3() -> str:
    """Both are timed until their last 100 training episodes average the return."""
    times = {}
    for name, more in (("its preset", {}), ("no exploration bonus", {"ppo.bonus": 0.0})):
        runs = [_run((SMALL_DOOR_KEY, seed, {"eval.episodes": 0} | more)) for seed in SEEDS]
        recent = [list(map(RecentMeans(100).add, run)) for run in runs]
        times[f"torchgrid, {name}"] = [time_to(run, "mean_return", 0.9) for run in recent]
    results = [from_peers_venv("sb3.py", SMALL_DOOR_KEY, 0.9, seed) for seed in SEEDS]
    theirs = [math.nan if r is None else r.get("cpu_seconds", math.inf) for r in results]
    rows = [("Stable-Baselines3", "missing" if None in results else median_and_each(theirs, 1), "")]
    for name, ours in times.items():
        sooner = statistics.median(theirs) / statistics.median(ours)
        rows.append((name, median_and_each(ours, 1), f"{sooner:.0f}×" if sooner > 0 else ""))
    return table(("PPO on DoorKey-5x5", "CPU-seconds to a return of 0.9", "sooner by"), rows)


def study() -> str:
    counts, figure = (4, 16, 64, 256), Figure(figsize=(6.5, 4), layout="constrained")
    shared = {
        "env.split": "train",
        "train.total_steps": 4e5,
        "eval.interval": 1e9,
        "eval.episodes": 512,
    }
    settings = [
        shared | {"env.level_count": n, "ppo.level_replay": replay}
        for replay in (False, True)
        for n in counts
    ]
    runs = over_seeds(*(("MiniGrid-LavaCrossingS9N2-v0", each) for each in settings))
    axes, columns = figure.subplots(), []
    for index, label in enumerate(("uniform", "level replay")):
        own = runs[index * len(counts) :][: len(counts)]
        for prefix, style, name in (("eval_train", ":", "training"), ("eval", "o-", "test")):
            scores = [[run[-1][f"{prefix}/mean_return"] for run in seeds] for seeds in own]
            medians = list(map(statistics.median, scores))
            axes.semilogx(
                counts, medians, style, color=f"C{index}", label=f"{label}, {name} levels"
            )
            columns.append([median_and_each(seeds, 2) for seeds in scores])
        axes.fill_between(
            counts, list(map(min, scores)), list(map(max, scores)), color=f"C{index}", alpha=0.15
        )
    axes.set(xlabel="training levels", ylabel="mean return", title="PPO on LavaCrossingS9N2")
    axes.set_xticks(counts, map(str, counts))
    axes.legend()
    figure.savefig(IMAGES / "study.png", dpi=120)
    header = (
        "training levels",
        "uniform: training",
        "uniform: test",
        "replay: training",
        "replay: test",
    )
    return table(header, zip(counts, *columns, strict=True))
