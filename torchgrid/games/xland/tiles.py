"""XLand's tiles as one byte: the type in the high four bits, and the colour in the low four."""

from typing import TypeVar

import torch
from torch import Tensor

from torchgrid.game import Thing
from torchgrid.game.parts import Look, Rgb
from torchgrid.observe import sprites

Value = TypeVar("Value", int, Tensor)

TYPES = (
    *("nothing", "floor", "wall", "ball", "square", "pyramid", "goal", "key"),
    *("locked door", "closed door", "open door", "hex", "star"),
)
_, FLOOR, WALL, BALL, SQUARE, PYRAMID, GOAL, KEY, LOCKED, CLOSED, OPEN, HEX, STAR = range(13)
COLOURS = (
    *("colourless", "red", "green", "blue", "purple", "yellow"),
    *("grey", "black", "orange", "white", "brown", "pink"),
)
GREY, BLACK = COLOURS.index("grey"), COLOURS.index("black")
WALKABLE, PORTABLE = (FLOOR, GOAL, OPEN), (BALL, SQUARE, PYRAMID, KEY, HEX, STAR)


def tile(kind: int, colour: Value) -> Value:
    return kind * 16 + colour


def type_of(tiles: Value) -> Value:
    return tiles >> 4


def colour_of(tiles: Value) -> Value:
    return tiles & 15


def codes(tiles: Tensor) -> Tensor:
    """XLand's (type, colour) `[..., 2]` of each tile, in one flat loop, which vectorises."""
    flat = tiles.contiguous().as_strided((tiles.numel(), 1), (1, 1))
    first = torch.arange(2, device=tiles.device) == 0
    return torch.where(first, type_of(flat), colour_of(flat)).view(*tiles.shape, 2)


NOTHING, GROUND, GREY_WALL = 0, tile(FLOOR, BLACK), tile(WALL, GREY)
"""`NOTHING` is in an empty hand, and beyond the board."""

_RGB: dict[str, Rgb] = sprites.PALETTE | {
    "colourless": sprites.GRID_LINE,
    "black": (40, 42, 48),
    "white": sprites.WHITE,
}
_SHAPES = {SQUARE: "square", PYRAMID: "triangle", HEX: "hexagon", STAR: "star"}


def _thing(kind: int, colour: str) -> Thing:
    if kind == GOAL and colour == "white":  # on which its white flag would not show
        return Thing("goal", colour, Look((214, 214, 218)))
    shapes = (_SHAPES[kind],) if kind in _SHAPES else ()
    plain = kind == WALL and colour == "grey"
    return Thing(TYPES[kind], colour, None if plain else Look(_RGB[colour], shapes))


THINGS: dict[int, tuple[Thing, ...]] = {
    tile(kind, index): (_thing(kind, colour),)
    for kind in range(FLOOR, len(TYPES))
    for index, colour in enumerate(COLOURS)
} | {GROUND: (), NOTHING: ()}
NAMES = (
    {"empty": GROUND, "nothing": NOTHING, "wall": GREY_WALL}
    | {f"{t[0].colour} {t[0].kind}": byte for byte, t in THINGS.items() if t}
    | {TYPES[kind]: tile(kind, COLOURS.index("yellow")) for kind in range(BALL, len(TYPES))}
)
