"""A weight initialisation that favours rare symbols: the setting `[train] emphasise_rare`.

A *symbol* is one value of one of a cell's integers. With the usual initialisation, a symbol that
fills one cell is a faint part of the first layer's output, and too little of it reaches a recurrent
cell. This initialisation measures which symbols are rare, and knows nothing of what they mean.
"""

import torch
from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import warn_no_effect
from torchgrid.trainers.networks.encoders import CellLinear

_RARE_FRACTION = 0.02  # A rare symbol is in less than this fraction of all cells.
_RARE_WEIGHT_STD = 0.5


@torch.no_grad()
def emphasise_rare_symbols(network: nn.Module, sim: Simulator, seed: int) -> None:
    """Draw larger first-layer weights for the symbols that are rare after a little random play.

    Half of the variance is shared by all cells, so that a symbol gives similar features wherever
    it lies.
    """
    layers = [layer for layer in network.modules() if isinstance(layer, CellLinear)]
    if not layers:
        warn_no_effect("emphasise_rare", "the encoder is not mlp on symbolic cells")
        return
    random = torch.Generator().manual_seed(seed)
    # With such a layer, any transform leaves the cells as they are. A mixture has several parts.
    tasks = sim.untransformed.parts
    observations = torch.cat([task.example_observations["observation"] for task in tasks]).cpu()
    for layer in layers:
        is_rare = symbol_frequencies(observations, layer.classes) < _RARE_FRACTION
        weights = layer.weight.unflatten(0, (-1, len(is_rare)))  # [cells, symbols, width]
        of_each_cell = torch.randn(weights.shape, generator=random)
        shared_by_cells = torch.randn(weights.shape[1:], generator=random)
        large_weights = _RARE_WEIGHT_STD * (of_each_cell + shared_by_cells)
        weights[:, is_rare] = large_weights[:, is_rare]


def symbol_frequencies(observations: Tensor, classes: tuple[int, ...]) -> Tensor:
    """Return the fraction of cells that hold each symbol, `[sum(classes)]`.

    Args:
        observations: `[B, rows, columns, integers of a cell]`.
        classes: How many values each of a cell's integers can take.
    """
    cells = observations.flatten(0, 2).long()
    counts = [
        values.bincount(minlength=num_values)
        for values, num_values in zip(cells.unbind(1), classes, strict=True)
    ]
    return torch.cat(counts) / len(cells)
