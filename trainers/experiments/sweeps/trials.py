"""Running a sweep's trials. A *trial* is one training run, with settings that Optuna has chosen.

The trials may train in other processes, but this process picks their settings and stores their
results. A trial ends in one of four ways:

- It is *complete*, and has a score.
- It is *pruned*: stopped early, because even its best return so far is below the complete trials'
  median after about as many steps. These returns come from the *evaluation curve*, the evaluations
  that a run makes at intervals during training.
- It *fails* with an `error`, which is blamed on its settings.
- It is *lost* to a crash, a kill or a full disk. That says nothing about its settings, so it does
  not count, and a later call runs another trial in its place. Optuna stores it as a failure that
  has a `cause` and no `error`.

A `study` is Optuna's store of all the trials. A `Layer` is a dict of unvalidated settings.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torchgrid.errors import InputError
from torchgrid.files.spreadsheets import write_csv
from torchgrid.trainers.config import algorithms, layers
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.experiments.jobs import Failure, Job, describe_failure, notify
from torchgrid.trainers.experiments.sweeps.combinations import describe_untried, nearest_untried
from torchgrid.trainers.experiments.sweeps.database import (
    TRIALS_FOLDER,
    open_study,
    require_intact_database,
)
from torchgrid.trainers.experiments.sweeps.ranges import Range
from torchgrid.trainers.experiments.user_code_checks import (
    SharedWeightsError,
    WorkerCheck,
    copy_for_run,
)
from torchgrid.trainers.experiments.workers import Workers
from torchgrid.trainers.run.training import start_run
from torchgrid.trainers.run.user_code import UserCode
from torchgrid.trainers.run_files import CONFIG_FILE, MetricsRow, read_metrics
from torchgrid.validation import import_extra

_TABLE_FILE = "trials.csv"
_MIN_COMPLETE_TRIALS_TO_PRUNE = 4
# The learning rate falls to 0 over a cycle, and may then restart. No trial is pruned until this
# fraction of its first cycle has passed.
_WARM_UP_FRACTION = 0.25
_STAGES_PER_DOUBLING = 2

ReturnsByStage = dict[int, float]
"""Mean returns from an evaluation curve, by *stage*. Trials are compared stage by stage, and there
are two stages for each doubling of the number of steps.
"""


class SearchResult(NamedTuple):
    """The outcome of all the trials so far.

    Attributes:
        best_number: The number of the trial with the highest score.
        best_settings: That trial's values for the searched keys, by names such as `ppo.gamma`.
        notes: Sentences on the trials that were lost, and on the combinations that were not tried.
    """

    best_number: int
    best_settings: dict[str, Any]
    notes: list[str]


@dataclass
class TrialResult:
    """What a trial's job returns. A pruned trial has neither a `score` nor an `error`."""

    returns: ReturnsByStage = field(default_factory=dict)
    score: float | None = None
    error: str | None = None


def run_trials(
    root: Path,
    fixed_settings: layers.Layer,
    ranges: dict[str, Range],
    user_code: UserCode,
    num_trials: int,
    seed: int,
    workers: Workers,
) -> SearchResult:
    """Run the trials that a sweep still needs, and write the table of all its trials.

    Args:
        root: The sweep's folder.
        fixed_settings: The settings that every trial has.
        ranges: The keys to search.
        user_code: The user's network, reward function and so on.
        num_trials: The total to reach, including earlier calls' trials, except for the lost ones.
        seed: The seed of trial 0. Trial N has `seed + N`.
        workers: Where the trials train.

    Raises:
        InputError: The database is damaged, or no trial is complete.
    """
    require_intact_database(root)
    study = open_study(root)
    _mark_unfinished_as_lost(study)
    # Untried settings are preferred. So a trial that is lost during this call stays in `tried`, or
    # else settings that exhaust the memory would be chosen again for every later trial.
    tried = _settings_of_counted_trials(study)
    first_seed = seed + len(study.trials)
    seeds = range(first_seed, first_seed + num_trials - len(tried))
    # This warns if a variable that the user's code reads has another value in a worker process.
    worker_check = WorkerCheck(user_code)
    started_trials: list[Any] = []  # by the job's index
    causes_of_loss: dict[int, str] = {}  # by the trial's number

    def make_jobs() -> Iterator[Job]:
        for trial_seed in seeds:
            trial = _start_trial(study, ranges, tried, trial_seed)
            started_trials.append(trial)
            tried.append(trial.params)
            chosen = layers.read_flags(trial.params | {"train.seed": trial_seed})
            yield functools.partial(
                _train_trial,
                fixed_settings | layers.mark_as_stored(chosen),  # The mark suppresses warnings.
                root / TRIALS_FOLDER / str(trial.number),
                user_code,
                _median_returns(study),
                worker_check,
            )

    def on_outcome(index: int, outcome: TrialResult | Failure) -> None:
        trial = started_trials[index]
        description = _finish_trial(study, trial, outcome)
        notify(f"trial {trial.number} {description}")
        if isinstance(outcome, Failure):
            causes_of_loss[trial.number] = outcome.cause

    workers.run(make_jobs(), len(seeds), on_outcome)
    _write_table(root / _TABLE_FILE, study, ranges)

    notes = [
        f"trial {number} was lost, and the same command runs another in its place: {cause}"
        for number, cause in sorted(causes_of_loss.items())
    ]
    if not _complete_trials(study):
        problem = f"no trial ran to its end: {root / _TABLE_FILE} has the causes"
        raise InputError("\n".join([problem, *notes[:1]]))
    untried = describe_untried(ranges, _settings_of_counted_trials(study))
    if untried is not None:
        notes.append(untried)
    best = study.best_trial
    return SearchResult(best.number, best.params, notes)


