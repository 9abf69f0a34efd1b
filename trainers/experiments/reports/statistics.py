"""Means over seeds, their confidence intervals, and whether two groups of runs differ.

Each seed counts as one sample. A run that trains on several tasks scores one network on all of
them, and separate runs with one seed start from the same weights. So a seed's scores are not
independent, and they are averaged over the tasks first. Each task has the same weight, however many
seeds it has. `TAIL` is 0.025, the probability on each side of a 95% interval.

docs/statistics.md explains the method, and measures how often it is wrong.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from torchgrid.intervals import TAIL, mean_interval

Scores = Mapping[str, Mapping[int, float]]
"""The scores of one group of runs, by task and then by seed."""

# From this many seeds in each group on, the t-test alone is reliable, even for scores of 0 and 1.
_MANY_SEEDS = 50


class Estimate(NamedTuple):
    """A mean, and the ends of its 95% confidence interval. The ends are NaN if it has none."""

    mean: float
    low: float = math.nan
    high: float = math.nan


class Comparison(NamedTuple):
    """The result of comparing two groups.

    Attributes:
        difference: The first group's mean minus the second's.
        differs: Whether that difference is statistically significant.
        reason: The verdict in words, for the report.
    """

    difference: Estimate
    differs: bool
    reason: str


class RankedPair(NamedTuple):
    """The names of two groups, ordered by their means, and their comparison."""

    higher: str
    lower: str
    comparison: Comparison


class Block(NamedTuple):
    """A set of tasks on which each group has one set of seeds. Groups may have different seeds.

    An interval is computed for each block, and the intervals' ends are averaged with the blocks'
    weights. The result is as wide as if the blocks were perfectly correlated, so it holds for any
    correlation.

    Attributes:
        weight: The fraction of the tasks that are in this block.
        samples: For each group, each seed's mean score over the block's tasks.
    """

    weight: float
    samples: list[np.ndarray]


def estimate_mean(scores: Scores) -> Estimate:
    """Return a group's mean over its tasks. It has an interval if each task has 2 seeds or more."""
    weighted = []
    for block in split_into_blocks(scores):
        (sample,) = block.samples
        low, high = mean_interval(sample)
        weighted.append(block.weight * np.array([sample.mean(), low, high]))
    total = np.sum(weighted, 0)
    if not np.isfinite(total).all():
        return Estimate(float(total[0]))
    return Estimate(*map(float, total))


def standard_error(scores: Scores) -> float:
    """Return the standard error of a group's mean over its tasks, or NaN if a task has one seed."""
    total = 0.0
    for weight, (sample,) in split_into_blocks(scores):
        if len(sample) < 2:
            return math.nan
        total += weight * sample.std(ddof=1) / math.sqrt(len(sample))
    return float(total)


def scores_by_seed(scores: Scores) -> dict[int, float]:
    """Return each seed's mean over the tasks, in ascending order of the seeds.

    There are none if the tasks have different seeds, since their means could not be compared.
    """
    seed_sets = {frozenset(by_seed) for by_seed in scores.values()}
    if len(seed_sets) != 1:
        return {}
    return {
        seed: float(np.mean([by_seed[seed] for by_seed in scores.values()]))
        for seed in sorted(seed_sets.pop())
    }


def interquartile_mean(scores: Scores) -> float:
    """Average the middle half of each task's scores, and then average over the tasks."""
    by_task = [stats.trim_mean(list(by_seed.values()), 0.25) for by_seed in scores.values()]
    return float(np.mean(by_task))


def compare_with_best(groups: Mapping[str, Scores]) -> list[RankedPair]:
    """Compare the best of the named groups with each of the others.

    Groups are ranked on the tasks that all of them have, if there are any. Picking the best group
    has in effect looked at every pair, so the significance level is divided among all the pairs,
    which is Bonferroni's correction.
    """
    common_tasks = set.intersection(*(set(scores) for scores in groups.values()))

    def ranking_mean(name: str) -> float:
        return mean_over(groups[name], common_tasks or set(groups[name]))

    best, *others = sorted(groups, key=ranking_mean, reverse=True)
    pairs = []
    for other in others:
        # On the tasks that just these two share, the best group may be the lower one.
        tasks = groups[best].keys() & groups[other].keys()
        if tasks and mean_over(groups[best], tasks) < mean_over(groups[other], tasks):
            higher, lower = other, best
        else:
            higher, lower = best, other
        tail = TAIL / math.comb(len(groups), 2)
        pairs.append(RankedPair(higher, lower, compare(groups[higher], groups[lower], tail)))
    return pairs


