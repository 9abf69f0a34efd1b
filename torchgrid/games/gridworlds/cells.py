"""A GridWorlds cell as one byte, with a bit for each layer, and the directions on a board."""

from typing import Self

from torchgrid.errors import InputError
from torchgrid.game import Thing

HEADINGS = ((0, 1), (-1, 0), (0, -1), (1, 0))
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))

_LOOKS = {
    "WALL": Thing("wall"),
    "GOAL": Thing("goal", "green"),
    "TARGET": Thing("target", "green"),
    "TARGET1": Thing("target", "blue"),
    "TARGET2": Thing("target", "orange"),
    "DOOR": Thing("locked door", "yellow"),
    "KEY": Thing("key", "yellow"),
    "GEM": Thing("gem", "teal"),
    "OBSTACLE": Thing("obstacle", "purple"),
    "BOX": Thing("crate", "brown"),
    "BODY": Thing("body", "red"),
    "FOOD": Thing("food", "orange"),
}


class Layer(int):
    """One bit of a cell, with its name."""

    name: str

    def __new__(cls, bit: int, name: str) -> Self:
        layer = super().__new__(cls, bit)
        layer.name = name
        return layer

    @property
    def thing(self) -> Thing:
        return _LOOKS.get(self.name, Thing(self.name.lower()))


def layers(*names: str) -> tuple[Layer, ...]:
    """A bit for each layer but the agent's, in the order of the observation. WALL comes first."""
    if len(names) > 8 or "WALL" in names[1:]:
        raise InputError("a game has at most 8 layers, and WALL must be the first if it is one")
    return tuple(Layer(1 << index, name) for index, name in enumerate(names))


(WALL,) = layers("WALL")
