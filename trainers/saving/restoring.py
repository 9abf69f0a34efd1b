"""Reading a saved state into the objects that a resumed run has just made.

A resume first runs the run's setup code again, which rebuilds the objects that existed before the
first update. Those are called the *existing* objects here.

The saved state (see `tables.py`) has *records* and *locations*. A record is the state of one
object: its attributes, the *items* that it contains, and a *header* of other plain values. Its
*kind* (see `kinds.py`) knows how to create and fill such an object. A location is the path from a
root, such as the algorithm, to an object that the setup made. Restoring has three phases:

1. Follow each location in this process, to match records with existing objects.
2. Create the objects of the other records, empty where possible, so that cycles can be rebuilt.
3. Fill all objects with their attributes and items.
"""

import collections
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchgrid.compiler.reporting import first_line
from torchgrid.errors import InputError
from torchgrid.trainers.saving import arrays, attributes, kinds
from torchgrid.trainers.saving.code import CodeIndex
from torchgrid.trainers.saving.graph import Label, Node, ObjectGraph, Owner, Roots
from torchgrid.trainers.saving.serialising import digest_variable
from torchgrid.trainers.saving.tables import Location, PathStep, Record, SavedState, UnsavedObject

_STATELESS_KINDS = (kinds.FIXED, kinds.OPAQUE)


class _Remedy(enum.Enum):
    """What the user has done about an object that could not be saved."""

    NONE = enum.auto()
    LEFT_OUT = enum.auto()  # It was in a callback that the resumed run does not have.
    LISTED_IN_NOT_SAVED = enum.auto()  # Its holder's `not_saved` now says that it needs no saving.
    ADDED_STATE_DICT = enum.auto()


class _UnavailableError(Exception):
    """The object of a record neither exists in this process nor can be created."""

    def __init__(self, record_index: int) -> None:
        super().__init__(record_index)
        self.record_index = record_index


