"""MiniGrid's objects as one byte: the kind in bits 0-3, the colour in 4-6, and 7 if opaque.

Kinds and colours keep MiniGrid's numbers. Two spare kinds stand for doors that are not open.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.games.minigrid.object_type import COLOURS as COLOURS
from torchgrid.games.minigrid.object_type import ObjectType

Value = TypeVar("Value", int, Tensor)

UNSEEN, EMPTY, WALL, FLOOR, OPEN_DOOR, KEY, BALL, BOX, GOAL, LAVA, AGENT = range(11)
CLOSED_DOOR, LOCKED_DOOR = 12, 13
OPAQUE = 128

RED, GREEN, BLUE, PURPLE, YELLOW, GREY = range(6)
ITEMS = ("key", "ball", "box")
"""The kinds from `KEY` on, which can be carried."""

STOCK = {
    WALL: ObjectType("wall", opaque=True),
    FLOOR: ObjectType("floor", walkable=True),
    OPEN_DOOR: ObjectType(
        "door", states=("open", "closed", "locked"), walkable=["open"], opaque=["closed", "locked"]
    ),
    KEY: ObjectType("key", carried=True),
    BALL: ObjectType("ball", carried=True),
    BOX: ObjectType("box", carried=True),
    GOAL: ObjectType("goal", walkable=True),
    LAVA: ObjectType("lava", walkable=True),
}
"""MiniGrid's objects, by the type that they are observed as."""
USUAL = {
    WALL: (GREY, 0),
    FLOOR: (BLUE, 0),
    OPEN_DOOR: (YELLOW, 1),
    KEY: (YELLOW, 0),
    BALL: (BLUE, 0),
    BOX: (GREY, 0),
    GOAL: (GREEN, 0),
    LAVA: (RED, 0),
}
"""The colour and the state that a legend means where it gives none."""


def kind_in(number: int, state: int) -> int:
    """The kind of a stock object in one of its states."""
    return CLOSED_DOOR + state - 1 if state else number


_KINDS = {
    kind_in(number, state): (each, state)
    for number, each in STOCK.items()
    for state in range(len(each.state_names()))
}
KIND_NAMES = {kind: each.title(state) for kind, (each, state) in _KINDS.items()}
_OPAQUE_KINDS = [kind for kind, (each, state) in _KINDS.items() if each.has("opaque", state)]


def cell(kind: int, colour: Value) -> Value:
    if isinstance(kind, ObjectType):
        raise InputError(f"the task numbers its own objects: use self.cell for {kind.name}")
    return colour * 16 + (kind | OPAQUE if kind in _OPAQUE_KINDS else kind)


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


def symbolic(cells: Tensor, added: Mapping[int, Sequence[int]] | None = None) -> Tensor:
    """MiniGrid's (type, colour, state) `[..., 3]` of each cell. An agent's colour is its direction.
    `added` has what to add to those three, modulo 256, for some bytes.

    One flat loop of byte arithmetic, which the C++ compiler vectorises; a table would not be.
    """
    flat = cells.contiguous().as_strided((cells.numel(), 1), (1, 1))
    kind, colour = kind_of(flat), colour_of(flat)
    shut, agent = kind >= CLOSED_DOOR, kind == AGENT
    object_type = torch.where(shut, OPEN_DOOR, kind)
    state = torch.where(shut, kind - (CLOSED_DOOR - 1), colour * agent)
    parts = [object_type, colour * ~agent, state]
    for byte, numbers in (added or {}).items():
        found = (flat == byte).to(flat.dtype)  # a sum, since a branch would not be vectorised
        parts = [part + found * n if n else part for part, n in zip(parts, numbers, strict=True)]
    channel = torch.arange(3, device=cells.device)
    codes = torch.where(channel == 0, parts[0], torch.where(channel == 1, parts[1], parts[2]))
    return codes.view(*cells.shape, 3)