def _mark_unfinished_as_lost(study: Any) -> None:
    """Close the trials that an earlier call had queued or begun when it was killed."""
    optuna = import_extra("optuna", extra="sweep")
    states = optuna.trial.TrialState
    for _ in study.get_trials(states=[states.WAITING]):
        study.ask()  # This starts a queued trial, since only a running trial can be closed.
    for unfinished in study.get_trials(states=[states.RUNNING]):
        trial = optuna.Trial(study, unfinished._trial_id)
        _finish_trial(study, trial, Failure("the sweep was stopped during it"))


def _settings_of_counted_trials(study: Any) -> list[dict[str, Any]]:
    """Return the searched settings of every trial but the lost ones."""
    return [
        trial.params
        for trial in study.trials
        if trial.state.name != "FAIL" or "error" in trial.user_attrs
    ]


def _complete_trials(study: Any) -> list[Any]:
    return [trial for trial in study.get_trials(deepcopy=False) if trial.state.name == "COMPLETE"]


def _start_trial(
    study: Any, ranges: dict[str, Range], tried: list[dict[str, Any]], seed: int
) -> Any:
    """Start a trial with the settings that Optuna proposes, or the nearest that are untried."""
    optuna = import_extra("optuna", extra="sweep")
    study.sampler = optuna.samplers.TPESampler(seed=seed % 2**32)
    distributions = {name: key_range.distribution() for name, key_range in ranges.items()}

    # Ask the sampler for the discrete keys without starting a trial, so that they can be changed.
    placeholder = optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING)
    proposal = {
        name: study.sampler.sample_independent(study, placeholder, name, distributions[name])
        for name, key_range in ranges.items()
        if key_range.kind != "float"
    }
    untried = nearest_untried(proposal, ranges, tried, seed)
    if untried:
        study.enqueue_trial(untried)
    trial = study.ask(distributions)
    trial.set_user_attr("seed", seed)
    return trial


def _finish_trial(study: Any, trial: Any, outcome: TrialResult | Failure) -> str:
    """Store how a trial ended, and return words for that, to follow "trial 7"."""
    states = import_extra("optuna", extra="sweep").trial.TrialState
    if isinstance(outcome, Failure):
        trial.set_user_attr("cause", outcome.cause)
        study.tell(trial, state=states.FAIL)
        return f"failed: {outcome.cause}"
    if outcome.error:
        trial.set_user_attr("error", outcome.error)
        study.tell(trial, state=states.FAIL)
        return f"failed: {outcome.error}"

    for stage, mean_return in outcome.returns.items():
        trial.report(mean_return, stage)
    if outcome.score is None:
        study.tell(trial, state=states.PRUNED)
        return "was stopped early"
    study.tell(trial, outcome.score)
    return f"has a return of {outcome.score:.3f}"


def _median_returns(study: Any) -> ReturnsByStage:
    """Return the complete trials' median return at each stage, or nothing if there are too few."""
    complete = _complete_trials(study)
    if len(complete) < _MIN_COMPLETE_TRIALS_TO_PRUNE:
        return {}
    returns = defaultdict(list)
    for trial in complete:
        for stage, mean_return in trial.intermediate_values.items():
            returns[stage].append(mean_return)
    return {stage: statistics.median(values) for stage, values in returns.items()}


def _write_table(path: Path, study: Any, ranges: dict[str, Range]) -> None:
    rows = [["trial", "state", "return", *ranges, "error"]]
    for trial in study.trials:
        values = [trial.params.get(name) for name in ranges]
        problem = trial.user_attrs.get("error") or trial.user_attrs.get("cause")
        rows.append([trial.number, trial.state.name.lower(), trial.value, *values, problem])
    write_csv(path, rows)


class _Pruned(Exception):
    """Raised inside a trial's run, to stop it early."""


def _train_trial(
    settings: layers.Layer,
    run_folder: Path,
    user_code: UserCode,
    medians: ReturnsByStage,
    worker_check: WorkerCheck,
) -> TrialResult:
    """Train or resume one trial. This is the job that a worker runs."""
    worker_check.warn_if_different()
    user_code.register_classes()  # This may be another process than the caller's.
    result = TrialResult()
    resume = (run_folder / CONFIG_FILE).exists()  # A cluster may stop a job and start it again.

    def prune_if_behind(metrics: MetricsRow, policy: Any) -> None:
        """Note each stage's first return. Stop if even the best so far is below the median."""
        # Only the updates with a point of the evaluation curve have "curve/step".
        if metrics.get("curve/step", 0) < warm_up_steps:
            return
        stage = int(_STAGES_PER_DOUBLING * math.log2(metrics["step"]))
        if stage in result.returns:
            return
        result.returns[stage] = metrics["curve/mean_return"]
        if max(result.returns.values()) < medians.get(stage, -math.inf):
            raise _Pruned

    try:
        config = resolve_with_defaults(settings)
        first_cycle_steps = algorithms.find(config.train.algo).first_annealing_steps(config)
        warm_up_steps = _WARM_UP_FRACTION * first_cycle_steps
        user_code = copy_for_run(user_code)
        if resume:  # Rebuild `result.returns` from what the earlier start has logged.
            for metrics in read_metrics(run_folder):
                prune_if_behind(metrics, policy=None)
        user_code = replace(user_code, callbacks=[*user_code.callbacks, prune_if_behind])
        start_run(settings, run_folder, user_code, resume)
        result.score = read_metrics(run_folder)[-1].get("eval/mean_return")
        if result.score is None:
            result.error = "its last evaluation failed"
    except _Pruned:
        pass
    except (OSError, SharedWeightsError):
        raise  # The settings are not to blame, so the trial is lost.
    except Exception as error:
        result.error = describe_failure(error)
    return result
