"""Reading any logged metric of a run as a curve, for a report that is not about the return."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from torchgrid.trainers.run_files import (
    METRICS_FILE,
    SCORE_NAMES,
    MetricsRow,
    RecentMeans,
    parse_metrics_line,
)

# The training episodes' scores are logged as `mean_return` and `success_rate`. In a report those
# names mean the evaluation's scores, so the logged ones are asked for with this prefix.
_TRAINING_PREFIX = "train/"


def parse_rows(lines: list[bytes], window_episodes: int) -> list[MetricsRow]:
    """Parse the lines of a run's metrics file, and leave out any that are damaged.

    The training episodes' scores become moving averages over at least `window_episodes` episodes.
    The few episodes that end in one update are no fair sample, since successes end sooner.
    """
    moving_average = RecentMeans(window_episodes)
    rows = filter(None, map(parse_metrics_line, lines))
    return [moving_average.add(row) if "episodes" in row else row for row in rows]


def read_metric(
    rows: list[MetricsRow], metric: str, task: str | None = None
) -> dict[str, np.ndarray]:
    """Return the `step`, the `cpu_seconds` and the `metric` of each row that has a finite value.

    Args:
        rows: A run's metrics.
        metric: The name of the metric, such as `entropy` or `bonus/rnd/error`.
        task: A task of a mixture, to read only the values that were logged for it alone.
    """
    logged_name = metric
    if task is not None:
        prefix, _, name = metric.partition("/")
        logged_name = f"{prefix}/{task}/{name}"
    elif metric.removeprefix(_TRAINING_PREFIX) in SCORE_NAMES:
        logged_name = metric.removeprefix(_TRAINING_PREFIX)
    step_name = "curve/step" if metric.startswith("curve/") else "step"

    columns: dict[str, list[float]] = {"step": [], "cpu_seconds": [], metric: []}
    for row in rows:
        if _is_finite_number(row.get(logged_name)):
            # The curve's point at step 0 is logged with the first update, but came before it.
            seconds = row["cpu_seconds"] if row[step_name] else 0
            point = {"step": row[step_name], "cpu_seconds": seconds, metric: row[logged_name]}
            for name, value in point.items():
                columns[name].append(value)
    return {name: np.array(values, float) for name, values in columns.items()}


def list_metrics(run: Path) -> list[str]:
    """Return the name of each metric that a report could show of a run."""
    names = dict.fromkeys(SCORE_NAMES)
    lines = (run / METRICS_FILE).read_bytes().splitlines()
    for row in filter(None, map(parse_metrics_line, lines)):
        names |= dict.fromkeys(_names_in(row))
    return list(names)


def _names_in(row: MetricsRow) -> list[str]:
    return [
        _TRAINING_PREFIX + name if name in SCORE_NAMES else name
        for name, value in row.items()
        if _is_finite_number(value)
    ]


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
