"""Writing a snapshot: the objects that a run reaches now, told in terms of those at its start."""

import hashlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchgrid.trainers.saving import arrays, kinds, values
from torchgrid.trainers.saving.code import GlobalVariable, name_of
from torchgrid.trainers.saving.graph import Graph, Label, Node, Owner
from torchgrid.trainers.saving.records import FORMAT, Holder, Place, Record, Unsaved, type_name

_ABSENT = object()


class Packer:
    """Makes one snapshot.

    Args:
        start: The objects at the run's start.
        now: The objects now.
    """

    def __init__(self, start: Graph, now: Graph) -> None:
        self._start, self._now = start, now
        self._recorded: list[Node] = []
        self._record_numbers: dict[Node, int] = {}
        self._placed: list[Node] = []
        self._place_numbers: dict[Node, int] = {}
        self._paths: dict[int, str] = {}

    def snapshot(self) -> dict[str, Any]:
        """Return tensors and plain values."""
        inputs = {}
        for node in self._now.nodes.values():
            before = self._before(node)
            if before is None or node.kind in (kinds.FIXED, kinds.OPAQUE):
                continue
            if node.owner is not Owner.RUN:
                _note_changes(before, node)
            if node.kind.is_mutable and (node.owner is Owner.RUN or before.changed):
                self._reference(node)
            elif node.owner is Owner.CALLER and (fingerprint := fingerprint_of(before)):
                inputs[self._place(before, with_path=True)] = fingerprint

        # Writing a record may ask for more records, and a place for more places.
        records = [self._record(node) for node in self._recorded]
        unsaved = [tuple(problem) for problem in self._unsaved()]
        places = [tuple(self._describe_place(node)) for node in self._placed]

        numbers = [
            number
            for number, record in enumerate(records)
            if record.kind == kinds.ARRAY.name and record.contents == "all"
        ]
        memory, layouts = arrays.pack([self._recorded[number].value for number in numbers])
        return {
            FORMAT: True,
            "records": [*map(tuple, records)],
            "places": places,
            "memory": memory,
            "rebound": [number for number in numbers if self._is_rebound(self._recorded[number])],
            "layouts": dict(zip(numbers, map(tuple, layouts), strict=True)),
            "inputs": inputs,
            "unsaved": unsaved,
        }

    def _before(self, node: Node) -> Node | None:
        """Return the same object's node from the start of the run, if it existed then."""
        return self._start.nodes.get(id(node.value))

    def _is_rebound(self, node: Node) -> bool:
        before = self._before(node)
        if before is None or not isinstance(node.value, Tensor):
            return False
        return arrays.is_rebound(node.value, before.alias)

    def _encode(self, value: Any) -> Any:
        if values.is_plain(value):
            return value
        if values.is_plain_tuple(value):
            return [*value]
        return (self._reference(self._now.nodes[id(value)]),)

    def _reference(self, node: Node) -> int:
        if node not in self._record_numbers:
            self._record_numbers[node] = len(self._recorded)
            self._recorded.append(node)
        return self._record_numbers[node]

    def _record(self, node: Node) -> Record:
        before = self._before(node) if _is_found_by_place(node) else None
        if before is None:
            place, contents, items, deleted = None, "all", node.items, []
            names = [] if node.kind is kinds.DEFINITION else [*node.attributes]
        else:
            place = self._place(before, with_path=node.owner is not Owner.RUN)
            contents, items = _contents_to_save(before, node)
            names = _attributes_to_save(before, node)
            deleted = [name for name in before.attributes if name not in node.attributes]

        header = node.header if contents == "all" else None
        return Record(
            kind=node.kind.name,
            type_name=type_name(node),
            place=place,
            cls=self._reference(self._class_node(node)) if node.kind.has_class else None,
            contents=contents,
            header=name_of(node.value) if node.kind is kinds.DEFINITION else header,
            items=[*map(self._encode, items)],
            attributes={name: self._encode(node.attributes[name]) for name in names},
            deleted=deleted,
            owner=int(node.owner),
        )

    def _class_node(self, node: Node) -> Node:
        """Return the node of an object's class. The walk passes over those of plain containers."""
        if id(node.cls) not in self._now.nodes:
            class_node = Node(node.cls, type, kinds.DEFINITION, Owner.CALLER, [(node, "__class__")])
            self._now.nodes[id(node.cls)] = class_node
        return self._now.nodes[id(node.cls)]

    def _place(self, before: Node, with_path: bool = False) -> int:
        if before not in self._place_numbers:
            self._place_numbers[before] = len(self._placed)
            self._placed.append(before)
        number = self._place_numbers[before]
        if with_path:
            self._paths[number] = before.path()
        return number

    def _describe_place(self, before: Node) -> Place:
        parents = [
            (None if parent is None else self._place(parent), label)
            for parent, label in before.parents
        ]
        return Place(type_name(before), parents, self._paths.get(self._place(before)))

    def _unsaved(self) -> Iterator[Unsaved]:
        """Yield what is opaque, and what the run made and a resume could not make again."""
        for node in self._now.nodes.values():
            name = type_name(node)
            is_needed = node in self._record_numbers and self._before(node) is None
            if isinstance(node.value, GlobalVariable) and node.kind is kinds.OPAQUE:
                description = "in a module that was imported during the run"
                remedy = "import that module at the top of the file"
            elif node.kind is kinds.OPAQUE and (self._before(node) or _is_iterator(node)):
                description = f"a {name}"
                remedy = "give it, or the object that holds it, a state_dict and a load_state_dict"
            elif node.kind is kinds.OPAQUE or (is_needed and not self._can_create(node)):
                is_function = node.kind is kinds.DEFINITION and not isinstance(node.value, type)
                description = f"a {'function' if is_function else name}"
                remedy = "make it before the first update, or give its holder a state_dict"
            else:
                continue
            # A callback's files and clients are made anew by its caller. An iterator is state.
            is_handle = node.kind in (kinds.FIXED, kinds.OPAQUE) and not _is_iterator(node)
            blocks_resume = node.owner is not Owner.CALLBACK or not is_handle
            yield Unsaved(
                f"{node.path()}, {description}, can't be saved",
                _with_declaration(remedy, node),
                self._holders(node),
                blocks_resume,
                self._record_numbers.get(node),
            )

    def _can_create(self, node: Node) -> bool:
        if node.parents[0][1] == "__class__":  # Its instances are reported.
            return True
        return self._now.can_create(node.value, node.kind)

    def _holders(self, node: Node) -> list[tuple[Any, ...]]:
        holders = []
        steps: list[tuple[Node | None, Label | None]] = [*node.lineage(), (node, None)]
        for holder, label in steps:
            if holder is None:
                continue
            before = self._before(holder) or self._start.nodes.get(id(holder.cls))
            if before is not None:
                had_state_dict = self._now.has_state_dict(holder.value)
                holders.append(tuple(Holder(self._place(before), label, had_state_dict)))
        return holders


