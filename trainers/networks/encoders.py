"""The layers that read the field `observation`, and the choice among them.

`make_encoder` picks a single linear layer or a small convolutional network. `Inputs.kind` is one
of:

- "cells": a few small integers for each cell, such as MiniGrid's type, colour and state;
- "bits": planes of zeros and ones, with a plane for each kind of object;
- "pixels": an image;
- "numbers": anything else.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.trainers.fast.layer_lookups import one_hot_linear
from torchgrid.trainers.networks.inputs import Inputs

CONV_CHANNELS = 16
"""The output channels of every convolution."""
MAX_MLP_CELLS = 256  # "auto" chooses convolutions for an observation with more cells.
_MAX_FLATTENED_CELLS = 100  # The convolutions halve the grid until it is no larger than this.
_OBJECT_PRIOR_STD = 0.7


class CellLinear(nn.Module):
    """A linear layer, with no bias, over the one-hot form of a grid of symbolic cells.

    It takes `[B, rows, columns, integers of a cell]` and returns `[B, width]`.

    Attributes:
        classes: How many values each of a cell's integers can take.
        weight: `[inputs, width]`, with a row for each value of each integer of each cell.
        starts: For each integer of the flattened observation, the first of its rows in `weight`.
    """

    starts: Tensor

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        self.classes = inputs.classes
        self._objects = inputs.objects  # The ranges `(start, stop)` of the types that are objects.
        num_values = torch.tensor(self.classes).repeat(inputs.rows * inputs.columns)
        self.register_buffer("starts", (num_values.cumsum(0) - num_values).int(), persistent=False)
        # One input is active for each integer, so each output sums one term for each integer.
        fan_in = len(num_values)
        self.weight = nn.Parameter(torch.randn(int(num_values.sum()), width) / math.sqrt(fan_in))

    @torch.no_grad()
    def emphasise_objects(self) -> None:
        """Initialise the weights of object types, such as doors and keys, with larger values.

        Otherwise one object is a faint part of the features, and too little of it reaches a
        recurrent cell. Part of a type's weights is shared by all cells, so that an object gives
        similar features wherever it lies.
        """
        for start, stop in self._objects:
            by_cell = self.weight.unflatten(0, (-1, sum(self.classes)))
            object_weights = by_cell[:, start:stop]  # [cells, types, width]
            object_weights.normal_(std=_OBJECT_PRIOR_STD)
            shared_by_cells = torch.randn_like(object_weights[0])
            object_weights.add_(shared_by_cells, alpha=_OBJECT_PRIOR_STD)

    def forward(self, observation: Tensor) -> Tensor:
        active_inputs = observation.flatten(1).int() + self.starts
        # This is the sum of the rows of `weight` that the indices select.
        return one_hot_linear(active_inputs, self.weight)


class Planes(nn.Module):
    """Converts any kind of observation to float planes `[B, channels, rows, columns]`."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._kind = inputs.kind
        self._channels_last = inputs.channels_last
        self._classes = inputs.classes

    def forward(self, observation: Tensor) -> Tensor:
        if self._kind == "cells":
            one_hot_parts = [
                one_hot(values, num_values, torch.uint8)
                for values, num_values in zip(observation.unbind(-1), self._classes, strict=True)
            ]
            observation = torch.cat(one_hot_parts, -1)
        planes = observation.to(torch.get_default_dtype())
        if self._kind == "pixels":
            planes = planes / 128 - 1  # from bytes to [-1, 1)
        if self._channels_last:
            return planes.permute(0, 3, 1, 2)
        return planes


class BitLinear(nn.Sequential):
    """`Planes`, `Flatten` and a linear layer, over an observation of zeros and ones.

    It computes what `nn.Sequential` does. The class only tells the trainer for evolution strategies
    (ES) that the inputs are bits, which that trainer can read eight at a time.
    """

    def __init__(self, inputs: Inputs, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.inputs = inputs


class ConvolutionPlan(NamedTuple):
    """The 3×3 convolutions of an encoder: the stride of each, and the cells in the last output."""

    strides: tuple[int, ...]
    output_cells: int


def make_encoder(inputs: Inputs, choice: str, width: int) -> nn.Module:
    """Make the module that turns observations `[B, ...]` into features `[B, width]`.

    Args:
        inputs: What it will read.
        choice: "mlp", "conv", "auto", or "centred", which is "mlp" on a window around the agent.
            "film" reads the grid as "mlp" does.
        width: The number of features.
    """
    if uses_convolutions(inputs, choice):
        return _make_convolutional_encoder(inputs, width)
    if inputs.kind == "cells":
        return CellLinear(inputs, width)
    num_inputs = inputs.channels * inputs.rows * inputs.columns
    layers = Planes(inputs), nn.Flatten(), orthogonal_linear(num_inputs, width)
    # ES reads a `BitLinear`'s bits straight from the observation. A centred encoder can't be one,
    # since its input is a window that is cut from the observation.
    if inputs.kind == "bits" and choice != "centred":
        return BitLinear(inputs, *layers)
    return nn.Sequential(*layers)


def uses_convolutions(inputs: Inputs, choice: str) -> bool:
    """Return whether this `choice` of `make_encoder` means convolutions for these inputs."""
    if choice == "auto":
        return inputs.kind == "pixels" or inputs.rows * inputs.columns > MAX_MLP_CELLS
    return choice not in ("mlp", "centred", "film")


def plan_convolutions(rows: int, columns: int) -> ConvolutionPlan:
    """Choose the convolutions that shrink a grid enough to flatten it. There is at least one."""
    strides = []
    while rows * columns > _MAX_FLATTENED_CELLS:
        strides.append(2)
        rows = math.ceil(rows / 2)
        columns = math.ceil(columns / 2)
    return ConvolutionPlan(tuple(strides or [1]), rows * columns)


def orthogonal_linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """Make a linear layer with orthogonal weights and a bias of zero, as is usual for PPO."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def one_hot(values: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """Encode integers as one-hot vectors, along a new last dimension.

    Unlike torch's function, this never synchronises with the host, and gives all zeros for -1.
    """
    return (values[..., None] == torch.arange(classes, device=values.device)).to(dtype)


def _make_convolutional_encoder(inputs: Inputs, width: int) -> nn.Sequential:
    # The first convolution reads each cell alone. In an image, a cell is a tile of pixels.
    tile_size = inputs.tile_size
    per_cell = nn.Conv2d(inputs.channels, CONV_CHANNELS, tile_size, stride=tile_size)
    layers = [Planes(inputs), per_cell, nn.ReLU()]
    plan = plan_convolutions(inputs.rows // tile_size, inputs.columns // tile_size)
    for stride in plan.strides:
        layers += [nn.Conv2d(CONV_CHANNELS, CONV_CHANNELS, 3, stride, padding=1), nn.ReLU()]
    layers += [nn.Flatten(), orthogonal_linear(CONV_CHANNELS * plan.output_cells, width)]
    return nn.Sequential(*layers)
