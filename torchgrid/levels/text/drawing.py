"""What both text formats share: a map as it was typed, and the check that walls enclose it."""

from typing import NamedTuple

from torchgrid.errors import InputError
from torchgrid.game.board import MAX_SIDE


class Drawing(NamedTuple):
    """One level's rows of symbols, and where they stood."""

    source: str
    number: int
    """Its place in the file, from 1."""
    rows: list[str]
    lines: list[int]
    indent: int = 0
    settings: tuple[tuple[str, str, int], ...] = ()
    """Each `name = value` below the map, with its line."""

    def error(self, message: str, row: int = 0, col: int = 0) -> InputError:
        place = f"line {self.lines[row]}, column {self.indent + col + 1}"
        return InputError(f"{self.source}, level {self.number}, {place}: {message}")

    def find(self, symbols: str) -> list[tuple[int, int]]:
        return [
            (r, c) for r, row in enumerate(self.rows) for c, s in enumerate(row) if s in symbols
        ]

    def check_size(self) -> None:
        if len(self.rows) > MAX_SIDE or max(map(len, self.rows)) > MAX_SIDE:
            raise self.error(f"a board is at most {MAX_SIDE} cells high and wide")

    def gap(self, start: tuple[int, int], walls: str = "#") -> tuple[int, int] | None:
        """A cell on the map's edge that can be reached from `start` without crossing a wall."""
        rows, seen, frontier = self.rows, {start}, [start]
        for row, col in frontier:
            for near in ((row - 1, col), (row + 1, col), (row, col - 1), (row, col + 1)):
                if not (0 <= near[0] < len(rows) and 0 <= near[1] < len(rows[near[0]])):
                    return row, col
                if near not in seen and rows[near[0]][near[1]] not in walls:
                    seen.add(near)
                    frontier.append(near)
        return None
