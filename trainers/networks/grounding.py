"""Reading an instruction, and seeing in its light."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.trainers.networks.encoders import linear
from torchgrid.trainers.networks.inputs import CELL_CLASSES, Inputs

_READ_WIDTH, _FILTERS = 32, 4


class Grounding(nn.Module):
    """A layer reads each word at its place in the sentence, and from that makes a few filters over
    one cell. All cells pass through the same filters, so what is learnt about the red ball in one
    place holds for the blue key in another.
    """

    starts: Tensor

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        self._inputs, (length, self._words) = inputs, inputs.shown["mission"]
        cells = inputs.rows * inputs.columns // inputs.tile_size**2
        self.read = linear(length * self._words, _READ_WIDTH)
        nn.init.normal_(self.read.weight, std=0.5)  # only a few of its inputs are ever one
        self.filters = linear(_READ_WIDTH, _FILTERS * inputs.channels, gain=0.5)
        self.merge = linear(_FILTERS * cells + _READ_WIDTH, width, gain=0.5)
        sizes = torch.tensor(CELL_CLASSES)
        self.register_buffer("starts", sizes.cumsum(0) - sizes, persistent=False)

    def forward(self, observation: Tensor, mission: Tensor) -> Tensor:
        """What to add to the first hidden layer."""
        words = self._ones(mission[:, :, None], self._words).flatten(1)
        meaning = self.read(words).tanh()
        filters = self.filters(meaning).unflatten(1, (_FILTERS, -1))
        matches = (filters @ self._cells(observation).mT).relu()
        return self.merge(torch.cat([matches.flatten(1), meaning], 1))

    def _cells(self, observation: Tensor) -> Tensor:
        """`[B, cells, channels]`. A picture's cell is its mean colour."""
        inputs = self._inputs
        if inputs.kind == "cells":
            return self._ones(observation.flatten(1, 2) + self.starts, inputs.channels)
        cells = observation.to(torch.get_default_dtype())
        if inputs.kind == "pixels":
            cells = functional.avg_pool2d(cells.movedim(3, 1), inputs.tile_size).movedim(1, 3) / 128
        return cells.flatten(1, 2)

    def _ones(self, places: Tensor, count: int) -> Tensor:
        zeros = torch.zeros(*places.shape[:2], count, device=places.device)
        return zeros.scatter_(2, places, 1.0)
