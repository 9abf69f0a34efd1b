"""A step on a GPU, where the host only queues work: one CUDA graph, and copies of its results."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchgrid.compiler.cuda_graph import CudaGraph
from torchgrid.engine.cpu.steps import CpuSteps
from torchgrid.engine.gpu.resets import MaskedReset
from torchgrid.engine.programs import Programs
from torchgrid.engine.resets import Ended
from torchgrid.engine.setup import Setup
from torchgrid.engine.state import Batch
from torchgrid.game import Fields


class GpuSteps(CpuSteps):
    resets: MaskedReset

    def __init__(
        self, batch: Batch, programs: Programs, resets: MaskedReset, sample: Fields, setup: Setup
    ) -> None:
        super().__init__(batch, programs, resets, sample)
        device, wanted = setup.device, setup.compile
        self._step = CudaGraph("the step", lambda a: (self._queue(a), self.last), device, wanted)
        self._transition = CudaGraph("TorchRL's step", self._queue_transition, device, wanted)
        self.graphs = [self._step, self._transition, *resets.graphs]

    def step(self, actions: Tensor) -> Fields:
        self.resets.reserve(1)
        results, self.last = self._step(actions)
        return _copies(results)

    def transition(self, actions: Tensor) -> tuple[Fields, Fields]:
        self.resets.reserve(1)
        after, following, self.last = self._transition(actions)
        return _copies(after), _copies(following)

    def step_into(
        self, actions: Tensor, results: Sequence[Tensor], observed: Sequence[Tensor]
    ) -> None:
        for buffer, value in zip([*results, *observed], self._queue(actions).values(), strict=True):
            buffer.copy_(value.view_as(buffer))

    def check_status(self, status: Tensor, actions: Tensor) -> None:
        self.resets.refused |= status < 0
        self.resets.tick()

    def _queue(self, actions: Tensor) -> Fields:
        flat, count = self.resets.step(actions), len(self._returned)
        self.last = flat[count - len(self._observed) : count], Ended(None, flat[count:])
        return dict(zip(self._returned, flat, strict=False))

    def _queue_transition(self, actions: Tensor) -> tuple[Fields, Fields, Any]:
        return *self._as_transition(self._queue(actions)), self.last


def _copies(fields: Fields) -> Fields:
    """Clone a CUDA graph's results, which its next replay would overwrite."""
    return {name: value.clone() for name, value in fields.items()}
