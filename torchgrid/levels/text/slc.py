"""Sokoban collections in XML (.slc): a `<Level>` for each board, with an `<L>` for each row."""

import re
from collections.abc import Iterable, Iterator
from xml.parsers import expat

from torchgrid.errors import InputError
from torchgrid.levels.text import xsb
from torchgrid.levels.text.drawing import Drawing

START = re.compile(r"\s*<(\?xml|!--|!DOCTYPE|SokobanLevels|LevelCollection|Level\b)", re.IGNORECASE)


def read(lines: Iterable[str], source: str) -> Iterator[Drawing]:
    """Each level in the usual symbols. One that is not valid is an error, never skipped."""
    parser, reader, number = expat.ParserCreate(), _Reader(source), 0
    parser.StartElementHandler = reader.start
    parser.EndElementHandler = reader.end
    parser.CharacterDataHandler = reader.text
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reader.refuse_entity
    started, skipped = False, 0
    try:
        for reader.line, line in enumerate(lines, 1):
            if not started:  # XML allows nothing before its declaration
                line = line.lstrip()
                started, skipped = bool(line), skipped + (not line)
            parser.Parse(line)
            while reader.finished:
                number += 1
                level = xsb.level_of(reader.finished.pop(0), source, number)
                if isinstance(level, InputError):
                    raise level
                yield level
        parser.Parse("", True)
    except expat.ExpatError as error:
        place = f"line {error.lineno + skipped}, column {error.offset + 1}"
        problem = expat.errors.messages[error.code]
        raise InputError(f"{source}, {place}: this is not whole XML ({problem})") from None


class _Reader:
    def __init__(self, source: str) -> None:
        self.line = 0
        self.finished: list[xsb.Block] = []
        self._source = source
        self._rows: xsb.Block | None = None
        self._row: list[str] | None = None

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if name.lower() == "level":
            self._rows = []
        elif name.lower() == "l":
            if self._rows is None:
                raise self._error("this row is outside any <Level>")
            self._row = []

    def text(self, text: str) -> None:
        if self._row is not None:
            self._row.append(text)

    def end(self, name: str) -> None:
        if name.lower() == "l" and self._rows is not None:
            if row := "".join(self._row or ()).rstrip().strip("\n"):
                self._rows.append((self.line, row))
            self._row = None
        elif name.lower() == "level":
            if not self._rows:
                raise self._error("this <Level> has no rows: put each in an <L>")
            self.finished.append(self._rows)
            self._rows = None

    def refuse_entity(self, name: str, *details: object) -> None:
        raise self._error(f"entities such as &{name}; are not expanded: write the text itself")

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._source}, line {self.line}: {message}")
