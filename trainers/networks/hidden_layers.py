"""The part that the built-in networks end with: hidden layers, a recurrent cell, and a head.

These are functions, and not a module, because each network keeps the layers as its own attributes.
The attributes' names are the keys of stored weights.

A batch holds `T` steps of `N` environments.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from torchgrid.trainers.networks.attention import GatedTransformer
from torchgrid.trainers.networks.encoders import orthogonal_linear
from torchgrid.trainers.networks.memory import RECURRENT_CELLS, Memory, StackedCells
from torchgrid.validation import check_choice, check_int

Cell = Memory | StackedCells | GatedTransformer
"""A recurrent cell. All three are called alike, and have the attribute `size`."""


def check_cell(kind: str, layers: int, steps: int) -> None:
    """Check a network's arguments `memory`, `memory_layers` and `memory_steps`."""
    check_choice("memory", kind, (*RECURRENT_CELLS, "attention"))
    check_int("memory_layers", layers, 1, 2**10)
    check_int("memory_steps", steps, 1, 2**20)


def make_cell(kind: str, width: int, layers: int, steps: int) -> Cell:
    """Make the recurrent cell of a built-in network. Its hidden state is one tensor.

    Args:
        kind: "gru", "min_gru", "lstm" or "attention".
        width: The length of its inputs and of its outputs.
        layers: How many layers of that kind it has.
        steps: How many earlier steps each layer of attention reads.
    """
    if kind == "attention":
        return GatedTransformer(width, layers, steps)
    if layers == 1:
        return RECURRENT_CELLS[kind](width)
    return StackedCells([RECURRENT_CELLS[kind](width) for _ in range(layers)], width)


def make_hidden_layers(widths: Sequence[int]) -> nn.ModuleList:
    """Make a linear layer from each width to the next. The encoder outputs the first width."""
    return nn.ModuleList(orthogonal_linear(before, after) for before, after in pairwise(widths))


def make_layer_norms(widths: Sequence[int], enabled: bool) -> nn.ModuleList:
    """Make a layer normalisation for each width, or an empty list if they are not enabled."""
    if not enabled:
        return nn.ModuleList()
    return nn.ModuleList(nn.LayerNorm(width) for width in widths)


def make_head(width: int, num_actions: int) -> nn.Linear:
    """Make the output layer, which gives a logit for each action and then the value.

    Its weights start small, so that the first policy is nearly uniform.
    """
    return orthogonal_linear(width, num_actions + 1, gain=0.01)


def run_hidden_layers(
    features: Tensor,
    layers: nn.ModuleList,
    norms: nn.ModuleList,
    cell: Cell | None,
    memory: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Take an encoder's features to the last hidden layer.

    Args:
        features: The encoder's output before any activation, `[T * N, width]`.
        layers: The result of `make_hidden_layers`.
        norms: The result of `make_layer_norms`.
        cell: A recurrent cell, or None. It reads the activated `features`, and its output is added
            to them.
        memory: The cell's hidden state before the first step, `[N, size]`.
        starts: Whether each step is the first of an episode, `[T, N]`.

    Returns:
        The last hidden layer's activations, and the hidden state after the last step.
    """
    features = _activate(features, norms, 0)
    if cell is not None:
        recalled, memory = cell(features, memory, starts)
        features = features + recalled
    for depth, layer in enumerate(layers, 1):
        features = _activate(layer(features), norms, depth)
    return features, memory


def _activate(features: Tensor, norms: nn.ModuleList, depth: int) -> Tensor:
    if norms:
        features = norms[depth](features)
    return features.relu()
