"""The table of algorithms by name, for the key `algo` in a config's section `[train]`.

Each algorithm has a config section of its own name, such as `[ppo]`, and a pydantic model of that
section, which is a subclass of `Settings`.

A built-in algorithm is imported only when it is used, so that reading a config loads no torch. A
user's algorithm is registered for the life of the process when `train` is given its class.
"""

import dataclasses
import pkgutil
import re
import typing
from typing import Any, NamedTuple

import pydantic

from torchgrid.errors import InputError
from torchgrid.games.registry import is_storable
from torchgrid.trainers.config.settings import Settings, UncheckedSettings
from torchgrid.validation import suggestion

BUILT_IN = {
    "ppo": ("ppo:PPO", "ppo_settings:PpoSettings"),
    "pqn": ("pqn:PQN", "pqn:PQN.Settings"),
    "es": ("es.algorithm:ES", "es.settings:EsSettings"),
    "bc": ("cloning.algorithm:Cloning", "cloning.settings:CloningSettings"),
}
"""The import paths of each built-in algorithm's class and settings, within `torchgrid.trainers`."""

OTHER_SECTIONS = {"env", "train", "eval", "log", "sweep"}  # No algorithm can have these names.


class _UserAlgorithm(NamedTuple):
    algorithm_class: Any
    settings_class: type[Settings]


_user_algorithms: dict[str, _UserAlgorithm] = {}


def names() -> list[str]:
    """Return the names of the built-in algorithms, and of the user's that are registered."""
    return [*BUILT_IN, *_user_algorithms]


def section_name(user_class: Any, kind: str) -> str:
    """Return the name that a user's algorithm or bonus declares, or else that of its class.

    Raises:
        InputError: It can't name a config section. `kind`, such as "a bonus", starts the message.
    """
    # `vars` skips an inherited `name`, which would be that of the parent class.
    declared_name = vars(user_class).get("name") or user_class.__name__
    name = str(declared_name).lower().replace("-", "_")
    if not re.fullmatch(r"\w+", name):
        raise InputError(f"{kind}'s name is letters, digits and _, not {name!r}")
    return name


def register(algorithm: Any) -> str:
    """Add a subclass of `Algorithm` to the table, unless it is built in, and return its name."""
    import_path = f"{algorithm.__module__}:{algorithm.__qualname__}"
    for name, (class_path, _) in BUILT_IN.items():
        if import_path == f"torchgrid.trainers.{class_path}":
            return name

    name = section_name(algorithm, "an algorithm")
    if name in BUILT_IN or name in OTHER_SECTIONS:
        name = f"own_{name}"  # Its section needs a name that no other section has.
    _user_algorithms[name] = _UserAlgorithm(algorithm, settings_model(algorithm.Settings))
    return name


def find(name: str) -> Any:
    """Return the class of the algorithm with this name.

    Raises:
        InputError: It is neither built in nor registered.
    """
    if name in BUILT_IN:
        class_path, _ = BUILT_IN[name]
        return _import_from_trainers(class_path)
    if name not in _user_algorithms:
        raise InputError(
            f"there is no algorithm {name!r}.{suggestion(name, names())} The built-in ones are "
            f"{', '.join(BUILT_IN)}. For your own, give --algo module:Name, or algo= in Python, "
            "also to resume its run: a checkpoint holds no code."
        )
    return _user_algorithms[name].algorithm_class


def missing_class_error(name: str) -> InputError:
    """Return the error for resuming a run of a user's algorithm without giving its class."""
    return InputError(
        f"the run is of your own algorithm {name!r}, and a checkpoint holds no code: "
        "give --algo module:Name again, or algo= in Python"
    )


def settings_of(name: str) -> type[Settings]:
    """Return the model of an algorithm's section. An unknown name gets one that accepts any key."""
    if name in BUILT_IN:
        _, settings_path = BUILT_IN[name]
        return _import_from_trainers(settings_path)
    if name in _user_algorithms:
        return _user_algorithms[name].settings_class
    return UncheckedSettings


def validate_name(name_as_typed: Any) -> str:
    """Normalise the value of `[train] algo`, or raise the `ValueError` that pydantic reports."""
    name = str(name_as_typed).lower().replace("-", "_")
    if ":" in name:
        raise ValueError("a file never causes an import: give it as --algo instead")
    if not re.fullmatch(r"\w+", name) or name in OTHER_SECTIONS:
        raise ValueError(f"it must be one of {', '.join(BUILT_IN)}, or the name of your own")
    return name


def settings_model(user_class: Any) -> type[Settings]:
    """Turn the class in an algorithm's `Settings` attribute into a subclass of `Settings`.

    `user_class` may be a pydantic model, a dataclass, or any other class with annotated defaults.

    Raises:
        InputError: A field lacks a type or a default, or could not be written in an .ini file.
    """
    class_name = user_class.__qualname__
    try:
        model = _as_pydantic_model(user_class)
        defaults = model().model_dump()
    except (TypeError, AttributeError, pydantic.ValidationError):
        raise InputError(f"give each field of {class_name} a type and a default") from None

    # An attribute with no annotation is not a field, so it would silently get no flag.
    # `is_storable` is true of plain values such as numbers, and so leaves methods out.
    declared_names = {*defaults, *model.__class_vars__, *Settings.__class_vars__}
    for name, value in vars(user_class).items():
        if not name.startswith("_") and is_storable(value) and name not in declared_names:
            raise InputError(f"give {class_name}.{name} a type, as in `{name}: float = 0.1`")

    for name, default in defaults.items():
        if type(default) is list:
            default = tuple(default)
        if name != name.lower() or not is_storable(default):
            raise InputError(
                f"{class_name}.{name} needs a name in lower case, and a default that is a number, "
                "text, a truth value, None or a tuple of those"
            )
    return model


def _as_pydantic_model(user_class: Any) -> type[Settings]:
    if issubclass(user_class, Settings):
        return user_class
    if issubclass(user_class, pydantic.BaseModel):
        return type("Settings", (Settings, user_class), {})

    defaults = user_class()
    annotations = typing.get_type_hints(user_class, include_extras=True)
    field_names = list(annotations)
    if dataclasses.is_dataclass(defaults):
        field_names = [field.name for field in dataclasses.fields(defaults)]
    fields: Any = {name: (annotations[name], getattr(defaults, name)) for name in field_names}
    return pydantic.create_model("Settings", __base__=Settings, **fields)


def _import_from_trainers(path: str) -> Any:
    return pkgutil.resolve_name(f"torchgrid.trainers.{path}")
