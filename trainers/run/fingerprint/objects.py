"""The parts of classes, containers, torch modules and other objects.

Each function yields a part with the suffix that leads to it, such as `.weight` or `[0]`.
"""

import collections
import copyreg
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torchrl.envs import Transform

from torchgrid.trainers.run.fingerprint.functions import Text
from torchgrid.trainers.run.fingerprint.leaves import is_literal, leaf_text, shortened
from torchgrid.trainers.run.fingerprint.libraries import Libraries

Parts = Iterator[tuple[str, Any]]

_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    type(functools.cache(abs)): ("__wrapped__",),
}
_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.partialmethod)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def class_parts(cls: type) -> Parts:
    """Yield the bases, methods and attributes of a user's class."""
    for index, base in enumerate(cls.__bases__):
        yield f".__bases__[{index}]", base
    for name, member in sorted(vars(cls).items()):
        if name == "__pydantic_fields__":
            yield ".model_fields", member
        elif not _is_bookkeeping(name, member):
            yield f".{name}", member


def object_parts(value: Any, libraries: Libraries) -> Parts:
    """Yield the parts of anything but a class, a function or a leaf."""
    if type(value) in (list, tuple):
        yield from _items(value)
    elif type(value) in (set, frozenset):
        yield from _items(sorted(value, key=_sort_key))
    elif type(value) in (dict, types.MappingProxyType):
        yield from _entries(value)
    elif type(value) in _WRAPPER_ATTRIBUTES:
        for name in _WRAPPER_ATTRIBUTES[type(value)]:
            yield f".{name}", getattr(value, name)
    elif type(value) is functools.partial:
        yield ".func", value.func
        yield ".args", value.args
        yield from _attributes(value.keywords)
    elif isinstance(value, weakref.ref):
        yield "()", value()
    elif inspect.ismodule(value):
        members = vars(value).items()
        yield from _attributes({name: member for name, member in members if name[:2] != "__"})
    elif isinstance(value, nn.Module):
        yield from _module_parts(value)
    else:
        yield from _pickled_parts(value, libraries)


def _is_bookkeeping(name: str, member: Any) -> bool:
    """Return whether Python or a decorator put this in the class, as it does `__doc__`."""
    if name == "_abc_impl" or name.startswith("__annotate"):
        return True
    return name.startswith("__") and name.endswith("__") and not isinstance(member, _METHODS)


def _items(items: Iterable[Any]) -> Parts:
    items = list(items)
    yield ".length", len(items)
    for index, item in enumerate(items):
        yield f"[{index}]", item


def _entries(mapping: Mapping[Any, Any]) -> Parts:
    """The order of the entries does not count, just as it does not for `==`."""
    yield ".length", len(mapping)
    for index, key in enumerate(sorted(mapping, key=_sort_key)):
        if is_literal(key):
            yield f"[{shortened(repr(key))}]", mapping[key]
        else:
            yield f".keys[{index}]", key
            yield f".values[{index}]", mapping[key]


def _attributes(attributes: Mapping[Any, Any]) -> Parts:
    for name in sorted(attributes, key=str):
        yield f".{name}", attributes[name]


def _sort_key(value: Any) -> str:
    """Order a set alike in every process. A tie can only keep equal runs apart."""
    if isinstance(value, tuple):
        return repr([_sort_key(item) for item in value])
    if isinstance(value, frozenset):
        return repr(sorted(map(_sort_key, value)))
    if (text := leaf_text(value, "")) is not None:
        return text
    name = getattr(value, "__qualname__", type(value).__qualname__)
    literals = [item for item in _own_attributes(value).items() if is_literal(item[1])]
    return repr((name, sorted(literals)))


def _module_parts(module: nn.Module) -> Parts:
    """Name the parts as the module's own code does, and leave out its empty tables of hooks."""
    yield ".__class__", type(module)
    yield ".layer names", Text(shortened(" ".join(module._modules)))
    attributes = _own_attributes(module)
    for name in _MODULE_INTERNALS:
        internal = attributes.pop(name, None)
        if name.endswith("_hooks") and internal:
            attributes[name] = list(internal.values())  # the keys count the process's hooks
    if isinstance(module, Transform):  # an environment sets these, and its mode, when it uses one
        for name in ("_container", "_parent"):
            attributes.pop(name, None)
    elif not module.training and not isinstance(module, nn.ModuleList):
        attributes["training"] = False
    yield from _attributes({**attributes, **module._parameters, **module._buffers})
    yield from _attributes(module._modules)


def _pickled_parts(value: Any, libraries: Libraries) -> Parts:
    """Ask the pickle protocol what an object consists of. One that can't say is unknown."""
    kind = type(value)
    with warnings.catch_warnings(action="ignore"):
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a global, such as a function written in C
        yield ".name", Text(f"{getattr(value, '__module__', None)}.{reduced}")
        if libraries.name_of(kind) is None:
            yield from _attributes(_own_attributes(value))
        return

    maker, arguments, *optional = reduced
    state, items, entries = (*optional, None, None, None)[:3]
    yield ".__class__", kind
    if isinstance(value, set | frozenset):
        arguments = (frozenset(value),)
    if len(arguments) > 1 or maker is not copyreg.__newobj__:  # type: ignore[attr-defined]
        yield ".__reduce__", (maker, *arguments)
    if items is not None:
        yield from _items(items)
    if entries is not None:
        entries = dict(entries)
        yield from _entries(entries)
        if isinstance(value, collections.OrderedDict):
            yield ".order", list(entries)
    yield from _state_parts(value, state, libraries)


def _state_parts(value: Any, state: Any, libraries: Libraries) -> Parts:
    """A user's `__getstate__` may drop what still decides a run, so its attributes count too."""
    attributes = {}
    if type(state) is dict:
        attributes = _without_cached(value, state)
    elif state is not None:
        yield ".__getstate__", state
    if libraries.name_of(type(value)) is None:
        attributes |= _own_attributes(value)
    yield from _attributes(attributes)


def _own_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return {}
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return _without_cached(value, {**(in_dict or {}), **(in_slots or {})})


def _without_cached(value: Any, attributes: dict[Any, Any]) -> dict[Any, Any]:
    """A cached property follows from the rest, and is there only once it has been read."""
    return {
        name: attribute
        for name, attribute in attributes.items()
        if not isinstance(getattr(type(value), str(name), None), functools.cached_property)
    }