def fingerprint_of(node: Node) -> str | None:
    """Return a hash of a variable of the caller's, or of the array or the container in one."""
    parent = node.parents[0][0]
    is_in_variable = parent is not None and parent.kind is kinds.VARIABLE
    if node.kind is not kinds.VARIABLE and not is_in_variable:
        return None
    contents = [node.header, node.digest, *node.items, *node.attributes.values()]
    plain = [item for item in contents if item is not None and values.is_plain(item)]
    if not plain and node.kind not in (kinds.COLLECTION, kinds.DICTIONARY):
        return None
    return hashlib.sha256(repr(sorted(map(repr, plain))).encode()).hexdigest()


def _note_changes(before: Node, now: Node) -> None:
    """Add to `before.changed` what differs now."""
    changed: set[Label | None] = {
        name for name in {*before.attributes, *now.attributes} if _differs(before, now, name)
    }
    is_alike = (before.cls, before.header, before.digest) == (now.cls, now.header, now.digest)
    if not is_alike or len(before.items) != len(now.items):
        changed.add(None)
    else:
        pairs = enumerate(zip(before.items, now.items, strict=True))
        positions = {position for position, pair in pairs if not _is_same(*pair)}
        if now.kind is kinds.DICTIONARY and all(position % 2 for position in positions):
            changed |= positions
        elif positions:
            changed.add(None)
    before.changed |= changed


def _differs(before: Node, now: Node, name: str) -> bool:
    return not _is_same(before.attributes.get(name, _ABSENT), now.attributes.get(name, _ABSENT))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (
        type(first) is type(second) and values.is_plain(first) and first == second
    )


def _is_found_by_place(node: Node) -> bool:
    """Whether a resume uses its own object. Other immutable ones are made from their values."""
    if node.kind is kinds.VALUE:
        return node.header[0] in values.OF_THE_MACHINE
    return node.kind.is_mutable


def _contents_to_save(before: Node, now: Node) -> tuple[str, list[Any]]:
    """Return a record's `contents` and its items."""
    if now.owner is Owner.RUN or None in before.changed or not now.kind.is_mutable:
        return "all", now.items
    entries = []
    for position in sorted(label for label in before.changed if isinstance(label, int)):
        entries += now.items[position - 1 : position + 1]  # the key and the value
    return "entries" if entries else "none", entries


def _attributes_to_save(before: Node, now: Node) -> list[str]:
    return [
        name
        for name in now.attributes
        if not now.is_callers(name) or name in before.changed or _differs(before, now, name)
    ]


def _is_iterator(node: Node) -> bool:
    return node.kind is kinds.OPAQUE and hasattr(node.cls, "__next__")


def _with_declaration(remedy: str, node: Node) -> str:
    """Add to a remedy how to declare that the object needs no saving."""
    for holder, label in reversed(node.lineage()):
        if holder is None or not isinstance(label, str) or not label.isidentifier():
            continue
        if label.startswith("__") or label in ("_modules", "_buffers", "_parameters"):
            continue
        if holder.kind is kinds.DEFINITION and not isinstance(holder.value, type):
            where = f"on the function {type_name(holder)}, or in its class"
        else:
            where = f"in the class {type_name(holder)}"
        return f'{remedy}; or if it needs no saving, set not_saved = ("{label}",) {where}'
    return remedy
