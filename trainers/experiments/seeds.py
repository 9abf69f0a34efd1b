"""`train_seeds`, which trains one run for each of several seeds, in parallel.

The runs go into the folders `seed-0`, `seed-1` and so on. A `Layer` is a dict of settings that have
not been validated yet, by section and key. *User code* is what the user passes as Python objects,
such as a network or a reward function. Each run's *record* has a *fingerprint* of that code, which
lists the values that it refers to, under its *role*, the name of the argument that gave it.

The setting `init` names a run whose weights a new run starts from.
"""

import functools
import itertools
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torchgrid.errors import InputError, warn_no_effect
from torchgrid.trainers.config import algorithms, ini, layers
from torchgrid.trainers.config.effects import VIDEO_KEYS, split_key_names
from torchgrid.trainers.config.layers import Layer
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.experiments.agent_scores import read_agent_returns
from torchgrid.trainers.experiments.jobs import Failure, Job, notify, stopped_with_advice
from torchgrid.trainers.experiments.reports.results import read_record
from torchgrid.trainers.experiments.user_code_checks import (
    WorkerCheck,
    copy_for_run,
    require_fresh_weights,
)
from torchgrid.trainers.experiments.workers import Workers
from torchgrid.trainers.run import checkpoint, folder, record
from torchgrid.trainers.run import resume as resume_settings
from torchgrid.trainers.run.training import parse_train_arguments, require_bonus_classes, start_run
from torchgrid.trainers.run.user_code import UserCode
from torchgrid.trainers.run_files import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    Sources,
    get_series_id,
    is_file_role,
    read_metrics,
)
from torchgrid.validation import check_int

SEED_KEY = ("train", "seed")
_MAX_NUM_SEEDS = 10_000
_MAX_SEED = 2**62 - 1
_SEED_RANGE = re.compile(r"\s*(?P<first>\d{1,19})\s*(?:[-–]\s*(?P<last>\d{1,19})\s*)?")


class _NewSeedSettings(NamedTuple):
    """How to start the seeds that have no folder yet.

    Attributes:
        settings: Their settings.
        must_match: An earlier seed's run, whose code and data files they must also have, or None.
    """

    settings: Layer
    must_match: Path | None


def train_seeds(
    env_id: str | Sequence[str] | None,
    seeds: str | Iterable[int],
    out: str | os.PathLike[str] | None = None,
    *,
    jobs: int | None = None,
    resume: bool = False,
    executor: Executor | None = None,
    **options: Any,
) -> Path:
    """Train one run for each seed, into `out/seed-N`.

    A seed that fails does not stop the others. A seed whose worker process is killed resumes from
    its checkpoint, and fails if it is killed again.

    Recording videos can take longer than training, so only the first seed records any, unless you
    set a key about videos, such as `eval.videos`.

    Args:
        env_id: The task's id, or a list of ids, as in `train`.
        seeds: Numbers, or text such as "0-4" or "0,3,7".
        out: The folder for the runs. None makes a new one in `runs/`.
        jobs: How many runs train at once. None is one for each core, or 64 in all with an executor.
        resume: Do only what is left of an earlier call. Seeds that this call adds get the settings
            of the earlier ones.
        executor: Where the runs train, such as a process pool, or a Slurm executor of the library
            submitit. Its machines must share this machine's disk. None means this machine's cores.
        options: Further arguments for `train`. Each run gets its own copy of them. If `init` is a
            folder of seeds, each run starts from the run in it that has the same seed. So that each
            seed initialises its own weights, `network` must be a class or a function that makes a
            new network, and a `loss` or `reward` with trainable weights must be a class.

    Returns:
        The folder.

    Raises:
        InputError: A setting can't be used, or some seeds failed. A failure is raised only after
            the other seeds have ended.
    """
    seed_list = _parse_seeds(seeds)
    workers = Workers(jobs, executor)
    if "WORLD_SIZE" in os.environ:
        raise InputError("--seeds starts its own processes: leave out torchrun")
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the runs to continue")
    settings, user_code = parse_train_arguments(env_id, **options)
    single_seed = settings.pop(SEED_KEY, None)
    if single_seed is not None and single_seed.origin.startswith("--"):  # a flag, not a file
        warn_no_effect(single_seed.origin, "the seeds are listed")
    if out:
        root = Path(out).expanduser()
    else:
        root = folder.make_default_folder(resolve_with_defaults(settings))
    try:
        run_seeds(settings, seed_list, root, user_code, workers, resume=resume)
    except KeyboardInterrupt as interrupt:
        advice = f"stopped and saved: continue with the same command, and --out {root} --resume"
        raise stopped_with_advice(interrupt, advice) from None
    return root


