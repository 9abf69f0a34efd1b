"""A snapshot of the Python objects that some code can reach.

It serves to undo a dry run, to put a trace's tensors in place of a module's, and to tell cheaply
that nothing has changed. Whether a change matters is for a `Recording` to decide.
"""

import collections
import contextlib
import dataclasses
import dis
import functools
import gc
import operator
import sys
import types
import weakref
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchgrid.compiler.user_code import is_framework, is_user_module, package_of

_MOST_HOLDERS = 5_000
_MOST_ENTRIES = 100_000
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)
_IMMUTABLE = (*_SCALARS, range, slice, types.EllipsisType, np.dtype, torch.dtype, torch.device)
_SEQUENCES = (list, set, collections.deque)
_LRU_CACHE = type(functools.lru_cache(len))
_DEFINED_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_READABLE_C_TYPES = {object, types.SimpleNamespace, tuple, frozenset, dict, *_SEQUENCES}
_READABLE_C_TYPES |= {collections.OrderedDict, collections.defaultdict, property}
_DYNAMIC_LOOKUPS = {"getattr", "vars", "__dict__"}
_BOOKKEEPING = {"__dict__", "__annotations__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__"}
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_MISSING = object()


@dataclass
class Executed:
    """The functions that one call ran."""

    names: set[str] = field(default_factory=set)
    """Every attribute and global that any of them mentions."""
    code: set[types.CodeType] = field(default_factory=set)
    user_code: dict[types.CodeType, dict[str, Any]] = field(default_factory=dict)
    """The user's functions among them, each with its globals."""

    def update(self, other: "Executed") -> None:
        """Add what another call ran."""
        self.names |= other.names
        self.code |= other.code
        self.user_code |= other.user_code


class _Holder(NamedTuple):
    """Something mutable, with what it held at the time of the snapshot."""

    path: str
    target: Any
    """A dict, a class, a list, a set, a deque, an array, a closure's cell, a cache or `_Slots`."""
    names: Container[str] | None
    """The attributes or globals that matter. It is None for a container, where every entry does."""
    contents: dict[Any, Any]


class _Slots(NamedTuple):
    """Stands for the `__slots__` of an object."""

    owner: object


class _AllNames:
    def __contains__(self, name: object) -> bool:
        return name not in _BOOKKEEPING


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Return the attributes and globals that a function may read, by name or with `getattr`."""
    names = {code.co_name, *code.co_names}
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            names |= names_in(constant)
    return frozenset(names)


def layout_of(tensor: Tensor) -> tuple[object, ...]:
    """Return all that compiled code assumes of a tensor. Its values are free to change."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, has_hooks(tensor)


