"""Adam with gradient clipping, on one flat buffer. For a small network, an op for each parameter
would cost more than the arithmetic.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.compiler.job import Job
from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.trainers import ranks

BETAS, EPSILON = (0.9, 0.999), 1e-5
_MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdam:
    """Adam, with the parameters and their gradients as views of one flat tensor for each dtype.

    The `state_dict` has moments for each parameter, as that of torch's Adam does.
    """

    def __init__(self, network: nn.Module, sim: Sim) -> None:
        trained = {i: p for i, p in enumerate(network.parameters()) if p.requires_grad}
        if not trained:
            raise InputError("the network has nothing to train: no parameter has requires_grad")
        self._moments: dict[int, dict[str, Tensor]] = {}
        self._buffers: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor, Tensor]] = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in trained.values()):
            group = {index: p for index, p in trained.items() if p.dtype == dtype}
            weights = torch.cat([parameter.detach().flatten() for parameter in group.values()])
            self._buffers += [weights, *(torch.zeros_like(weights) for _ in range(3))]
            pieces = (
                flat.split([*map(Tensor.numel, group.values())]) for flat in self._buffers[-4:]
            )
            for (index, parameter), *views in zip(group.items(), *pieces, strict=True):
                weight, gradient, *moments = (view.view_as(parameter) for view in views)
                self._views.append((parameter, weight, gradient))
                self._moments[index] = dict(zip(_MOMENTS, moments, strict=True))
        self.attach()
        self._steps = 0
        self._numbers = torch.zeros(3, device=sim.device)
        self._arguments = [self._numbers[None], *self._buffers]
        examples = functools.partial(_examples, self._buffers[::4])
        job = Job("the optimiser", _descend, examples, floats=True)
        self._descend = sim.compiled_job(job).sized(self._arguments)

    def attach(self) -> None:
        """Make the parameters and gradients views of the flat tensors again, and zero the
        gradients. `zero_grad` or another optimiser may have replaced them.
        """
        for parameter, weight, gradient in self._views:
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter.detach())
            parameter.grad = gradient
        for gradient in self._buffers[1::4]:
            gradient.zero_()

    def schedule(self, count: int, learning_rate: float, max_norm: float) -> Tensor:
        """Return the rate, epsilon and norm limit `[count, 3]` of the next `count` steps. They are
        a tensor so that a CUDA graph can take new ones at each replay.
        """
        like, taken = self._numbers, self._steps
        self._steps += count
        steps = torch.arange(taken + 1, taken + count + 1, dtype=torch.float64, device=like.device)
        first, second = (1 - (steps * math.log(beta)).exp() for beta in BETAS)
        numbers = learning_rate * second.sqrt() / first, EPSILON * second.sqrt()
        return torch.stack([*numbers, torch.full_like(steps, max_norm)], 1).to(like.dtype)

    def step(self, numbers: Tensor) -> Tensor:
        """Descend along the mean gradient of all ranks, and clear it. Returns its norm.

        `numbers` is a row of `schedule`.
        """
        if ranks.count() > 1:
            for gradient in self._buffers[1::4]:
                ranks.summed(gradient).div_(ranks.count())
        self._numbers.copy_(numbers)
        return self._descend(*self._arguments)[0]

    def state_dict(self) -> dict[str, Any]:
        step = {"step": self._steps}
        return {"state": {index: step | moments for index, moments in self._moments.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = max((int(saved["step"]) for saved in state["state"].values()), default=0)
        for index in state["state"].keys() & self._moments.keys():
            for name, moment in self._moments[index].items():
                moment.copy_(state["state"][index][name])


def _descend(numbers: Tensor, *buffers: Tensor) -> list[Tensor]:
    """Clip the gradients, take one step of Adam, and return their norm. The rate and epsilon
    include Adam's bias corrections.
    """
    rate, epsilon, max_norm = numbers[0].unbind()
    norm = sum(
        (g.square().sum().to(rate.dtype) for g in buffers[1::4]), torch.zeros_like(rate)
    ).sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for weights, gradient, mean, square in zip(*[iter(buffers)] * 4, strict=True):
        clipped = gradient * scale
        mean.mul_(BETAS[0]).add_(clipped, alpha=1 - BETAS[0])
        square.mul_(BETAS[1]).addcmul_(clipped, clipped, value=1 - BETAS[1])
        weights.sub_(rate * mean / (square.sqrt() + epsilon))
        gradient.zero_()
    return [norm]


def _examples(likes: list[Tensor], rows: int) -> Iterator[list[Tensor]]:
    random = torch.Generator().manual_seed(0)
    for max_norm in (0.01, 1e3):
        numbers = torch.tensor([[0.1, 1e-3, max_norm]], device=likes[0].device)
        sizes = [(rows + index, like) for index, like in enumerate(likes) for _ in range(4)]
        yield [numbers, *(torch.rand(n, generator=random).to(like) for n, like in sizes)]
