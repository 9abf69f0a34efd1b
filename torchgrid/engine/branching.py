"""Copying states between the rows of a batch, for planning."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgrid.compiler.job import Job
from torchgrid.compiler.program import Program
from torchgrid.engine.rows import as_words
from torchgrid.engine.setup import Setup
from torchgrid.engine.state import Batch, drawn
from torchgrid.game.rng import mix


class Brancher:
    """One compiled program that gathers every field of the state in place."""

    def __init__(self, batch: Batch, setup: Setup) -> None:
        own = dict(batch.own)
        first = own.pop("stream"), own.pop("event_key")
        self._fields = [*first, *own.values(), *map(as_words, batch.world.values())]
        self._flags = [torch.tensor(flag, device=setup.device) for flag in (False, True)]
        examples = functools.partial(_examples, self._fields)
        program = Program(Job("the copy of rows", _branch, examples), setup.device, setup.num_envs)
        if setup.compile:
            program.order(setup.strict)
        self._run = program.sized([first[0], self._flags[0], *self._fields])

    def __call__(self, rows: Tensor, reseed: bool) -> None:
        self._run(rows, self._flags[bool(reseed)], *self._fields)


def _branch(rows: Tensor, reseed: Tensor, *fields: Tensor) -> list[Tensor]:
    """Copy row `rows[i]` of each field into row `i`, and with `reseed` draw new random keys.

    The fields begin with `stream` and `event_key`. New keys follow from the row's own earlier ones,
    so each call gives different keys, and a restored snapshot gives the same ones again.
    """
    place = torch.arange(rows.shape[0], device=rows.device)
    stream = mix(mix(fields[0], fields[1]), place)
    copies = [field[rows] for field in fields]
    for index, new in enumerate((stream, drawn(stream, -1))):
        copies[index] = torch.where(reseed, new, copies[index])
    for field, copy in zip(fields, copies, strict=True):
        field.copy_(copy)
    return []


def _examples(like: list[Tensor], rows: int) -> Iterator[list[Tensor]]:
    random, device = torch.Generator().manual_seed(0), like[0].device
    for reseed in (False, True):
        fields = [torch.randint(99, (rows, *x.shape[1:]), generator=random).to(x) for x in like]
        chosen = torch.randint(rows, (rows,), generator=random).to(device)
        yield [chosen, torch.tensor(reseed, device=device), *fields]
