"""Averaging the curves of a group's runs, and finding the band that shows the spread of its seeds.

A *group* is a set of runs that differ only in seed and task. As in the report's table, each task
weighs the same, and each seed is one sample.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from torchgrid.intervals import TAIL
from torchgrid.trainers.experiments.reports.groups import ResultsByTask
from torchgrid.trainers.experiments.reports.statistics import split_into_blocks

BANDS = {
    "stderr": "Mean ± standard error of {seeds}",
    "interval": "Mean and 95% t interval of {seeds}",
    "std": "Mean ± standard deviation of {seeds}",
    "range": "Mean and range of {seeds}",
    "seeds": "Mean (thick) and each (thin) of {seeds}",
    "none": "Mean of {seeds}",
}
"""The kinds of band, each with the caption that says what it is."""

_NUM_POINTS = 200  # Each curve is interpolated at this many x values.


class GroupCurve(NamedTuple):
    """A group's curve, at P values of x.

    Attributes:
        x: The steps or the seconds, `[P]`.
        mean: The mean over the seeds and tasks, `[P]`.
        edges: The lower and the upper edge of the band, `[2, P]`. They are NaN if it has none.
        seeds: The mean over the tasks of each seed that has them all, `[S, P]`.
        seed_counts: The numbers of seeds that its tasks have.
    """

    x: np.ndarray
    mean: np.ndarray
    edges: np.ndarray
    seeds: np.ndarray
    seed_counts: set[int]


def average_curves(
    results: ResultsByTask, metric: str, x_column: str, band: str
) -> GroupCurve | None:
    """Return a group's curve of a metric against `x_column`, or None if no run has a point."""
    points = {
        (task, run.seed): _thin_out(run.curve[x_column], run.curve[metric])
        for task, runs in results.items()
        for run in runs
        if len(run.curve[metric])
    }
    if not points:
        return None

    # Start where every run has a point. A run that ends early keeps its last value.
    start = max(run_x[0] for run_x, _ in points.values())
    end = max(run_x[-1] for run_x, _ in points.values())
    # The points are densest at the start, where the curves change most.
    x = start + (end - start) * np.linspace(0, 1, _NUM_POINTS) ** 2
    values: dict[str, dict[int, np.ndarray]] = {}
    for (task, seed), (run_x, run_y) in points.items():
        values.setdefault(task, {})[seed] = np.interp(x, run_x, run_y)

    mean = np.zeros(_NUM_POINTS)
    edges = np.zeros((2, _NUM_POINTS))
    for weight, (sample,) in split_into_blocks(values):
        mean += weight * sample.mean(0)
        edges += weight * band_edges(sample, band)
    complete_seeds = sorted(set.intersection(*(set(by_seed) for by_seed in values.values())))
    seeds = [np.mean([by_seed[seed] for by_seed in values.values()], 0) for seed in complete_seeds]
    seed_counts = {len(by_seed) for by_seed in values.values()}
    return GroupCurve(x, mean, edges, np.array(seeds), seed_counts)


def _thin_out(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average neighbouring points of a long curve, since interpolation would skip most of them."""
    if len(x) <= _NUM_POINTS:
        return x, y
    starts = np.linspace(0, len(x), _NUM_POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / counts, np.add.reduceat(y, starts) / counts


def band_edges(sample: np.ndarray, band: str) -> np.ndarray:
    """Return the edges `[2, P]` of a band, from the seeds' values `[S, P]`."""
    num_seeds = len(sample)
    if band in ("seeds", "none") or num_seeds < 2:
        return np.full((2, sample.shape[1]), np.nan)
    if band == "range":
        return np.stack([sample.min(0), sample.max(0)])
    half_width = sample.std(0, ddof=1)
    if band in ("stderr", "interval"):
        half_width /= np.sqrt(num_seeds)
    if band == "interval":
        half_width *= special.stdtrit(num_seeds - 1, 1 - TAIL)
    return np.stack([sample.mean(0) - half_width, sample.mean(0) + half_width])
