"""How rows that have ended get their next level. A `Sim` chooses one way, once."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchgrid.compiler.program import Program
from torchgrid.engine import checks
from torchgrid.engine.batch import Batch
from torchgrid.engine.rows import true_rows
from torchgrid.engine.source import Source
from torchgrid.engine.stages import Stages
from torchgrid.engine.supply import Supply
from torchgrid.errors import InputError


class Sampler(Protocol):
    """Chooses the level of each episode that starts."""

    def sample(self, rows: Tensor) -> Tensor:
        """An int64 level id for each of `rows` `[M]`."""


class Ended(NamedTuple):
    """What a restart replaced."""

    rows: Tensor | None
    """None stands for all rows."""
    before: Sequence[Tensor]
    """Their `Stages.view_arguments`, perhaps as words."""


class Restarts(ABC):
    programs: Sequence[Program] = ()

    def __init__(self, batch: Batch, source: Source, stages: Stages) -> None:
        self._batch, self._source, self._stages = batch, source, stages

    def after_step(self, status: Tensor, done: Tensor, actions: Tensor) -> Ended | None:
        """Restart the rows that are `done` `[N, 1]`, or raise the error that `status` reports."""
        ended = status.item()
        if ended < 0:
            raise checks.out_of_range(actions, self._stages.actions)
        return self.start(true_rows(done.view(-1))) if ended else None

    @abstractmethod
    def start(self, rows: Tensor) -> Ended:
        """Give `rows` `[M]` their next level."""

    def refill(self) -> int:
        """Make the coming levels now, and return how many each row has."""
        return 0

    def forget(self) -> None:  # noqa: B027 - only those with a supply have anything to forget
        """The rows' places in their sequences have changed."""


class Sampled(Restarts):
    """A sampler names each level when it is needed, so the host waits for every step."""

    def __init__(self, batch: Batch, source: Source, stages: Stages, sampler: Sampler) -> None:
        super().__init__(batch, source, stages)
        self._sampler = sampler

    def start(self, rows: Tensor) -> Ended:
        batch, source = self._batch, self._source
        before = [value[rows] for value in self._stages.view_arguments(batch.world, batch.own)]
        ids = checks.level_ids(self._sampler.sample(rows), len(rows), rows.device, source.count)
        batch.load(rows, source(ids), source.extent(ids), ids, batch.next_event_keys(rows))
        return Ended(rows, before)


class _Supplied(Restarts):
    """Each row plays its own sequence of levels, which are made ahead of time."""

    masked: bool

    def __init__(self, batch: Batch, source: Source, stages: Stages) -> None:
        super().__init__(batch, source, stages)
        self.supply = Supply(source, batch)
        self.programs = [stages.restart(self.masked, self.supply.depth)]
        self._left = 0

    def refill(self) -> int:
        self._left = self.supply.refill()
        return self._left

    def forget(self) -> None:
        self.supply.clear()
        self._left = 0

    def _copy_in(self, which: Tensor) -> Sequence[Tensor]:
        if not self._left:
            self.refill()
        return self.programs[0].run(*self._arguments, which)

    @functools.cached_property
    def _arguments(self) -> list[Tensor]:
        batch, supply = self._batch, self.supply
        return self._stages.restart_arguments(batch.world, batch.own, supply.ring, supply.arguments)


class ByIndex(_Supplied):
    """For the CPU, where reading a value costs no wait: only the rows that ended are touched."""

    masked = False

    def start(self, rows: Tensor) -> Ended:
        ran_out, *before = self._copy_in(rows)
        if ran_out.item():
            self._left = 0
        return Ended(rows, before)


class Masked(_Supplied):
    """Every row goes through the restart with a flag, so the host waits only at a refill."""

    masked = True
    _worst_status: Tensor | None = None

    def after_step(self, status: Tensor, done: Tensor, actions: Tensor) -> Ended:
        ended = self._start_flagged(done.view(-1))
        worst = status if self._worst_status is None else self._worst_status
        self._worst_status = torch.minimum(worst, status)
        return ended

    def start(self, rows: Tensor) -> Ended:
        flags = torch.zeros_like(self._batch.own["ending"], dtype=torch.bool)
        return self._start_flagged(flags.index_fill_(0, rows, True))

    def refill(self) -> int:
        worst, self._worst_status = self._worst_status, None
        if worst is not None and not worst.is_meta and worst < 0:
            raise InputError(
                "a recent step was skipped, as an action was out of range: "
                f"use 0 to {self._stages.actions - 1}"
            )
        return super().refill()

    def _start_flagged(self, flags: Tensor) -> Ended:
        _, *before = self._copy_in(flags)
        self._left -= 1  # at worst, some row has ended at every step
        return Ended(None, before)
