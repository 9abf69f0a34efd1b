"""The table of exploration bonuses by name, for the keys `explore` and `[train] bonuses`.

A bonus with keys has a config section of its own name, such as `[rnd]`. A built-in bonus is
imported only when it is used. A user's is registered for the life of the process when `train` is
given its class.
"""

import pkgutil
import re
from typing import Any, NamedTuple

from torchgrid.errors import InputError
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.config.settings import Settings, UncheckedSettings


class _BuiltInBonus(NamedTuple):
    path: str  # The class's import path, within `torchgrid.trainers.bonuses`.
    has_keys: bool = True  # Without keys, a config that names the bonus can be read without torch.


BUILT_IN = {
    "first_visit": _BuiltInBonus("visits:FirstVisit", has_keys=False),
    "rare_visit": _BuiltInBonus("visits:RareVisit", has_keys=False),
    "new_objects": _BuiltInBonus("new_objects:NewObjects", has_keys=False),
    "new_events": _BuiltInBonus("new_events:NewEvents", has_keys=False),
    "irreversible": _BuiltInBonus("irreversible:Irreversible"),
    "rnd": _BuiltInBonus("rnd:RND"),
    "noveld": _BuiltInBonus("noveld:NovelD"),
    "e3b": _BuiltInBonus("e3b:E3B"),
}
"""The built-in bonuses. `RolloutSettings.explore` accepts the same names."""

_PACKAGE = "torchgrid.trainers.bonuses"
# Sections, other terms of the reward, and the word for an empty list.
_RESERVED_NAMES = {
    *BUILT_IN,
    *algorithms.BUILT_IN,
    *algorithms.OTHER_SECTIONS,
    "new_cells",
    "shaped_reward",
    "none",
}


class _UserBonus(NamedTuple):
    bonus_class: Any
    settings_class: type[Settings]


_user_bonuses: dict[str, _UserBonus] = {}


def name_of(bonus_class: Any) -> str:
    """Return the name of a subclass of `Bonus`, in a config and in a run's metrics.

    Raises:
        InputError: The name that the class declares can't be that of a section.
    """
    import_path = f"{bonus_class.__module__}:{bonus_class.__qualname__}"
    for name, built_in in BUILT_IN.items():
        if import_path == f"{_PACKAGE}.{built_in.path}":
            return name

    name = algorithms.section_name(bonus_class, "a bonus")
    return f"own_{name}" if name in _RESERVED_NAMES else name


def register(bonus_class: Any) -> str:
    """Add a subclass of `Bonus` to the table, unless it is built in, and return its name."""
    name = name_of(bonus_class)
    if name not in BUILT_IN:
        settings_class = algorithms.settings_model(bonus_class.Settings)
        _user_bonuses[name] = _UserBonus(bonus_class, settings_class)
    return name


def find(name: str) -> Any:
    """Return the class of the bonus with this name.

    Raises:
        InputError: It is neither built in nor registered.
    """
    if name in BUILT_IN:
        return pkgutil.resolve_name(f"{_PACKAGE}.{BUILT_IN[name].path}")
    if name not in _user_bonuses:
        raise missing_class_error(name)
    return _user_bonuses[name].bonus_class


def missing_class_error(name: str) -> InputError:
    """Return the error for training with a user's bonus without giving its class."""
    return InputError(
        f"the bonus {name!r} is none of {', '.join(BUILT_IN)}. For your own, give --bonus "
        "module:Name, or bonus= in Python, also to resume its run: a checkpoint holds no code"
    )


def section_names() -> list[str]:
    """Return the names of the known bonuses that may have a config section."""
    built_in = [name for name, bonus in BUILT_IN.items() if bonus.has_keys]
    return [*built_in, *_user_bonuses]


def settings_of(name: str) -> type[Settings]:
    """Return the model of a bonus's section. An unknown name gets one that accepts any key."""
    if name in _user_bonuses:
        return _user_bonuses[name].settings_class
    if name not in BUILT_IN:
        return UncheckedSettings
    if not BUILT_IN[name].has_keys:
        return Settings
    return algorithms.settings_model(find(name).Settings)


def validate_name(name_as_typed: Any) -> str:
    """Normalise a name in `[train] bonuses`, or raise the `ValueError` that pydantic reports."""
    name = str(name_as_typed).lower().replace("-", "_")
    if ":" in name:
        raise ValueError("a setting never causes an import: give it as --bonus instead")
    if name not in BUILT_IN and (name in _RESERVED_NAMES or not re.fullmatch(r"\w+", name)):
        raise ValueError(f"it must be any of {', '.join(BUILT_IN)}, or the name of your own")
    return name
