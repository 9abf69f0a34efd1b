"""The built-in network inside a compiled program, where its weights must be arguments."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from torchgrid.trainers.networks.fast.first_layers import FirstLayer, Lookups
from torchgrid.trainers.networks.network import Network

T = TypeVar("T")


def is_fusable(first: FirstLayer, network: Network) -> TypeGuard[Lookups]:
    """Whether the network's passes are many small ops, so that compiling them pays."""
    return isinstance(first, Lookups) and len(network.layers) <= 4


def as_arguments(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Add a first dimension of size 1, since a program fixes every size but the first."""
    return [tensor.detach()[None] for tensor in tensors]


def example_weights(network: Network, random: torch.Generator) -> list[Tensor]:
    drawn = (0.1 * torch.randn(p.shape, generator=random).to(p) for p in network.parameters())
    return [weight[None].clone() for weight in drawn]


def with_weights(network: Network, weights: Sequence[Tensor], function: Callable[[], T]) -> T:
    """Call `function` while the network has these in place of its parameters."""
    holder = _Holder(network)
    names = (name for name, _ in holder.named_parameters())
    return torch.func.functional_call(holder, dict(zip(names, weights, strict=True)), (function,))


class _Holder(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
