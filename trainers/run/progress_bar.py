"""A run's progress bar, which shows its steps, its latest scores and what it is doing.

A *row* is one update's metrics. Those under `curve/` score whole episodes that are played while
training pauses, and only some rows have them.
"""

import sys
from typing import Any

from tqdm import tqdm

from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.run.clock import Activity
from torchgrid.trainers.run_files import MetricsRow, RecentMeans

_FORMAT = "{desc:<10} {percentage:3.0f}%|{bar}| {n_fmt} steps [{elapsed}<{remaining}{postfix}]"
# For a run that may stop early, a percentage and a remaining time would mislead.
_FORMAT_WITHOUT_FORECAST = "{desc:<10} {n_fmt} steps, of at most {total_fmt} [{elapsed}{postfix}]"
# A narrower line leaves out the speed and the confidence interval, so that the scores fit.
_COLUMNS_FOR_DETAILS = 112

_TRAINING = "training"
_LABELS: dict[Activity, str] = {"evaluation": "evaluating", "videos": "recording"}
_SCREEN_REFRESH_SECONDS = 0.2
_FILE_REFRESH_SECONDS = 10


class _LineByLine(tqdm):
    """Prints each state of the bar on a line of its own, as a file can't be redrawn."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm passes an empty message to erase the bar.
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """Do nothing, since a printed line stays."""


class ProgressBar:
    """Shows a run's progress on stderr, unless `[log] progress` is off.

    Args:
        config: The run's settings.
        steps: The step count at which the run starts or resumes.
        shows_success: Whether the game has a success rate.
    """

    def __init__(self, config: Config, steps: int, shows_success: bool) -> None:
        self._config = config
        self._shows_success = shows_success
        self._recent_means = RecentMeans(episodes=config.env.num_envs)
        # A notebook redraws a line as a terminal does.
        self._is_on_screen = sys.stderr.isatty() or "ipykernel" in sys.modules
        # `stop_at` is a success rate at which the run ends.
        may_stop_early = config.train.stop_at or config.train.max_seconds
        bar_format = _FORMAT_WITHOUT_FORECAST if may_stop_early else _FORMAT
        options: dict[str, Any] = {
            "desc": _TRAINING,
            "total": config.train.total_steps,
            "initial": min(steps, config.train.total_steps),
            "bar_format": bar_format,
            "unit": " steps",
            "unit_scale": True,
            "disable": not config.log.progress,
        }
        if self._is_on_screen:
            self._bar = tqdm(mininterval=_SCREEN_REFRESH_SECONDS, **options)
        else:
            self._bar = _LineByLine(
                mininterval=_FILE_REFRESH_SECONDS, leave=False, ascii=True, **options
            )

        columns = self._bar.format_dict["ncols"] or 0  # A file has no width.
        self._shows_details = columns >= _COLUMNS_FOR_DETAILS
        if self._shows_details:
            self._bar.bar_format = bar_format.replace("{postfix}", ", {rate_fmt}{postfix}")

    def show_activity(self, activity: Activity) -> None:
        """Say whether the run is training, evaluating or recording. A file gets no line for it."""
        label = _LABELS.get(activity, _TRAINING)
        if self._is_on_screen and not self._bar.disable and label != self._bar.desc:
            self._bar.set_description_str(label)

    def update(self, row: MetricsRow) -> None:
        """Move the bar to a row's step, and show its scores."""
        if "curve/step" in row:
            self._show_scores(row["curve/success_rate"], self._describe_curve_return(row))
        elif not self._config.eval.curve_episodes:  # With no curve, show the training scores.
            smoothed = self._recent_means.add(row)
            if "mean_return" in smoothed:
                return_text = f"training return {smoothed['mean_return']:.3f}"
                self._show_scores(smoothed["success_rate"], return_text)
        self._bar.update(min(row["step"], self._config.train.total_steps) - self._bar.n)

    def close(self) -> None:
        """Leave the bar's last state on its line. A second call does nothing."""
        if self._bar.disable:  # A closed bar is disabled too.
            return
        self._bar.set_description_str("trained")
        self._bar.close()

    def _show_scores(self, success_rate: float, return_text: str) -> None:
        scores = [return_text]
        if self._shows_success:
            scores.insert(0, f"success {success_rate:.0%}")
        self._bar.set_postfix_str(", ".join(scores), refresh=False)

    def _describe_curve_return(self, row: MetricsRow) -> str:
        text = f"return {row['curve/mean_return']:.3f}"
        if self._shows_details and row["curve/mean_return_high"] is not None:
            text += f" ({row['curve/mean_return_low']:.3f} to {row['curve/mean_return_high']:.3f})"
        return text
