"""Reading an instruction, and seeing in its light."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.game.tables import table
from torchgrid.trainers.networks.codes import cell_values, one_hot_cells
from torchgrid.trainers.networks.encoders import linear
from torchgrid.trainers.networks.inputs import Inputs

_READ_WIDTH, _FILTERS = 32, 4


class Grounding(nn.Module):
    """A layer reads each word at its place in the sentence, and from that makes a few filters over
    one cell. All cells pass through the same filters, so what is learnt about the red ball in one
    place holds for the blue key in another.
    """

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        self._inputs, (length, self._words) = inputs, inputs.shown["mission"]
        cells = inputs.rows * inputs.columns // inputs.tile_size**2
        self.read = linear(length * self._words, _READ_WIDTH)
        nn.init.normal_(self.read.weight, std=0.5)  # only a few of its inputs are ever one
        self.filters = linear(_READ_WIDTH, _FILTERS * inputs.channels, gain=0.5)
        self.merge = linear(_FILTERS * cells + _READ_WIDTH, width, gain=0.5)

    def forward(self, observation: Tensor, mission: Tensor) -> Tensor:
        """What to add to the first hidden layer."""
        dtype = self.read.weight.dtype
        words = functional.embedding(
            mission, _identity(mission.device, self._words, dtype)
        ).flatten(1)
        meaning = self.read(words).tanh()
        filters = self.filters(meaning).unflatten(1, (_FILTERS, -1))
        matches = (filters @ self._cells(observation, dtype).mT).relu()
        return self.merge(torch.cat([matches.flatten(1), meaning], 1))

    def _cells(self, observation: Tensor, dtype: torch.dtype) -> Tensor:
        """`[B, cells, channels]`. A picture's cell is its mean colour."""
        inputs = self._inputs
        if inputs.kind == "cells":
            return functional.embedding(
                cell_values(observation), one_hot_cells(observation.device, dtype)
            )
        cells = observation.to(dtype)
        if inputs.kind == "pixels":
            cells = functional.avg_pool2d(cells.movedim(3, 1), inputs.tile_size).movedim(1, 3) / 128
        return cells.flatten(1, 2)


@table
def _identity(count: int, dtype: torch.dtype) -> Tensor:
    return torch.eye(count, dtype=dtype)
