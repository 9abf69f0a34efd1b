"""Sums of a table's rows, with a backward pass that touches only those rows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchgrid.compiler.job import Function, Job
from torchgrid.engine.sim import Sim
from torchgrid.game.tables import materialize

LookUp = Callable[[Tensor, Tensor], Tensor]


class Bags:
    """`embedding_bag` for tables of one width, with a faster backward pass than torch's."""

    def __init__(self, sim: Sim, size: int, width: int) -> None:
        examples = functools.partial(_examples, size, width, sim.device)
        job = Job("a look-up's gradient", _add_rows, examples, floats=True)
        self._program = sim.compiled_job(job)

    def __call__(self, rows: Tensor, table: Tensor) -> Tensor:
        """The sums `[B, width]` of the `rows`, int32 `[B, size]`, of `table` `[V, width]`."""
        program = self._program
        return _Bag.apply(rows, table, program.run if program.compiled else _add_by_sorting)


def traced_bag(rows: Tensor, table: Tensor) -> Tensor:
    """Sum a table's rows inside a compiled program. Its backward pass is slow when eager."""
    return _Bag.apply(rows, table, _add_rows)


def bag(rows: Tensor, table: Tensor) -> Tensor:
    """Sum a table's rows where no gradient is needed."""
    if rows.shape[1] == 1:
        return table.index_select(0, rows.view(-1))
    return functional.embedding_bag(rows, table, mode="sum")


class _Bag(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, table: Tensor, add: Function) -> Tensor:
        context.rows, context.shape, context.add = rows, table.shape, add
        return bag(rows, table.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        total = gradient.new_zeros(context.shape)
        context.add(total, context.rows, materialize(gradient))
        return None, total, None


def _add_rows(total: Tensor, rows: Tensor, gradient: Tensor) -> list[Tensor]:
    """Compiled, this is one loop that adds whole rows. Eager, it adds an element at a time."""
    # The rows are read as unsigned, so that the compiler drops its test for a negative index.
    total.index_put_((rows.long() & 0xFFFFFFFF,), gradient[:, None], accumulate=True)
    return []


def _add_by_sorting(total: Tensor, rows: Tensor, gradient: Tensor) -> list[Tensor]:
    """Do what `_add_rows` does, fast without a compiler: sort the gradients by the row that they
    belong to, and sum each run of them.
    """
    read, places = rows.view(-1).sort(stable=True)
    starts = torch.searchsorted(
        read, torch.arange(len(total), dtype=read.dtype, device=read.device)
    )
    total += functional.embedding_bag(places // rows.shape[1], gradient, starts, mode="sum")
    return []


def _examples(size: int, width: int, device: torch.device, count: int) -> Iterator[list[Tensor]]:
    random, length = torch.Generator().manual_seed(0), count + 4
    # Neighbours often share a row, which a wrongly vectorised loop would not add up.
    rows = torch.randint(3, (count, size), generator=random, dtype=torch.int32)
    total, gradient = (torch.rand(n, width, generator=random) for n in (length, count))
    yield [total.to(device), rows.to(device), gradient.to(device)]
