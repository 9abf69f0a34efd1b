"""Recurrent cells of plain linear layers, which ES can perturb. Each forgets at an episode's start.

A cell's `read` is the part that depends on the input `[B, width]` alone, so that it can be done
once for each distinct observation. `forward` takes its results, each `[T * N, read_width]`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Gru(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.read_width = 3 * width
        self.from_input = nn.Linear(width, 3 * width)
        self.from_memory = nn.Linear(width, 3 * width)
        _start_out_keeping(self.from_memory.bias[width : 2 * width])

    def read(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self.from_input(inputs)]

    def forward(self, read: Sequence[Tensor], memory: Tensor, starts: Tensor) -> Tensor:
        """Return the memory `[T, N, width]` after each step."""
        width, outputs = memory.shape[1], []
        steps = read[0].unflatten(0, starts.shape)
        for given, goes_on in zip(steps, (~starts[:, :, None]).to(memory.dtype), strict=True):
            memory = memory * goes_on
            given_gates, given_new = given.split([2 * width, width], 1)
            gates, new = self.from_memory(memory).split([2 * width, width], 1)
            reset, keep = torch.sigmoid(given_gates + gates).chunk(2, 1)
            memory = torch.lerp(torch.tanh(given_new + reset * new), memory, keep)
            outputs.append(memory)
        return torch.stack(outputs)


class MinGru(nn.Module):
    """The minimal GRU of Feng et al. (2024). Its gate and its candidate depend on the input alone,
    so a step through time is one multiplication and one addition.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read_width = width
        self.keep = nn.Linear(width, width)
        self.new = nn.Linear(width, width)
        _start_out_keeping(self.keep.bias)

    def read(self, inputs: Tensor) -> Sequence[Tensor]:
        keep = torch.sigmoid(self.keep(inputs))
        return keep, (1 - keep) * self.new(inputs)

    def forward(self, read: Sequence[Tensor], memory: Tensor, starts: Tensor) -> Tensor:
        """Return the memory `[T, N, width]` after each step."""
        keep, add = (part.unflatten(0, starts.shape) for part in read)
        keep, outputs = keep * (~starts[:, :, None]).to(keep.dtype), []
        for kept, added in zip(keep.unbind(), add.unbind(), strict=True):
            memory = torch.addcmul(added, kept, memory)
            outputs.append(memory)
        return torch.stack(outputs)


CELLS: dict[str, type[Gru | MinGru]] = {"gru": Gru, "min_gru": MinGru}


@torch.no_grad()
def _start_out_keeping(bias: Tensor) -> None:
    """Bias the gates towards keeping the memory. With gates of 0.5, an observation would be
    forgotten long before the reward that depends on it.
    """
    bias.copy_(torch.linspace(0, 4, len(bias)))
