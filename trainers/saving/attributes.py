"""Which attributes of an object a checkpoint holds, and which its `state_dict` stands for."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torchrl.envs import Transform

from torchgrid.errors import InputError

T = TypeVar("T")

_MODULE_CONTENTS = ("training", "_parameters", "_buffers", "_modules")
MODULE_HOOKS = frozenset(vars(nn.Module())) - {*_MODULE_CONTENTS}
"""The rest of what every module has. Few runs change it, so it is saved only if it changed."""

# These stand in for the declarations of classes that we can't edit.
_LIBRARY_DECLARATIONS: dict[tuple[type, str], tuple[str, ...]] = {
    (Transform, "not_saved"): ("_container", "_parent"),
    (nn.Module, "not_saved"): ("_compiled_call_impl",),
    (torch.optim.Optimizer, "not_saved"): ("step",),  # a scheduler's wrapper, for its warnings
    (nn.Module, "also_saved"): tuple(vars(nn.Module())),
    (torch.optim.Optimizer, "also_saved"): ("param_groups",),
}


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class, since a run may hold millions of one class's instances."""
    return cast(Callable[[type], T], functools.lru_cache(1024)(function))


def declared(value: object, declaration: str) -> frozenset[str]:
    """Return the names that an object and all its classes list in `not_saved` or `also_saved`."""
    if isinstance(value, type):
        return _declared_by_classes(value, declaration)
    return _listed(value, declaration) | _declared_by_classes(type(value), declaration)


def _declared_by_classes(cls: type, declaration: str) -> frozenset[str]:
    names: frozenset[str] = frozenset()
    for base in cls.__mro__[:-1]:
        names = names.union(
            _listed(base, declaration), _LIBRARY_DECLARATIONS.get((base, declaration), ())
        )
    return names


def _listed(owner: object, declaration: str) -> frozenset[str]:
    listed = _namespace(owner).get(declaration)
    if listed is None:
        return frozenset()
    if isinstance(listed, str):
        return frozenset([listed])
    is_collection = isinstance(listed, tuple | list | set | frozenset)
    if not is_collection or not all(isinstance(name, str) for name in listed):
        raise InputError(f'{declaration} must list names, as in ("lines",), not {listed!r}')
    return frozenset(listed)


def read_all(value: object) -> dict[str, Any]:
    """Return what is in an object's `__dict__` and its slots, without running its properties."""
    attributes = dict(_namespace(value))
    for name, slot in slots_of(type(value)).items():
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:  # The slot is empty.
            continue
    return attributes


def write(value: object, name: str, attribute: Any) -> None:
    """Set an attribute, even of a frozen object."""
    slot = slots_of(type(value)).get(name)
    if isinstance(value, type):
        setattr(value, name, attribute)
    elif slot is not None:
        slot.__set__(value, attribute)
    else:
        _namespace(value)[name] = attribute


def delete(value: object, name: str) -> None:
    """Remove an attribute that the object has."""
    slot = slots_of(type(value)).get(name)
    if isinstance(value, type):
        delattr(value, name)
    elif slot is not None:
        slot.__delete__(value)
    else:
        del _namespace(value)[name]


@cached_by_class
def slots_of(cls: type) -> dict[str, Any]:
    """Return by name the descriptors that `__slots__` made in a class and its bases."""
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


@cached_by_class
def state_methods(cls: type) -> tuple[str, str] | None:
    """Return the names of the methods that save and load a class's state, if it has any.

    The `state_dict` that every module inherits does not count, as it leaves out plain attributes.
    """
    if issubclass(cls, torch.jit.ScriptModule):  # It keeps its attributes outside Python.
        return "state_dict", "load_state_dict"
    for getter, setter in [
        ("state_dict", "load_state_dict"),
        ("get_extra_state", "set_extra_state"),
    ]:
        definer = _defining_class(cls, getter)
        if definer not in (None, nn.Module) and _defining_class(cls, setter) is not None:
            return getter, setter
    return None


def covered_by_state_dict(value: object) -> frozenset[str]:
    """Return the names of the attributes that an object's own `state_dict` stands for."""
    if isinstance(value, torch.jit.ScriptModule):
        return frozenset(read_all(value))
    return _covered(type(value)) - declared(value, "also_saved")


@cached_by_class
def _covered(cls: type) -> frozenset[str]:
    """The author of a `state_dict` knew the attributes that its class and their bases assign.

    That author did not know those that a subclass or any other code assigns.
    """
    methods = state_methods(cls)
    assert methods is not None
    definer = _defining_class(cls, methods[0])
    assert definer is not None
    covered: set[str] = set()
    for base in definer.__mro__:
        covered |= _assigned_names(base)
        # `setattr`, `vars(self)` and frozen dataclasses name an attribute with a string.
        covered |= {
            text for code in _method_code(base) for text in code.co_consts if type(text) is str
        }
    for subclass in {*cls.__mro__} - {*definer.__mro__}:
        covered -= _assigned_names(subclass)
    return frozenset(covered)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def functions_behind(member: object) -> list[Any]:
    """Return the functions of a property or of a static or class method."""
    if isinstance(member, property):
        return [member.fget, member.fset]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, functools.cached_property):
        return [member.func]
    return []


def _assigned_names(cls: type) -> set[str]:
    names = {
        name for name, member in vars(cls).items() if isinstance(member, functools.cached_property)
    }
    for code in _method_code(cls):
        names |= {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    return names


def _method_code(cls: type) -> Iterator[types.CodeType]:
    for member in vars(cls).values():
        for function in functions_behind(member) or [member]:
            if inspect.isfunction(function):
                yield from nested_code(function.__code__)
                undecorated = inspect.unwrap(function)
                if undecorated is not function and inspect.isfunction(undecorated):
                    yield from nested_code(undecorated.__code__)


def _defining_class(cls: type, method: str) -> type | None:
    return next((base for base in cls.__mro__ if method in vars(base)), None)


def _namespace(value: object) -> Any:
    """Return an object's `__dict__`, past any `__getattr__` of its own."""
    if isinstance(value, type):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
