"""Turning a run's logged metrics into curves that are short enough for a page."""

import math
from collections import defaultdict

import numpy as np

from torchgrid.trainers.page.contents import Curve
from torchgrid.trainers.page.packing import json_number
from torchgrid.trainers.run_files import MetricsRow, RecentMeans

MAX_POINTS = 200

_NOT_CURVES = ("step", "curve/step", "finished")


def make_curves(rows: list[MetricsRow], window_episodes: int) -> dict[str, Curve]:
    """Return the curve of each metric that a run has logged as a number.

    Args:
        rows: The run's metrics.
        window_episodes: The training episodes' return and success rate are moving averages over at
            least this many episodes, as in the run's own plot.
    """
    moving_average = RecentMeans(window_episodes)
    points_by_metric = defaultdict(list)
    for row in rows:
        if "episodes" in row:
            row = moving_average.add(row)
        seconds = row.get("cpu_seconds", math.nan)
        update_position = (row["step"], seconds)
        curve_position = (row.get("curve/step", row["step"]), seconds)
        if curve_position[0] == 0:  # It is logged with the first update, but measured before it.
            curve_position = (0, 0)
        for name, value in row.items():
            if name in _NOT_CURVES or not isinstance(value, int | float):
                continue
            position = curve_position if name.startswith("curve/") else update_position
            points_by_metric[name].append((*position, value))
    return {name: _shorten(np.array(points, float)) for name, points in points_by_metric.items()}


def _shorten(points: np.ndarray) -> Curve:
    """Average neighbouring points `[P, 3]`, so that at most `MAX_POINTS` are left."""
    group_size = math.ceil(len(points) / MAX_POINTS)
    starts = np.arange(0, len(points), group_size)
    sizes = np.diff(starts, append=len(points))
    with np.errstate(invalid="ignore"):  # Infinities of both signs give NaN.
        means = np.add.reduceat(points, starts) / sizes[:, None]
    steps, seconds, values = ([json_number(mean) for mean in column] for column in means.T.tolist())
    return {"steps": steps, "seconds": seconds, "values": values, "averaged": group_size}
