"""Resets on a GPU. Every row goes through the reset under a mask, so the host never waits."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgrid.compiler.cuda_graph import CudaGraph
from torchgrid.engine.gpu.async_read import AsyncRead
from torchgrid.engine.gpu.samplers import DeviceSampler
from torchgrid.engine.level_queue import GpuLevelQueue
from torchgrid.engine.level_source import Source
from torchgrid.engine.programs import Programs
from torchgrid.engine.resets import Ended, Resets
from torchgrid.engine.setup import Setup
from torchgrid.engine.state import Batch
from torchgrid.errors import InputError

_PERIOD = 32  # steps
_MAX_TABLE_BYTES = 2**30


class MaskedReset(Resets):
    """The base class of resets under a mask.

    Steps are grouped into periods. Once in each, the host starts to read the device's error flags,
    and acts on those of the period before. The device has a period of steps queued by then, so it
    is never idle.

    Attributes:
        refused: Bool `[N]`: the rows that have been given an action out of range.
        graphs: Its own CUDA graphs.
    """

    period = _PERIOD

    def __init__(self, batch: Batch, source: Source, programs: Programs) -> None:
        super().__init__(batch, source, programs)
        self.refused = torch.zeros_like(batch.own["ending"], dtype=torch.bool)
        self.graphs: list[CudaGraph[Any]] = []
        self._report: AsyncRead | None = None
        self._queued = 0  # steps since it was asked for

    @abstractmethod
    def step(self, actions: Tensor) -> Sequence[Tensor]:
        """Run `Programs.whole_step`. This only queues work, so a CUDA graph can capture it."""

    def start(self, rows: Tensor) -> Ended:
        self.reserve(1)
        self._start_where(torch.zeros_like(self.refused).index_fill_(0, rows, True))
        return Ended(None, ())

    def reserve(self, steps: int) -> None:
        self.tick(steps)

    def tick(self, steps: int = 1) -> None:
        """Count steps that are queued, and raise the errors of the period before the last."""
        if self._report is None or self._queued + steps > self.period:
            self._next_period()
        self._queued += steps

    def check(self) -> None:
        self._raise_for(*AsyncRead(torch.stack(self._faults())).read())

    @abstractmethod
    def _start_where(self, flags: Tensor) -> None: ...

    def _next_period(self) -> None:
        missing, *faults = (0, False, False) if self._report is None else self._report.read()
        wanted = self._restock(missing)
        self._queued = 0
        try:
            self._raise_for(*faults)
        finally:
            self._report = AsyncRead(torch.stack([wanted, *self._faults()]))

    def _restock(self, missing: int) -> Tensor:
        """Generate the levels that were `missing` at the last read, and count those missing now."""
        return self.refused.new_zeros((), dtype=torch.int64)

    def _faults(self) -> list[Tensor]:
        return [self.refused.any(), ~self._source.complete]

    def _raise_for(self, refused: bool, incomplete: bool) -> None:
        if incomplete:
            raise InputError(
                "a level needed more tries than its generator gets on a GPU, so recent episodes "
                "may be wrong: have the generator reject fewer levels, or play stored ones"
            )
        if refused and self.refused.any():  # `check` may have raised it since the report
            self.refused.zero_()
            raise InputError(
                "a recent step was skipped, as an action was out of range: "
                f"use 0 to {self._programs.actions - 1}"
            )


class QueueReset(MaskedReset):
    """Resets each row to the next level of its own sequence. A ring buffer holds two periods of
    levels, which is enough for a row that ends at every step.
    """

    def __init__(self, batch: Batch, source: Source, programs: Programs, setup: Setup) -> None:
        super().__init__(batch, source, programs)
        self.queue = queue = GpuLevelQueue(source, batch, 2 * setup.stretch)
        self.period = queue.depth // 2
        self.programs = [programs.whole_step(queue.depth)]
        captured = setup.compile and not setup.generator_loops
        self._make_some = CudaGraph("the generator", queue.make_some, setup.device, captured)
        self.graphs = [self._make_some]
        self._arguments = programs.queue_arguments(
            batch.world, batch.own, queue.ring, queue.arguments
        )
        self._stocked = False

    def step(self, actions: Tensor) -> Sequence[Tensor]:
        return self.programs[0].run(*self._arguments, self.refused, actions)

    def reserve(self, steps: int) -> None:
        if not self._stocked:
            self.refill()
        self.tick(steps)

    def refill(self) -> int:
        if not self._stocked:
            self.queue.clear()
            self._report, self._stocked = None, True
        self._next_period()
        self._next_period()
        return self.queue.depth

    def forget(self) -> None:
        self._stocked = False

    def _start_where(self, flags: Tensor) -> None:
        self._programs.restart_where(self._arguments, flags)

    def _restock(self, missing: int) -> Tensor:
        if not self._stocked:  # no level has been asked for, as when all are chosen by id
            return super()._restock(missing)
        for _ in range(0, max(missing, self.refused.is_meta), self.queue.at_once):
            self._make_some()
        if missing:
            self._make_some.capture_now()  # at the first reset, and not in some later step
        return self.queue.order()


class TableReset(MaskedReset):
    """Resets each row to a level that a built-in sampler picks from a table of all levels."""

    def __init__(
        self, batch: Batch, source: Source, programs: Programs, sampler: DeviceSampler
    ) -> None:
        super().__init__(batch, source, programs)
        self._sampler, device = sampler, self.refused.device
        self._levels = source(torch.arange(sampler.ids_below(len(self.refused)), device=device))
        sampler.move_to(device)

    @staticmethod
    def suits(sampler: object, batch: Batch, source: Source) -> bool:
        if (
            not isinstance(sampler, DeviceSampler)
            or type(sampler).sample is not DeviceSampler.sample
        ):
            return False
        fitting = _MAX_TABLE_BYTES // batch.level_bytes
        return sampler.ids_below(len(batch.own["ending"])) <= min(fitting, source.count or fitting)

    def step(self, actions: Tensor) -> Sequence[Tensor]:
        programs, world, own = self._programs, self._batch.world, self._batch.own
        status, *results = programs.advance.run(*programs.step_arguments(world, own), actions)
        self.refused |= status < 0
        seen = programs.view_arguments(world, own)
        before = [value.clone() for value in seen]
        self._start_where(results[1].view(-1))
        return [*results, *programs.observe.run(*seen), *before]

    def _start_where(self, flags: Tensor) -> None:
        ids = self._sampler.sample_where(flags)
        levels = {name: value.index_select(0, ids) for name, value in self._levels.items()}
        self._batch.load_where(flags, levels, self._source.extent(ids), ids)
