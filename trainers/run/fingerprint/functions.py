"""The parts of a function: its instructions, and the values outside it that it reads."""

import collections
import contextlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torchgrid.trainers.run.fingerprint.bytecode import (
    ADDING_METHODS,
    ADDS_TO_AN_ITEM,
    SETS_AN_ITEM,
    Bytecode,
)
from torchgrid.trainers.run.fingerprint.libraries import Libraries

_DYNAMIC_BUILTINS = ("eval", "exec", "globals", "__import__")
_COLLECTIONS = (list, set, collections.deque)
_DICTS = (dict, collections.defaultdict)
_MISSING = object()


@dataclass(frozen=True)
class Unknown:
    """Stands for a part that can't be read, and so can't be compared between runs."""

    reason: str


@dataclass(frozen=True)
class Text:
    """Stands for a part that is already described."""

    text: str


def function_parts(function: FunctionType, libraries: Libraries) -> Iterator[tuple[str, Any]]:
    """Yield all that decides what a function does, each by the name that its code uses."""
    bytecode = Bytecode(function.__code__)
    yield from _defaults(function)
    yield from _values_read(bytecode.closure_reads(), _closure(function), libraries).items()
    if libraries.include(str(function.__globals__.get("__name__"))):
        yield "code", Text(function.__code__.co_qualname)
        return

    yield "code", Text(bytecode.digest())
    yield "numbers in the code", bytecode.numbers()
    yield from sorted(vars(function).items())
    yield from _values_read(bytecode.global_reads(), function.__globals__, libraries).items()
    for name, *_ in bytecode.global_reads():
        if name in _DYNAMIC_BUILTINS and name not in function.__globals__:
            yield f"{name}()", Unknown("can read any variable")
    for module_name in bytecode.imports():
        yield from _imported_values(module_name, function, bytecode, libraries)
    yield from _environment_variables(bytecode)


def _defaults(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has not been assigned yet
            variables[name] = cell.cell_contents
    return variables


def _values_read(
    chains: list[tuple[str, ...]], variables: dict[str, Any], libraries: Libraries
) -> dict[str, Any]:
    return dict(
        _followed(name, variables[name], attributes, libraries)
        for name, *attributes in chains
        if name in variables
    )


def _followed(
    path: str, value: Any, attributes: list[str], libraries: Libraries
) -> tuple[str, Any]:
    """Follow stored attributes, so that reading `args.weight` does not involve `args.seed`.

    A method or a property may read all of its object, so the chain ends at that object.
    """
    for attribute in attributes:
        if _only_writes(value, attribute):
            return f"{path}.{attribute}", Text("writes to a collection, and does not read it")
        if inspect.ismodule(value):
            member = getattr(value, attribute, _MISSING)
            if libraries.include(value.__name__) and inspect.isroutine(member):
                return f"{path}.{attribute}", Text(f"{value.__name__}.{attribute}")
        else:
            member = inspect.getattr_static(value, attribute, _MISSING)
            if hasattr(type(member), "__get__"):
                break
        if member is _MISSING:
            break
        path = f"{path}.{attribute}"
        value = member
    return path, value


def _only_writes(value: Any, attribute: str) -> bool:
    """Return whether the use can't depend on the contents, so that a growing log does not count."""
    if attribute == SETS_AN_ITEM:
        return type(value) in (*_DICTS, list)
    if attribute != ADDS_TO_AN_ITEM:
        return attribute in ADDING_METHODS and type(value) in _COLLECTIONS
    if type(value) not in (*_DICTS, list):
        return False
    items = value.values() if isinstance(value, dict) else value
    makes_collections = getattr(value, "default_factory", list) in _COLLECTIONS
    return makes_collections and all(type(item) in _COLLECTIONS for item in items)


def _imported_values(
    module_name: str, function: FunctionType, bytecode: Bytecode, libraries: Libraries
) -> Iterator[tuple[str, Any]]:
    """Yield what a function can read from a module that it imports itself."""
    module_name = importlib.util.resolve_name(module_name, function.__globals__.get("__package__"))
    if libraries.include(module_name):
        return
    if module_name in sys.modules:
        members = vars(sys.modules[module_name])
        for name in sorted(bytecode.names() & members.keys()):
            yield f"{module_name}.{name}", members[name]
    else:
        yield module_name, Unknown("is not imported until the function runs")


def _environment_variables(bytecode: Bytecode) -> Iterator[tuple[str, Any]]:
    for name in bytecode.environment_reads():
        if name is None:
            yield "os.environ", Unknown("is read by a name that the function does not spell out")
        else:
            yield f"${name}", os.environ.get(name)
