"""The lines `name = value` below a map. The kind of a field decides how its value is written."""

import re

import torch
from torch import Tensor

from torchgrid.game import Cell, Fields, Flag, Game, Position, Shape
from torchgrid.game.overrides import parts_of
from torchgrid.game.schema import schema_of
from torchgrid.levels.text.maps import words_of

DRAWN = {"board", "agent", "direction", "contents"}
"""The fields that the map itself shows."""
_FLAGS = {"yes": 1, "true": 1, "1": 1, "no": 0, "false": 0, "0": 0}


def needed(game: Game, state: Fields) -> list[str]:
    """The fields that have no blank value, so that a map must give them unless it implies them."""
    return [name for name in state if name == "mission" or name in schema_of(game).positions]


def cell_names(game: Game) -> dict[int, str]:
    """The usual name of each cell."""
    return {cell: name for name, cell in reversed(parts_of(game).notation.names().items())}


def write(game: Game, name: str, value: Tensor, width: int) -> str:
    field, numbers = schema_of(game).fields[name], value.view(-1).tolist()
    if name == "mission":
        return parts_of(game).missions.mission_text(numbers)
    if field.per_cell:
        return " ".join(str((*divmod(at, width), n + 0)) for at, n in enumerate(numbers) if n)
    match field.kind:
        case Position():
            return " ".join(str(divmod(position, width)) for position in numbers)
        case Flag():
            return " ".join("yes" if flag else "no" for flag in numbers)
        case Cell():
            return ", ".join(cell_names(game)[cell] for cell in numbers)
    return " ".join(map(str, numbers))


def read(game: Game, name: str, text: str, like: Tensor, size: Shape, margin: int) -> Tensor:
    """The inverse of `write`. It raises a ValueError, KeyError or RuntimeError if it can't.

    `margin` is the width of a wall that was added around the map as it was typed.
    """
    field, words = schema_of(game).fields[name], re.findall(r"[^\s,()]+", text.lower())
    number = float if like.is_floating_point() else int
    values: list[float]
    if name == "mission":
        values = [*parts_of(game).missions.mission_from_text(text)]
    elif field.per_cell:
        marked = dict(
            zip(_positions(words, 3, size, margin), map(number, words[2::3]), strict=True)
        )
        values = [marked.get(position, 0) for position in range(len(like))]
    elif isinstance(field.kind, Position):
        values = [*_positions(words, 2, size, margin)]
    elif isinstance(field.kind, Flag):
        values = [_FLAGS[word] for word in words]
    elif isinstance(field.kind, Cell) or (like.dtype == torch.uint8 and text[:1].isalpha()):
        values = [
            _cell(game, part, held=name in ("carrying", "carried_contents"))
            for part in text.split(",")
        ]
    else:
        values = [number(word) for word in words]
    result = torch.tensor(values, dtype=like.dtype).view(like.shape)
    if number is int and result.view(-1).tolist() != values:  # a negative byte wraps round
        raise ValueError(text)
    return result


def _positions(words: list[str], step: int, size: Shape, margin: int) -> list[int]:
    """From groups of `step` words that start with a row and a column."""
    groups = list(zip(*(words[start::step] for start in range(step)), strict=True))
    cells = [(int(group[0]), int(group[1])) for group in groups]
    height, width = (side - 2 * margin for side in size)
    if not all(0 <= row < height and 0 <= col < width for row, col in cells):
        raise ValueError(words)
    return [(row + margin) * size[1] + col + margin for row, col in cells]


def _cell(game: Game, text: str, held: bool) -> int:
    parts = parts_of(game)
    cell = {words_of(name): cell for name, cell in parts.notation.names().items()}[words_of(text)]
    if held and not all(t.kind in parts.notation.portable for t in parts.looks.things()[cell]):
        raise ValueError(text)
    return cell
