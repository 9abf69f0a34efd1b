"""Finding the runs and transcripts that a page shows, and making the table of runs.

This imports no torch. A fault in one run never stops the page: a sentence about it is added to a
list `notes`, and whatever can still be read is shown.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torchgrid.errors import InputError
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.experiments.reports.groups import differing_settings
from torchgrid.trainers.experiments.reports.results import find_runs, read_setup
from torchgrid.trainers.experiments.reports.setups import Setup, describe_method, read_config
from torchgrid.trainers.experiments.sweeps.database import was_pruned
from torchgrid.trainers.page.contents import RunRow
from torchgrid.trainers.page.curves import make_curves
from torchgrid.trainers.page.packing import json_number
from torchgrid.trainers.run_files import (
    METRICS_FILE,
    MetricsRow,
    find_run_folder,
    parse_metrics_line,
)

# What reading a file with the wrong contents can raise. `InputError` is a `ValueError`.
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError)
_DEFAULT_WINDOW_EPISODES = 256
_KEYS_WITH_OWN_COLUMN = ("train.recipe", "mixture")  # They are the columns "recipe" and "task".


@dataclass
class Run:
    """A run that the user has named.

    Attributes:
        folder: Its folder.
        name: What the page calls it.
        is_whole: Whether the user named its folder, or a folder above it.
        checkpoint_files: Those of its checkpoint files that the user named.
        has_damaged_checkpoint: Whether a checkpoint exists that could not be loaded.
    """

    folder: Path
    name: str = ""
    is_whole: bool = False
    checkpoint_files: list[Path] = field(default_factory=list)
    has_damaged_checkpoint: bool = False


@dataclass
class Inputs:
    """All that the user has named.

    Attributes:
        runs: The runs, each once.
        transcripts: The transcripts, by what the page calls them.
        title: The name of the only one, or else of the folder that holds them all.
    """

    runs: list[Run]
    transcripts: dict[str, Path]
    title: str


def find_inputs(paths: Iterable[Path], notes: list[str]) -> Inputs:
    """Search folders for runs, as a report does. A file is a checkpoint or a transcript.

    Raises:
        InputError: There is no path, or one of them holds nothing to show.
    """
    runs: dict[Path, Run] = {}  # by real path
    transcripts: dict[Path, Path] = {}
    for path in paths:
        if path.is_file() and path.suffix == ".pt":
            folder = find_run_folder(path)
            runs.setdefault(folder.resolve(), Run(folder)).checkpoint_files.append(path)
        elif path.is_file():
            transcripts.setdefault(path.resolve(), path)
        else:
            folders = list(find_runs(path, notes))
            if not folders:
                raise InputError(
                    f"there is no run in {path}: name folders that `train` wrote, or a transcript"
                )
            for folder in folders:
                runs.setdefault(folder.resolve(), Run(folder)).is_whole = True

    found = [run.folder for run in runs.values()] + list(transcripts.values())
    if not found:
        raise InputError("name at least one run or transcript to view")
    title, names = _shorten_paths(found)
    for run, name in zip(runs.values(), names, strict=False):
        run.name = name
    transcripts_by_name = dict(zip(names[len(runs) :], transcripts.values(), strict=True))
    return Inputs(list(runs.values()), transcripts_by_name, title)


def make_table(runs: list[Run], notes: list[str]) -> list[RunRow]:
    """Return the row of each run."""
    rows = []
    readable: list[tuple[RunRow, Setup]] = []
    for run in runs:
        row = _make_empty_row(run.name)
        rows.append(row)
        config = None
        try:
            setup = read_setup(run.folder, notes)
            config = read_config(run.folder)
        except _READ_ERRORS as error:
            notes.append(f"{run.name} is damaged, so its settings are not known: {error}")
        else:
            method = describe_method(setup)
            row["task"] = config.env.id
            row["seed"] = str(setup.seed)
            row["recipe"] = method.recipe
            row["bonuses"] = method.bonuses
            row["priors"] = method.priors
            readable.append((row, setup))
        try:
            _add_metrics(row, run, config, notes)
        except _READ_ERRORS as error:
            row["status"] = "damaged"
            notes.append(f"{run.name} has no curves, as its {METRICS_FILE} can't be read: {error}")

    for row, setup in readable:
        if not setup.has_success:
            row["success_rate"] = None

    all_settings = differing_settings([setup for _, setup in readable]) if readable else []
    differing_keys = _find_differing_keys(all_settings)
    for (row, _), settings in zip(readable, all_settings, strict=True):
        for key, value in settings.items():
            if key in differing_keys and key not in _KEYS_WITH_OWN_COLUMN:
                row["settings"][key] = value
    group_numbers: dict[object, int] = {}
    for row in rows:
        group = (row["task"], row["recipe"], frozenset(row["settings"].items()))
        row["group"] = group_numbers.setdefault(group, len(group_numbers))
    return rows


def _find_differing_keys(all_settings: list[dict[str, str]]) -> set[str]:
    """Leave out any override of a recipe that all runs share, which a report's labels do list."""
    keys = {key for settings in all_settings for key in settings}
    return {key for key in keys if len({settings.get(key) for settings in all_settings}) > 1}