def has_hooks(tensor: Tensor) -> bool:
    """Return whether a hook sees the tensor's gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


class PythonState:
    """A snapshot of the attributes, containers, closures and globals that `roots` lead to.

    Args:
        roots: The objects to start from, by the name that messages give them.
        executed: If it is given, only the names that this code mentions are followed.

    Attributes:
        tensors: The contiguous tensors that were found, by id.
        paths: Where each of those was found, by id.
        lazy: The paths of weights that get their shape at their first use.
        stateful: The paths of iterators and random generators, whose use can't be undone.
        unreadable: The paths of the other objects that could change without `change` noticing.
    """

    def __init__(self, roots: Mapping[str, Any], executed: Executed | None = None) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.paths: dict[int, str] = {}
        self.lazy: list[str] = []
        self.stateful: list[str] = []
        self.unreadable: list[str] = []
        self._executed = executed
        self._holders: list[_Holder] = []
        self._pending = collections.deque[tuple[str, Any, Container[str]]]()

        self._user_code = executed.user_code if executed else {}
        self._user_names = frozenset[str]().union(*map(names_in, self._user_code))
        self._attributes: Container[str] = _AllNames()
        if executed and not self._user_names & _DYNAMIC_LOOKUPS:
            self._attributes = executed.names
        if "globals" in self._user_names:
            self.unreadable.append("globals()")

        self._walk(roots)
        self._prepare_quick_comparison()

    def change(self) -> str | None:
        """Return the path of something that has changed since the snapshot, if anything has."""
        is_quick = self._dicts_are_unchanged()
        for holder in self._other_holders if is_quick else self._holders:
            for key in _changed_keys(holder):
                return _path_of(holder.path, holder.names, key)
        if not is_quick:  # Something else has changed, such as the number of globals.
            self._prepare_quick_comparison()
        return None

    def restore(self) -> None:
        """Put back all that has changed since the snapshot."""
        for holder in self._holders:
            if keys := _changed_keys(holder):
                _write(holder.target, holder.contents, keys)

    @contextlib.contextmanager
    def swapped(self, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Put each stand-in wherever its tensor is, for the duration of the context."""
        stand_in_of = dict(zip(map(id, tensors), stand_ins, strict=True))
        with contextlib.ExitStack() as undo:
            for holder in self._holders:
                contents = dict(_contents(holder.target))
                swaps = {}
                for key, value in holder.contents.items():
                    # The place may hold another stand-in now, as for a loop within a trace.
                    if id(value) in stand_in_of and isinstance(contents.get(key), Tensor):
                        swaps[key] = stand_in_of[id(value)]
                if not swaps:
                    continue
                undo.callback(_write, holder.target, contents, swaps)
                _write(holder.target, contents | swaps, swaps)
            yield

    def _walk(self, roots: Mapping[str, Any]) -> None:
        """Visit the objects breadth first, so that a limit drops the most distant."""
        for path, root in roots.items():
            self._follow(path, [root])
        for name, hooks in vars(nn.modules.module).items():
            if name.startswith("_global"):
                self._follow(f"torch's {name}", [hooks])
        for code, namespace in self._user_code.items():
            self._visit_globals(code, namespace)
        visited: dict[object, Any] = {}  # Holding each object keeps its id unique.
        while self._pending and len(self._holders) < _MOST_HOLDERS:
            path, value, names = self._pending.popleft()
            # Each function reads other members of a module, so a module is visited for each.
            key = (id(value), names) if isinstance(value, types.ModuleType) else id(value)
            if key not in visited:
                visited[key] = value
                try:
                    self._visit(path, value, names)
                except Exception:  # Any object may refuse to be looked at.
                    self.unreadable.append(path)
        self.unreadable += [path for path, _, _ in self._pending]

    def _visit(self, path: str, value: Any, names: Container[str]) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(path, value)
        elif kind is types.FunctionType:
            self._visit_function(path, value)
        elif issubclass(kind, types.ModuleType):
            if not is_framework(vars(value).get("__name__")):
                self._hold(path, vars(value), names, names)
        elif issubclass(kind, type):
            for base in value.__mro__:
                if is_user_module(base.__module__) or nn.Module in base.__mro__[1:]:
                    self._hold(base.__name__, base, self._attributes)
        elif issubclass(kind, types.CellType | np.ndarray):
            self._hold(path, value, None)
        elif issubclass(kind, weakref.ref):
            self._follow(path, [value()])
        elif kind is _LRU_CACHE and self._executed:
            self._hold(path, value, None)
        elif kind is _LRU_CACHE:  # A dry run may fill a cache, which is then left as it is.
            self._follow(path, _contents(value).values())
        elif kind in (functools.partial, types.MethodType, types.MappingProxyType):
            self._follow(path, gc.get_referents(value))
        elif issubclass(kind, Iterator) or hasattr(kind, "random"):
            self.stateful.append(path)
        elif not _is_machinery(kind):
            self._visit_object(path, value)

    def _visit_tensor(self, path: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self.lazy.append(path)
        elif type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous():
            self.tensors[id(tensor)] = tensor
            self.paths[id(tensor)] = path

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._follow(name, [cell])
        if self._executed is None:
            matters = is_user_module(function.__module__)
        else:
            matters = code in self._executed.code and not is_framework(function.__module__)
        if not matters:
            return
        self._follow(path, [function.__defaults__, function.__kwdefaults__])
        self._hold(path, vars(function), self._attributes)
        if code not in self._user_code:  # The walk has started from those.
            self._visit_globals(code, function.__globals__)

    def _visit_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        members = names_in(code) | self._user_names
        self._hold("", namespace, _operands(code, _GLOBAL_OPERATIONS), members)
        for name in _operands(code, ("IMPORT_NAME",)):
            if name in sys.modules:
                self._pending.append((name, sys.modules[name], members))

    def _visit_object(self, path: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, tuple | frozenset):
            self._follow(path, value)
        elif isinstance(value, (dict, *_SEQUENCES)):
            self._hold(path, value, None)
        for wrapped in ("__self__", "__func__", "fget"):  # Methods and properties have these.
            if hasattr(kind, wrapped):
                self._follow(path, [getattr(value, wrapped, None)])
        if type(getattr(value, "__dict__", None)) is dict:
            self._hold(path, vars(value), self._attributes)
        if _slots_of(kind):
            self._hold(path, _Slots(value), self._attributes)
        self._follow(path, [kind])
        if _has_hidden_state(kind):
            self.unreadable.append(path)

    def _hold(
        self,
        path: str,
        target: Any,
        names: Container[str] | None,
        members: Container[str] | None = None,
    ) -> None:
        """Note what a mutable object holds, and go on to the entries that have these `names`. Of
        an entry that is a module, the `members` matter.
        """
        if _size(target) > _MOST_ENTRIES:
            self.unreadable.append(path)
            return
        contents = dict(_contents(target))
        self._holders.append(_Holder(path, target, names, contents))
        members = members or self._user_names
        for key, value in contents.items():
            if not isinstance(value, _IMMUTABLE) and (names is None or key in names):
                self._pending.append((_path_of(path, names, key), value, members))

    def _follow(self, path: str, values: Iterable[Any]) -> None:
        for value in values:
            if not isinstance(value, _IMMUTABLE):
                self._pending.append((path, value, self._user_names))

    def _prepare_quick_comparison(self) -> None:
        """List the entries of namespaces that matter, which one pass of `is` then compares."""
        self._other_holders: list[_Holder] = []
        self._namespaces: list[Mapping[Any, Any]] = []
        self._keys: list[Any] = []
        self._sized: list[Mapping[Any, Any]] = []
        for holder in self._holders:
            if not isinstance(holder.target, dict | type):
                self._other_holders.append(holder)
                continue
            namespace = _contents(holder.target)
            self._sized.append(namespace)
            for key in holder.contents:
                if holder.names is None or key in holder.names:
                    self._namespaces.append(namespace)
                    self._keys.append(key)
        self._lengths = list(map(len, self._sized))
        self._values = list(map(operator.getitem, self._namespaces, self._keys))

    def _dicts_are_unchanged(self) -> bool:
        if list(map(len, self._sized)) != self._lengths:
            return False
        values = map(operator.getitem, self._namespaces, self._keys)
        try:
            return all(map(operator.is_, values, self._values))
        except KeyError:
            return False


@functools.lru_cache(maxsize=4096)
def _operands(code: types.CodeType, operations: tuple[str, ...]) -> frozenset[str]:
    """Return the names that these operations take in a function, or in one within it."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname in operations}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _operands(constant, operations)
    return frozenset(names)


def _is_machinery(kind: type) -> bool:
    """Return whether it is one of torchgrid's classes such as `Sim`, which lead to everything."""
    is_data = issubclass(kind, nn.Module | tuple) or dataclasses.is_dataclass(kind)
    return package_of(kind.__module__) == "torchgrid" and not is_data


def _has_hidden_state(kind: type) -> bool:
    """Return whether instances keep something in C, as a `ctypes` number does."""
    if "__call__" in dir(kind) or hasattr(kind, "__get__"):  # A dry run checks what they do.
        return False
    in_c = (base for base in kind.__mro__ if base.__flags__ & _DEFINED_IN_C)
    return not _READABLE_C_TYPES.issuperset(in_c)


def _slots_of(kind: type) -> list[str]:
    names = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            members = vars(base).items()
            names += [name for name, each in members if type(each) is types.MemberDescriptorType]
    return names


def _path_of(holder: str, names: Container[str] | None, key: object) -> str:
    """Name what a holder has under `key`, as the user's code would."""
    if holder.endswith(("._modules", "._parameters", "._buffers")):
        holder = holder.rpartition(".")[0]
    elif names is None:
        return holder
    return f"{holder}.{key}" if holder else str(key)


def _size(target: Any) -> int:
    if isinstance(target, np.ndarray):
        return target.size
    return len(target) if isinstance(target, (dict, *_SEQUENCES)) else 1


def _contents(target: Any) -> Mapping[Any, Any]:
    if isinstance(target, dict):
        return target
    if isinstance(target, type):
        return vars(target)
    if isinstance(target, _Slots):
        names = _slots_of(type(target.owner))
        return {name: getattr(target.owner, name) for name in names if hasattr(target.owner, name)}
    if isinstance(target, np.ndarray):
        return dict(enumerate(target.flat)) if target.dtype.hasobject else {0: target.tobytes()}
    if isinstance(target, types.CellType):
        return dict(enumerate(gc.get_referents(target)))  # A cell may be empty.
    if type(target) is _LRU_CACHE:
        return {id(value): value for value in _held_by_cache(target)}
    return dict(enumerate(target))


def _held_by_cache(cache: object) -> Iterator[Any]:
    """Yield the function and the results of an `lru_cache`, without the links that order them."""
    for referent in gc.get_referents(cache):
        for value in referent.values() if type(referent) is dict else [referent]:
            if type(value).__name__ != "_lru_list_elem":
                yield value


def _changed_keys(holder: _Holder) -> list[Any]:
    now = _contents(holder.target)
    changed = []
    for key in holder.contents | dict(now):
        old, new = holder.contents.get(key, _MISSING), now.get(key, _MISSING)
        if old is new or (isinstance(old, _SCALARS) and type(old) is type(new) and old == new):
            continue
        if holder.names is None or key in holder.names:
            changed.append(key)
    return changed


def _write(target: Any, contents: dict[Any, Any], keys: Collection[Any]) -> None:
    """Give the target these contents, of which `keys` differ from what it has."""
    if isinstance(target, set):
        target.clear()
        target.update(contents.values())
    elif isinstance(target, list | collections.deque):
        target.clear()
        target.extend(contents.values())
    elif isinstance(target, np.ndarray) and not target.dtype.hasobject:
        target[...] = np.frombuffer(contents[0], target.dtype).reshape(target.shape)
    elif isinstance(target, types.CellType):
        target.cell_contents = contents.get(0)
    elif isinstance(target, type | _Slots):
        owner = target if isinstance(target, type) else target.owner
        for key in keys:
            if key in contents:
                setattr(owner, key, contents[key])
            else:
                delattr(owner, key)
    else:
        entries: Any = target.flat if isinstance(target, np.ndarray) else target
        for key in keys:
            if key in contents:
                entries[key] = contents[key]
            else:
                del entries[key]
