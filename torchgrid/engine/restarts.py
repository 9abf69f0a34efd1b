"""How rows that have ended get their next level where the host reads each step's result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from torchgrid.compiler.program import Program
from torchgrid.engine import checks
from torchgrid.engine.batch import Batch
from torchgrid.engine.rows import true_rows
from torchgrid.engine.source import Source
from torchgrid.engine.stages import Stages
from torchgrid.engine.supply import Supply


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

    def reserve(self, steps: int) -> None:  # noqa: B027 - only some ways need these
        """Before so many steps are queued on a GPU."""

    def check(self) -> None:  # noqa: B027
        """Raise any error that a GPU has noted. This waits for it."""

    def refill(self) -> int:
        """Make the coming levels now, and return how many each row has."""
        return 0

    def forget(self) -> None:  # noqa: B027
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


class ByIndex(Restarts):
    """Each row plays its own sequence of levels, which are made ahead of time. Only the rows that
    ended are touched.
    """

    def __init__(self, batch: Batch, source: Source, stages: Stages) -> None:
        super().__init__(batch, source, stages)
        self.supply = supply = Supply(source, batch)
        self.programs = [stages.restart()]
        self._arguments = stages.restart_arguments(
            batch.world, batch.own, supply.ring, supply.arguments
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
        self._left = self.supply.refill()
        return self._left

    def forget(self) -> None:
        self.supply.clear()
        self._left = 0
