"""The reference page, made from the public docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torchgrid
from torchgrid.trainers import ppo

_MORE = {
    "game": ("Outcome", "Level", "Board", "Position", "Flag", "Count", "Cell", "Value"),
    "games.minigrid": ("ObjectType",),
    "games.minigrid.mechanics": ("Mechanics",),
    "evaluation.text_policy": ("TextPolicy", "Situation"),
    "samplers": torchgrid.samplers.__all__,
    "testing": ("check_game",),
    "trainers": torchgrid.trainers.__all__,
    "trainers.ppo": ppo.__all__,
}
_SECTIONS = ("Args", "Attributes", "Returns", "Raises")


def public() -> Iterator[tuple[str, Any]]:
    """Each exported name, and each method and property with a docstring of the exported classes."""
    names = {name: getattr(torchgrid, name) for name in torchgrid.__all__ if name != "samplers"}
    first = sorted(names, key=lambda name: (name != "make", inspect.isclass(names[name])))
    names = {name: names[name] for name in first}
    for module, exported in _MORE.items():
        home = importlib.import_module(f"torchgrid.{module}")
        own = {f"{module}.{name}": getattr(home, name) for name in exported}
        names |= {name: value for name, value in own.items() if value not in names.values()}
    for name, value in names.items():
        yield name, value
        # docs/own-game.md has the board's methods.
        members = vars(value) if inspect.isclass(value) and name != "game.Board" else {}
        for member, raw in members.items():
            documented = inspect.isfunction(raw) or isinstance(raw, property | classmethod)
            if documented and raw.__doc__ and not member.startswith("_"):
                yield f"{name}.{member}", getattr(value, member)


def parameters(value: Any) -> list[inspect.Parameter] | None:
    """None for a property, and for a class that users are given and never make."""
    only_given = inspect.isclass(value) and "Args:" not in (value.__doc__ or "")
    if isinstance(value, property) or only_given:
        return None
    return [p for p in inspect.signature(value).parameters.values() if p.name != "self"]


def reference() -> str:
    entries = []
    for name, value in public():
        member = re.search(r"(^|\.)[A-Z]\w*\.", name)
        given, call = parameters(value), ""
        if given is not None:
            bare = [each.replace(annotation=inspect.Parameter.empty) for each in given]
            call = re.sub(r"<(\w+\.\w+): \d>", r"\1", str(inspect.Signature(bare)))
            call = re.sub(r"<(?:class '[\w.]*\.|function )(\w+)[^>]*>", r"\1", call)
            call = f"`{name.rpartition('.')[2]}{call}`\n\n"
        heading = f"### `{name}`" if member else f"## `torchgrid.{name}`"
        entries.append(f"{heading}\n\n{call}{_markdown(inspect.cleandoc(value.__doc__))}")
    return "\n\n".join(entries)


def _markdown(docstring: str) -> str:
    text, *rest = re.split(rf"^({'|'.join(_SECTIONS)}):\n", docstring, flags=re.MULTILINE)
    parts = [text.strip()]
    for section, body in zip(rest[::2], rest[1::2], strict=True):
        if section == "Returns":
            parts.append(f"Returns: {' '.join(body.split())}")
            continue
        items = re.split(r"^    (\w+): ", body, flags=re.MULTILINE)[1:]
        pairs = [(k, " ".join(v.split())) for k, v in zip(items[::2], items[1::2], strict=True)]
        if section == "Raises":
            parts += [f"Raises `{name}`: {meaning}" for name, meaning in pairs]
        else:
            lead = "Attributes:\n\n" * (section == "Attributes")
            parts.append(lead + "\n".join(f"- `{name}`: {meaning}" for name, meaning in pairs))
    return "\n\n".join(parts)
