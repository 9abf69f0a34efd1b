"""The kind of each of a game's fields: as declared, or else inferred."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.game.kinds import Cell, Count, Declared, Flag, Kind, Position, Value
from torchgrid.game.overrides import parts_of
from torchgrid.game.state import Fields, Shape


class Declaring:
    """The hints that a game may give in place of `state_fields`, as released games do."""

    positions: ClassVar[tuple[str, ...]] = ()
    per_cell: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()

    def shown(self) -> dict[str, int]:
        """The fields that are observed beside the picture, each with its number of values."""
        shown = {}
        for name, kind in _declared(self).items():
            if isinstance(kind, Count) and kind.shown:
                if kind.below is None:
                    raise InputError(f"{name!r} is shown, so give its number of values: Count(n)")
                shown[name] = max(kind.below) if isinstance(kind.below, tuple) else kind.below
        return shown

    def limits(self, shape: Shape) -> dict[str, int]:
        """The number of values of other fields, which a restored state must stay below."""
        return {}


def kinds_of(game: Any, levels: Fields) -> Declared:
    """The kind of each field of `levels`, which the game generated, and of each optional one."""
    own = game.state_fields() if "state_fields" in vars(type(game)) else {}
    for name in own.keys() - levels.keys():
        if not getattr(own[name], "optional", False):
            raise InputError(f"{type(game).__name__} declares {name!r}, but generate() sets none")
    declared = _declared(game)
    for name in game.optional:
        declared.setdefault(name, Cell(per_cell=name in game.per_cell, optional=True))
    kinds = {k: v for k, v in declared.items() if k in levels or getattr(v, "optional", False)}
    for name, count in game.shown().items():
        if name not in Declaring.shown(game):
            kinds[name] = Count(count, shown=True, per_cell=name in game.per_cell)
    return kinds | {k: _inferred(game, k, v) for k, v in levels.items() if k not in kinds}


def _declared(game: Any) -> Declared:
    kinds: Declared = {"board": Cell(per_cell=True), "agent": Position()}
    for cls in reversed(type(game).__mro__):
        if "state_fields" in vars(cls):
            kinds |= vars(cls)["state_fields"](game)
    for name, kind in kinds.items():
        if not isinstance(kind, Kind):
            raise InputError(f"declare {name!r} as a kind, such as Position(), not as {kind!r}")
    return kinds | dict.fromkeys(game.positions, Position())


def _inferred(game: Any, name: str, generated: Tensor) -> Kind:
    per_cell = name in game.per_cell
    if generated.dtype == torch.bool and not per_cell:
        return Flag()
    # A byte may be a cell or a number, so it is not checked. One that is generated as the empty
    # cell starts so in a drawn level too.
    empty = parts_of(game).notation.names()["empty"]
    starts_empty = generated.dtype == torch.uint8 and bool((generated == empty).all())
    return Value(blank=empty if starts_empty else 0, per_cell=per_cell)