def run_seeds(
    settings: Layer,
    seeds: Sequence[int],
    root: Path,
    user_code: UserCode,
    workers: Workers,
    *,
    resume: bool,
) -> None:
    """Do the work of `train_seeds`, given its parsed arguments. `settings` must have no seed."""
    run_folders = {seed: root / f"seed-{seed}" for seed in seeds}
    started_seeds = {seed for seed in seeds if (run_folders[seed] / CONFIG_FILE).exists()}
    if started_seeds and not resume:
        raise InputError(
            f"{root} already holds seed {min(started_seeds)}: choose another --out, or go on with "
            "--resume"
        )
    earlier_runs = []  # These include the seeds that this call does not list.
    if resume:
        earlier_runs = [path.parent for path in sorted(root.glob(f"seed-*/{CONFIG_FILE}"))]
    user_code = replace(user_code, series=_choose_series_id(earlier_runs, user_code))

    new_seeds = set(seeds) - started_seeds
    for_new_seeds = _NewSeedSettings(settings, must_match=None)
    if new_seeds:
        if earlier_runs:
            for_new_seeds = _settings_of_earlier_runs(earlier_runs, settings)
        new_config = resolve_with_defaults(for_new_seeds.settings)
        require_bonus_classes(new_config, user_code)
        require_fresh_weights(user_code, new_config)
        for seed in new_seeds:  # Raise now if `init` has no run for this seed.
            folder.select_init_for_seed(for_new_seeds.settings, seed)

    # This warns if a variable that the user code reads has another value in a worker process.
    worker_check = WorkerCheck(user_code)
    sets_videos = bool(settings.keys() & {("eval", "videos"), *split_key_names(VIDEO_KEYS)})

    def make_jobs() -> Iterator[Job]:
        for seed in seeds:
            is_first = seed == seeds[0]
            overrides: dict[str, Any] = {"train.seed": seed}
            if seed in new_seeds and not is_first and not sets_videos:
                overrides["eval.videos"] = 0
            if ("log", "progress") not in settings:
                overrides["log.progress"] = False
            run_settings = for_new_seeds.settings if seed in new_seeds else settings
            # Settings that are marked as coming from a stored config cause no warnings. Marking
            # them keeps the later seeds from repeating the first seed's warnings.
            if not is_first:
                run_settings = layers.mark_as_stored(run_settings)
            yield functools.partial(
                _train_seed,
                run_settings | layers.mark_as_stored(layers.read_flags(overrides)),
                run_folders[seed],
                user_code,
                for_new_seeds.must_match,
                worker_check,
                announce=is_first,
            )

    causes: dict[int, str] = {}  # by the job's index

    def note_failure(index: int, outcome: Any) -> None:
        if isinstance(outcome, Failure):
            causes[index] = outcome.cause

    workers.run(make_jobs(), len(seeds), note_failure)
    if causes:
        lines = [f"seed {seeds[index]}: {causes[index]}" for index in sorted(causes)]
        raise InputError("\n".join([f"{len(causes)} of {len(seeds)} seeds failed", *lines]))


def _train_seed(
    settings: Layer,
    run_folder: Path,
    user_code: UserCode,
    must_match: Path | None,
    worker_check: WorkerCheck,
    announce: bool,
) -> None:
    """Train or resume one seed. This is the job that a worker runs."""
    worker_check.warn_if_different()
    # Whether to resume is decided in the job, because a cluster may stop it and start it again.
    resume = (run_folder / CONFIG_FILE).exists()
    if resume:
        must_match = None
    start_run(settings, run_folder, copy_for_run(user_code), resume, must_match, announce=announce)

    metrics = read_metrics(run_folder)
    message = f"{run_folder} is finished"
    final_metrics = metrics[-1] if metrics else {}
    if read_agent_returns(final_metrics):  # In a multi-agent game, the return is the usual score.
        message += f", mean return {final_metrics['eval/mean_return']:.3f}"
    elif "eval/success_rate" in final_metrics:
        message += f", success {final_metrics['eval/success_rate']:.1%}"
    notify(message)


