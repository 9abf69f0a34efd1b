"""The Python state that some code can reach: attributes, containers, closures and globals.

A trace freezes all of it, so compiled code holds only for as long as none of it changes.
"""

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

_MOST_HOLDERS, _MOST_ENTRIES = 5_000, 100_000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)
_MISSING = object()


class Executed(NamedTuple):
    """What one call ran. Code is foreign unless it is torch's, torchgrid's or Python's own."""

    names: set[str]
    """Every name that any of the code mentions."""
    foreign: set[types.CodeType]


class _Holder(NamedTuple):
    path: str
    target: Any
    """A dict, a class, a list, a set, an array or a closure's cell."""
    keys: Collection[str] | None
    """The only ones that matter, if they are attributes or globals."""
    before: dict[Any, Any]


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_standard(package: str) -> bool:
    package = package.replace("typing_extensions", "typing")  # which it patches
    return package in sys.stdlib_module_names or package.startswith("namedtuple_")


def is_foreign(module: object) -> bool:
    package = package_of(module)
    return package not in ("torch", "torchgrid") and not is_standard(package)


def names_in(code: types.CodeType) -> set[str]:
    """The attributes and globals that a function may read. Text counts, because of `getattr`."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    text = (each for each in code.co_consts if isinstance(each, str))
    return {code.co_name, *code.co_names, *text}.union(*inner)


class PythonState:
    """A record of all that can be reached from `roots`, or of just what `executed` mentions.

    Attributes:
        tensors: By id, the contiguous tensors in it. Their values may change.
        obstacles: By path, why the record may miss a change there.
        lazy: The paths of weights that get their shape at their first use.
    """

    def __init__(self, roots: Mapping[str, Any], executed: Executed | None = None) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.obstacles: dict[str, str] = {}
        self.lazy: list[str] = []
        self._executed, self._holders, self.paths = executed, list[_Holder](), dict[int, str]()
        self._own_names: set[str] = set().union(
            *map(names_in, executed.foreign if executed else ())
        )
        self._waiting = collections.deque[tuple[str, Any, Collection[str]]](
            (path, each, ()) for path, each in roots.items()
        )
        hooks = (item for item in vars(nn.modules.module).items() if item[0].startswith("_global"))
        self._waiting += ((f"torch's {name}", each, ()) for name, each in hooks)
        seen: dict[int, Any] = {}
        while self._waiting and len(self._holders) < _MOST_HOLDERS:
            path, value, names = self._waiting.popleft()
            if id(value) not in seen or (isinstance(value, types.ModuleType) and not executed):
                seen[id(value)] = value
                self._visit(path, value, names)
        if self._waiting:
            self.obstacles[self._waiting[0][0]] = "is among too many objects to check for changes"
        # Most holders are dicts, whose values one pass compares in some microseconds.
        quick = [each for each in self._holders if isinstance(each.target, dict)]
        self._views = [view for each in quick for view in (each.target, each.target.values())]
        self._lengths, self._items = [*map(len, self._views)], [*chain.from_iterable(self._views)]
        self._others = [each for each in self._holders if not isinstance(each.target, dict)]
        self._layouts = [*map(_layout, self.tensors.values())]

    def change(self) -> str | None:
        """Return the path of something that has changed since the record was made, if any has."""
        same = [*map(len, self._views)] == self._lengths and all(
            map(operator.is_, chain.from_iterable(self._views), self._items)
        )
        for holder in self._others if same else self._holders:
            for key in _changed_keys(holder):
                return _path_of(holder.path, holder.keys, key)
        for (key, tensor), layout in zip(self.tensors.items(), self._layouts, strict=True):
            if _layout(tensor) != layout:
                return self.paths[key]
        return None

    def restore(self) -> None:
        for holder in self._holders:
            if keys := [*_changed_keys(holder)]:
                _write(holder.target, holder.before, keys)

    @contextlib.contextmanager
    def swapped(self, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Meanwhile the stand-ins are wherever the tensors were. Then all is restored."""
        others = dict(zip(map(id, tensors), stand_ins, strict=True))
        try:
            for _, target, _, before in self._holders:
                if swaps := {k: others[id(v)] for k, v in before.items() if id(v) in others}:
                    _write(target, before | swaps, swaps)
            yield
        finally:
            self.restore()

    def _visit(self, path: str, value: Any, names: Collection[str]) -> None:
        executed, kind = self._executed, type(value)
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                self.lazy.append(path)
            elif kind in (Tensor, nn.Parameter) and value.is_contiguous():
                self.tensors[id(value)], self.paths[id(value)] = value, path
        elif isinstance(value, types.FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, types.ModuleType):
            if is_foreign(value.__name__):
                self._hold(path, vars(value), self._own_names if executed else names)
        elif isinstance(value, type):
            for base in value.__mro__:
                if is_foreign(base.__module__) or nn.Module in base.__mro__[1:]:
                    self._hold(base.__name__, base, self._attributes())
        elif isinstance(value, tuple | frozenset):
            self._queue(path, value)
        elif isinstance(value, dict | list | set | collections.deque | types.CellType | np.ndarray):
            self._hold(path, value, None)
        elif isinstance(value, Iterator) or hasattr(kind, "random"):
            self.obstacles[path] = "has a state of its own, which a compiled program would freeze"
        elif isinstance(value, nn.Module) or package_of(kind.__module__) != "torchgrid":
            self._visit_object(path, value)

    def _visit_object(self, path: str, value: Any) -> None:
        inner = ("__self__", "__func__", "__wrapped__", "fget")
        if isinstance(value, functools.partial):
            self._queue(path, (value.func, value.args, value.keywords))
        elif not isinstance(value, nn.Module):
            self._queue(
                path, (getattr(value, name) for name in inner if hasattr(type(value), name))
            )
        if is_foreign(type(value).__module__) and getattr(type(value), "__slots__", None):
            self.obstacles[path] = "has __slots__, which can't be checked for changes"
        if type(getattr(value, "__dict__", None)) is dict:
            self._hold(path, vars(value), self._attributes())
        self._queue(path, [type(value)])

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code, executed = function.__code__, self._executed
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._queue(name, [cell])
        if code in executed.foreign if executed else is_foreign(function.__module__):
            self._queue(path, (function.__defaults__, function.__kwdefaults__))
            self._hold(path, vars(function), self._attributes())
            self._hold("", function.__globals__, names_in(code))

    def _attributes(self) -> Collection[str]:
        """Which attributes matter. Code that builds their names may read any."""
        if self._executed is None or self._own_names & {"getattr", "vars", "__dict__"}:
            return _ALL
        return self._executed.names

    def _hold(self, path: str, target: Any, keys: Collection[str] | None) -> None:
        if (target.size if isinstance(target, np.ndarray) else _size(target)) > _MOST_ENTRIES:
            self.obstacles[path] = "is too large to check for changes"
            return
        contents = dict(_contents(target))
        self._holders.append(_Holder(path, target, keys, contents))
        for key, value in contents.items():
            if isinstance(value, _PLAIN) or (keys is not None and key not in keys):
                continue
            self._waiting.append((_path_of(path, keys, key), value, keys or ()))

    def _queue(self, path: str, values: Any) -> None:
        self._waiting += ((path, each, ()) for each in values if not isinstance(each, _PLAIN))


