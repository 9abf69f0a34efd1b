"""How a game changes its family's parts: by defining a member of the same name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torchgrid.game.parts import Parts

T = TypeVar("T")

_KEPT = "_per_game"
_HOMES = {
    name: home
    for home, part in Parts.__annotations__.items()
    for name in vars(part)
    if not name.startswith("_")
}
"""The part that each member belongs to."""


def per_game(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Keep the result in the game itself, which never changes and need not be hashable."""

    @functools.wraps(function)
    def cached(game: Any) -> T:
        kept: dict[object, T] = vars(game).setdefault(_KEPT, {})
        if function not in kept:
            kept[function] = function(game)
        return kept[function]

    return cached


@per_game
def parts_of(game: Any) -> Parts:
    parts: Parts = game.family_parts()
    for name, home in _HOMES.items():
        if not isinstance(inspect.getattr_static(game, name), _FamilyMember):
            setattr(getattr(parts, home), name, getattr(game, name))
    return parts


class _FamilyMember:
    """A part's member as the family made it, which is what `super()` finds in an override."""

    def __init__(self, home: str, name: str) -> None:
        self._home, self._name = home, name

    def __get__(self, game: Any, owner: type) -> Any:
        if game is None:
            return self
        original = getattr(getattr(game.family_parts(), self._home), self._name)
        if not inspect.ismethod(original):
            return original
        # Bound to the changed part, so that it calls the game's other overrides.
        return functools.partial(original.__func__, getattr(parts_of(game), self._home))


class Overriding:
    """Gives a game each member of its parts, to call or to replace."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy works out again what `per_game` kept."""
        return {k: v for k, v in vars(self).items() if k != _KEPT}


for _name, _home in _HOMES.items():
    setattr(Overriding, _name, _FamilyMember(_home, _name))
