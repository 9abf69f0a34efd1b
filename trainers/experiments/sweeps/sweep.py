"""`sweep`, which searches for the best settings, and then checks the winner on fresh seeds.

A *trial* is one training run, with settings that Optuna has chosen. A `Layer` is a dict of settings
that have not been validated yet. `[eval] levels` means the key `levels` in the config's section
`[eval]`. *User code* is the Python objects that the user passes, such as a network or a reward
function. A sweep's folder holds:

- `sweep.json`, the settings and the ranges that it began with;
- `study.db`, Optuna's database, and `trials/N/`, each trial's run;
- `trials.csv` and `best.ini`, the results;
- `confirm/`, the runs and the report that compare the winner with the settings before the search.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError
from torchgrid.files.atomic import write_text
from torchgrid.trainers.config import ini, layers
from torchgrid.trainers.config.effects import warn_of_unused
from torchgrid.trainers.config.layers import Layer
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.experiments.jobs import notify, stopped_with_advice
from torchgrid.trainers.experiments.reports.report import report
from torchgrid.trainers.experiments.seeds import SEED_KEY, run_seeds
from torchgrid.trainers.experiments.sweeps import sweep_file
from torchgrid.trainers.experiments.sweeps.database import (
    TRIALS_FOLDER,
    explaining_database_errors,
)
from torchgrid.trainers.experiments.sweeps.ranges import find_unused_keys, parse_ranges
from torchgrid.trainers.experiments.sweeps.trials import run_trials
from torchgrid.trainers.experiments.user_code_checks import require_fresh_weights
from torchgrid.trainers.experiments.workers import Workers
from torchgrid.trainers.run import checkpoint, folder, record
from torchgrid.trainers.run.training import (
    parse_train_arguments,
    plan_new_run,
    require_bonus_classes,
)
from torchgrid.trainers.run.user_code import UserCode
from torchgrid.trainers.run_files import CHECKPOINT_FILE
from torchgrid.validation import check_int, import_extra

_CONFIRMING_SEED_OFFSET = 1_000_000  # This is past the seed of every trial.
_QUIET_DEFAULTS = {"eval.videos": 0, "log.progress": False}


def sweep(
    env_id: str | None,
    config: str | os.PathLike[str],
    trials: int,
    out: str | os.PathLike[str] | None = None,
    *,
    confirm: int = 5,
    jobs: int | None = None,
    settings: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> Path:
    """Search the ranges in a config's `[sweep]` section for the highest final return.

    Each trial is a training run with a seed of its own. It is stopped early if its best evaluation
    return so far is below the completed trials' median after about as many steps. Every combination
    of the discrete values, which are the choices and the integers, is tried once before any is
    tried again. The sweep names those that are left untried.

    A config may hold some levels (starting states) out of training, with a test split or with
    `[eval] levels`. The trials are then scored on separate validation levels, and only the runs
    that confirm the winner are scored on the test levels.

    Calling it again with the same `out` runs only the trials that are left, with the settings that
    the sweep began with.

    Args:
        env_id: The task's id, as in `train`.
        config: An .ini file with a `[sweep]` section. Its other sections hold for every trial.
        trials: The total number of trials, including those of earlier calls.
        out: The sweep's folder, which gets `best.ini` and `trials.csv`. None makes a new one in
            `runs/`.
        confirm: On how many fresh seeds to compare the winner with the config that results from
            leaving out `[sweep]`. 0 skips that comparison.
        jobs: How many runs train at once. None is one for each core, or 8 in all with an executor.
            More is not always better, since the search learns only from trials that have ended.
        settings: Values that override the file's, such as `{"train.total_steps": 1e6}`.
        executor: Where the runs train, as in `train_seeds`. Only the calling process writes the
            sweep's database.
        options: Further arguments for `train`, such as `algo`, `bonus` or `recipe`, under the
            rules of `train_seeds`. The trials' seeds count up from `seed`.

    Returns:
        The folder.

    Raises:
        InputError: A range can't be used or has no effect, `out` holds another sweep or a
            damaged one, or every trial failed.
    """
    import_extra("optuna", extra="sweep")
    check_int("trials", trials, 1, 100_000)
    check_int("confirm", confirm, 0, 1000)
    workers = Workers(jobs, executor, default_with_executor=8)
    file_settings, range_lines = _read_config_file(config)
    fixed_settings, user_code = parse_train_arguments(
        env_id, settings=settings, file_layer=file_settings, **options
    )
    has_user_network = user_code.network is not None

    # The setting `init` names a run whose weights to start from. If it names a folder of runs, one
    # for each seed, all the trials start from that of the sweep's first seed.
    first_seed = layers.resolve(fixed_settings).train.seed
    fixed_settings = folder.select_init_for_seed(fixed_settings, first_seed)
    if out:
        fixed_settings = sweep_file.keep_original_defaults(Path(out).expanduser(), fixed_settings)

    base_config = plan_new_run(fixed_settings)  # This validates them, and fills in the defaults.
    require_bonus_classes(base_config, user_code)
    require_fresh_weights(user_code, base_config)
    ranges = parse_ranges(range_lines, fixed_settings)
    if user_code.bonuses and "train.bonuses" in ranges:
        raise InputError(
            "[sweep] train.bonuses can't be searched beside a bonus of your own: search a weight "
            "that can be 0, or compare two calls of train_seeds"
        )
    if "train.recipe" in ranges and ini.has_every_key(file_settings):
        raise InputError(
            f"[sweep] train.recipe would change nothing, as {config} sets every key that a recipe "
            "does: keep only the keys that you want to change in the file"
        )
    unused_keys = find_unused_keys(ranges, fixed_settings, has_user_network)
    warn_of_unused(fixed_settings, base_config, unused_keys)
    if not base_config.eval.episodes:
        raise InputError("a sweep scores its trials, so [eval] episodes must be at least 1")

    root = Path(out).expanduser() if out else folder.make_default_folder(base_config, "sweep")
    root.mkdir(parents=True, exist_ok=True)
    # Settings that are marked as coming from a stored config cause no warnings. The warnings were
    # given above, and each run would otherwise repeat them.
    run_settings = layers.mark_as_stored(layers.read_flags(_QUIET_DEFAULTS) | fixed_settings)
    seed = base_config.train.seed

    with (
        folder.lock_file(root / ".lock"),
        explaining_database_errors(root),
        _advising_on_stop(root),
    ):
        stored = sweep_file.create_or_check(root, fixed_settings, ranges)
        _require_same_code_and_files(root, base_config, user_code)
        # Each run records this id, and a report takes runs with one id to have the same user code.
        user_code = replace(user_code, series=record.new_series_id())
        trial_settings = run_settings
        if stored.uses_validation_levels:
            trial_settings = run_settings | _validation_settings(base_config)
        result = run_trials(root, trial_settings, ranges, user_code, trials, seed, workers)

        winner = layers.mark_as_stored(layers.read_flags(result.best_settings))
        best_config = plan_new_run(
            layers.with_own_network(fixed_settings | winner, has_user_network)
        )
        caution = (
            f"Trial {result.best_number} of a sweep. As the best of many, its return there is too "
            "high."
        )
        write_text(root / "best.ini", ini.to_text(best_config, [caution, *result.notes]))
        if confirm:
            groups = {f"trial-{result.best_number}": run_settings | winner, "before": run_settings}
            first_fresh_seed = seed + _CONFIRMING_SEED_OFFSET
            fresh_seeds = range(first_fresh_seed, first_fresh_seed + confirm)
            _compare_on_seeds(groups, fresh_seeds, root / "confirm", user_code, workers)
    for note in result.notes:
        notify(note)
    return root


def _read_config_file(path: str | os.PathLike[str]) -> tuple[Layer, Layer]:
    """Return a file's ordinary settings, and the lines of its `[sweep]` section."""
    settings: Layer = {}
    range_lines: Layer = {}
    for (section, key), setting in ini.read_file(path, with_sweep=True).items():
        if section == layers.SWEEP_SECTION:
            range_lines[section, key] = setting
        else:
            settings[section, key] = setting
    return settings, range_lines