def _shorten_paths(paths: list[Path]) -> tuple[str, list[str]]:
    """Return a title, and each path without the folders that all of them share."""
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]
    if len(paths) == 1:
        return absolute_paths[0].name, [absolute_paths[0].name]
    if len({path.anchor for path in absolute_paths}) > 1:  # They are on several Windows drives.
        return "runs", [str(path) for path in absolute_paths]
    shared = Path(os.path.commonpath([path.parent for path in absolute_paths]))
    return shared.name, [path.relative_to(shared).as_posix() for path in absolute_paths]


def _make_empty_row(name: str) -> RunRow:
    return RunRow(
        name=name,
        status="damaged",
        task=None,
        recipe=None,
        bonuses=None,
        priors=None,
        seed=None,
        settings={},
        group=0,
        steps=None,
        success_rate=None,
        mean_return=None,
        scored_on=None,
        curves={},
    )


def _add_metrics(row: RunRow, run: Run, config: Config | None, notes: list[str]) -> None:
    """Fill in a run's curves, scores and status."""
    path = run.folder / METRICS_FILE
    lines = path.read_bytes().splitlines() if path.exists() else []
    metrics = [parsed for parsed in map(parse_metrics_line, lines) if parsed is not None]
    if len(metrics) < len(lines):
        lost = f"{len(lines) - len(metrics):,} of the {len(lines):,} lines of {METRICS_FILE}"
        notes.append(f"{run.name}: {lost} are cut off or damaged, and are left out")
    window_episodes = _DEFAULT_WINDOW_EPISODES if config is None else config.env.num_envs
    row["curves"] = make_curves(metrics, window_episodes)
    last_metrics = metrics[-1] if metrics else {"step": 0}
    steps = int(last_metrics["step"])
    row["steps"] = steps
    _add_scores(row, metrics)

    if config is None:
        return
    if was_pruned(run.folder):
        row["status"] = "pruned"  # Its sweep has stopped it early, for its low scores.
    elif last_metrics.get("finished") or steps >= config.train.total_steps:
        row["status"] = "finished"
    else:
        row["status"] = "unfinished"
        notes.append(f"{run.name} is unfinished: it crashed or is still running, at step {steps:,}")


def _add_scores(row: RunRow, metrics: list[MetricsRow]) -> None:
    """Fill in the latest scores of an evaluation or its curve, or else those of training."""
    for logged in reversed(metrics):
        if "eval/mean_return" in logged:
            prefix = "eval"
            scored_on = f"{logged['eval/episodes']:,} evaluation episodes"
        elif "curve/mean_return" in logged:
            prefix = "curve"
            scored_on = "the evaluation curve"
        else:
            continue
        if logged["step"] != row["steps"]:
            scored_on += f", at step {logged['step']:,}"
        row["scored_on"] = scored_on
        row["mean_return"] = json_number(logged[f"{prefix}/mean_return"])
        row["success_rate"] = json_number(logged[f"{prefix}/success_rate"])
        return

    if "mean_return" in row["curves"]:
        row["scored_on"] = "the latest training episodes"
        row["mean_return"] = row["curves"]["mean_return"]["values"][-1]
        row["success_rate"] = row["curves"]["success_rate"]["values"][-1]
