"""A GridWorlds cell as one byte, with a bit for each layer, and the directions on a board."""

from collections.abc import Mapping
from typing import Any, Self

from torchgrid.errors import InputError
from torchgrid.game import Thing
from torchgrid.game.parts import Rgb
from torchgrid.games.gridworlds.looks import default_thing, distinct_things

HEADINGS = ((0, 1), (-1, 0), (0, -1), (1, 0))
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


class Layer(int):
    """One bit of a cell, with its name and the thing that is drawn for it."""

    name: str
    thing: Thing

    def __new__(cls, bit: int, name: str, thing: Thing | None = None) -> Self:
        layer = super().__new__(cls, bit)
        layer.name = name
        layer.thing = thing or default_thing(name)
        return layer


def layers(
    *names: str,
    sprites: Mapping[str, Any] | None = None,
    colours: Mapping[str, str | Rgb] | None = None,
) -> tuple[Layer, ...]:
    """Give a bit to each layer but the agent's. No two of the layers are drawn alike.

    Args:
        names: The layers in the order of the observation. WALL comes first.
        sprites: By a layer's name, the name of a picture or a list of shapes, as an `ObjectType`
            takes them.
        colours: By a layer's name, a name of CSS or (red, green, blue).

    Returns:
        The layers, each of which is its bit.

    Raises:
        InputError: There are too many, or a sprite or a colour can't be used.
    """
    if len(names) > 8 or "WALL" in names[1:]:
        raise InputError("a game has at most 8 layers, and WALL must be the first if it is one")
    for argument, chosen in (("sprites", sprites), ("colours", colours)):
        if chosen is not None and not isinstance(chosen, Mapping):
            raise InputError(f"{argument} must be a dict by the layers' names, not {chosen!r}")
    things = distinct_things(names, sprites or {}, colours or {})
    return tuple(Layer(1 << index, name, things[index]) for index, name in enumerate(names))


(WALL,) = layers("WALL")
