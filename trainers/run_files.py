"""The names and contents of the files in a run's folder, and reading its metrics.

This module imports no torch, so that reports and plots start quickly.

`metrics.jsonl` has one line of JSON, a *metrics row*, for each update. `record.json` has a *source*
for each data file and each piece of user code that decided the run, so that a resume can notice a
change and a report can tell which runs are comparable. *User code* is what the user gave to
`train`, such as a network or a reward function.
"""

import json
import os
import re
from collections import deque
from pathlib import Path
from typing import Any, NotRequired, TypedDict

CHECKPOINT_FILE = "checkpoint.pt"
CONFIG_FILE = "config.ini"
CURVE_FILE = "curve.png"
KEPT_FOLDER = "checkpoints"  # It holds the earlier checkpoints that a run keeps.
METRICS_FILE = "metrics.jsonl"
RECORD_FILE = "record.json"
VIDEO_FOLDER = "videos"

RECORD_VERSION = 2  # The version of the format of `record.json`.

SCORE_NAMES = ("mean_return", "success_rate")

MetricsRow = dict[str, Any]
"""One update's numbers, by name. It always has `step`, the environment steps taken so far."""

OLDER_SERIES = "older "
"""The prefix of a series id (see `Source.series`) that was made up for a record that had none."""


class Source(TypedDict):
    """The record of one data file, or of one piece of user code.

    A file has only a name and a digest. The source of code also has the other keys, unless it comes
    from a record of version 1. `values` and the keys below it are its *fingerprint*, which lists
    the functions, attributes and variables that the code reaches. Each goes by its *path*, such as
    `config.weight`.
    """

    name: str
    digest: str
    series: NotRequired[str]
    """The *series id*, shared by the runs of one `train_seeds` call or hyperparameter `sweep`."""
    values: NotRequired[dict[str, str]]
    """By path, a short text for each value as it was when the run began, apart from `arrays`."""
    arrays: NotRequired[dict[str, str]]
    """The same for tensors, arrays and random generators. A resume does not check these for edits,
    since it restores them from the checkpoint."""
    per_run: NotRequired[dict[str, str]]
    """The paths whose value is the run's own seed or folder, each with a phrase that says which."""
    unknown: NotRequired[list[str]]
    """A sentence for each value that could not be read."""
    changed: NotRequired[list[str]]
    """The paths whose value the run itself changed, such as a counter's."""


Sources = dict[str, Source]
"""A run's sources, by *role*. The role of a file is its config key, such as `env.levels`. The role
of code is the argument of `train` that gave it, such as `reward`, or for a user's game the word
`game` and the game's id, as in `game MyMaze-v0`.
"""


def is_file_role(role: str) -> bool:
    """Return whether a key of `Sources` stands for a data file."""
    return "." in role and not is_game_role(role)


def is_game_role(role: str) -> bool:
    """Return whether a key of `Sources` stands for a user's game."""
    return role.startswith("game ")


def get_series_id(sources: Sources) -> str:
    """Return the id that a run shares with the others of its `train_seeds` or `sweep` call.

    If the record has no such id, one is made from the digests of the run's code.
    """
    code = {role: source for role, source in sources.items() if not is_file_role(role)}
    for source in code.values():
        if "series" in source:
            return source["series"]
    return OLDER_SERIES + " ".join(code[role]["digest"] for role in sorted(code))


def kept_checkpoint_path(folder: Path, step: int) -> Path:
    """Return the path of the checkpoint that the run in a folder keeps for a step."""
    return folder / KEPT_FOLDER / f"step-{step}.pt"


def kept_steps(folder: str | os.PathLike[str]) -> list[int]:
    """Return the steps of the earlier checkpoints that a run has kept, in ascending order.

    A run keeps some if `[train] keep_checkpoints` is set. Its final checkpoint is not among them.

    Args:
        folder: The run's folder.

    Returns:
        The steps, any of which `load_policy`, `evaluate` and `export` take as `step`.
    """
    paths = Path(folder, KEPT_FOLDER).expanduser().glob("step-*.pt")
    matches = [re.fullmatch(r"step-([1-9][0-9]*)\.pt", path.name) for path in paths]
    return sorted(int(match[1]) for match in matches if match)


def find_run_folder(run: str | os.PathLike[str]) -> Path:
    """Return a run's folder, given that folder or one of the checkpoint files in it."""
    path = Path(run).expanduser()
    if not path.is_file():
        return path
    folder = path.parent
    if folder.absolute().name == KEPT_FOLDER and (folder / ".." / CHECKPOINT_FILE).exists():
        return folder.absolute().parent
    return folder


def parse_metrics_line(line: bytes) -> MetricsRow | None:
    """Parse one line of the metrics file. Return None if it is cut off or damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if isinstance(row, dict) and "step" in row:
        return row
    return None


def read_metrics(folder: Path) -> list[MetricsRow]:
    """Read the metrics of the run in a folder, skipping any damaged lines."""
    lines = (folder / METRICS_FILE).read_bytes().splitlines()
    rows = [parse_metrics_line(line) for line in lines]
    return [row for row in rows if row is not None]


class RecentMeans:
    """Smooths the training scores over the latest updates.

    A single update's scores mislead: until the first episodes reach their time limit, only the
    successful ones have ended.

    Args:
        episodes: The means are over the latest updates, going back just far enough to cover this
            many ended episodes.
    """

    def __init__(self, episodes: int) -> None:
        self._min_episodes = episodes
        self._window: deque[MetricsRow] = deque()
        self._window_episodes = 0

    def add(self, row: MetricsRow) -> MetricsRow:
        """Add the next update's row, and return a copy of it with the window's mean scores.

        The copy has no scores while too few episodes have ended.
        """
        if row["episodes"] and all(name in row for name in SCORE_NAMES):
            self._window.append(row)
            self._window_episodes += row["episodes"]
        while self._is_full_without_oldest():
            self._window_episodes -= self._window.popleft()["episodes"]

        smoothed = {name: value for name, value in row.items() if name not in SCORE_NAMES}
        if self._window_episodes >= self._min_episodes:
            for name in SCORE_NAMES:
                total = sum(recent[name] * recent["episodes"] for recent in self._window)
                smoothed[name] = total / self._window_episodes
        return smoothed

    def _is_full_without_oldest(self) -> bool:
        if not self._window:
            return False
        return self._window_episodes - self._window[0]["episodes"] >= self._min_episodes
