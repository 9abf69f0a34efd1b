"""The scores of one evaluation, with their means and intervals."""

import html
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from torchgrid.intervals import mean_interval, rate_interval

_TRIAL, GAIN = "trial_", "trial_gain"


def by_trial(returns: torch.Tensor, successes: torch.Tensor) -> dict[str, torch.Tensor]:
    """Name the scores `[N, trials]`. The numbers have one length, so that the names sort."""
    scores, count = {GAIN: returns[:, -1] - returns[:, 0]}, returns.shape[1]
    for index in range(count):
        name = f"{_TRIAL}{index + 1:0{len(str(count))}}"
        scores[f"{name}_return"] = returns[:, index].clone()
        scores[f"{name}_success"] = successes[:, index].clone()
    return scores


@dataclass(frozen=True)
class Report:
    """The scores of one evaluation. Get one from an `Evaluator`.

    Attributes:
        per_episode: `level_id`, `return`, `success`, `length` and each added metric, `[episodes]`.
            With `trials` it also has `trial_1_return`, `trial_1_success` and so on, and
            `trial_gain`, which is the last trial's return less the first's.
        videos: The files that were written.
        filmed: The episodes in `videos`, which holds each of them in every view.
        tasks: The ids of a mixture, which `per_episode["task"]` indexes. Otherwise it is empty.
        max_steps: The longest that an episode could have been, if that is known.
        shared_levels: How many of the episodes were on a level that the run could learn from: one
            of its demonstrations, its stored levels or its XLand rulesets, or of those of a run
            that it started from. It is None if that is not known.
        kinds: The game's kinds of level, if it has any, which `per_episode["kind"]` indexes.
    """

    per_episode: TensorDict
    videos: list[Path] = field(default_factory=list)
    filmed: list[int] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    max_steps: int | None = None
    shared_levels: int | None = None
    kinds: list[str] = field(default_factory=list)

    @property
    def episodes(self) -> int:
        """How many episodes were scored."""
        return len(self.per_episode)

    @property
    def mean_return(self) -> float:
        """The mean of the episodes' returns."""
        return self.mean("return")

    @property
    def success_rate(self) -> float:
        """The share of the episodes that succeeded."""
        return self.mean("success")

    @property
    def mean_length(self) -> float:
        """The mean number of steps in an episode."""
        return self.mean("length")

    @property
    def names(self) -> list[str]:
        """The names of the metrics, such as `return` and `success`."""
        labels = *["task"] * bool(self.tasks), *["kind"] * bool(self.kinds)
        return self.per_episode.exclude("level_id", *labels).sorted_keys

    @property
    def unreadable(self) -> int:
        """How many answers of a `text_policy` chose no single action, and so played its default."""
        counts = self.per_episode.get("unreadable", None)
        return 0 if counts is None else int(counts.sum())

    def by_task(self) -> dict[str, "Report"]:
        """Take a mixture's tasks apart.

        Returns:
            The scores of each, by its id. It is empty if there was only one task.
        """
        return self._parts("task", self.tasks, self.kinds)

    def by_kind(self) -> dict[str, "Report"]:
        """Take apart the kinds of level, such as the instructions of `BabyAI-MixedTrainLocal-v0`.

        Returns:
            The scores of each kind that was played. It is empty if the game has no kinds.
        """
        return self._parts("kind", self.kinds, [])

    def _parts(self, label: str, names: list[str], kinds: list[str]) -> dict[str, "Report"]:
        scores = self.per_episode
        gone = {label, *["task"] * bool(self.tasks)}
        parts = {name: scores[scores[label] == n].exclude(*gone) for n, name in enumerate(names)}
        return {
            k: Report(v, max_steps=self.max_steps, kinds=kinds) for k, v in parts.items() if len(v)
        }

    def mean(self, name: str) -> float:
        """Average a score.

        Args:
            name: A key of `per_episode`.

        Returns:
            The mean over the episodes that have a value.
        """
        return self.per_episode[name].double().nanmean().item()

    def percentile(self, name: str, percent: float = 20) -> float:
        """Give a percentile of a score. XLand's results have the 20th beside the mean.

        Args:
            name: A key of `per_episode`.
            percent: From 0 to 100.

        Returns:
            The value that this share of the episodes lie below.
        """
        return self.per_episode[name].double().nanquantile(percent / 100).item()

    def percentiles(self) -> dict[str, float]:
        # With trials, the 20th of the whole return and of each trial's.
        names = (name for name in self.names if re.fullmatch(rf"({_TRIAL}\d+_)?return", name))
        return {name: self.percentile(name) for name in names} if GAIN in self.names else {}

    def count(self, name: str) -> int:
        """Count the episodes that a score's mean is of.

        Args:
            name: A key of `per_episode`.

        Returns:
            How many have a value. `regret` has none where the solver found no solution.
        """
        return int((~self.per_episode[name].isnan()).sum())

    def interval(self, name: str) -> tuple[float, float]:
        """Give a 95% confidence interval of a mean.

        A rate gets Wilson's. The others allow for an episode unlike those that were played: one
        with any length up to the time limit, or with any value from 0 to 1 or in the range seen.

        Args:
            name: A key of `per_episode`.

        Returns:
            Its lower and upper end, which are infinite if there are too few values.
        """
        values = self.per_episode[name]
        if values.dtype == torch.bool:
            return rate_interval(self.mean(name), len(values))
        known = values[~values.isnan()].double().numpy(force=True)
        return mean_interval(known, high=(name == "length" and self.max_steps) or 1)

    def _repr_html_(self) -> str:
        """In a notebook: a table of the means and their intervals."""
        rows = [("", "score", "mean", "95% interval", "episodes")]
        for task, own in ({"": self} | self.by_task() | self.by_kind()).items():
            for name in own.names:
                interval = "{:.3f} to {:.3f}".format(*own.interval(name))
                rows.append((task, name, f"{own.mean(name):.3f}", interval, str(own.count(name))))
        cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

    def summary(self) -> dict[str, Any]:
        """Gather the scores for JSON.

        Returns:
            Every mean and interval. One that is not finite is None. A mean of fewer than all the
            episodes has their number, as in `regret_episodes`. Each task or kind also has its
            scores, as in `ID/mean_return`. With `trials`, each return has its 20th percentile, as
            in `trial_1_return_p20`.
        """
        summary: dict[str, Any] = {"episodes": self.episodes}
        for name in self.names:
            key = "success_rate" if name == "success" else f"mean_{name}"
            mean, *bounds = (
                value if math.isfinite(value) else None
                for value in (self.mean(name), *self.interval(name))
            )
            summary |= {key: mean, f"{key}_interval": bounds}
            if self.count(name) < self.episodes:
                summary[f"{name}_episodes"] = self.count(name)
        summary |= {f"{name}_p20": value for name, value in self.percentiles().items()}
        if self.shared_levels is not None:
            summary["shared_levels"] = self.shared_levels
        if "unreadable" in self.names:
            summary["unreadable"] = self.unreadable
        for task, own in (self.by_task() | self.by_kind()).items():
            summary |= {f"{task}/{key}": value for key, value in own.summary().items()}
        return summary
