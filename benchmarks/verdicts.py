"""How often a report's verdicts and intervals are wrong, on simulated scores."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from benchmarks.harness import table
from torchgrid.intervals import mean_interval
from torchgrid.trainers.experiments.statistics import Scores, against_best, estimate

REPORTS = 4000
SEEDS, GROUPS = (2, 3, 4, 5, 6, 8, 10), (2, 3, 5, 10)
TASKS = ((1, 0.0), (2, 0.0), (2, 0.8), (5, 0.0), (5, 0.8))
"""How many, and the correlation of one seed's luck between them."""

KINDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda luck: 0.5 + 0.1 * luck,
    "skewed": lambda luck: 0.95 + 0.1 * special.log_ndtr(luck),  # exponential, with a tail below
    "all or nothing": lambda luck: 1.0 * (luck > 0),
    "nothing in one of five, else 0.95 ± 0.01": lambda luck: (luck > -0.84) * (0.95 + 0.01 * luck),
}
"""Each turns standard normal numbers into scores."""


class Case(NamedTuple):
    kind: str
    seeds: int
    groups: int = 2
    tasks: int = 1
    correlation: float = 0.0

    def drawn(self, reports: int) -> np.ndarray:
        """The scores `[reports, groups, tasks, seeds]` of equal groups."""
        random = np.random.default_rng([[*KINDS].index(self.kind), *self[1:4], self[4] > 0])
        own = random.normal(size=(reports, self.groups, self.tasks, self.seeds))
        common = random.normal(size=(reports, self.groups, 1, self.seeds))
        return KINDS[self.kind](
            self.correlation**0.5 * common + (1 - self.correlation) ** 0.5 * own
        )


def false_verdicts(case: Case, reports: int = REPORTS) -> float:
    """The share of the reports on equal groups that have any verdict."""
    verdicts = (against_best(_groups(scores)) for scores in case.drawn(reports))
    return sum(any(each.differs for *_, each in found) for found in verdicts) / reports


def found(case: Case, reports: int = REPORTS) -> tuple[float, float]:
    """With one group four standard deviations higher: the share of the reports that put it above
    some other group, and the share of the other groups that they put it above.
    """
    scores = case.drawn(reports)
    scores[:, 0] += 4 * scores.std()
    above = np.array(
        [[c.differs and first == "0" for first, _, c in against_best(_groups(x))] for x in scores]
    )
    return above.any(1).mean(), above.mean()


def coverage(case: Case, reports: int = REPORTS) -> float:
    """The share of one group's intervals that hold the true mean."""
    truth = _true_mean(case.kind)
    estimates = (estimate(_groups(scores)["0"]) for scores in case.drawn(reports))
    return sum(each.low <= truth <= each.high for each in estimates) / reports


def _true_mean(kind: str) -> float:
    return float(KINDS[kind](special.ndtri((np.arange(10**5) + 0.5) / 10**5)).mean())


def _groups(scores: np.ndarray) -> dict[str, Scores]:
    return {
        str(group): {str(task): dict(enumerate(seeds)) for task, seeds in enumerate(tasks)}
        for group, tasks in enumerate(scores.tolist())
    }


def verdicts() -> str:
    wrong = [
        (
            kind,
            groups,
            *(
                f"{max(false_verdicts(Case(kind, seeds, groups, *tasks)) for tasks in TASKS):.1%}"
                for seeds in SEEDS
            ),
        )
        for kind, groups in itertools.product(KINDS, GROUPS)
    ]
    power = [
        (
            kind,
            *(
                "{:.0%} ({:.0%})".format(
                    *np.min([found(Case(kind, 6, groups, *tasks), 1000) for tasks in TASKS], 0)
                )
                for groups in GROUPS
            ),
        )
        for kind in KINDS
    ]
    return "\n\n".join(
        [
            table(("false verdicts", "groups", *(f"{n} seeds" for n in SEEDS)), wrong),
            table(("a shift is found", *(f"{n} groups" for n in GROUPS)), power),
        ]
    )


def intervals() -> str:
    rows = []
    for kind in KINDS:
        seeds = (min(coverage(Case(kind, n, 1, *tasks)) for tasks in TASKS) for n in (2, 3, 5, 10))
        truth = _true_mean(kind)
        ends = (
            np.array([*map(mean_interval, Case(kind, n, 1).drawn(REPORTS)[:, 0, 0])])
            for n in (10, 256)
        )
        episodes = (((each[:, 0] <= truth) & (truth <= each[:, 1])).mean() for each in ends)
        rows.append((kind, *(f"{share:.1%}" for share in (*seeds, *episodes))))
    header = "2 seeds", "3 seeds", "5 seeds", "10 seeds", "10 episodes", "256 episodes"
    return table(("intervals that hold the mean", *header), rows)
