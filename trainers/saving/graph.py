"""Every object that a run's state reaches, with the ways to it."""

import argparse
import collections
import enum
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchgrid.trainers.saving import arrays, attributes, kinds, values
from torchgrid.trainers.saving.classifying import kind_of
from torchgrid.trainers.saving.code import Code, GlobalVariable, name_of

Label = str | int
"""The name of an attribute or a variable, or the position of an item. A dict's entry with a string
for its key has that key in brackets."""

_MOST_PARENTS = 4  # A resume may lack a callback, so an object is sought along a few ways.


class Owner(enum.IntEnum):
    """Whose an object is, which decides how much of it is saved."""

    RUN = 0  # All of it is saved.
    CALLER = 1  # Only what the run has changed is saved: it lies behind a variable or a class.
    CALLBACK = 2  # The same, and it may be a connection to the outside.


@dataclass(frozen=True)
class Roots:
    """Where a run's state starts.

    Attributes:
        state: By name, the objects that belong to the run.
        callbacks: By name, the callbacks.
        fixed: Objects that are saved elsewhere or never change.
        by_attribute: An object whose `state_dict` is not to be called, as it would call us.
        follows_variables: Whether the variables of functions and classes are state too.
    """

    state: Mapping[str, Any]
    callbacks: Mapping[str, Any] = field(default_factory=dict)
    fixed: Iterable[object] = ()
    by_attribute: object = None
    follows_variables: bool = True


@dataclass(eq=False, slots=True)
class Node:
    """One object, as it was when the graph was made.

    Attributes:
        parents: The first few nodes that hold it, each with its label there. A root's is None.
        followed: What it reaches but a resume does not assign, such as a function's variables.
        not_saved: The names that are declared to need no saving.
        digest: A hash of the values of an array that is the caller's.
        alias: For a tensor at the start, a view of its memory, to notice an assignment to `.data`.
        changed: The attributes and entries that a checkpoint has found changed. None stands for
            the contents as a whole. They are saved from then on, even if they change back.
    """

    value: Any
    cls: type
    kind: kinds.Kind
    owner: Owner
    parents: list[tuple["Node | None", Label]]
    header: Any = None
    items: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    followed: dict[str, Any] = field(default_factory=dict)
    not_saved: frozenset[str] = frozenset()
    digest: str | None = None
    alias: Tensor | None = None
    changed: frozenset[Label | None] = frozenset()

    def children(self) -> Iterator[tuple[Label, Any]]:
        """Yield each object that it holds, with its label."""
        is_mapping = isinstance(self.kind, kinds.Dictionary)
        for position, item in enumerate(self.items):
            if is_mapping and position % 2 and type(self.items[position - 1]) is str:
                yield f"[{self.items[position - 1]!r}]", item
            else:
                yield position, item
        yield from self.attributes.items()
        yield from self.followed.items()

    def is_callers(self, label: Label) -> bool:
        """Whether a child is saved only if the run has changed it."""
        if self.owner is not Owner.RUN or label in self.followed:
            return True
        return label in attributes.MODULE_HOOKS and issubclass(self.cls, nn.Module)

    def lineage(self) -> list[tuple["Node | None", Label]]:
        """Return the first way to it from a root, as each holder with the label that it follows."""
        steps = [self.parents[0]]
        while (holder := steps[-1][0]) is not None:
            steps.append(holder.parents[0])
        return steps[::-1]

    def path(self) -> str:
        """Return the way to it for a message, such as `algorithm.readers[0]`."""
        path = ""
        for holder, label in self.lineage():
            if isinstance(label, int):
                assert holder is not None
                path += f"[{label}]" if holder.kind in (kinds.COLLECTION, kinds.IMMUTABLE) else ""
            elif holder is None:
                path = label
            elif label not in ("__class__", "__func__", "__wrapped__"):
                path += label if label.startswith("[") else f".{label}"
        return path


