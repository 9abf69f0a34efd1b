"""Resets for which the host reads which rows have ended: on the CPU, or with a user's sampler."""

from torch import Tensor

from torchgrid.engine import checks
from torchgrid.engine.level_queue import CpuLevelQueue
from torchgrid.engine.level_source import Source
from torchgrid.engine.programs import Programs
from torchgrid.engine.resets import Ended, Resets, Sampler
from torchgrid.engine.rows import true_rows
from torchgrid.engine.state import Batch


class HostReset(Resets):
    """The host reads each step's status, and resets just the rows that ended."""

    def after_step(self, status: Tensor, done: Tensor, actions: Tensor) -> Ended | None:
        """Reset the rows that are `done` `[N, 1]`, or raise the error that `status` reports."""
        ended = status.item()
        if ended < 0:
            raise checks.out_of_range(actions, self._programs.actions)
        return self.start(true_rows(done.view(-1))) if ended else None


class SamplerReset(HostReset):
    """A sampler names each level when it is needed, so the host waits for every step."""

    def __init__(self, batch: Batch, source: Source, programs: Programs, sampler: Sampler) -> None:
        super().__init__(batch, source, programs)
        self._sampler = sampler

    def start(self, rows: Tensor) -> Ended:
        batch, source = self._batch, self._source
        before = [value[rows] for value in self._programs.view_arguments(batch.world, batch.own)]
        ids = checks.level_ids(self._sampler.sample(rows), len(rows), rows.device, source.count)
        batch.load(rows, source(ids), source.extent(ids), ids, batch.next_event_keys(rows))
        return Ended(rows, before)


class IndexReset(HostReset):
    """Each row plays its own sequence of levels, which are made ahead of time. Only the rows that
    ended are touched.
    """

    def __init__(self, batch: Batch, source: Source, programs: Programs) -> None:
        super().__init__(batch, source, programs)
        self.queue = queue = CpuLevelQueue(source, batch)
        self.programs = [programs.restart()]
        self._arguments = programs.restart_arguments(
            batch.world, batch.own, queue.ring, queue.arguments
        )
        self._left = 0

    def start(self, rows: Tensor) -> Ended:
        if not self._left:
            self.refill()
        ran_out, *before = self.programs[0].run(*self._arguments, rows)
        if ran_out.item():
            self._left = 0
        return Ended(rows, before)

    def refill(self) -> int:
        self._left = self.queue.refill()
        return self._left

    def forget(self) -> None:
        self.queue.clear()
        self._left = 0
