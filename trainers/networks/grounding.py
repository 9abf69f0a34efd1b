"""Filters over the cells, conditioned on the mission."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.game.tables import materialize
from torchgrid.trainers.networks.encoders import linear
from torchgrid.trainers.networks.fast.codes import cell_values, one_hot_cells
from torchgrid.trainers.networks.inputs import CELL_CLASSES, Inputs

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
        """Return the features `[B, width]` to add to the first hidden layer."""
        meaning, filters = self._understood(mission)
        matches = (filters @ self._cells(observation, meaning.dtype).mT).relu()
        return self.merge(torch.cat([matches.flatten(1), meaning], 1))

    def traced(self, observation: Tensor, mission: Tensor) -> Tensor:
        """Compute `forward` for MiniGrid's cells, in a form that compiles well. Products of such
        small matrices are slow, so it sums the filters' entries that match each cell.
        """
        meaning, filters = self._understood(mission)
        entries = iter(materialize(filters.permute(2, 1, 0))[:, :, None].unbind())
        values = (
            materialize(materialize(observation.flatten(1).int()).T).unflatten(0, (-1, 3)).unbind(1)
        )
        matches = sum(
            (
                next(entries) * (value == each).to(meaning.dtype)
                for value, classes in zip(values, CELL_CLASSES, strict=True)
                for each in range(classes)
            ),
            meaning.new_zeros(()),
        )
        return self.merge(torch.cat([matches.relu().flatten(0, 1), meaning.T]).T)

    def _understood(self, mission: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mission's features, and its filters `[B, filters, channels]`."""
        words = mission.int()[:, :, None] == torch.arange(self._words, device=mission.device).int()
        meaning = self.read(words.flatten(1).to(self.read.weight.dtype)).tanh()
        return meaning, self.filters(meaning).unflatten(1, (_FILTERS, -1))

    def _cells(self, observation: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the cells `[B, cells, channels]`. A picture's cell is its tile's mean colour."""
        inputs = self._inputs
        if inputs.kind == "cells":
            return functional.embedding(
                cell_values(observation), one_hot_cells(observation.device, dtype)
            )
        cells = (observation if inputs.channels_last else observation.movedim(1, 3)).to(dtype)
        if inputs.kind == "pixels":
            cells = functional.avg_pool2d(cells.movedim(3, 1), inputs.tile_size).movedim(1, 3) / 128
        return cells.flatten(1, 2)