class Graph:
    """The objects that `roots` reach now.

    Args:
        roots: Where to start.
        code: The code that the run has reached.
        start: The graph of the run's start, or None if this is that graph.

    Attributes:
        nodes: By the `id` of each object, nearest to the first root first.
    """

    def __init__(self, roots: Roots, code: Code, start: "Graph | None" = None) -> None:
        self.nodes: dict[int, Node] = {}
        self.roots = {**roots.state, **roots.callbacks}
        self._code, self._start, self._by_attribute = code, start, roots.by_attribute
        self._follows_variables = roots.follows_variables
        self._fixed = {id(value) for value in roots.fixed}
        self._unconnected: dict[int, object] = {}

        # An object that both the run and its caller hold is the run's, so the run's come first.
        self._postponed: list[tuple[Node, Label, Any]] = []
        for name, value in roots.state.items():
            self._walk(None, name, value, Owner.RUN)
        for parent, label, value in self._postponed:
            self._walk(parent, label, value, Owner.CALLER)
        for name, value in roots.callbacks.items():
            self._walk(None, name, value, Owner.CALLBACK)

    def add_fixed(self, name: str, value: object) -> None:
        """Add a root that has no state of its own."""
        self.roots[name] = value
        self._fixed.add(id(value))
        self._walk(None, name, value, Owner.RUN)

    def _walk(self, holder: Node | None, name: Label, top: Any, owner: Owner) -> None:
        waiting = collections.deque([(holder, name, top)])
        while waiting:
            parent, label, value = waiting.popleft()
            node = self.nodes.get(id(value))
            if node is not None:
                if len(node.parents) < _MOST_PARENTS:
                    node.parents.append((parent, label))
                continue
            node = self._add(value, owner, parent, label)
            for child_label, child in node.children():
                if values.is_plain(child) or values.is_plain_tuple(child):
                    continue
                if owner is Owner.RUN and node.is_callers(child_label):
                    self._postponed.append((node, child_label, child))
                else:
                    waiting.append((node, child_label, child))

    def _add(self, value: Any, owner: Owner, parent: Node | None, label: Label) -> Node:
        kind = self._kind(value)
        if kind is kinds.DEFINITION:
            owner = max(owner, Owner.CALLER)
        node = self.nodes[id(value)] = Node(value, type(value), kind, owner, [(parent, label)])
        if kind.has_attributes:
            node.not_saved = attributes.declared(value, "not_saved")
        if kind in (kinds.DEFINITION, kinds.VARIABLE) and parent is not None:
            node.not_saved |= parent.not_saved  # A class speaks for its methods' variables too.

        node.header = kind.header(value)
        if self._start is not None or kind not in (kinds.STATEFUL, kinds.ENVIRONMENT):
            node.items = kind.items(value)
        if kind is kinds.ARRAY and owner is not Owner.RUN:
            node.digest = arrays.digest(value)
        if kind is kinds.ARRAY and self._start is None and isinstance(value, Tensor):
            node.alias = value.detach()
        if kind is kinds.DEFINITION:
            self._read_definition(node)
        elif kind.has_attributes:
            self._read_attributes(node)
        node.followed |= _parts_of(value, kind)
        for name in node.not_saved:
            node.attributes.pop(name, None)
            node.followed.pop(name, None)
        return node

    def _kind(self, value: Any) -> kinds.Kind:
        if id(value) in self._fixed:
            return kinds.FIXED
        kind = kind_of(value)
        if kind is kinds.FIXED and self._start is not None and self._existed(value):
            was_opaque = self._start.nodes[id(value)].kind is kinds.OPAQUE
            return kinds.OPAQUE if was_opaque else kind  # A file that was read to its end stays so.
        if kind is kinds.VARIABLE and not self._existed(value):
            return _kind_of_late_variable(value)
        # Only an object that a resume makes too can be given to its `load_state_dict`.
        can_have_state_dict = kind.has_class or kind is kinds.OPAQUE
        if can_have_state_dict and self.has_state_dict(value) and self._existed(value):
            return kinds.STATEFUL
        if kind is kinds.INSTANCE and self._is_connection(value):
            return kinds.OPAQUE
        return kind

    def has_state_dict(self, value: object) -> bool:
        """Whether an object says itself what its state is."""
        return value is not self._by_attribute and bool(attributes.state_methods(type(value)))

    def can_create(self, value: Any, kind: kinds.Kind) -> bool:
        """Whether a resume could make an object that the run made, given all that it holds."""
        if kind is kinds.DEFINITION:
            return self._existed(value) or self._code.find(name_of(value)) is value
        if kind is kinds.METHOD:
            try:
                return bool(kind.create(None, kind.header(value), kind.items(value)) == value)
            except (AttributeError, TypeError):
                return False
        if kind.has_class and not self.can_create(type(value), kinds.DEFINITION):
            return False
        return kind.can_create

    def _existed(self, value: object) -> bool:
        return self._start is None or id(value) in self._start.nodes

    def _read_attributes(self, node: Node) -> None:
        node.attributes = attributes.read_all(node.value)
        if node.kind is kinds.STATEFUL:
            for name in attributes.covered_by_state_dict(node.value) & node.attributes.keys():
                attribute = node.attributes.pop(name)
                # No `state_dict` holds the variables of a function, such as those of a `LambdaLR`.
                listed = attribute if type(attribute) is list else [attribute]
                for position, function in enumerate(listed):
                    if type(function) is types.FunctionType and self._existed(function):
                        node.followed[f"{name}[{position}]"] = function

    def _read_definition(self, node: Node) -> None:
        value = node.value
        self._code.note(value)
        if not self._follows_variables:
            return
        is_library = self._code.is_library(getattr(value, "__module__", None))
        if isinstance(value, types.FunctionType):
            node.followed = self._code.reached_by(value)
        elif not isinstance(value, type):
            functions = attributes.functions_behind(value) or [getattr(value, "__wrapped__", None)]
            node.followed = dict(zip(("__func__", "fset"), functions, strict=False))
            return
        elif not is_library:
            node.followed = {f"__bases__[{n}]": base for n, base in enumerate(value.__bases__)}
        if is_library or isinstance(value, enum.EnumType):
            return
        for name, member in attributes.read_all(value).items():
            is_pythons = name.startswith("__") and name.endswith("__")
            if name not in ("_abc_impl", "not_saved") and (
                not is_pythons or inspect.isroutine(member)
            ):
                node.attributes[name] = member

    def _is_connection(self, value: object) -> bool:
        """Whether a library's object holds what can't be saved, as a dashboard's client does.

        Half of such an object must not be restored. In an object of the user's, each attribute is
        judged by itself, since the user can declare it.
        """
        is_container = isinstance(value, nn.Module | types.SimpleNamespace | argparse.Namespace)
        if is_container or value is self._by_attribute or id(value) in self._unconnected:
            return False
        if not self._code.is_library(type(value).__module__):
            return False
        visited, waiting = {id(value): value}, [value]
        while waiting:
            current = waiting.pop()
            kind = kinds.FIXED if id(current) in self._fixed else kind_of(current)
            if current is not value and self.has_state_dict(current) and self._existed(current):
                continue
            if kind is kinds.OPAQUE or not (
                self._existed(current) or self.can_create(current, kind)
            ):
                return True
            if kind not in (kinds.INSTANCE, kinds.COLLECTION, kinds.DICTIONARY, kinds.IMMUTABLE):
                continue
            not_saved = attributes.declared(current, "not_saved")
            held = [
                item for name, item in attributes.read_all(current).items() if name not in not_saved
            ]
            for child in [*kind.items(current), *held]:
                is_known = id(child) in visited or id(child) in self._unconnected
                if not is_known and not values.is_plain(child):
                    visited[id(child)] = child
                    waiting.append(child)
        self._unconnected |= visited
        return False