@contextlib.contextmanager
def _advising_on_stop(root: Path) -> Iterator[None]:
    """If a signal stops the sweep, say how to continue it."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        advice = f"stopped: continue with the same command, and --out {root}"
        raise stopped_with_advice(interrupt, advice) from None


def _validation_settings(config: Config) -> Layer:
    """Return the settings that score the trials on other levels than the final score uses."""
    settings = LevelChoice(config).sweep_settings()
    if settings:
        notify(
            "the trials are scored on validation levels, and only the runs that confirm the winner "
            "on the evaluation levels"
        )
    return layers.mark_as_stored(layers.read_flags(settings))


def _compare_on_seeds(
    groups: dict[str, Layer], seeds: range, out: Path, user_code: UserCode, workers: Workers
) -> None:
    """Train each named group of settings on the same seeds, and write a report on them."""
    for name, settings in groups.items():
        without_seed = {key: setting for key, setting in settings.items() if key != SEED_KEY}
        run_seeds(without_seed, seeds, out / name, user_code, workers, resume=True)
    report([out / name for name in groups], out)


def _require_same_code_and_files(root: Path, config: Config, user_code: UserCode) -> None:
    """Refuse to continue a sweep with other user code or data files than its trials have had."""
    init_checkpoint = checkpoint.load(config.train.init) if config.train.init else None
    files = record.fingerprint_files(config, LevelChoice(config), init_checkpoint)
    checkpoint_path = next(root.glob(f"{TRIALS_FOLDER}/*/{CHECKPOINT_FILE}"), None)
    if checkpoint_path is None:
        return

    saved = checkpoint.load(checkpoint_path)
    action = "go on with this sweep"
    has_user_network = user_code.network is not None
    # "own_parts" names the components that the user replaced, such as "reward".
    replaces_same_parts = set(saved["own_parts"]) == set(user_code.replaced_part_names())
    if not replaces_same_parts or saved["own_network"] != has_user_network:
        raise InputError(
            f"can't {action} with other code than its trials had: choose another --out"
        )

    # A fingerprint describes code or a file. The checkpoint has the trial's under "sources".
    code = record.fingerprint_user_code(user_code, config, checkpoint_path.parent)
    # A run records the network's class, which is not known yet if a function makes the network.
    if (
        has_user_network
        and not isinstance(user_code.network, type)
        and "network" in saved["sources"]
    ):
        code["network"]["name"] = saved["sources"]["network"]["name"]
    record.require_same_sources(saved["sources"], files | code, action)
