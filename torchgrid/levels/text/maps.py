"""Maps drawn for any game: rows of symbols, a legend, and settings, as in docs/levels.md."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from torchgrid.errors import InputError
from torchgrid.levels.text.drawing import Drawing
from torchgrid.levels.text.prose import rows_among

FACINGS = {"right": (0, 1), "down": (1, 0), "left": (0, -1), "up": (-1, 0)}

LEGEND = {
    ".": "empty",
    "#": "wall",
    "A": "agent",
    ">": "agent right",
    "v": "agent down",
    "<": "agent left",
    "^": "agent up",
    **{str(n): f"agent {n}" for n in range(1, 10)},
    "G": "goal",
    "K": "key",
    "D": "locked door",
    "C": "closed door",
    "/": "open door",
    "L": "lava",
    "O": "ball",
    "B": "box",
    "T": "target",
    "X": "target1",
    "Y": "target2",
    "*": "gem",
    "F": "food",
}
_ALSO = {symbol.swapcase(): meaning for symbol, meaning in LEGEND.items()} | dict.fromkeys(
    " -_", "empty"
)

LEGEND_LINE = re.compile(r"([^\s#])(?:\s*=|:|\s+-)\s*([^\W\d].*)")
_SETTING = re.compile(r"(\w\w+)\s*[=:]\s*(.*)")
_NOTES = ("title", "author", "comment", "name")
_FILLERS = {"and", "on", "a", "an", "the", "facing", "with"}


class Meaning(NamedTuple):
    """What a symbol stands for."""

    words: frozenset[str]
    """The words that name what lies on the cell."""
    inside: frozenset[str] = frozenset()
    """Those that name what a box there holds."""
    agent: int | None = None
    facing: tuple[int, int] | None = None


def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower().replace("gray", "grey"))) - _FILLERS


def meaning_of(text: str) -> Meaning:
    outer, _, inner = text.lower().partition(" holding ")
    words = words_of(outer)
    if "agent" not in words:
        return Meaning(words, words_of(inner))
    facing = min(words & FACINGS.keys(), default=None)
    number = min((word for word in words if word.isascii() and word.isdigit()), default="1")
    rest = words - {"agent", facing, number} or frozenset({"empty"})
    return Meaning(rest, words_of(inner), int(number[:9]) - 1, FACINGS.get(facing or ""))


def read(lines: Iterable[str], source: str) -> tuple[list[Drawing], dict[str, str]]:
    """Each map, and the meaning of every symbol."""
    blocks, own = _blocks(lines, source)
    legend = LEGEND | own | {symbol: m for symbol, m in _ALSO.items() if symbol not in LEGEND | own}
    agents = "".join(s for s, text in legend.items() if meaning_of(text).agent is not None)

    drawings = [_dedented(block) for block in blocks]
    walls = _walls(legend)
    starts = [(drawing, spot) for drawing in drawings for spot in drawing.find(agents)]
    # A map with no outer wall is joined only if each row stands alone: its parts could be maps.
    spaced = len(starts) == 1 and len(blocks) > 1 and starts[0][0].gap(starts[0][1], walls)
    if spaced and (
        all(len(block.rows) == 1 for block in blocks)
        or not (whole := _dedented(_joined(blocks))).gap(whole.find(agents)[0], walls)
    ):
        drawings = [_dedented(_joined(blocks))]  # one map, with blank lines between its rows

    for drawing in drawings:
        drawing.check_size()
        for index, row in enumerate(drawing.rows):
            if unknown := [col for col, symbol in enumerate(row) if symbol not in legend]:
                symbol = row[unknown[0]]
                advice = f"define it in a line such as `{symbol} = red key`"
                advice = "use spaces or dots for empty cells" if symbol.isspace() else advice
                advice = "draw the agent as A, or as > < ^ v" if symbol == "@" else advice
                raise drawing.error(f"unknown symbol {symbol!r}: {advice}", index, unknown[0])
        if not drawing.find(agents):
            raise drawing.error(
                "this level has no agent: draw one as A, or as > < ^ v to face a way"
            )
    return drawings, legend


def _blocks(lines: Iterable[str], source: str) -> tuple[list[Drawing], dict[str, str]]:
    legend: dict[str, str] = {}
    kept: list[tuple[int, str]] = []
    for number, typed in enumerate(lines, 1):
        line = typed.partition(";")[0].rstrip()
        if entry := LEGEND_LINE.fullmatch(line.lstrip()):
            symbol, meaning = entry[1], " ".join(entry[2].lower().split())
            if legend.setdefault(symbol, meaning) != meaning:
                raise InputError(f"{source}, line {number}: {symbol!r} is already {legend[symbol]}")
        kept.append((number, "" if entry else line))

    texts = ["" if _SETTING.fullmatch(line.lstrip()) else line.lstrip() for _, line in kept]
    rows = rows_among(texts, {*LEGEND}, {*legend}, {*_walls(LEGEND | legend)})
    blocks: list[Drawing] = []
    for index, (number, line) in enumerate(kept):
        text = line.lstrip()
        if setting := _SETTING.fullmatch(text):
            name = setting[1].lower()
            if name in _NOTES or (not blocks and "=" not in text):
                continue
            if not blocks:
                raise InputError(
                    f"{source}, line {number}: put `{text}` below the map that it is for"
                )
            blocks[-1] = blocks[-1]._replace(
                settings=(*blocks[-1].settings, (name, setting[2], number))
            )
        elif "#" not in text and (("=" in text and "=" not in legend) or _lacks_equals_sign(text)):
            raise InputError(
                f"{source}, line {number}: a legend line is like `R = red key`, one to a line"
            )
        elif index in rows:
            if index - 1 not in rows:
                blocks.append(Drawing(source, len(blocks) + 1, [], []))
            blocks[-1].rows.append(line)
            blocks[-1].lines.append(number)
    return blocks, legend


def _walls(legend: dict[str, str]) -> str:
    return "".join(symbol for symbol, text in legend.items() if "wall" in words_of(text))


def _lacks_equals_sign(text: str) -> bool:
    """Whether a line is like `K red key`, which must not pass for a title."""
    symbol, *words = text.split() or [""]
    return (
        len(symbol) == 1
        and bool(words)
        and words[-1].lower() in words_of(" ".join(LEGEND.values())) - set("123456789")
    )


def _joined(blocks: list[Drawing]) -> Drawing:
    return blocks[0]._replace(
        rows=[row for block in blocks for row in block.rows],
        lines=[line for block in blocks for line in block.lines],
        settings=tuple(setting for block in blocks for setting in block.settings),
    )


def _dedented(drawing: Drawing) -> Drawing:
    indent = len(os.path.commonprefix([re.split(r"\S", row)[0] for row in drawing.rows]))
    return drawing._replace(rows=[row[indent:] for row in drawing.rows], indent=indent)
