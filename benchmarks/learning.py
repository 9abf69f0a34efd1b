"""How much CPU time PPO needs to learn DoorKey, and what its exploration bonuses cost."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks import sb3
from benchmarks.harness import DOOR_KEY, one_core, table
from torchgrid.trainers import FirstVisit, NewObjects, train
from torchgrid.trainers.run.training import fill_cache
from torchgrid.trainers.run_files import RecentMeans, read_metrics

SEEDS = (0, 1, 2)
SMALL_DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
RETURN, LENGTH = "eval/mean_return", "eval/mean_length"
QUIET = {"train.threads": 1, "eval.episodes": 0, "eval.curve_episodes": 0, "log.progress": False}
Rows = list[dict[str, Any]]


def _run(env_id: str, seed: int, settings: dict[str, Any]) -> Rows:
    """Train once, with everything compiled beforehand, and return the logged metrics."""
    fill_cache(env_id, settings=QUIET | settings)
    with tempfile.TemporaryDirectory() as folder:
        return read_metrics(train(env_id, folder, seed=seed, settings=QUIET | settings))


def time_to(rows: Rows, score: str, target: float) -> float:
    """Return the CPU-seconds at which a metric first reached the target, or infinity."""
    for row in rows:
        if score in row and reaches(score, row[score], target):
            return float(row["cpu_seconds"])
    return math.inf


def reaches(score: str, value: float, target: float) -> bool:
    """Return whether a metric is as good as the target. For episode lengths, lower is better."""
    return value <= target if score == LENGTH else value >= target


def median_and_each(values: list[float], digits: int) -> str:
    """Format the median of some seeds' results, followed by each seed's result."""
    median, *each = (
        f"{v:.{digits}f}".replace("inf", "never") for v in (statistics.median(values), *values)
    )
    return f"**{median}** ({', '.join(each)})"


@one_core()
def against_sb3() -> str:
    """Time our PPO and that of Stable-Baselines3, until 100 training episodes average 0.9."""
    times = {}
    for name, overrides in (("the recipe", {}), ("no exploration bonus", {"ppo.explore": "none"})):
        runs = [_run(SMALL_DOOR_KEY, seed, overrides) for seed in SEEDS]
        recent = [list(map(RecentMeans(100).add, run)) for run in runs]
        times[f"torchgrid, {name}"] = [time_to(run, "mean_return", 0.9) for run in recent]
    results = [sb3.time_to(SMALL_DOOR_KEY, 0.9, seed) for seed in SEEDS]
    theirs = [result.get("cpu_seconds", math.inf) for result in results]
    rows = [("Stable-Baselines3", median_and_each(theirs, 1), "")]
    for name, ours in times.items():
        sooner = statistics.median(theirs) / statistics.median(ours)
        rows.append((name, median_and_each(ours, 1), f"{sooner:.0f}×" if sooner > 0 else ""))
    return table(("PPO on DoorKey-5x5", "CPU-seconds to a return of 0.9", "sooner by"), rows)


def _step_at(rows: Rows, cpu_seconds: float) -> int:
    """Return the step at which a run had taken so much CPU time, or its last step."""
    row = next((row for row in rows if row["cpu_seconds"] >= cpu_seconds), rows[-1])
    return int(row["step"])


def _saved_percent() -> list[float]:
    """Return, for five seeds, the percentage of CPU time that turning off the bonuses saves.

    Each time is the fastest of five runs. Runs with and without the bonuses alternate.
    """

    def seconds(seed: int, overrides: dict[str, Any]) -> float:
        return float(
            _run(DOOR_KEY, seed, {"train.total_steps": 5e5} | overrides)[-1]["cpu_seconds"]
        )

    saved = []
    for seed in range(5):
        pairs = [(seconds(seed, {}), seconds(seed, {"ppo.explore": "none"})) for _ in range(5)]
        exploring, plain = map(min, zip(*pairs, strict=True))
        saved.append(100 * (1 - plain / exploring))
    return saved


@one_core()
def door_key() -> str:
    """Tabulate how soon the recipe learns DoorKey-8x8, and the time that its bonuses take."""
    bonus_seconds = 0.0

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            nonlocal bonus_seconds
            start = time.process_time()
            result = call(*arguments)
            bonus_seconds += time.process_time() - start
            return result

        return counted

    settings = {"eval.curve_episodes": 256}
    with contextlib.ExitStack() as stack:
        for bonus_class in (FirstVisit, NewObjects):
            stack.enter_context(
                mock.patch.object(bonus_class, "compute", timed(bonus_class.compute))
            )
        # Evaluate after every update.
        stack.enter_context(
            mock.patch("torchgrid.trainers.run.loop.next_curve_step", return_value=0)
        )
        runs = [_run(DOOR_KEY, seed, settings) for seed in range(5)]
    times = [time_to(run, "curve/mean_return", 0.95) for run in runs]
    steps = [_step_at(run, seconds) / 1e3 for run, seconds in zip(runs, times, strict=True)]
    bonus_fraction = bonus_seconds / sum(run[-1]["cpu_seconds"] for run in runs)
    saved_percent = median_and_each(_saved_percent(), 0)
    rows = [
        ("CPU-seconds to a return of 0.95", median_and_each(times, 1)),
        ("thousands of steps to that return", median_and_each(steps, 0)),
        ("training time spent computing the bonuses", f"{bonus_fraction:.0%}"),
        ("training time saved by turning the bonuses off, in %", saved_percent),
    ]
    return table(("the recipe on DoorKey-8x8", "median (each seed)"), rows)
