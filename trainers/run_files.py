"""The files of a run, and reading its metrics. This imports no torch, so a report is quick."""

import json
from collections import deque
from pathlib import Path
from typing import Any

CONFIG, METRICS, CURVE, VIDEOS = "config.ini", "metrics.jsonl", "curve.png", "videos"
CHECKPOINT, RECORD = "checkpoint.pt", "record.json"
SCORES = ("mean_return", "success_rate")
Row = dict[str, Any]
Sources = dict[str, dict[str, str]]
"""The `name` and `digest` of each file and piece of code that decided a run. A file goes by its
key, such as `env.levels`, and code by the argument that gave it, such as `reward`.
"""


def parsed(line: bytes) -> Row | None:
    """Parse one line of the metrics file. Return None if it is cut off or damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None


def read_metrics(folder: Path) -> list[Row]:
    return [*filter(None, map(parsed, (folder / METRICS).read_bytes().splitlines()))]


class RecentMeans:
    """Means over the latest updates that together ended at least `episodes` episodes.

    One update's own means mislead: until the first time limit, only the successes have ended.
    """

    def __init__(self, episodes: int) -> None:
        self._wanted, self._held = episodes, 0
        self._rows: deque[dict[str, Any]] = deque()

    def add(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return `row` with the recent means in place of its own, or with none if too few have
        ended.
        """
        if row["episodes"] and row.keys() >= {*SCORES}:
            self._rows.append(row)
            self._held += row["episodes"]
        while self._rows and self._held - self._rows[0]["episodes"] >= self._wanted:
            self._held -= self._rows.popleft()["episodes"]
        rest = {key: value for key, value in row.items() if key not in SCORES}
        if self._held < self._wanted:
            return rest
        return rest | {
            k: sum(r[k] * r["episodes"] for r in self._rows) / self._held for k in SCORES
        }
