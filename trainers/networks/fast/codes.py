"""An observation as a few codes, so that a linear layer over it is a few look-ups.

The inputs of the first layer are zeros and ones. They fall into groups: a MiniGrid cell, eight bits
of a plane, or an entry of a field such as `direction`. A code names a group and what it holds, and
its members are the inputs that are then one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from torchgrid.compiler.job import Job
from torchgrid.compiler.program import Program
from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.game.tables import constant, materialize, table
from torchgrid.trainers.networks.fast.repeats import words
from torchgrid.trainers.networks.inputs import CELL_CLASSES, Inputs

CELL_VALUES = math.prod(CELL_CLASSES)
_GATHER_BITS = 0x0102040810204080  # times a word of eight zeros and ones, its top byte has them all


def cell_values(observation: Tensor) -> Tensor:
    """One number `[B, cells]` for each (type, colour, state) of `observation` `[B, ..., 3]`."""
    # One flat loop over the bytes, which the C++ compiler vectorises.
    kind, colour, state = observation.reshape(-1, 3).int().unbind(1)
    values = materialize((kind * CELL_CLASSES[1] + colour) * CELL_CLASSES[2] + state)
    return values.view(observation.shape[0], -1)


def cell_members() -> Tensor:
    """Return the three channels `[values, 3]` that are one for each number of `cell_values`."""
    ends = itertools.pairwise(itertools.accumulate(CELL_CLASSES, initial=0))
    return torch.cartesian_prod(*(torch.arange(start, end) for start, end in ends))


@table
def one_hot_cells(dtype: torch.dtype) -> Tensor:
    """The one-hot form `[values, channels]` of each number that `cell_values` gives."""
    return torch.zeros(CELL_VALUES, sum(CELL_CLASSES), dtype=dtype).scatter_(1, cell_members(), 1.0)


def byte_values(packed: Tensor) -> Tensor:
    """Pack each int64 of eight bytes, which are zeros and ones, into the bits of one byte."""
    return ((packed * _GATHER_BITS) >> 56).int() & 255


class Codes:
    """Turns observations into codes.

    The layer's inputs are numbered in this order: the observation's, those of the `facts`, one for
    the bias, and one that is always zero and pads the codes that have fewer members.

    Attributes:
        members: Int32 `[codes, most members]`.
        groups: How many codes an observation has.
    """

    def __init__(
        self, sim: Sim, inputs: Inputs, facts: Collection[str], read: Callable[[Fields], Tensor]
    ) -> None:
        self._inputs, self._is_fact = inputs, [name in facts for name in inputs.shown]
        own = inputs.channels * inputs.rows * inputs.columns
        shown = itertools.compress(inputs.shown.values(), self._is_fact)
        others = [n for entries, n in shown for _ in range(entries)] + [1]
        none = own + sum(others)
        seen = _of_cells(inputs) if inputs.kind == "cells" else byte_members(inputs, none)
        rest = torch.full((sum(others), seen.shape[2]), none)
        rest[:, 0] = torch.arange(own, none)
        self.members = torch.cat([seen.flatten(0, 1), rest]).to(sim.device, torch.int32)
        sizes = [seen.shape[1]] * len(seen) + others
        self._starts = tuple(itertools.accumulate(sizes[:-1], initial=0))
        self.groups = len(sizes)
        self._sim, self._read = sim, read

    def __call__(self, observed: Fields) -> Tensor:
        """Return the codes of each observation, as int32 `[B, groups]`."""
        return self.program.run(*self.arguments(observed))[0]

    @functools.cached_property
    def program(self) -> Program:
        job = Job("the codes of an observation", self.coded, self.examples)
        return self._sim.compiled_job(job, self._sim.num_envs)

    def arguments(self, observed: Fields) -> list[Tensor]:
        observation, (_, *shown) = self._read(observed), observed.values()
        return [observation if self._inputs.kind == "cells" else words(observation), *shown]

    def coded(self, observation: Tensor, *shown: Tensor) -> list[Tensor]:
        seen = (cell_values if self._inputs.kind == "cells" else byte_values)(observation)
        rows, facts = seen.shape[0], itertools.compress(shown, self._is_fact)
        parts = [seen, *(field.view(rows, -1).int() for field in facts), seen.new_zeros(rows, 1)]
        starts = constant(seen.device, self._starts, torch.int32)
        pieces = starts.split([part.shape[1] for part in parts])
        return [torch.cat([part + start for part, start in zip(parts, pieces, strict=True)], 1)]

    def examples(self, rows: int) -> Iterator[list[Tensor]]:
        random, high = torch.Generator().manual_seed(0), 4 if self._inputs.kind == "cells" else 2
        drawn = {
            name: torch.randint(high, (rows, *value.shape[1:]), generator=random).to(value)
            for name, value in self._sim.sample.items()
        }
        yield self.arguments(drawn)


def _of_cells(inputs: Inputs) -> Tensor:
    """Return the inputs `[cells, values, 3]` that are one, for each cell and each value of it."""
    firsts = torch.arange(inputs.rows * inputs.columns) * inputs.channels
    return firsts[:, None, None] + cell_members()


def byte_members(inputs: Inputs, none: int) -> Tensor:
    """The members `[groups, 256, 8]` of each group of eight bits, as they lie in an observation.
    The layer reads the planes with their channels first.
    """
    planes = torch.arange(inputs.channels * inputs.rows * inputs.columns).view(inputs.channels, -1)
    stored = (planes.T if inputs.channels_last else planes).flatten()
    groups = torch.cat([stored, torch.full((-len(stored) % 8,), none)]).view(-1, 1, 8)
    return torch.where((torch.arange(256)[:, None] >> torch.arange(8)) & 1 == 1, groups, none)