def compare(first: Scores, second: Scores, tail: float = TAIL) -> Comparison:
    """Compare two groups on the tasks that both have.

    They are said to differ only if both a t-test and Barnard's exact test find that they do. For
    equal groups, that has a probability of at most `2 * tail`. Barnard's test compares how many
    runs of each group reach a threshold, and is skipped if both have `_MANY_SEEDS` or more.
    """
    blocks = split_into_blocks(first, second)
    if not blocks:
        return Comparison(Estimate(math.nan), False, "they have no task in common")
    gap = float(sum(block.weight * _mean_difference(*block.samples) for block in blocks))
    if any(len(sample) < 2 for block in blocks for sample in block.samples):
        return Comparison(Estimate(gap), False, "too few seeds to tell them apart")

    margin = sum(block.weight * _margin_of_error(block.samples, tail) for block in blocks)
    difference = Estimate(gap, gap - margin, gap + margin) if margin else Estimate(gap)
    if abs(gap) <= margin:
        return Comparison(difference, False, "too few seeds to tell them apart, if they differ")

    sign = math.copysign(1, gap)  # Negating the scores makes the first group the higher one.
    p_values = (
        _p_value_of_split(sign * block.samples[0], sign * block.samples[1]) for block in blocks
    )
    # Barnard's test must confirm the t-test on at least one block.
    if all(p_value > 2 * tail for p_value in p_values):
        reason = "too few seeds to tell them apart, as luck alone often splits so few runs this way"
        return Comparison(Estimate(gap), False, reason)
    if not margin:
        reason = "they differ, and within each group all seeds score the same"
        return Comparison(difference, True, reason)
    return Comparison(difference, True, "they differ")


def mean_over(scores: Scores, tasks: set[str]) -> float:
    """Average each of these tasks over its seeds, and then average the tasks."""
    task_means = [sum(scores[task].values()) / len(scores[task]) for task in tasks]
    return math.fsum(task_means) / len(tasks)  # `fsum` does not depend on the order of the set.


def _mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    return first.mean() - second.mean()


def split_into_blocks(*groups: Mapping[str, Mapping[int, Any]]) -> list[Block]:
    """Split the tasks that all the groups have into blocks.

    A group has its scores by task and then by seed. Each is a number, or a whole curve `[P]`.
    """
    shared_tasks = [task for task in groups[0] if all(task in scores for scores in groups)]
    tasks_by_seeds = defaultdict(list)
    for task in shared_tasks:
        seeds_by_group = tuple(tuple(sorted(scores[task])) for scores in groups)
        tasks_by_seeds[seeds_by_group].append(task)

    blocks = []
    for seeds_by_group, tasks in tasks_by_seeds.items():
        samples = []
        for scores, seeds in zip(groups, seeds_by_group, strict=True):
            totals = [sum(scores[task][seed] for task in tasks) for seed in seeds]
            samples.append(np.array(totals) / len(tasks))
        blocks.append(Block(len(tasks) / len(shared_tasks), samples))
    return blocks


def _margin_of_error(samples: list[np.ndarray], tail: float) -> float:
    """Return half the width of the interval for the difference between two samples' means.

    That is the wider of Welch's and Student's intervals. Welch's allows for unequal variances, but
    it is too narrow if one sample is very small.
    """
    if all(np.ptp(sample) == 0 for sample in samples):
        return 0.0
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples])
    degrees = sizes - 1  # of freedom

    def margin(squared_error: float, degrees_of_freedom: float) -> float:
        t_quantile = float(special.stdtrit(degrees_of_freedom, 1 - tail))
        return math.sqrt(squared_error) * t_quantile

    squared_errors = variances / sizes
    welch_degrees = 1 / ((squared_errors / squared_errors.sum()) ** 2 / degrees).sum()
    welch = margin(squared_errors.sum(), welch_degrees)

    pooled_variance = variances @ degrees / degrees.sum()
    student = margin(pooled_variance * (1 / sizes).sum(), degrees.sum())
    return max(welch, student)


def _p_value_of_split(higher: np.ndarray, lower: np.ndarray) -> float:
    """Test how many runs of each sample reach the threshold that separates the samples best.

    A run often either solves its task or fails it. Take two equal groups of two runs, in which each
    run succeeds with a chance of one half. One time in eight, one group has two successes and the
    other has two failures. Neither has any variance, so a t-test would call the difference certain.
    """
    if min(len(higher), len(lower)) >= _MANY_SEEDS:
        return 0.0  # This leaves the decision to the t-test.
    thresholds = higher
    higher_wins = (higher[:, None] >= thresholds).sum(0)
    lower_wins = (lower[:, None] >= thresholds).sum(0)
    best = (higher_wins / len(higher) - lower_wins / len(lower)).argmax()
    return _barnard_p_value(int(higher_wins[best]), len(higher), int(lower_wins[best]), len(lower))


@functools.cache
def _barnard_p_value(wins: int, runs: int, other_wins: int, other_runs: int) -> float:
    """Return twice the one-sided p-value of Barnard's exact test that the first rate is higher."""
    table = [[wins, other_wins], [runs - wins, other_runs - other_wins]]
    return 2 * float(stats.barnard_exact(table, alternative="greater").pvalue)
