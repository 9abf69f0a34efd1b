"""MiniGrid's objects as one byte: the kind in bits 0-3, the colour in 4-6, and 7 if opaque.

Kinds and colours keep MiniGrid's numbers. Two spare kinds stand for doors that are not open.
"""

from typing import TypeVar

import torch
from torch import Tensor

from torchgrid.game import Thing
from torchgrid.game.tables import table

Value = TypeVar("Value", int, Tensor)

UNSEEN, EMPTY, WALL, FLOOR, OPEN_DOOR, KEY, BALL, BOX, GOAL, LAVA, AGENT = range(11)
CLOSED_DOOR, LOCKED_DOOR = 12, 13
OPAQUE = 128

COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
RED, GREEN, BLUE, PURPLE, YELLOW, GREY = range(6)
ITEMS = ("key", "ball", "box")
"""The kinds from `KEY` on, which can be carried."""

KIND_NAMES = {
    WALL: "wall",
    FLOOR: "floor",
    OPEN_DOOR: "open door",
    CLOSED_DOOR: "closed door",
    LOCKED_DOOR: "locked door",
    KEY: "key",
    BALL: "ball",
    BOX: "box",
    GOAL: "goal",
    LAVA: "lava",
}


def cell(kind: int, colour: Value) -> Value:
    return colour * 16 + (kind | OPAQUE if kind in (WALL, CLOSED_DOOR, LOCKED_DOOR) else kind)


def item(kind: Tensor, colour: Tensor | int) -> Tensor:
    """A key, ball or box whose kind differs between rows."""
    return colour * 16 + kind


def kind_of(cells: Value) -> Value:
    return cells & 15


def colour_of(cells: Value) -> Value:
    return (cells >> 4) & 7


def is_any(kind: Tensor, *kinds: int) -> Tensor:
    return (sum(1 << each for each in kinds) >> kind.int()) & 1 == 1


GREY_WALL = cell(WALL, GREY)
GREEN_GOAL = cell(GOAL, GREEN)
RED_LAVA = cell(LAVA, RED)

THINGS: dict[int, tuple[Thing, ...]] = {EMPTY: ()} | {
    cell(kind, colour): (Thing(name, COLOURS[colour]),)
    for kind, name in KIND_NAMES.items()
    for colour in range(len(COLOURS))
}


_USUAL_COLOURS = {WALL: GREY, FLOOR: BLUE, BALL: BLUE, BOX: GREY, GOAL: GREEN, LAVA: RED}
_KINDS = {name: kind for kind, name in KIND_NAMES.items()} | {"door": CLOSED_DOOR}
NAMES = (
    {"empty": EMPTY}
    | {
        f"{hue} {name}": cell(kind, COLOURS.index(hue))
        for name, kind in _KINDS.items()
        for hue in COLOURS
    }
    | {name: cell(kind, _USUAL_COLOURS.get(kind, YELLOW)) for name, kind in _KINDS.items()}
)


def symbolic(cells: Tensor) -> Tensor:
    """MiniGrid's (type, colour, state) `[..., 3]` of each cell. An agent's colour is its direction.

    One flat loop of byte arithmetic, which the C++ compiler vectorises; a table would not be.
    """
    flat = cells.contiguous().as_strided((cells.numel(), 1), (1, 1))
    kind, colour = kind_of(flat), colour_of(flat)
    shut, agent = kind >= CLOSED_DOOR, kind == AGENT
    object_type = torch.where(shut, OPEN_DOOR, kind)
    state = torch.where(shut, kind - (CLOSED_DOOR - 1), colour * agent)
    channel = torch.arange(3, device=cells.device)
    codes = torch.where(
        channel == 0, object_type, torch.where(channel == 1, colour * ~agent, state)
    )
    return codes.view(*cells.shape, 3)


def one_hot(cells: Tensor) -> Tensor:
    """`[..., 20]`: 11 types, 6 colours and 3 states."""
    return _one_hot(cells.device)[cells.int()]


@table
def _one_hot() -> Tensor:
    codes = symbolic(torch.arange(256).to(torch.uint8))
    parts = [codes[:, [i]] == torch.arange(count) for i, count in enumerate((11, 6, 3))]
    return torch.cat(parts, 1).to(torch.uint8)
