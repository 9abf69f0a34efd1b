"""Functions and classes: the variables that they reach, and the names that a checkpoint gives them.

A checkpoint never holds code. It names code that the resuming process already has.
"""

import argparse
import collections
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import os
import random
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pydantic
import torch
from tensordict import TensorDictBase
from torchrl.data import TensorSpec

from torchgrid.trainers.saving.attributes import nested_code

_FRAMEWORKS = {"torchgrid", "torch", "torchrl", "tensordict", "numpy"}
_DATA_CLASSES = (
    *(list, tuple, dict, set, frozenset, int, float, str, collections.deque, enum.Enum),
    *(types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList),
    *(random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator),
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.distributions.Distribution, TensorDictBase, TensorSpec, pydantic.BaseModel),
)


@dataclasses.dataclass(eq=False)
class GlobalVariable:
    """One name in a module, which may not be assigned yet."""

    namespace: dict[str, Any]
    name: str
    is_assigned: bool = False  # whether a function declares it `global`


class _Names(NamedTuple):
    """The names that a function's code uses."""

    global_variables: tuple[str, ...]
    assigned: frozenset[str]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]
    only_appended_to: frozenset[str]


class Code:
    """The code that a run has reached.

    Args:
        entry_points: The classes, functions and objects that the user gave. Their packages are user
            code even if they are installed.
    """

    def __init__(self, entry_points: Iterable[object]) -> None:
        modules = (getattr(entry, "__module__", None) or "" for entry in entry_points)
        self._user_packages = {module.partition(".")[0] for module in modules} | {"__main__"}
        self._user_packages -= _FRAMEWORKS | sys.stdlib_module_names
        self._variables: dict[tuple[int, str], GlobalVariable] = {}
        self._by_name: dict[str, Any] = {}
        self.is_collecting_names = True

    def is_library(self, module: str | None) -> bool:
        """Whether a module's variables are its own business, such as its caches."""
        package = (module or "builtins").partition(".")[0]
        if package in self._user_packages:
            return False
        return package in _FRAMEWORKS or _is_installed(package)

    def reached_by(self, function: types.FunctionType) -> dict[str, Any]:
        """Return by name the closure's cells, the defaults and the globals that a function uses."""
        code = function.__code__
        is_library = self.is_library(function.__globals__.get("__name__", "__main__"))
        if is_library and "__wrapped__" in vars(function):
            return {"__wrapped__": vars(function)["__wrapped__"]}
        cells = function.__closure__ or ()
        reached: dict[str, Any] = dict(zip(code.co_freevars, cells, strict=True))
        if is_library:
            return reached

        names = _names_in(code)
        positional = reversed(code.co_varnames[: code.co_argcount])
        reached |= dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        reached |= function.__kwdefaults__ or {}
        for name in names.global_variables:
            if name in function.__globals__ or name in names.assigned:
                reached[name] = self._variable(function.__globals__, name, names)

        # A list that the function only appends to is its output, and belongs to the caller.
        for name in names.only_appended_to & reached.keys():
            if type(_value_of(reached[name])) is list:
                del reached[name]

        values = [*map(_value_of, reached.values()), *map(sys.modules.get, names.imports)]
        modules = [value for value in values if isinstance(value, types.ModuleType)]
        return self._reached_through(modules, names) | reached

    def note(self, value: Any) -> None:
        """Let a checkpoint name a class or a function that the run's code has reached."""
        if self.is_collecting_names:
            self._by_name.setdefault(name_of(value), value)

    def find(self, name: str) -> Any:
        """Return the class or function of a name, or None. This never imports.

        A file must not be able to choose any function, such as `os.system`. So it gets only user
        code, what that code names, and classes that hold data.
        """
        if name in self._by_name:
            return self._by_name[name]
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            if not isinstance(found, types.ModuleType | type):
                return None
            found = vars(found).get(part)
        if not isinstance(found, type | types.FunctionType):
            return None
        holds_data = isinstance(found, type) and (
            issubclass(found, _DATA_CLASSES) or dataclasses.is_dataclass(found)
        )
        if holds_data or not self.is_library(found.__module__):
            return found
        return None

    def _reached_through(self, modules: list[types.ModuleType], names: _Names) -> dict[str, Any]:
        """Return the variables that a function may use as `module.name`."""
        reached = {}
        for module in modules:  # This list grows by the submodules.
            namespace = vars(module)
            for name in filter(namespace.__contains__, names.attributes):
                value = namespace[name]
                if isinstance(value, types.ModuleType):
                    if value not in modules:
                        modules.append(value)
                elif not self.is_library(module.__name__):
                    reached[name] = self._variable(namespace, name, names)
                elif isinstance(value, type) or inspect.isroutine(value):
                    self.note(value)
        return reached

    def _variable(self, namespace: dict[str, Any], name: str, names: _Names) -> GlobalVariable:
        variable = self._variables.setdefault(
            (id(namespace), name), GlobalVariable(namespace, name)
        )
        variable.is_assigned |= name in names.assigned
        return variable


def name_of(code: Any) -> str:
    """Return `module:qualified name` of a class or a function."""
    name = getattr(code, "__qualname__", None) or getattr(code, "__name__", type(code).__name__)
    return f"{getattr(code, '__module__', None)}:{name}"


def variable_contents(variable: GlobalVariable | types.CellType) -> list[Any]:
    """Return a list of the variable's value, which is empty if it has none."""
    if isinstance(variable, GlobalVariable):
        return [variable.namespace[variable.name]] if variable.name in variable.namespace else []
    try:
        return [variable.cell_contents]
    except ValueError:
        return []


def _value_of(reached: Any) -> Any:
    if isinstance(reached, GlobalVariable | types.CellType):
        return next(iter(variable_contents(reached)), None)
    return reached


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    global_variables, attributes, imports = [], [], []
    assigned, appended_to, used_otherwise = set(), set(), set()
    for nested in nested_code(code):
        steps = [step for step in dis.get_instructions(nested) if step.opname != "EXTENDED_ARG"]
        for step, following in itertools.pairwise(steps):
            action, _, place = step.opname.partition("_")
            if place == "GLOBAL":
                global_variables.append(step.argval)
            elif place in ("ATTR", "METHOD") or step.opname == "IMPORT_FROM":
                attributes.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports += [step.argval, step.argval.partition(".")[0]]
            if action == "STORE" and place in ("GLOBAL", "ATTR"):
                assigned.add(step.argval)
            if place in ("GLOBAL", "DEREF"):
                takes_method = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if action == "LOAD" and takes_method and following.argval in ("append", "extend"):
                    appended_to.add(step.argval)
                else:
                    used_otherwise.add(step.argval)
    return _Names(
        tuple(global_variables),
        frozenset(assigned),
        tuple(attributes),
        tuple(imports),
        frozenset(appended_to - used_otherwise),
    )


def _is_installed(package: str) -> bool:
    """Whether a package is Python's own or lies among the installed ones."""
    module = sys.modules.get(package)
    namespace = {} if module is None else vars(module)
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    if path is None:
        return package in sys.stdlib_module_names
    return str(path).startswith(_installation_folders())


@functools.cache
def _installation_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)