def _parts_of(value: Any, kind: kinds.Kind) -> dict[str, Any]:
    """Return the code and the parts that have state of their own and that an object is tied to."""
    if kind is kinds.ENVIRONMENT:
        sim = getattr(value, "sim", value)
        return samplers_of(sim) | {"transform": getattr(sim, "transform", None)}
    if type(value) is types.MethodType:
        return {"__func__": value.__func__}
    if kind.has_class and type(value) not in (list, tuple, dict, set, collections.OrderedDict):
        return {"__class__": type(value)}
    return {}


def samplers_of(sim: Any) -> dict[str, Any]:
    """Return by name the sampler of a batch, or that of each task of a mixture."""
    samplers = {f"sampler {n}": part.sampler for n, part in enumerate(getattr(sim, "parts", ()))}
    samplers["sampler"] = sim.sampler
    return {name: sampler for name, sampler in samplers.items() if sampler is not None}


def _kind_of_late_variable(variable: object) -> kinds.Kind:
    """A module that was imported during the run has no values from the start to compare with."""
    if not isinstance(variable, GlobalVariable):
        return kinds.FIXED
    value = variable.namespace.get(variable.name)
    if values.is_plain(value):
        return kinds.OPAQUE if variable.is_assigned else kinds.FIXED
    kind = kind_of(value)
    if kind in (kinds.DEFINITION, kinds.FIXED) or not kind.is_mutable:
        return kinds.VARIABLE
    return kinds.OPAQUE
