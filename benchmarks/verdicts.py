"""How often a report's verdicts and intervals are wrong, on simulated scores.

A *verdict* is a report's claim that two groups of runs differ. docs/statistics.md has the tables.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from benchmarks.harness import table
from torchgrid.intervals import mean_interval
from torchgrid.trainers.experiments.reports.curves import band_edges
from torchgrid.trainers.experiments.reports.statistics import (
    Scores,
    compare_with_best,
    estimate_mean,
)

REPORTS = 4000
SEED_COUNTS = (2, 3, 4, 5, 6, 8, 10)
GROUP_COUNTS = (2, 3, 5, 10)
TASK_SETUPS = ((1, 0.0), (2, 0.0), (2, 0.8), (5, 0.0), (5, 0.8))
"""Each is a number of tasks, and the correlation between one seed's scores on them."""

KINDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda noise: 0.5 + 0.1 * noise,
    "skewed": lambda noise: 0.95 + 0.1 * special.log_ndtr(noise),  # exponential, with a low tail
    "all or nothing": lambda noise: np.where(noise > 0, 1.0, 0.0),
    "0 for one seed in five, else 0.95 ± 0.01": lambda noise: np.where(
        noise > -0.84, 0.95 + 0.01 * noise, 0.0
    ),
}
"""The distributions of scores. Each function turns standard normal noise into scores."""


class Case(NamedTuple):
    """One simulated experiment, whose groups all have the same distribution of scores."""

    kind: str
    seeds: int
    groups: int = 2
    tasks: int = 1
    correlation: float = 0.0

    def simulate(self, reports: int) -> np.ndarray:
        """Draw the scores `[reports, groups, tasks, seeds]`."""
        kind_index = list(KINDS).index(self.kind)
        seed = [kind_index, self.seeds, self.groups, self.tasks, self.correlation > 0]
        generator = np.random.default_rng(seed)
        per_task = generator.normal(size=(reports, self.groups, self.tasks, self.seeds))
        shared = generator.normal(size=(reports, self.groups, 1, self.seeds))
        noise = self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * per_task
        return KINDS[self.kind](noise)


class Power(NamedTuple):
    """How well reports find a group that really is better.

    Attributes:
        reports: The fraction of the reports that put it above at least one other group.
        groups: The fraction of the other groups that it is put above.
    """

    reports: float
    groups: float


def false_verdicts(case: Case, reports: int = REPORTS) -> float:
    """Return the fraction of the reports on equal groups that find any difference."""
    num_wrong = 0
    for scores in case.simulate(reports):
        if any(pair.comparison.differs for pair in compare_with_best(_as_groups(scores))):
            num_wrong += 1
    return num_wrong / reports


def power(case: Case, reports: int = REPORTS) -> Power:
    """Raise the first group's scores by four standard deviations, and see if reports find that."""
    simulated = case.simulate(reports)
    simulated[:, 0] += 4 * simulated.std()
    wins = []
    for scores in simulated:
        pairs = compare_with_best(_as_groups(scores))
        wins.append([pair.comparison.differs and pair.higher == "0" for pair in pairs])
    return Power(reports=np.any(wins, 1).mean(), groups=float(np.mean(wins)))


def coverage(case: Case, reports: int = REPORTS) -> float:
    """Return the fraction of one group's intervals that contain the true mean."""
    true_mean = _true_mean(case.kind)
    estimates = [estimate_mean(_as_groups(scores)["0"]) for scores in case.simulate(reports)]
    return sum(estimate.low <= true_mean <= estimate.high for estimate in estimates) / reports


def verdicts() -> str:
    """Make the tables of false verdicts and of power. Each cell is the worst of `TASK_SETUPS`."""
    false_rows = []
    for kind, groups in itertools.product(KINDS, GROUP_COUNTS):
        cells = []
        for seeds in SEED_COUNTS:
            rates = [false_verdicts(Case(kind, seeds, groups, *setup)) for setup in TASK_SETUPS]
            cells.append(f"{max(rates):.1%}")
        false_rows.append((kind, groups, *cells))

    power_rows = []
    for kind in KINDS:
        cells = []
        for groups in GROUP_COUNTS:
            powers = [power(Case(kind, 6, groups, *setup), 1000) for setup in TASK_SETUPS]
            worst = Power(*np.min(powers, 0))
            cells.append(f"{worst.reports:.0%} ({worst.groups:.0%})")
        power_rows.append((kind, *cells))

    false_header = ("false verdicts", "groups", *(f"{count} seeds" for count in SEED_COUNTS))
    power_header = ("a shift is found", *(f"{count} groups" for count in GROUP_COUNTS))
    return f"{table(false_header, false_rows)}\n\n{table(power_header, power_rows)}"


def intervals() -> str:
    """Make the tables of how often an interval over seeds or episodes holds the true mean."""
    seed_counts = (2, 3, 5, 10)
    episode_counts = (10, 256)
    rows = []
    for kind in KINDS:
        fractions = [
            min(coverage(Case(kind, seeds, 1, *setup)) for setup in TASK_SETUPS)
            for seeds in seed_counts
        ]
        fractions += [_episode_coverage(kind, episodes) for episodes in episode_counts]
        rows.append((kind, *(f"{fraction:.1%}" for fraction in fractions)))
    header = [f"{count} seeds" for count in seed_counts]
    header += [f"{count} episodes" for count in episode_counts]
    t_rows = []
    for kind in KINDS:
        fractions = [_t_interval_coverage(kind, seeds) for seeds in seed_counts]
        t_rows.append((kind, *(f"{fraction:.1%}" for fraction in fractions)))
    cautious = table(("cautious intervals that hold the mean", *header), rows)
    student = table(("t intervals that hold the mean", *header[: len(seed_counts)]), t_rows)
    return f"{cautious}\n\n{student}"


def _t_interval_coverage(kind: str, seeds: int) -> float:
    """Return how often the band `interval` of a report's figure holds the mean of one task."""
    samples = Case(kind, seeds, groups=1).simulate(REPORTS)[:, 0, 0]
    low, high = band_edges(samples.T, "interval")
    true_mean = _true_mean(kind)
    return ((low <= true_mean) & (true_mean <= high)).mean()


def _episode_coverage(kind: str, episodes: int) -> float:
    samples = Case(kind, episodes, groups=1).simulate(REPORTS)[:, 0, 0]
    low, high = np.array([mean_interval(sample) for sample in samples]).T
    true_mean = _true_mean(kind)
    return ((low <= true_mean) & (true_mean <= high)).mean()


def _true_mean(kind: str) -> float:
    """Integrate a distribution of scores, over evenly spaced quantiles."""
    num_quantiles = 10**5
    noise = special.ndtri((np.arange(num_quantiles) + 0.5) / num_quantiles)
    return float(KINDS[kind](noise).mean())


def _as_groups(scores: np.ndarray) -> dict[str, Scores]:
    """Turn an array `[groups, tasks, seeds]` into groups that are named "0", "1" and so on."""
    return {
        str(group): {str(task): dict(enumerate(by_seed)) for task, by_seed in enumerate(by_task)}
        for group, by_task in enumerate(scores.tolist())
    }
