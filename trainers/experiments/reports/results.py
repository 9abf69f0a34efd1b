"""Finding run folders, and reading from each what a report needs.

A run's folder holds its config, a row of metrics for each update, and a *record* of its game's
parameters, its data files and its *user code*, which is the Python objects that the user passed to
`train`. The *evaluation curve* is the policy's scores on fixed levels during training. Some rows
hold a point of it, under names that start with `curve/`. The last row holds the final scores, under
`eval/`.

A fault in one run never stops a report. A sentence about the fault is added to a list `notes`.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchgrid.errors import InputError
from torchgrid.games import registry
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.experiments.reports.metrics import parse_rows, read_metric
from torchgrid.trainers.experiments.reports.setups import Setup, make_setups, read_config
from torchgrid.trainers.experiments.sweeps.database import was_pruned
from torchgrid.trainers.migrations.record import record_from_checkpoint, upgrade
from torchgrid.trainers.run_files import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RECORD_FILE,
    SCORE_NAMES,
    MetricsRow,
    RecentMeans,
    parse_metrics_line,
)

RETURN_SCORE = "mean_return"
"""The score by which a report ranks and plots its groups, unless the user chooses a metric."""


@dataclass(frozen=True)
class Result(Setup):
    """The result of one run on one task. A run on several tasks, a *mixture*, has one for each.

    Attributes:
        final: The final scores, and the run's `steps` and `cpu_seconds`. It also has the last value
            of the report's metric, if the run logged that.
        curve: The `step`, the `cpu_seconds` and the report's metric at each point of its curve.
        last_metrics: The last row of metrics, without its timings. Only a copy or an exact rerun
            of this run has the same values, so they reveal duplicates.
    """

    final: dict[str, float]
    curve: dict[str, np.ndarray]
    last_metrics: MetricsRow


def read_results(
    folders: Iterable[Path], notes: list[str], metric: str = RETURN_SCORE
) -> list[Result]:
    """Read the finished runs in and below the folders, with their curves of a metric.

    Raises:
        InputError: One of the folders holds no run at all.
    """
    runs_by_real_path: dict[Path, Path] = {}
    for folder in folders:
        runs = list(find_runs(folder, notes))
        if not runs:
            raise InputError(f"there is no run in {folder}: name folders that `train` wrote")
        runs_by_real_path |= {run.resolve(): run for run in runs}

    results: list[Result] = []
    for run in runs_by_real_path.values():
        if was_pruned(run):  # A hyperparameter sweep stopped it early, for its low scores.
            notes.append(f"{run} is left out: its sweep pruned it")
            continue
        try:
            results += _read_run(run, metric, notes)
        except (InputError, OSError) as error:
            notes.append(f"{run} is left out: {error}")
        except (AttributeError, KeyError, TypeError, ValueError):
            notes.append(
                f"{run} is left out: its {CONFIG_FILE}, {RECORD_FILE} or {METRICS_FILE} is damaged"
            )
    return results


def read_setup(run: Path, notes: list[str]) -> Setup:
    """Read how a run was set up, whether or not it has finished. A mixture's first task is used.

    Raises:
        InputError: Its config or its record is damaged.
    """
    try:
        return make_setups(run, read_config(run), read_record(run, notes))[0]
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"its {CONFIG_FILE} or {RECORD_FILE} is damaged") from None


def read_record(run: Path, notes: list[str]) -> dict[str, Any]:
    """Read a run's `record.json`. For a run that is older than that file, use its checkpoint."""
    if (run / RECORD_FILE).exists():
        return upgrade(json.loads((run / RECORD_FILE).read_bytes()))
    saved = None
    if (run / CHECKPOINT_FILE).exists():
        from torchgrid.trainers.run import checkpoint  # This imports torch, which is slow.

        try:
            saved = checkpoint.load(run)
        except InputError as error:
            notes.append(f"{error}, so its run is grouped by its config alone")
    return record_from_checkpoint(saved)


def find_runs(folder: Path, notes: list[str]) -> Iterator[Path]:
    """Yield the run folders in and below `folder`. Links are followed, to each folder once."""

    def note_unreadable(error: OSError) -> None:
        notes.append(f"{error.filename} is left out: {error.strerror}")

    visited = set()
    for name, subfolders, files in os.walk(folder, onerror=note_unreadable, followlinks=True):
        current = Path(name)
        real_path = current.resolve()
        if real_path in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders.sort()
        if CONFIG_FILE in files or METRICS_FILE in files:
            yield current
            continue
        for file in files:
            if not (current / file).exists():
                notes.append(f"{current / file} is left out: it is a link that leads nowhere")


