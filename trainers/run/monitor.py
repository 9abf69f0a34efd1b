"""Measuring a run's policy while it trains: curve points, evaluations and videos.

A *curve point* is a quick score on a few episodes, taken often. An *evaluation* plays more episodes
on each set of levels, and is followed by videos. Its metrics are named by a prefix for the set,
such as `eval` for the evaluation levels or `eval_train` for the training levels. A *level* is an
episode's starting state, and a *row* is one update's dict of metrics.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from torchgrid.evaluation.report import Report
from torchgrid.render.views import wants_window
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.run.background_videos import BackgroundVideos
from torchgrid.trainers.run.evaluation_curve import EvaluationCurve
from torchgrid.trainers.run.evaluators import (
    draw_policy_maps,
    make_evaluators,
    make_level_table,
    make_stopping_evaluator,
    report_to_metrics,
    require_other_tasks_fit,
)
from torchgrid.trainers.run.held_out import TrainingLevels, count_shared_levels
from torchgrid.trainers.run.log import reporting_failure
from torchgrid.trainers.run.policy import as_policy
from torchgrid.trainers.run_files import VIDEO_FOLDER, MetricsRow

# A run that ends with at least this success rate is not compared with random play.
_CLEARLY_LEARNT_SUCCESS_RATE = 0.9


class Monitor:
    """Evaluates the policy of a run in progress, on environments of its own.

    A failed evaluation or video is reported on stderr, and does not end the run. An error in a
    curve point or in `measure_validation_success` is raised.

    Attributes:
        policy: The network under training, as a TorchRL policy.
    """

    def __init__(
        self, config: Config, levels: LevelChoice, algorithm: Algorithm, run_folder: Path
    ) -> None:
        self._config = config
        self._levels = levels
        self._video_folder = run_folder / VIDEO_FOLDER
        self._background_videos = BackgroundVideos()
        sim = algorithm.sim
        transform = sim.transform if isinstance(sim, TransformedSim) else None
        self.policy = as_policy(algorithm.network, Inputs.of(sim), algorithm.choice)
        self.policy.has_value = algorithm.learns_values

        self._evaluators = make_evaluators(config, self._video_folder, levels, transform=transform)
        require_other_tasks_fit(self._evaluators, algorithm.network)
        self._stopping_evaluator = None
        if config.train.stop_at:
            self._stopping_evaluator = make_stopping_evaluator(config, levels, transform)
        self._curve = None
        if config.eval.curve_episodes:
            self._curve = EvaluationCurve(config, levels, algorithm)

        # Request now that the evaluators' functions be compiled, so that this happens together with
        # compiling the training's.
        for evaluator in (*self._evaluators.values(), self._stopping_evaluator):
            if evaluator is not None:
                evaluator.prepare(self.policy)

    def measure_curve_point(self, steps: int) -> MetricsRow:
        """Return the metrics of a curve point at this step count, or `{}` if there is no curve."""
        return {} if self._curve is None else self._curve.measure_point(steps)

    def measure_validation_success(self) -> float:
        """Return the success rate that decides on early stopping: see `make_stopping_evaluator`."""
        assert self._stopping_evaluator is not None
        return self._stopping_evaluator.score(self.policy).success_rate

    def evaluate(
        self, row: MetricsRow, demonstrated_levels: Tensor | None, training_levels: TrainingLevels
    ) -> dict[str, Report]:
        """Evaluate the policy on each set of levels, and add the scores to `row`.

        The other arguments say which levels the network has learnt from, by behaviour cloning or by
        playing them. The metric `shared_levels` counts the evaluation episodes on those levels.

        Returns:
            The reports by prefix. One that failed is left out.
        """
        shared_counts = {}
        with reporting_failure("evaluation"):
            shared_counts = count_shared_levels(
                self._evaluators, self._levels, training_levels, demonstrated_levels
            )
        reports = {}
        for prefix, evaluator in self._evaluators.items():
            with reporting_failure("evaluation"):
                report = evaluator.score(self.policy)
                report = replace(report, shared_levels=shared_counts.get(prefix))
                row |= report_to_metrics(report, prefix)
                reports[prefix] = report
        return reports

    def record_media(self, reports: dict[str, Report], step: int) -> list[Path]:
        """Record the latest evaluation's videos, and return the paths of the new files.

        With the setting `maps`, also draw the policy's actions and values on each recorded level.
        """
        name = _media_name(step)
        paths: list[Path] = []
        for prefix, report in reports.items():
            evaluator = self._evaluators[prefix]
            with reporting_failure("recording a video"):
                recorded = evaluator.film(report, name)
                paths += recorded.videos
                if self._config.eval.maps:
                    stem = self._video_folder / name
                    paths += draw_policy_maps(self._levels, evaluator, recorded, self.policy, stem)
        return paths

    def start_media(self, reports: dict[str, Report], step: int) -> None:
        """Do what `record_media` does, but if possible while training goes on.

        The files are complete once `finish_media` has returned.
        """
        env = self._config.env
        # Maps need the present weights, and a forked process can use neither a window nor a GPU.
        if self._config.eval.maps or wants_window(env.render_mode) or env.device != "cpu":
            self.record_media(reports, step)
            return
        for prefix, report in reports.items():
            with reporting_failure("recording a video"):
                videos = self._evaluators[prefix].plan_videos(report, _media_name(step))
                self._background_videos.start(videos)

    def finish_media(self) -> None:
        """Wait until the files of every `start_media` are complete."""
        self._background_videos.finish()

    def tabulate_levels(self, reports: dict[str, Report]) -> list[list[Any]]:
        """Return the latest score on each level for wandb, or nothing if the run has no wandb."""
        if self._config.log.wandb and "eval" in reports:
            with reporting_failure("evaluation"):
                return make_level_table(self._evaluators["eval"], reports["eval"])
        return []

    def advise_if_not_learning(self, reports: dict[str, Report]) -> None:
        """Print what to try next, if the policy is not clearly better than random play.

        This plays the evaluation levels again, so call it after the other uses of `reports`.
        """
        report = reports.get("eval")
        if report is None or report.success_rate >= _CLEARLY_LEARNT_SUCCESS_RATE:
            return
        with reporting_failure("evaluation"):
            random_report = self._evaluators["eval"].score(policy=None)  # random actions
            lowest_plausible_return, _ = report.interval("return")
            _, highest_plausible_random_return = random_report.interval("return")
            if lowest_plausible_return > highest_plausible_random_return:
                return
            first_idea, *other_ideas = self._list_ideas()
            lines = [
                "torchgrid: this run is not clearly better than random play",
                f"  Its mean return is {report.mean_return:.3f}, against "
                f"{random_report.mean_return:.3f}. Try {first_idea},",
                *(f"  or {idea}," for idea in other_ideas),
            ]
            tqdm.write("\n".join(lines).removesuffix(",") + ".", file=sys.stderr)

    def _list_ideas(self) -> list[str]:
        train = self._config.train
        ideas = ["more --train.total-steps", *self._config.algorithm.ideas_to_try(train.algo)]
        if not train.own_network and not self.policy.module.is_recurrent:
            ideas.append("--train.recurrent if the task needs a memory")
        return ideas


def _media_name(step: int) -> str:
    """Return the start of the file names of the videos and pictures of the evaluation at a step."""
    return f"step-{step:010d}"
