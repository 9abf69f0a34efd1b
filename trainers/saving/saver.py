"""The entry points: snapshots of a run's whole state, and of one object for use apart from it."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchgrid.errors import InputError
from torchgrid.trainers.saving import kinds, version3
from torchgrid.trainers.saving.code import Code
from torchgrid.trainers.saving.graph import Graph, Roots
from torchgrid.trainers.saving.packing import Packer
from torchgrid.trainers.saving.records import FORMAT, Unsaved
from torchgrid.trainers.saving.restoring import Restorer

_MOST_LISTED = 5
_GENERATORS = (kinds.RANDOM_GENERATOR, kinds.TORCH_GENERATOR)


class Saver:
    """Saves and restores all that some roots reach. Make it before the run changes any of that.

    Args:
        roots: Where the state starts.
        device: The run's.
    """

    def __init__(self, roots: Roots, device: torch.device) -> None:
        self._roots, self._device = roots, device
        self._code = Code(roots.state.values())
        self._start = Graph(roots, self._code)
        self._code.is_collecting_names = False  # A resume will know only those of the start.
        self._generators = [node for node in self._start.nodes.values() if node.kind in _GENERATORS]
        self._reported: set[str] = set()

    def add_fixed(self, name: str, value: object) -> None:
        """Note an object that each process makes after the saver, and that others may refer to."""
        self._roots = replace(self._roots, fixed=[*self._roots.fixed, value])
        self._start.add_fixed(name, value)

    def save(self) -> dict[str, Any]:
        """Return a snapshot, and warn once of each thing in the way of a resume."""
        snapshot = self._snapshot()
        for unsaved in _first_few([Unsaved(*row) for row in snapshot["unsaved"]]):
            if unsaved.problem not in self._reported:
                self._reported.add(unsaved.problem)
                warnings.warn(
                    f"torchgrid can't resume this run: {unsaved.problem}. To mend that, "
                    f"{unsaved.remedy}",
                    stacklevel=2,
                )
        return snapshot

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Restore a snapshot.

        Raises:
            InputError: It lacks state that the code does not declare needless, or does not fit.
        """
        restorer = self._restorer(snapshot)
        obstacles = _first_few(restorer.obstacles())
        if obstacles:
            listed = ". ".join(f"{unsaved.problem}: {unsaved.remedy}" for unsaved in obstacles)
            raise InputError(f"can't resume: {listed}")
        for note in restorer.notes():
            print(f"torchgrid: {note}", file=sys.stderr)
        restorer.restore()

    @contextlib.contextmanager
    def preserving_generators(self) -> Iterator[None]:
        """Undo the block's draws from the random generators that the roots reached at the start."""
        states = [node.kind.header(node.value) for node in self._generators]
        try:
            yield
        finally:
            for node, state in zip(self._generators, states, strict=True):
                node.kind.fill(node.value, state, [])

    def _snapshot(self) -> dict[str, Any]:
        now = Graph(self._roots, self._code, self._start)
        return Packer(self._start, now).snapshot() | {"device": self._device.type}

    def _restorer(self, snapshot: dict[str, Any]) -> Restorer:
        return Restorer(self._start, snapshot, self._code, self._device)


class ObjectSaver(Saver):
    """Saves a network or a transform for scoring it later, which must touch no one's variables.

    It refuses nothing, as a policy is of use even if its run can't be resumed.

    Args:
        value: The object.
        device: Where its tensors are.
        only_changes: Whether to leave out what the run has not changed. An object that is made for
            another task then keeps its own sizes.
    """

    def __init__(self, value: object, device: torch.device, only_changes: bool = False) -> None:
        named = {"the module": value}
        if only_changes:
            super().__init__(Roots({}, named, follows_variables=False), device)
        else:
            super().__init__(Roots(named, follows_variables=False), device)

    def save(self) -> dict[str, Any]:
        return self._snapshot()

    def restore(self, snapshot: dict[str, Any]) -> None:
        restorer = self._restorer(snapshot)
        for unsaved in restorer.missing()[:_MOST_LISTED]:
            warnings.warn(f"torchgrid loads less than the run had: {unsaved.problem}", stacklevel=2)
        restorer.restore()


def load(value: object, saved: dict[str, Any], device: torch.device) -> None:
    """Restore an object from an `ObjectSaver`'s snapshot, or from a checkpoint of version 3."""
    if FORMAT in saved:
        ObjectSaver(value, device).restore(saved)
    else:
        version3.load(value, saved, device)


def _first_few(unsaved: list[Unsaved]) -> list[Unsaved]:
    """A list of a thousand iterators needs only one remedy."""
    by_remedy: dict[str, Unsaved] = {}
    for problem in unsaved:
        if problem.blocks_resume:
            by_remedy.setdefault(problem.remedy, problem)
    return [*by_remedy.values()][:_MOST_LISTED]
