"""Many drawn levels in one array, before a game gives their symbols meaning."""

from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.levels.text.drawing import Drawing

MAX_CELLS = 2**31
"""Of all the levels together, each padded to the largest."""


class Sheet:
    """Collects drawings compactly: a million Boxoban levels must not be ten million strings."""

    def __init__(self) -> None:
        self.meanings = ["empty"]
        self.symbols = ["."]
        """For each meaning, the first symbol that stood for it."""
        self._sources: list[str] = []
        self._notes: list[list[Any]] = []
        self._ragged: list[int] = []  # the notes of maps whose rows differ in length
        self._cells = bytearray()
        self._facts = array("i")  # for each level: height, width, source, number, line, note
        self._largest = (0, 0)

    def __len__(self) -> int:
        return len(self._facts) // 6

    def add(self, drawings: Iterable[Drawing], legend: Mapping[str, str], sokoban: bool) -> None:
        codes: dict[int, int] = {}
        for symbol, meaning in legend.items():
            if meaning not in self.meanings:
                self.meanings.append(meaning)
                self.symbols.append("" if sokoban else symbol)
            codes[ord(symbol)] = self.meanings.index(meaning)
        if len(self.meanings) > 256:
            raise InputError("the legends define over 256 different symbols")

        for drawing in drawings:
            if drawing.number == 1:
                self._sources.append(drawing.source)
            height, width = len(drawing.rows), max(map(len, drawing.rows))
            self._largest = max(self._largest[0], height), max(self._largest[1], width)
            if (len(self) + 1) * self._largest[0] * self._largest[1] > MAX_CELLS:
                raise drawing.error(f"padded to one size, the levels have over {MAX_CELLS:,} cells")
            text = "".join([row.ljust(width) for row in drawing.rows])
            self._cells += text.translate(codes).encode("latin-1")
            note = -1
            if not sokoban:
                note = len(self._notes)
                self._notes.append([drawing.lines, drawing.indent, drawing.settings])
                if min(map(len, drawing.rows)) < width:
                    self._ragged.append(note)
            self._facts.extend(
                (height, width, len(self._sources) - 1, drawing.number, drawing.lines[0], note)
            )

    def finish(self) -> tuple[Fields, dict[str, Any]]:
        """The rows and the shared part of a `Levels`."""
        facts = np.frombuffer(self._facts, np.intc).reshape(-1, 6).astype(np.int64)
        cells = np.frombuffer(self._cells, np.uint8)
        if len(cells) == len(self) * self._largest[0] * self._largest[1]:
            boards = cells.reshape(len(self), *self._largest)
        else:
            boards, start = np.zeros((len(self), *self._largest), np.uint8), 0
            for board, (height, width) in zip(boards, facts[:, :2].tolist(), strict=True):
                board[:height, :width] = cells[start : start + height * width].reshape(
                    height, width
                )
                start += height * width
        margin = int(boards.any((0, 1)).argmax()) if (facts[:, 5] < 0).all() else 0
        facts[:, 1] -= margin  # a whole collection that is indented
        rows = {
            "drawn": torch.from_numpy(np.ascontiguousarray(boards[:, :, margin:])),
            "size": torch.from_numpy(facts[:, :2]),
            "origin": torch.from_numpy(facts[:, 2:]),
        }
        shared = {"meanings": self.meanings, "symbols": self.symbols, "ragged": self._ragged}
        return rows, shared | {"sources": self._sources, "notes": self._notes}


def drawing_at(rows: Fields, shared: dict[str, Any], index: int) -> Drawing:
    """A level's place in its file and its settings, for messages. Its rows hold meanings' codes."""
    (height, width), (source, number, line, note) = (
        rows[k][index].tolist() for k in ("size", "origin")
    )
    lines, indent, settings = shared["notes"][note] if note >= 0 else ([line] * height, 0, ())
    if "margin" in rows and rows["margin"][index]:  # a wall that nobody typed
        lines, indent = [lines[0], *lines, lines[-1]], indent - 1
    text = ["".join(map(chr, row)) for row in rows["drawn"][index, :height, :width].tolist()]
    return Drawing(shared["sources"][source], number, text, lines, indent, settings)
