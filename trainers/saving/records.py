"""The form of a snapshot in a checkpoint: tables of plain values, and blocks of memory.

Each row is stored as a plain tuple. Within a row, a plain value stands for itself, a list for a
tuple of plain values, and `(n,)` for the object of record `n`.
"""

from typing import Any, NamedTuple

from torchgrid.trainers.saving import kinds
from torchgrid.trainers.saving.code import name_of
from torchgrid.trainers.saving.graph import Label, Node

FORMAT = "__snapshot__"
"""The key that marks a dict as a snapshot."""


class Place(NamedTuple):
    """Where an object was when the run started. A resume finds its own object there."""

    type_name: str
    parents: list[tuple[int | None, Label]]  # each holder's place, or None for a root
    path: str | None  # for messages about what is the caller's


class Record(NamedTuple):
    """One object's state.

    `contents` says what `header` and `items` are: "all", the changed "entries" of a dict, or
    "none". A definition's header is its name.
    """

    kind: str
    type_name: str
    place: int | None
    cls: int | None  # the record of its class
    contents: str
    header: Any
    items: list[Any]
    attributes: dict[str, Any]
    deleted: list[str]  # attributes that it had at the start
    owner: int


class Holder(NamedTuple):
    """One of the objects on the way to something that could not be saved."""

    place: int  # its own, or its class's if the run made it later
    label: Label | None  # of the next object on the way
    had_state_dict: bool


class Unsaved(NamedTuple):
    """An object that could not be saved."""

    problem: str
    remedy: str
    holders: list[Any]
    blocks_resume: bool
    record: int | None


def type_name(node: Node) -> str:
    """Return what must match for two objects to be taken for the same. A script's code often moves
    to another module, so that is left out.
    """
    if node.kind is kinds.DEFINITION:
        return name_of(node.value).rpartition(":")[2].rpartition(".")[2]
    if node.kind is kinds.ARRAY and node.header is not None:
        return "Tensor"
    return node.cls.__name__
