"""The numbers and the verdicts of a report, before they are written in any format.

A *group* is a set of runs that differ only in seed and task. A *verdict* says whether two groups
differ significantly in the report's *metric*, which by default is the mean return.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchgrid.trainers.experiments.reports.groups import Group, ResultsByTask, task_selections
from torchgrid.trainers.experiments.reports.results import RETURN_SCORE
from torchgrid.trainers.experiments.reports.statistics import (
    RankedPair,
    Scores,
    compare_with_best,
    mean_over,
    scores_by_seed,
    standard_error,
)
from torchgrid.trainers.run_files import SCORE_NAMES

NO_VALUE = "n/a"
_TITLES = {RETURN_SCORE: "return", "success_rate": "success rate"}


class Row(NamedTuple):
    """A row of the table: one group on one task, or on all its tasks."""

    group: Group
    task: str
    results: ResultsByTask

    def scores(self, metric: str) -> Scores:
        """Return the final values of a metric, from the runs that logged it."""
        return final_scores(self.results, metric)

    def num_runs(self) -> int:
        """Count the runs. One that trained on several tasks has a result for each."""
        return len({run.folder for runs in self.results.values() for run in runs})

    def median(self, cost: str) -> float:
        """Return the median over the runs of their `steps` or `cpu_seconds`."""
        by_run = {run.folder: run.final[cost] for runs in self.results.values() for run in runs}
        return float(np.median(list(by_run.values())))

    def format_mean(self, metric: str) -> str:
        """Return a metric's mean and its standard error, as in `0.770 ± 0.006`."""
        scores = self.scores(metric)
        if not scores:
            return NO_VALUE
        mean = format_number(mean_over(scores, set(scores)), metric)
        error = standard_error(scores)
        if math.isnan(error):
            return mean
        return f"{mean} ± {format_number(error, metric)}"

    def format_seeds(self, metric: str) -> str:
        """List each seed's final value, in the order of the seeds."""
        by_seed = scores_by_seed(self.scores(metric))
        return ", ".join(format_number(value, metric) for value in by_seed.values()) or NO_VALUE


@dataclass(frozen=True)
class Summary:
    """All that a report says.

    Attributes:
        metric: The metric that the groups are compared by.
        shown_metrics: The table's metrics, with `metric` first.
        groups: The groups, in the order in which they are shown.
        rows: The table's rows.
        pairs: The comparison of the highest group with each of the others.
        notes: Sentences on the runs that are left out, damaged, or kept apart.
    """

    metric: str
    shown_metrics: list[str]
    groups: list[Group]
    rows: list[Row]
    pairs: list[RankedPair]
    notes: list[str]

    def format_verdicts(
        self, format_name: Callable[[str], str], escape: Callable[[str], str]
    ) -> list[str]:
        """Put each comparison in words.

        Args:
            format_name: Turns a group's name into markup.
            escape: Turns any other text into markup.
        """
        scores = {group.name: final_scores(group.results, self.metric) for group in self.groups}
        verdicts = []
        for pair in self.pairs:
            subject = f"{format_name(pair.higher)} against {format_name(pair.lower)}"
            finding = self._describe_finding(pair, scores[pair.higher], scores[pair.lower])
            verdicts.append(subject + escape(finding))
        return verdicts

    def _describe_finding(self, pair: RankedPair, higher: Scores, lower: Scores) -> str:
        """Return the part of a verdict that follows the groups' names."""
        tasks = higher.keys() & lower.keys()
        if not tasks:
            return f": {pair.comparison.reason}."
        scope = ""
        if higher.keys() != lower.keys():
            scope = f", on {', '.join(sorted(tasks))} alone"
        elif len(tasks) > 1:
            scope = f", over {len(tasks)} tasks"

        def number(value: float) -> str:
            return format_number(value, self.metric)

        gap, low, high = pair.comparison.difference
        means = f"{number(mean_over(higher, tasks))} against {number(mean_over(lower, tasks))}"
        evidence = f"The mean {title_of(self.metric)} is {means}, a difference of {number(gap)}"
        if not math.isnan(low):
            interval = "95% interval"
            if len(self.pairs) > 1:
                interval += ", adjusted for several groups"
            evidence += f" ({interval}: {number(low)} to {number(high)})"
        return f"{scope}: {pair.comparison.reason}. {evidence}."


def summarise(groups: list[Group], metric: str, notes: list[str]) -> Summary:
    """Make the table's rows, and compare the groups that have the metric."""
    rows = [
        Row(group, task, results)
        for group in groups
        for task, results in task_selections(group.results).items()
    ]
    scores = {group.name: final_scores(group.results, metric) for group in groups}
    pairs = compare_with_best({name: scores[name] for name in scores if scores[name]})

    shown_metrics = [metric, RETURN_SCORE]
    runs = [run for group in groups for run in group.runs]
    if any(run.has_success for run in runs):
        shown_metrics.append("success_rate")
    return Summary(metric, list(dict.fromkeys(shown_metrics)), groups, rows, pairs, notes)


def final_scores(results: ResultsByTask, metric: str) -> Scores:
    """Return a metric's final value by task and seed. Runs and tasks that lack it are left out."""
    scores = {
        task: {run.seed: run.final[metric] for run in runs if metric in run.final}
        for task, runs in results.items()
    }
    return {task: by_seed for task, by_seed in scores.items() if by_seed}


def title_of(metric: str) -> str:
    """Return what a heading or an axis calls a metric."""
    return _TITLES.get(metric, metric)


def format_number(value: float, metric: str) -> str:
    """Give a score three decimals. Another metric may have any scale, so it gets four digits."""
    if metric in SCORE_NAMES:
        return f"{value:.3f}"
    return f"{value:.4g}"