class _Everything(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return name not in ("__dict__", "__annotations__", "__slotnames__")


_ALL = _Everything()


def _path_of(holder: str, keys: Collection[str] | None, key: object) -> str:
    """Name what a holder has under `key`, as the user's code would."""
    if holder.endswith(("._modules", "._parameters", "._buffers")):
        return _joined(holder.rpartition(".")[0], key)
    return holder if keys is None else _joined(holder, key)


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _size(target: Any) -> int:
    return 1 if isinstance(target, type | types.CellType) else len(target)


def _contents(target: Any) -> Mapping[Any, Any]:
    if isinstance(target, dict):
        return target
    if isinstance(target, type):
        return vars(target)
    if isinstance(target, np.ndarray):
        return {0: target.tobytes()}
    if isinstance(target, types.CellType):
        return {} if target == types.CellType() else {0: target.cell_contents}
    return dict(enumerate(target))


def _changed_keys(holder: _Holder) -> Iterator[Any]:
    _, target, keys, before = holder
    now = _contents(target)
    if [*now] == [*before] and all(map(operator.is_, now.values(), before.values())):
        return
    for key in [*before, *now.keys() - before.keys()]:
        old, new = before.get(key, _MISSING), now.get(key, _MISSING)
        equal = old is new or (isinstance(old, _PLAIN) and type(old) is type(new) and old == new)
        if not equal and (keys is None or key in keys):
            yield key


def _write(target: Any, contents: dict[Any, Any], keys: Collection[Any]) -> None:
    """Give the target these contents, of which `keys` differ from what it has."""
    if isinstance(target, list | set | collections.deque):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(contents.values())
    elif isinstance(target, np.ndarray):
        target[...] = np.frombuffer(contents[0], target.dtype).reshape(target.shape)
    elif isinstance(target, types.CellType):
        target.cell_contents = contents.get(0)
    else:
        is_dict = isinstance(target, dict)
        put, remove = (operator.setitem, operator.delitem) if is_dict else (setattr, delattr)
        for key in keys:
            put(target, key, contents[key]) if key in contents else remove(target, key)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.stride(), has_hooks(tensor)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