def _choose_series_id(earlier_runs: list[Path], user_code: UserCode) -> str:
    """Return the *series id* for this call's runs. A report takes runs with one id to share code.

    It is the id of the earlier runs if they had the same user code, and otherwise a new id. A
    record from an earlier release has no fingerprint to compare. The code is then taken to be the
    same, since the user has chosen to resume in this folder.
    """
    if not earlier_runs:
        return record.new_series_id()
    first_run = earlier_runs[0]
    stored = read_record(first_run, notes=[])
    stored_code = {  # The record's "sources" are its data files and its user code.
        role: source for role, source in stored["sources"].items() if not is_file_role(role)
    }
    has_fingerprints = all("values" in source for source in stored_code.values())
    if stored["version"] < 2 or not has_fingerprints:
        return get_series_id(stored_code)
    config = layers.resolve(ini.read_file(first_run / CONFIG_FILE))
    current_code = record.fingerprint_user_code(user_code, config, first_run)
    if stored_code and _fingerprints(stored_code) == _fingerprints(current_code):
        return get_series_id(stored_code)
    return record.new_series_id()


def _fingerprints(code: Sources) -> dict[str, Any]:
    return {role: (source["values"], source["arrays"]) for role, source in code.items()}


def _settings_of_earlier_runs(earlier_runs: list[Path], settings: Layer) -> _NewSeedSettings:
    """Give new seeds the settings of the earlier runs, with the changes that a resume allows."""
    config_files = {run: ini.read_file(run / CONFIG_FILE) for run in earlier_runs}
    configs = {run: layers.resolve(layer) for run, layer in config_files.items()}
    algorithms.find(configs[earlier_runs[0]].train.algo)  # Raise if the algorithm is missing.

    # The user may have resumed one run with more steps, so copy one with the commonest number.
    usual_length = statistics.mode(config.train.total_steps for config in configs.values())
    template = next(run for run in earlier_runs if configs[run].train.total_steps == usual_length)
    if (template / CHECKPOINT_FILE).exists():
        saved = checkpoint.load(template)
        stored_config = checkpoint.read_config(saved)
        steps_done = saved["progress"]["steps"]
        must_match = template
    else:
        stored_config = configs[template]
        steps_done = 0
        must_match = None

    for_template = folder.select_init_for_seed(settings, stored_config.train.seed)
    merged, _ = resume_settings.merge_resumed_config(
        stored_config, config_files[template], for_template, steps_done
    )
    new_settings = layers.from_config(merged)
    if folder.INIT_KEY in settings:
        new_settings[folder.INIT_KEY] = settings[folder.INIT_KEY]
    elif all(map(_starts_from_same_seed, configs.values())):
        init = Path(str(stored_config.train.init))
        # Seed 0 has `init = a/seed-0` whether the user gave `--init a` or `--init a/seed-0`.
        if len(earlier_runs) == 1:
            raise InputError(
                f"give --init again: {init.parent} starts each new seed from the run of that seed, "
                f"and {init} starts all from that run"
            )
        new_settings[folder.INIT_KEY] = layers.Setting(str(init.parent), layers.STORED)
    return _NewSeedSettings(new_settings, must_match)


def _starts_from_same_seed(config: Config) -> bool:
    """Return whether a run took its initial weights from another experiment's run of its seed."""
    return Path(config.train.init or "").name == f"seed-{config.train.seed}"


def _parse_seeds(seeds: str | Iterable[int]) -> list[int]:
    """Check the seeds, and return them in the given order, without duplicates."""
    if isinstance(seeds, str):
        seeds = itertools.chain.from_iterable(_parse_seed_ranges(seeds))
    # Take only one more than is allowed, since a range may be enormous.
    listed = list(itertools.islice(seeds, _MAX_NUM_SEEDS + 1))
    check_int("the number of seeds", len(listed), 1, _MAX_NUM_SEEDS)
    return list(dict.fromkeys(check_int("a seed", seed, 0, _MAX_SEED) for seed in listed))


def _parse_seed_ranges(text: str) -> list[range]:
    ranges = []
    for part in text.split(","):
        match = _SEED_RANGE.fullmatch(part)
        seeds = range(0)
        if match is not None:
            seeds = range(int(match["first"]), int(match["last"] or match["first"]) + 1)
        if not seeds:
            raise InputError(f"seeds must be like 0-4 or 0,3,7, not {text!r}")
        ranges.append(seeds)
    return ranges
