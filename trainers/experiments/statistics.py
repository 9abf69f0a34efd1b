"""Means over seeds, their intervals, and whether two groups of runs differ.

The seed is the unit. A mixture's scores come from one network, and separate runs of one seed start
from the same weights, so a seed's scores are averaged over the tasks first. Each task weighs the
same, however many seeds it has.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from torchgrid.intervals import TAIL, mean_interval

Scores = Mapping[str, Mapping[int, float]]
"""The scores of one group of runs, by task and then by seed."""

_MANY_SEEDS = 50  # on each side; from here on the t-test holds for all-or-nothing scores too


class Estimate(NamedTuple):
    """A mean, and the ends of its 95% interval. They are NaN if it has none."""

    mean: float
    low: float = math.nan
    high: float = math.nan


class Comparison(NamedTuple):
    """The first group's mean less the second's, and the verdict."""

    difference: Estimate
    differs: bool
    reason: str


def estimate(scores: Scores) -> Estimate:
    """Return the mean over the tasks and its interval, which needs two seeds on every task."""
    blocks = _blocks(scores)
    total = np.sum([w * np.array([x.mean(), *mean_interval(x)]) for w, (x,) in blocks], 0)
    return Estimate(*map(float, total)) if np.isfinite(total).all() else Estimate(float(total[0]))


def interquartile_mean(scores: Scores) -> float:
    return float(np.mean([stats.trim_mean([*seeds.values()], 0.25) for seeds in scores.values()]))


def against_best(groups: Mapping[str, Scores]) -> list[tuple[str, str, Comparison]]:
    """Compare the best group with each other one. In each pair, the higher comes first.

    Picking the best has looked at every pair, so the level is divided among all of them
    (Bonferroni). Groups are ranked on the tasks that all have, if there are any.
    """
    common = set.intersection(*({*scores} for scores in groups.values()))
    best, *others = sorted(groups, key=lambda g: -_mean(groups[g], common or {*groups[g]}))
    found = []
    for other in others:
        shared = groups[best].keys() & groups[other].keys()
        lower = shared and _mean(groups[best], shared) < _mean(groups[other], shared)
        first, second = (other, best) if lower else (best, other)
        tail = TAIL / math.comb(len(groups), 2)
        found.append((first, second, compare(groups[first], groups[second], tail)))
    return found


def compare(first: Scores, second: Scores, tail: float = TAIL) -> Comparison:
    """Compare two groups on the tasks that both have. Equal groups are said to differ with a chance
    of at most twice `tail`.
    """
    if not (blocks := _blocks(first, second)):
        return Comparison(Estimate(math.nan), False, "they have no task in common")
    gap = float(sum(weight * (x.mean() - y.mean()) for weight, (x, y) in blocks))
    if min(len(side) for _, sides in blocks for side in sides) < 2:
        return Comparison(Estimate(gap), False, "too few seeds to tell them apart")
    half = sum(weight * _half_width(x, y, tail) for weight, (x, y) in blocks)
    difference = Estimate(gap, gap - half, gap + half) if half else Estimate(gap)
    if abs(gap) <= half:
        return Comparison(difference, False, "too few seeds to tell them apart, if they differ")
    sign = math.copysign(1, gap)
    if all(_chance_of_split(sign * x, sign * y) > 2 * tail for _, (x, y) in blocks):
        why = "too few seeds to tell them apart, as runs that win or fail by luck often split so"
        return Comparison(Estimate(gap), False, why)
    alike = "they differ, with no interval as the runs within each score alike"
    return Comparison(difference, True, "they differ" if half else alike)


def _mean(scores: Scores, tasks: set[str]) -> float:
    return math.fsum(sum(scores[t].values()) / len(scores[t]) for t in tasks) / len(tasks)


def _blocks(*groups: Scores) -> list[tuple[float, Sequence[np.ndarray]]]:
    """The shared tasks, in blocks that have the same seeds: each block's share of the tasks, and
    for each group a score for each seed. Adding the blocks' intervals with those weights holds
    however the blocks are correlated.
    """
    shared = [task for task in groups[0] if all(task in scores for scores in groups)]
    by_seeds = defaultdict(list)
    for task in shared:
        by_seeds[tuple(tuple(sorted(scores[task])) for scores in groups)].append(task)
    return [
        (
            len(tasks) / len(shared),
            [
                np.array([sum(scores[task][seed] for task in tasks) for seed in own]) / len(tasks)
                for scores, own in zip(groups, seeds, strict=True)
            ],
        )
        for seeds, tasks in by_seeds.items()
    ]


def _half_width(x: np.ndarray, y: np.ndarray, tail: float) -> float:
    """The wider of Welch's and Student's intervals of the difference.

    Welch's allows for unequal variances, but is too narrow if one side has very few runs.
    """
    if not (np.ptp(x) or np.ptp(y)):
        return 0.0
    counts, variances = np.array([len(x), len(y)]), np.array([x.var(ddof=1), y.var(ddof=1)])
    errors, freedom = variances / counts, counts - 1
    welch = errors.sum(), 1 / ((errors / errors.sum()) ** 2 / freedom).sum()
    student = variances @ freedom / freedom.sum() * (1 / counts).sum(), freedom.sum()
    return max(
        math.sqrt(error) * float(special.stdtrit(n, 1 - tail)) for error, n in (welch, student)
    )


def _chance_of_split(higher: np.ndarray, lower: np.ndarray) -> float:
    """Barnard's exact test of how many runs on each side reach the score that parts them best.

    A run often either solves its task or fails it. Two groups of two then show two wins against
    two failures in one report of eight, and a t-test calls that certain.
    """
    if min(len(higher), len(lower)) >= _MANY_SEEDS:
        return 0.0
    wins = [(side[:, None] >= higher).sum(0) for side in (higher, lower)]
    best = (wins[0] / len(higher) - wins[1] / len(lower)).argmax()
    return _barnard(int(wins[0][best]), len(higher), int(wins[1][best]), len(lower))


@functools.cache
def _barnard(wins: int, runs: int, other_wins: int, other_runs: int) -> float:
    table = [[wins, other_wins], [runs - wins, other_runs - other_wins]]
    return 2 * float(stats.barnard_exact(table, alternative="greater").pvalue)
