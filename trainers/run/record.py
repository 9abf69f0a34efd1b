"""What decided a run besides its config: the game's parameters, the user's code, and its files."""

import functools
import inspect
import types
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import torchgrid
from torchgrid.engine.hashing import digest_of
from torchgrid.errors import InputError
from torchgrid.games import registry
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.run_files import Sources

_DEPTH = 4


def game_record(config: Config) -> dict[str, Any]:
    """Return the versions of torchgrid and torch, and each task's plain parameters."""
    given = {k: v for k, v in (config.env.model_extra or {}).items() if registry.is_plain(v)}
    tasks = map(str, registry.tasks_of(config.env.id) or [config.env.id])
    parameters = {task: registry.plain_parameters(registry.find(task)) | given for task in tasks}
    versions = {"torchgrid": torchgrid.__version__, "torch": str(torch.__version__)}
    return {"versions": versions, "parameters": parameters}


def of_code(code: Mapping[str, Any]) -> Sources:
    """Return a name and a digest for each function, class or object, by its argument of `train`."""
    return {
        role: {"name": name_of(each), "digest": digest_of(_essence(each))}
        for role, each in code.items()
    }


def of_levels(levels: LevelChoice) -> Sources:
    return {key: {"name": path, "digest": digest} for key, (path, digest) in levels.files().items()}


def of_files(config: Config, levels: LevelChoice, earlier: dict[str, Any] | None) -> Sources:
    """Return a name and a digest for the level files, the demonstrations, and the checkpoint
    `earlier` that `init` names.
    """
    found = of_levels(levels)
    for key, (path, digest) in algorithms.find(config.train.algo).files(config).items():
        found[key] = {"name": path, "digest": digest}
    if earlier is not None:
        weights = digest_of(*earlier["network"].values())
        found["train.init"] = {"name": str(config.train.init), "digest": weights}
    return found


def require_same(before: Sources, now: Sources, doing: str) -> None:
    """Refuse a file that has changed, and code of another name. Edited code only gets a warning,
    since the edit may be a bug fix.
    """
    for role in before.keys() & now.keys():
        (name, digest), new = (before[role][key] for key in ("name", "digest")), now[role]
        if "." in role:
            if name == new["name"] and digest != new["digest"]:
                raise InputError(
                    f"can't {doing}: {new['name']} ({role}) has changed since the run used it: "
                    "put the earlier one back"
                )
        elif name != new["name"]:
            raise InputError(f"can't {doing}: the run had {role}={name}, not {new['name']}")
        elif digest != new["digest"]:
            warnings.warn(
                f"{role}={name} has other code or attributes than when the run began", stacklevel=2
            )


def name_of(code: Any) -> str:
    """Return the name of some code without its module, as a script's code often moves."""
    code = code.func if isinstance(code, functools.partial) else code
    return str(getattr(code, "__name__", type(code).__name__))


def _essence(code: Any, depth: int = _DEPTH) -> Any:
    """What tells two pieces of code of one name apart, as two lambdas or `Bonus(0.1)` and
    `Bonus(0.2)`: their instructions, and the plain values that they hold.
    """
    if registry.is_plain(code) or not depth:
        return code if depth else None
    inner = functools.partial(_essence, depth=depth - 1)
    if isinstance(code, types.CodeType):
        return code.co_code, code.co_names, [*map(inner, code.co_consts)]
    if isinstance(code, functools.partial):
        return [*map(inner, (code.func, *code.args, *code.keywords.items()))]
    if inspect.ismethod(code):
        return inner(code.__func__), inner(code.__self__)
    if inspect.isfunction(code):
        held = inspect.getclosurevars(code)
        values = sorted({**held.globals, **held.nonlocals}.items())
        plain = [(name, value) for name, value in values if registry.is_plain(value)]
        return inner(code.__code__), inner(code.__defaults__), plain
    members = {k: v for k, v in getattr(code, "__dict__", {}).items() if k != "training"}
    if inspect.isclass(code):
        own = (v for k, v in sorted(members.items()) if inspect.isfunction(v) or k[0] != "_")
        return [inner(each) for each in own]
    plain = sorted((name, value) for name, value in members.items() if registry.is_plain(value))
    layers = [repr(m) for m in code.children()] if isinstance(code, nn.Module) else None
    return (inner(type(code)), plain, layers) if callable(code) or depth == _DEPTH else None