class Restorer:
    """Restores one saved state. No object changes until `restore` is called.

    Args:
        graph: The objects of this process, as they are at the start of the resumed run.
        saved: What a `Serialiser` wrote.
        code_index: Finds classes and functions by the names that `saved` has for them.
        device: The resumed run's device.
    """

    def __init__(
        self, graph: ObjectGraph, saved: SavedState, code_index: CodeIndex, device: torch.device
    ) -> None:
        self._graph = graph
        self._saved = saved
        self._code_index = code_index
        self._device = device
        self._records = [Record(*fields) for fields in saved["records"]]
        self._locations = [Location(*fields) for fields in saved["locations"]]
        self._unsaved_objects = [UnsavedObject(*fields) for fields in saved["unsaved"]]
        self._unsaved_records = {unsaved.record for unsaved in self._unsaved_objects}
        self._memory = arrays.SavedMemory(saved["memory"], device)

        self._node_at_location = self._follow_locations()
        # The next four are keyed by, or hold, the indices of records.
        self._existing_nodes = self._match_records()
        self._objects: dict[int, Any] = {}
        self._to_fill: list[int] = []
        # The objects that `_fill_early` has filled ahead of their turn.
        self._filled_early: set[int] = set()

    def read_state_dicts(self) -> list[Any]:
        """Return what objects' `state_dict` methods gave to the saved state."""
        records = [record for record in self._records if record.kind == kinds.STATEFUL.name]
        state_dicts = [self._decode(item) for record in records for item in record.items]
        self.restore()  # The containers were made empty, and this fills them.
        return state_dicts

    def find_obstacles(self) -> list[UnsavedObject]:
        """Return the unsaved objects that prevent a resume, as the user has applied no remedy."""
        return [
            unsaved
            for unsaved in self._unsaved_objects
            if unsaved.blocks_resume and self._find_remedy(unsaved) is _Remedy.NONE
        ]

    def find_missing_objects(self) -> list[UnsavedObject]:
        """Return the unsaved objects that were made during training, which will be absent."""
        return [
            unsaved
            for unsaved in self._unsaved_objects
            if unsaved.record is not None and self._records[unsaved.record].location is None
        ]

    def describe_differences(self) -> Iterator[str]:
        """Yield a sentence for each way in which this process differs from the saved run."""
        for unsaved in self._unsaved_objects:
            remedy = self._find_remedy(unsaved)
            if remedy is _Remedy.ADDED_STATE_DICT:
                yield f"{unsaved.problem}, so its new state_dict starts afresh"
            elif remedy is _Remedy.NONE:
                yield f"{unsaved.problem}, so the resume takes it as it is given"

        # A variable that the run only read was not saved, but a hash of its value was.
        for location, saved_digest in self._saved["variable_digests"].items():
            node = self._node_at_location.get(location)
            if node is not None and digest_variable(node) not in (None, saved_digest):
                yield f"{self._locations[location].path} has another value than at the checkpoint"

        for index, node in self._existing_nodes.items():
            record = self._records[index]
            if record.owner != Owner.RUN or record.kind != kinds.INSTANCE.name:
                continue
            known = {*record.attributes, *record.deleted_attributes, *attributes.MODULE_HOOKS}
            for name in sorted(node.attributes.keys() - known):
                yield f"{node.path()}.{name} is not in the checkpoint, so it stays as it is"

        losses = [self._describe_loss(location) for location in self._find_lost_changes()]
        yield from dict.fromkeys(losses)  # without duplicates

    def restore(self) -> None:
        """Give every object its saved state.

        Raises:
            InputError: The saved state needs code that is gone, or an object refuses its state.
        """
        self._fill_existing_arrays()
        for index in self._existing_nodes:
            self._get_object(index)

        items_by_record = {}
        for index in self._to_fill:  # This list grows by the objects that its members refer to.
            if index not in self._filled_early:
                self._restore_attributes(index)
                items_by_record[index] = self._decode_items(index)
        for index in sorted(items_by_record.keys() - self._filled_early, key=self._fill_order):
            self._fill_items(index, items_by_record[index])

    # Matching the saved objects with those of this process.

    def _follow_locations(self) -> dict[int, Node]:
        """Return by location the object that this process has there, whatever its type."""
        held_locations: dict[int | None, list[tuple[Label, int]]] = collections.defaultdict(list)
        for index, location in enumerate(self._locations):
            for holder, label in location.parents:
                held_locations[holder].append((label, index))

        # An object may have had several holders, its `parents`. It is looked for in the first one,
        # and in the others only if that fails.
        nodes: dict[int, Node] = {}
        for first_parent_only in (True, False):
            holders: list[int | None] = [None, *nodes]
            for holder in holders:  # This list grows by each location that is found.
                if not held_locations[holder]:
                    continue
                children: dict[Any, Any] = self._graph.roots
                if holder is not None:
                    children = dict(nodes[holder].children())
                for label, index in held_locations[holder]:
                    if first_parent_only and self._locations[index].parents[0] != (holder, label):
                        continue
                    child_node = self._graph.nodes.get(id(children.get(label)))
                    if index not in nodes and child_node is not None:
                        nodes[index] = child_node
                        holders.append(index)
        return nodes

    def _match_records(self) -> dict[int, Node]:
        """Return by record the existing object that is to take the record's state."""
        matches: dict[int, Node] = {}
        matched_nodes: set[Node] = set()
        for index, record in enumerate(self._records):
            if record.location is None or record.location not in self._node_at_location:
                continue
            node = self._node_at_location[record.location]
            kind = kinds.BY_NAME[record.kind]
            if kind in _STATELESS_KINDS:  # There is no state to give to the wrong object.
                matches[index] = node
                continue
            # A lazy layer changes its class, so its type at the start of the run counts too.
            type_names = (record.type_name, self._locations[record.location].type_name)
            kind_fits = node.kind in (kind, kinds.STATEFUL) or nn.parameter.is_lazy(node.value)
            if kind_fits and node.type_name() in type_names and node not in matched_nodes:
                matches[index] = node
                matched_nodes.add(node)
        return matches

    def _find_remedy(self, unsaved: UnsavedObject) -> _Remedy:
        steps = [PathStep(*fields) for fields in unsaved.path_steps]
        if steps and steps[0].location not in self._node_at_location:
            return _Remedy.LEFT_OUT
        for step in steps:
            node = self._node_at_location.get(step.location)
            if node is None:
                continue
            if step.label in node.not_saved:
                return _Remedy.LISTED_IN_NOT_SAVED
            if node.kind is kinds.STATEFUL and not step.had_state_dict:
                return _Remedy.ADDED_STATE_DICT
        return _Remedy.NONE

    def _find_lost_changes(self) -> Iterator[Location]:
        """Yield the location of each changed variable or callback that this process lacks."""
        for index, record in enumerate(self._records):
            # A record's `contents` is "none" if the object's header and items did not change.
            is_changed = record.contents != "none" or record.attributes
            is_lost = record.owner != Owner.RUN and index not in self._existing_nodes
            if record.location is not None and is_changed and is_lost:
                yield self._locations[record.location]

    def _describe_loss(self, location: Location) -> str:
        holder, label = location.parents[0]
        while holder is not None:
            holder, label = self._locations[holder].parents[0]
        root_name = label
        if root_name not in self._graph.roots:
            return f"the run had {root_name}, and goes on without it"
        return f"the run had changed {location.path}, which the code no longer reaches"

    # Creating objects.

    def _decode(self, encoded: Any) -> Any:
        """Decode a value: `(n,)` is record n's object, a list is a tuple, and others are as is."""
        if type(encoded) is tuple:
            return self._get_object(encoded[0])
        if type(encoded) is list:
            return tuple(encoded)
        return encoded

    def _get_object(self, index: int) -> Any:
        """Return a record's object, creating it if need be. It may not be filled yet."""
        if index not in self._objects:
            if index in self._existing_nodes:
                self._objects[index] = self._existing_nodes[index].value
            else:
                self._objects[index] = self._create_object(index)
            self._to_fill.append(index)
        return self._objects[index]

    def _create_object(self, index: int) -> Any:
        record = self._records[index]
        kind = kinds.BY_NAME[record.kind]
        if kind is kinds.DEFINITION:
            definition = self._code_index.find(record.header)
            if definition is None:
                raise _UnavailableError(index)
            return definition
        # A record that holds only an object's changes is not enough to create it.
        if not kind.can_create or record.contents != "all" or index in self._unsaved_records:
            raise _UnavailableError(index)
        if kind is kinds.ARRAY:
            return self._create_array(index)

        cls = None if record.class_record is None else self._get_object(record.class_record)
        if kind.has_class and not isinstance(cls, type):
            raise _UnavailableError(index)
        if kind is kinds.TENSOR_DICT or (cls is not None and issubclass(cls, frozenset)):
            self._fill_early(record.items)  # Their constructors read the items' shapes or hashes.
        items = [self._decode(item) for item in record.items] if kind.needs_items else []
        value = kind.create(cls, record.header, items)
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        return value

    def _create_array(self, index: int) -> Any:
        header = self._records[index].header
        is_parameter = header is not None and kinds.TensorFlags(*header).is_parameter
        layout = arrays.Layout(*self._saved["layouts"][index])
        array: Any = self._memory.create(layout, is_parameter)
        if is_parameter:
            return nn.Parameter(array, requires_grad=False)  # Filling it sets `requires_grad`.
        return array

    # Filling objects.

    def _fill_existing_arrays(self) -> None:
        """Fill the existing arrays. This comes first, since new arrays may be views of them."""
        layouts = {
            index: arrays.Layout(*fields)
            for index, fields in self._saved["layouts"].items()
            if index in self._existing_nodes
        }
        to_rebind = set(self._saved["rebound"]) & layouts.keys()
        for index, layout in layouts.items():
            array = self._existing_nodes[index].value
            if nn.parameter.is_lazy(array):
                to_rebind.add(index)
            if index in to_rebind or self._memory.fill(array, layout):
                continue
            # The array has another shape or dtype than was saved.
            if isinstance(array, torch.Tensor):
                to_rebind.add(index)
            else:  # NumPy can't give an array other memory, so a new one replaces it.
                del self._existing_nodes[index]
        for index in sorted(to_rebind):
            self._memory.rebind(self._existing_nodes[index].value, layouts[index])

    def _fill_early(self, encoded_values: list[Any]) -> None:
        """Fill the new objects among these now, as a container will read their hashes or shapes."""
        indices = [encoded[0] for encoded in encoded_values if type(encoded) is tuple]
        for index in indices:
            is_hashed_by_identity = type(self._get_object(index)).__hash__ is object.__hash__
            is_done = index in self._existing_nodes or index in self._filled_early
            if is_hashed_by_identity or is_done:
                continue
            self._filled_early.add(index)
            self._restore_attributes(index)
            items = self._decode_items(index)
            record = self._records[index]
            self._fill_early([*record.items, *record.attributes.values()])
            self._fill_items(index, items)

    def _restore_attributes(self, index: int) -> None:
        record = self._records[index]
        value = self._objects[index]
        node = self._existing_nodes.get(index)
        if node is None:
            not_saved = attributes.declared_names(value, "not_saved")
        else:
            not_saved = node.not_saved
            self._mark_changed(node, record)
            if record.class_record is not None and node.type_name() != record.type_name:
                # A lazy layer changes its class in the same way, at its first call.
                value.__class__ = self._get_object(record.class_record)
            for name in set(record.deleted_attributes) & node.attributes.keys():
                attributes.delete(value, name)

        for name, encoded in record.attributes.items():
            if name in not_saved:
                continue
            try:
                attribute = self._decode(encoded)
            except _UnavailableError as error:
                self._require_dispensable(error.record_index)
                continue
            if node is not None:
                attribute = self._match_device(attribute, node.attributes.get(name))
            attributes.write(value, name, attribute)

    def _decode_items(self, index: int) -> list[Any] | None:
        """Return an object's saved items, or None if it is to keep those that it has."""
        record = self._records[index]
        if record.contents == "none":
            return None
        try:
            return [self._decode(item) for item in record.items]
        except _UnavailableError as error:
            self._require_dispensable(error.record_index)
            return None

    def _require_dispensable(self, index: int) -> None:
        """Raise for an object that can't be made, unless the resume can do without it.

        It can if the object has no state, belongs to a callback, or was reported as unsaved.
        """
        record = self._records[index]
        is_stateless = kinds.BY_NAME[record.kind] in _STATELESS_KINDS
        if is_stateless or record.owner == Owner.CALLBACK or index in self._unsaved_records:
            return
        raise InputError(
            f"can't resume: the checkpoint refers to {record.type_name}, which the code no longer "
            "has or makes: put it back, and import it at the top of the file"
        ) from None

    def _match_device(self, attribute: Any, old_attribute: Any) -> Any:
        """If the run has changed device, move a tensor to where the one that it replaces is."""
        are_tensors = torch.is_tensor(attribute) and torch.is_tensor(old_attribute)
        if are_tensors and self._saved["device"] != self._device.type:
            return attribute.to(old_attribute.device)
        return attribute

    def _mark_changed(self, node: Node, record: Record) -> None:
        """Mark all that a record holds as changed, so that later checkpoints hold it too."""
        node.changed |= set(record.attributes)
        if record.contents == "all":
            node.changed |= {None}  # None stands for the header and all the items.
        elif record.contents == "entries":  # The record has only the changed entries of a dict.
            changed_keys = {self._decode(key) for key, _ in kinds.pair_up(record.items)}
            node.changed |= {
                position
                for position in range(len(node.items))
                if kinds.is_value_position(position) and node.items[position - 1] in changed_keys
            }

    def _fill_order(self, index: int) -> tuple[int, int]:
        """Return the sort key that decides when an object gets its items.

        Dicts and sets come after other objects, because a key must be complete before it is hashed.
        Last come the calls of `load_state_dict`, which then find everything else in place. Within
        each of the first two groups, records with higher indices go first. They tend to be held by
        records with lower indices, so contents are filled before their containers.
        """
        if kinds.BY_NAME[self._records[index].kind] in (kinds.STATEFUL, kinds.ENVIRONMENT):
            return 2, index
        if isinstance(self._objects[index], dict | set):
            return 1, -index
        return 0, -index

    def _fill_items(self, index: int, items: list[Any] | None) -> None:
        if items is None:
            return
        record = self._records[index]
        value = self._objects[index]
        kind = kinds.BY_NAME[record.kind]
        if record.contents == "entries":
            kinds.DICTIONARY.update(value, items)
            return
        try:
            kind.fill(value, record.header, items)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            if kind is not kinds.STATEFUL:
                raise
            raise InputError(
                f"can't resume: {self._existing_nodes[index].path()} does not take its saved state "
                f"({first_line(error)}): mend its load_state_dict, or make it as the run did"
            ) from error


def read_state_dicts(saved: SavedState) -> list[Any]:
    """Return the saved results of all `state_dict` methods, without making the objects."""
    code_index = CodeIndex([])
    no_objects = ObjectGraph(Roots({}), code_index)
    return Restorer(no_objects, saved, code_index, torch.device("cpu")).read_state_dicts()
