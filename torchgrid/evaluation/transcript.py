"""A JSONL record of a language model's answers, from which an evaluation can go on."""

import collections
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError
from torchgrid.files import writing

VERSION = 1
_HEADER = {"format": "torchgrid transcript", "version": VERSION}
_KEY = "task", "row", "level_id", "step", "prompt"
Line = dict[str, Any]


class Transcript:
    """Lines are only ever added, and are on the disk before the next answer is asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.read()

    def read(self) -> None:
        """Have every recorded answer ready to be used once more."""
        self._answers = collections.defaultdict[tuple, list[str]](list)
        self._rewards = collections.Counter[tuple]()
        data = self.path.read_bytes() if self.path.exists() else b""
        *lines, last = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        written = [(number, text) for number, text in enumerate(lines, 1) if text.strip()]
        header = json.dumps(_HEADER).encode()
        if written:
            self._check(self._parsed(*written[0]))
        elif not header.startswith(last.strip()):
            self._check({})
        for number, text in written[1:]:
            self._note(self._parsed(number, text), number)
        if last.strip():
            self._end_last_line(last, len(data), len(lines) + 1, bool(written))
        if not written:
            self.add([_HEADER])

    def recorded(self, line: Line) -> str | None:
        answers = self._answers.get(_key(line))
        return answers.pop(0) if answers else None

    def add_rewards(self, lines: Iterable[Line]) -> None:
        """Add those that an earlier call has not."""
        new = []
        for line in lines:
            self._rewards[key := _key(line)] -= 1
            new += [line] * (self._rewards[key] < 0)
        self.add(new)

    def add(self, lines: list[Line]) -> None:
        if lines:
            self._append("".join(json.dumps(line) + "\n" for line in lines).encode())

    def _append(self, data: bytes) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _end_last_line(self, last: bytes, size: int, number: int, has_header: bool) -> None:
        """An editor may have left out its line end, or a kill may have cut it short."""
        if has_header and isinstance(line := _loaded(last), dict):
            self._note(line, number)
            self._append(b"\n")
        else:
            os.truncate(self.path, size - len(last))

    def _parsed(self, number: int, text: bytes) -> Line:
        if not isinstance(line := _loaded(text), dict):
            raise InputError(
                f"line {number} of {self.path} is not a transcript's: mend or remove it"
            )
        return line

    def _check(self, header: Line) -> None:
        if header.get("format") != _HEADER["format"]:
            raise InputError(f"{self.path} is not a torchgrid transcript: name another file")
        if header.get("version") != VERSION:
            raise InputError(f"{self.path} comes from a newer torchgrid: upgrade to go on from it")

    def _note(self, line: Line, number: int) -> None:
        if isinstance(line.get("answer"), str) and all(name in line for name in _KEY):
            self._answers[_key(line)].append(line["answer"])
        elif "reward" in line:
            self._rewards[_key(line)] += 1
        else:
            raise InputError(f"line {number} of {self.path} has no answer or reward: remove it")


def _key(line: Line) -> tuple:
    return tuple(str(line.get(name)) for name in _KEY)


def _loaded(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
