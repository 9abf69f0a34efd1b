"""`RunningStd`, with which a bonus keeps its scale steady while its networks learn."""

import torch
from torch import Tensor, nn

from torchgrid.trainers import ranks

_MIN_STD = 1e-8


class RunningStd(nn.Module):
    """The standard deviation of all the numbers that it was called with so far.

    A call takes a tensor of any shape, and returns the new standard deviation as a scalar. That is
    at least 1e-8, so it is safe to divide by. Under torchrun it covers the numbers of every
    process, so all processes must call it together.
    """

    totals: Tensor

    def __init__(self) -> None:
        super().__init__()
        # The count, the sum and the sum of squares. Double precision keeps long runs accurate.
        self.register_buffer("totals", torch.zeros(3, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        precise = values.detach().double()
        count = precise.new_full((), precise.numel())
        new_totals = torch.stack([count, precise.sum(), precise.square().sum()])
        self.totals += ranks.all_reduce_sum(new_totals)

        mean, mean_square = self.totals[1:] / self.totals[0]
        variance = mean_square - mean.square()
        return variance.clamp(min=_MIN_STD**2).sqrt().to(torch.get_default_dtype())
