"""Reading any logged metric of a run as a curve, for a report that is not about the return."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from torchgrid.trainers.run_files import (
    METRICS_FILE,
    SCORE_NAMES,
    MetricsRow,
    parse_metrics_line,
)

# The training episodes' scores are logged as `mean_return` and `success_rate`. In a report those
# names mean the evaluation's scores, so the logged ones are asked for with this prefix.
_TRAINING_PREFIX = "train/"


def read_metric(lines: list[bytes], metric: str) -> dict[str, np.ndarray]:
    """Return the `step`, the `cpu_seconds` and the `metric` of each row that has a finite value.

    Args:
        lines: The lines of a run's metrics file.
        metric: The name of the metric, such as `entropy` or `bonus/rnd/error`.
    """
    logged_name = metric
    if metric.removeprefix(_TRAINING_PREFIX) in SCORE_NAMES:
        logged_name = metric.removeprefix(_TRAINING_PREFIX)
    step_name = "curve/step" if metric.startswith("curve/") else "step"

    columns: dict[str, list[float]] = {"step": [], "cpu_seconds": [], metric: []}
    for row in filter(None, map(parse_metrics_line, lines)):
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
