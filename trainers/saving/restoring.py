"""Reading a snapshot into the objects that a resume has just made."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchgrid.compiler.reporting import first_line
from torchgrid.errors import InputError
from torchgrid.trainers.saving import arrays, attributes, kinds
from torchgrid.trainers.saving.code import Code
from torchgrid.trainers.saving.graph import Graph, Label, Node, Owner
from torchgrid.trainers.saving.packing import fingerprint_of
from torchgrid.trainers.saving.records import Holder, Place, Record, Unsaved, type_name


class _UnavailableError(Exception):
    """A record's object neither exists in this process nor can be made."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Restorer:
    """Restores one snapshot. Making it changes nothing.

    Args:
        start: The objects of this process.
        snapshot: What a `Packer` wrote.
        code: The code that the run has reached.
        device: The run's.
    """

    def __init__(
        self, start: Graph, snapshot: dict[str, Any], code: Code, device: torch.device
    ) -> None:
        self._start, self._code, self._snapshot, self._device = start, code, snapshot, device
        self._records = [Record(*row) for row in snapshot["records"]]
        self._places = [Place(*row) for row in snapshot["places"]]
        self._memory = arrays.Memory(snapshot["memory"], device)
        self._at_place = self._find_places()
        self._existing = self._match_records()
        self._objects: dict[int, Any] = {}
        self._made: list[int] = []
        self._completed_early: set[int] = set()
        self._unsaved = [Unsaved(*row) for row in snapshot["unsaved"]]
        self._unsaved_records = {unsaved.record for unsaved in self._unsaved}

    def obstacles(self) -> list[Unsaved]:
        """Return what could not be saved, and that the user's code still says nothing about."""
        return [
            unsaved
            for unsaved in self._unsaved
            if unsaved.blocks_resume and self._settlement(unsaved) is None
        ]

    def missing(self) -> list[Unsaved]:
        """Return what the run made after its start and could not save."""
        return [
            unsaved
            for unsaved in self._unsaved
            if unsaved.record is not None and self._records[unsaved.record].place is None
        ]

    def notes(self) -> Iterator[str]:
        """Yield a sentence for each way in which this process differs from the saved run."""
        for unsaved in self._unsaved:
            settlement = self._settlement(unsaved)
            if settlement == "state_dict":
                yield f"{unsaved.problem}, so its new state_dict starts afresh"
            elif settlement is None:
                yield f"{unsaved.problem}, so the resume takes it as it is given"
        for place, fingerprint in self._snapshot["inputs"].items():
            node = self._at_place.get(place)
            if node is not None and fingerprint_of(node) not in (None, fingerprint):
                yield f"{self._places[place].path} has another value than at the checkpoint"
        for number, node in self._existing.items():
            record = self._records[number]
            if record.owner != Owner.RUN or record.kind != kinds.INSTANCE.name:
                continue
            known = {*record.attributes, *record.deleted, *attributes.MODULE_HOOKS}
            for name in sorted(node.attributes.keys() - known):
                yield f"{node.path()}.{name} is not in the checkpoint, so it stays as it is"
        yield from dict.fromkeys(map(self._left_behind, self._lost_changes()))

    def restore(self) -> None:
        """Give every object its saved state."""
        self._fill_existing_arrays()
        for number in self._existing:
            self._object(number)

        items = {}
        for number in self._made:  # This list grows by the objects that its members hold.
            if number not in self._completed_early:
                items[number] = self._restore_attributes(number)
        for number in sorted(items.keys() - self._completed_early, key=self._fill_order):
            self._fill(number, items[number])

    def _find_places(self) -> dict[int, Node]:
        """Return what this process has at each place, whatever its type."""
        held: dict[int | None, list[tuple[Label, int]]] = collections.defaultdict(list)
        for number, place in enumerate(self._places):
            for parent, label in place.parents:
                held[parent].append((label, number))

        # Each place's first way counts, unless this process has nothing there.
        found: dict[int, Node] = {}
        for first_way_only in (True, False):
            holders: list[int | None] = [None, *found]
            for holder in holders:  # This list grows while it is read.
                if not held[holder]:
                    continue
                children: Any = (
                    self._start.roots if holder is None else dict(found[holder].children())
                )
                for label, number in held[holder]:
                    if first_way_only and self._places[number].parents[0] != (holder, label):
                        continue
                    if number not in found and id(children.get(label)) in self._start.nodes:
                        found[number] = self._start.nodes[id(children[label])]
                        holders.append(number)
        return found

    def _match_records(self) -> dict[int, Node]:
        """Return by record the object of this process that is to take its state."""
        matched: dict[int, Node] = {}
        taken: set[Node] = set()
        for number, record in enumerate(self._records):
            if record.place is None or record.place not in self._at_place:
                continue
            node, kind = self._at_place[record.place], kinds.BY_NAME[record.kind]
            if isinstance(kind, kinds.Fixed) and kind not in (kinds.VARIABLE, kinds.ENVIRONMENT):
                matched[number] = node  # It has no state to get wrong.
                continue
            names = (record.type_name, self._places[record.place].type_name)
            is_alike = node.kind in (kind, kinds.STATEFUL) or nn.parameter.is_lazy(node.value)
            if is_alike and type_name(node) in names and node not in taken:
                matched[number] = node
                taken.add(node)
        return matched

    def _settlement(self, unsaved: Unsaved) -> str | None:
        """Return how the user has dealt with something that could not be saved, if at all."""
        holders = [Holder(*row) for row in unsaved.holders]
        if holders and holders[0].place not in self._at_place:
            return "left out"  # It was in a callback that the resume does not have.
        for holder in holders:
            node = self._at_place.get(holder.place)
            if node is None:
                continue
            if holder.label in node.not_saved:
                return "declared"
            if node.kind is kinds.STATEFUL and not holder.had_state_dict:
                return "state_dict"
        return None

    def _lost_changes(self) -> Iterator[Place]:
        """Yield the places of the caller's objects that the run changed and this process lacks."""
        for number, record in enumerate(self._records):
            is_changed = record.contents != "none" or record.attributes
            is_lost = record.owner != Owner.RUN and number not in self._existing
            if record.place is not None and is_lost and is_changed:
                yield self._places[record.place]

    def _left_behind(self, place: Place) -> str:
        root = place
        while (parent := root.parents[0][0]) is not None:
            root = self._places[parent]
        name = root.parents[0][1]
        if name not in self._start.roots:
            return f"the run had {name}, and goes on without it"
        return f"the run had changed {place.path}, which the code no longer reaches"

    def _fill_existing_arrays(self) -> None:
        """New arrays may be views of existing ones, so those come first."""
        rebound = {*self._snapshot["rebound"]}
        layouts = {
            number: arrays.Layout(*layout)
            for number, layout in self._snapshot["layouts"].items()
            if number in self._existing
        }
        for number, layout in layouts.items():
            value = self._existing[number].value
            if nn.parameter.is_lazy(value):
                rebound.add(number)
            if number in rebound or self._memory.fill(value, layout):
                continue
            if isinstance(value, torch.Tensor):
                rebound.add(number)
            else:  # NumPy can't give an array other memory, so a new one replaces it.
                del self._existing[number]
        for number in sorted(rebound & layouts.keys()):
            self._memory.rebind(self._existing[number].value, layouts[number])

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) is tuple:
            return self._object(encoded[0])
        return tuple(encoded) if type(encoded) is list else encoded

    def _object(self, number: int) -> Any:
        """Return a record's object, which may not be filled yet."""
        if number not in self._objects:
            if number in self._existing:
                self._objects[number] = self._existing[number].value
            else:
                self._objects[number] = self._create(number)
            self._made.append(number)
        return self._objects[number]

    def _create(self, number: int) -> Any:
        record = self._records[number]
        kind = kinds.BY_NAME[record.kind]
        if kind is kinds.DEFINITION:
            definition = self._code.find(record.header)
            if definition is None:
                raise _UnavailableError(number)
            return definition
        if not kind.can_create or record.contents != "all" or number in self._unsaved_records:
            raise _UnavailableError(number)
        if kind is kinds.ARRAY:
            is_parameter = record.header is not None and record.header[0]
            layout = arrays.Layout(*self._snapshot["layouts"][number])
            array: Any = self._memory.create(layout, is_parameter)
            return nn.Parameter(array, requires_grad=False) if is_parameter else array

        cls = None if record.cls is None else self._object(record.cls)
        if kind.has_class and not isinstance(cls, type):
            raise _UnavailableError(number)
        if kind is kinds.TENSORS or (cls is not None and issubclass(cls, frozenset)):
            self._complete(record.items)  # Their constructors look into the items.
        items = [*map(self._decode, record.items)] if kind.needs_items else []
        value = kind.create(cls, record.header, items)
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        return value

    def _complete(self, encoded_values: list[Any]) -> None:
        """Fill new objects out of turn, as far as their hash or their shape depends on it."""
        for number in [encoded[0] for encoded in encoded_values if type(encoded) is tuple]:
            is_hashed_by_identity = type(self._object(number)).__hash__ is object.__hash__
            if is_hashed_by_identity or number in self._existing or number in self._completed_early:
                continue
            self._completed_early.add(number)
            record, items = self._records[number], self._restore_attributes(number)
            self._complete([*record.items, *record.attributes.values()])
            self._fill(number, items)

    def _restore_attributes(self, number: int) -> list[Any] | None:
        """Set an object's attributes. Return its items, or None if they are to stay as they are."""
        record, value = self._records[number], self._objects[number]
        node = self._existing.get(number)
        not_saved = node.not_saved if node else attributes.declared(value, "not_saved")
        if node is not None:
            self._note_changes(node, record)
            if record.cls is not None and type_name(node) != record.type_name:
                value.__class__ = self._object(record.cls)  # as a lazy layer does at its first call
            for name in {*record.deleted} & node.attributes.keys():
                attributes.delete(value, name)

        for name, encoded in record.attributes.items():
            if name in not_saved:
                continue
            try:
                attribute = self._decode(encoded)
            except _UnavailableError as error:
                self._require_needless(error)
                continue
            if node is not None:
                attribute = self._moved(attribute, node.attributes.get(name))
            attributes.write(value, name, attribute)

        if record.contents == "none":
            return None
        try:
            return [*map(self._decode, record.items)]
        except _UnavailableError as error:
            self._require_needless(error)
            return None

    def _require_needless(self, error: _UnavailableError) -> None:
        """Refuse to go on without an object, unless it has no state or is known to be unsaved."""
        record = self._records[error.number]
        is_stateless = record.kind in (kinds.FIXED.name, kinds.OPAQUE.name)
        if is_stateless or record.owner == Owner.CALLBACK or error.number in self._unsaved_records:
            return
        raise InputError(
            f"can't resume: the checkpoint refers to {record.type_name}, which the code no longer "
            "has or makes: put it back, and import it at the top of the file"
        ) from None

    def _moved(self, attribute: Any, replaced: Any) -> Any:
        """After a change of device, put a tensor where the one is that it replaces."""
        are_tensors = isinstance(attribute, torch.Tensor) and isinstance(replaced, torch.Tensor)
        if are_tensors and self._snapshot["device"] != self._device.type:
            return attribute.to(replaced.device)
        return attribute

    def _note_changes(self, node: Node, record: Record) -> None:
        """Have later checkpoints hold again all that this one held."""
        node.changed |= {*record.attributes}
        if record.contents == "all":
            node.changed |= {None}
        elif record.contents == "entries":
            keys = {*map(self._decode, record.items[::2])}
            pairs = enumerate(node.items[::2])
            node.changed |= {2 * index + 1 for index, key in pairs if key in keys}

    def _fill_order(self, number: int) -> tuple[int, int]:
        """Keys are hashed once they are whole, and a `load_state_dict` finds all else in place."""
        kind = kinds.BY_NAME[self._records[number].kind]
        if kind in (kinds.STATEFUL, kinds.ENVIRONMENT):
            return 2, number
        is_hashed = isinstance(self._objects[number], dict | set)
        return int(is_hashed), -number

    def _fill(self, number: int, items: list[Any] | None) -> None:
        if items is None:
            return
        record, value = self._records[number], self._objects[number]
        kind = kinds.BY_NAME[record.kind]
        if record.contents == "entries":
            kinds.DICTIONARY.update(value, items)
            return
        if kind is not kinds.STATEFUL:
            kind.fill(value, record.header, items)
            return
        try:
            kind.fill(value, record.header, items)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise InputError(
                f"can't resume: {self._existing[number].path()} does not take its saved state "
                f"({first_line(error)}): mend its load_state_dict, or make it as the run did"
            ) from error