def _read_run(run: Path, metric: str, notes: list[str]) -> list[Result]:
    """Return a run's result on each of its tasks, or raise if the run is unfinished or damaged."""
    config = read_config(run)
    lines = (run / METRICS_FILE).read_bytes().splitlines()
    if lines and parse_metrics_line(lines[-1]) is None:
        notes.append(f"{run}: the last line of {METRICS_FILE} is cut off")
        lines.pop()
    last_row = parse_metrics_line(lines[-1]) if lines else None
    if last_row is None:
        last_row = {"step": 0}
    if not last_row.get("finished") and last_row["step"] < config.train.total_steps:
        raise InputError(f"it crashed or is still running, at step {last_row['step']:,}")

    curve_rows = _read_curve_rows(run, config, lines, notes)
    if config.eval.episodes and f"eval/{RETURN_SCORE}" not in last_row:
        notes.append(f"{run} lacks its last evaluation, so its score is the last of its curve")
    # A level is an episode's starting state. This counts the evaluation levels used in training.
    shared_levels = last_row.get("eval/shared_levels")
    if shared_levels:
        scored_levels = last_row["eval/episodes"]
        notes.append(f"{run} learnt from {shared_levels} of the {scored_levels} scored levels")

    logged_rows = [] if metric in SCORE_NAMES else parse_rows(lines, config.env.num_envs)
    results = []
    for setup in make_setups(run, config, read_record(run, notes)):
        score_prefix = f"{setup.task}/" if registry.is_mixture(config.env.id) else ""
        curve = _curve_of_task(curve_rows, score_prefix)
        final = _final_numbers(last_row, curve, score_prefix)
        if metric not in SCORE_NAMES:
            mixture_task = setup.task if registry.is_mixture(config.env.id) else None
            curve = _read_logged_curve(logged_rows, metric, mixture_task, notes)
            if len(curve[metric]):
                final[metric] = float(curve[metric][-1])
        last_metrics = _without_timings(last_row)
        results.append(Result(**vars(setup), final=final, curve=curve, last_metrics=last_metrics))
    return results


def _read_logged_curve(
    rows: list[MetricsRow], metric: str, mixture_task: str | None, notes: list[str]
) -> dict[str, np.ndarray]:
    """Return a logged metric's curve: for a mixture the task's own, or else the whole run's."""
    curve = read_metric(rows, metric, mixture_task)
    if mixture_task is None or len(curve[metric]):
        return curve
    curve = read_metric(rows, metric)
    note = f"a run on several tasks logs one {metric} for all of them, so each task shows that one"
    if len(curve[metric]) and note not in notes:
        notes.append(note)
    return curve


def _read_curve_rows(
    run: Path, config: Config, lines: list[bytes], notes: list[str]
) -> list[MetricsRow]:
    """Return the rows of the evaluation curve, or else make some from the training episodes."""
    # Few lines hold a point, and parsing only those keeps a report on many runs fast.
    parsed = [parse_metrics_line(line) for line in lines if b'"curve/step"' in line]
    if None in parsed:
        notes.append(f"{run}: some lines of {METRICS_FILE} are damaged")
    if parsed:
        return [row for row in parsed if row is not None]
    if registry.is_mixture(config.env.id):
        if config.eval.curve_episodes:
            notes.append(f"{run} has no curve, as its {METRICS_FILE} holds no point of one")
        else:
            notes.append(f"{run} has no curve, as [eval] curve_episodes is 0")
        return []
    notes.append(f"{run} has no curve of its own, so that of its training episodes is used")
    return _curve_from_training(lines, window_episodes=config.env.num_envs)


def _curve_from_training(lines: list[bytes], window_episodes: int) -> list[MetricsRow]:
    """Make the rows of a curve from moving averages of the training episodes' scores."""
    moving_average = RecentMeans(window_episodes)
    curve_rows = []
    for row in filter(None, map(parse_metrics_line, lines)):
        smoothed = moving_average.add(row)
        if RETURN_SCORE in smoothed:
            point = {f"curve/{name}": smoothed[name] for name in ("step", *SCORE_NAMES)}
            curve_rows.append(smoothed | point)
    return curve_rows


def _curve_of_task(curve_rows: list[MetricsRow], score_prefix: str) -> dict[str, np.ndarray]:
    columns = {
        "step": [row["curve/step"] for row in curve_rows],
        # The point at step 0 is logged with the first update, but was measured before it.
        "cpu_seconds": [row["cpu_seconds"] if row["curve/step"] else 0 for row in curve_rows],
    }
    for score in SCORE_NAMES:
        columns[score] = [row[f"curve/{score_prefix}{score}"] for row in curve_rows]
    return {name: np.array(values, float) for name, values in columns.items()}


def _final_numbers(
    last_row: MetricsRow, curve: dict[str, np.ndarray], score_prefix: str
) -> dict[str, float]:
    """Return the final evaluation's scores, or else the curve's last ones, and the run's cost."""
    final = {}
    for score in SCORE_NAMES:
        last_on_curve = float(curve[score][-1]) if len(curve[score]) else math.nan
        final[score] = last_row.get(f"eval/{score_prefix}{score}", last_on_curve)
        if not math.isfinite(final[score]):
            raise InputError("it has no score")
    return final | {"steps": last_row["step"], "cpu_seconds": last_row["cpu_seconds"]}


def _without_timings(row: MetricsRow) -> MetricsRow:
    return {
        name: value
        for name, value in row.items()
        if "second" not in name and not name.startswith("clock/")
    }
