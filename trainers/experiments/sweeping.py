"""A search over settings with Optuna, and a check of its winner on fresh seeds."""

import contextlib
import json
import os
import signal
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError, Stopped, check_int, import_extra
from torchgrid.files import write_text
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.effects import warn_of_unused
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.recipe import planned
from torchgrid.trainers.experiments.ranges import Range, never_used, ranges_of
from torchgrid.trainers.experiments.reporting import report
from torchgrid.trainers.experiments.search import search
from torchgrid.trainers.experiments.seeds import run_seeds
from torchgrid.trainers.experiments.study import TRIALS, plain_errors
from torchgrid.trainers.experiments.workers import Workers
from torchgrid.trainers.run import checkpoint, folder, record
from torchgrid.trainers.run.own import Own
from torchgrid.trainers.run.training import arguments, new_config

_PLAN = "sweep.json"
_FRESH_SEEDS = 1_000_000  # past those of the trials
_QUIET = {"eval.videos": 0, "log.progress": False}


def sweep(
    env_id: str | None,
    config: str | os.PathLike[str],
    trials: int,
    out: str | os.PathLike[str] | None = None,
    *,
    confirm: int = 5,
    jobs: int | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    executor: Executor | None = None,
    **options: Any,
) -> Path:
    """Search the ranges under `[sweep]` for the highest final return on the evaluation levels.

    Each trial has a seed of its own, and stops early if its curve falls below the median. Calling
    it again with the same `out` does only what is left.

    Args:
        env_id: As in `train`.
        config: An .ini with a `[sweep]` section. Its other sections hold for every trial.
        trials: How many in all.
        out: The folder, which gets `best.ini` and `trials.csv`. None makes a new one in `runs/`.
        confirm: On how many fresh seeds to compare the winner with the settings before the search.
        jobs: How many runs at once. None is one on each core, or 8 with an executor, since a
            trial learns only from those that have ended.
        settings: As in `train`.
        resume: Changes nothing, as a sweep in `out` always goes on.
        executor: As in `train_seeds`. This process alone writes the sweep's database.
        options: They go to `train`, such as `algo`, `network` or `reward`. Each run gets a copy of
            its own. The trials' seeds count up from `seed`.

    Returns:
        The folder.

    Raises:
        InputError: A range can't be used or has no effect, `out` holds another sweep or a
            damaged one, or every trial failed.
    """
    import_extra("optuna", "sweep")
    check_int("trials", trials, 1, 100_000), check_int("confirm", confirm, 0, 1000)
    workers = Workers(jobs, executor, usual=8)
    whole = ini.read_file(config, with_sweep=True)
    lines = {key: whole.pop(key) for key in [*whole] if key[0] == ini.SWEEP}
    flags, own = arguments(env_id, settings=settings, **options)
    given = whole | flags
    given = folder.with_namesake(given, ini.resolve(given).train.seed)  # one start for all trials
    config_before = new_config(given)
    ranges = ranges_of(lines, given)
    warn_of_unused(given, config_before, never_used(ranges, given, own.network is not None))
    if not config_before.eval.episodes:
        raise InputError("a sweep scores its trials, so [eval] episodes must be at least 1")
    root = Path(out).expanduser() if out else folder.unused(config_before, "sweep")
    root.mkdir(parents=True, exist_ok=True)
    given = _with_its_recipe(root, given, ranges)
    base, seed = ini.unremarked(ini.read_flags(_QUIET) | given), config_before.train.seed

    with folder.locked(root / ".lock"), plain_errors(root), _saying_how_to_go_on(root):
        _require_same(root, given, ranges, own)
        best = search(root, base, ranges, own, trials, seed, workers)
        note = f"Trial {best.number} of a sweep. As the best of many, its return there is too high."
        winner = ini.unremarked(ini.read_flags(best.params))
        write_text(root / "best.ini", ini.to_text(new_config(given | winner), [note]))
        if confirm:
            fresh = range(seed + _FRESH_SEEDS, seed + _FRESH_SEEDS + confirm)
            groups = {f"trial-{best.number}": base | winner, "before": base}
            for name, layer in groups.items():
                layer = {key: value for key, value in layer.items() if key != ("train", "seed")}
                run_seeds(layer, fresh, root / "confirm" / name, own, True, workers)
            report([root / "confirm" / name for name in groups], root / "confirm")
    return root


@contextlib.contextmanager
def _saying_how_to_go_on(root: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        how = f"stopped: continue with the same command, and --out {root}"
        raise Stopped(how, getattr(stop, "signal_number", signal.SIGINT)) from None


def _plan(given: ini.Layer, ranges: dict[str, Range]) -> str:
    return json.dumps([ini.changes(planned(given)), ranges], indent=1, sort_keys=True)


def _with_its_recipe(root: Path, given: ini.Layer, ranges: dict[str, Range]) -> ini.Layer:
    """A sweep that began before the recipe had `late_steps` goes on without, as its trials did."""
    if not (root / _PLAN).exists() or planned(given).train.algo != "ppo":
        return given
    off = {"ppo.late_steps": None, "ppo.late_share": 1.0, "ppo.late_gamma": None}
    older = ini.unremarked(ini.read_flags(off)) | given
    return older if (root / _PLAN).read_bytes() == _plan(older, ranges).encode() else given


def _require_same(root: Path, given: ini.Layer, ranges: dict[str, Range], own: Own) -> None:
    plan = _plan(given, ranges)
    if not (root / _PLAN).exists():
        write_text(root / _PLAN, plan)
    elif (root / _PLAN).read_bytes() != plan.encode():
        raise InputError(f"{root} holds a sweep of other settings or ranges: choose another --out")
    config = new_config(given)
    earlier = checkpoint.load(config.train.init) if config.train.init else None
    files = record.of_files(config, LevelChoice(config), earlier)
    if first := next(root.glob(f"{TRIALS}/*/{checkpoint.NAME}"), None):
        saved, doing = checkpoint.load(first), "go on with this sweep"
        if ({*saved["own_parts"]}, saved["own_network"]) != (
            {*own.replaced()},
            own.network is not None,
        ):
            raise InputError(
                f"can't {doing} with other code than its trials had: choose another --out"
            )
        record.require_same(saved["sources"], files | record.of_code(own.by_role()), doing)
