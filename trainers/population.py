"""A whole population of perturbed networks in one forward pass.

Members come in antithetic pairs: row `i` of a batch has the weights `W + σE` of pair `i`, and row
`pairs + i` has `W - σE`. With low rank, `E = A·Bᵀ/√r`, so the population shares the product with
`W` and adds a small term of its own, and no member's weights are ever built.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.errors import InputError
from torchgrid.trainers.networks import CellLinear

MAX_NOISE_BYTES = 2**33


class Noise(NamedTuple):
    """The noise on one parameter, for each pair."""

    left: Tensor
    """`[pairs, *shape]`, or with low rank `A/√r`, as `[pairs, rows, r]`."""
    right: Tensor | None = None
    """With low rank, `B` as `[pairs, columns, r]`."""

    def of(self, pairs: slice) -> "Noise":
        return Noise(self.left[pairs], None if self.right is None else self.right[pairs])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The sum over pairs of `weights` `[pairs]` times the noise."""
        if self.right is None:
            return torch.tensordot(weights, self.left, 1)
        right = self.right * weights[:, None, None]
        return torch.tensordot(self.left, right, ([0, 2], [0, 2]))


class Population:
    def __init__(self, network: nn.Module, pairs: int, rank: int, sigma: float) -> None:
        self._pairs, self._rank, self._sigma = pairs, rank, sigma
        self._layers = [m for m in network.modules() if next(m.parameters(False), None) is not None]
        for layer in self._layers:
            if next(layer.children(), None) is not None:
                raise InputError(
                    f"ES perturbs layer by layer, and {type(layer).__name__} has both layers and "
                    "parameters of its own: move those parameters into a layer"
                )
        self._shapes = {
            parameter: self._noise_shapes(layer, parameter)
            for layer in self._layers
            for parameter in layer.parameters()
        }
        size = 4 * sum(math.prod(shape) for shapes in self._shapes.values() for shape in shapes)
        if size > MAX_NOISE_BYTES:
            raise InputError(
                f"the population's noise needs {size / 2**30:.0f} GiB, and the limit is "
                f"{MAX_NOISE_BYTES // 2**30}: lower [es] population, or use a low [es] rank"
            )

    def draw(self, random: torch.Generator) -> dict[nn.Parameter, Noise]:
        """Noise of unit variance for every pair. The same seed gives the same on every rank."""
        noise = {}
        for parameter, shapes in self._shapes.items():
            left, *right = (torch.randn(s, generator=random, device=random.device) for s in shapes)
            noise[parameter] = (
                Noise(left.div_(math.sqrt(self._rank)), *right) if right else Noise(left)
            )
        return noise

    @contextlib.contextmanager
    def perturbed(self, noise: dict[nn.Parameter, Noise]) -> Iterator[None]:
        """Within this, each row of the network's batch is another member."""
        with contextlib.ExitStack() as undo:
            for layer in self._layers:
                own = {name: noise[parameter] for name, parameter in layer.named_parameters()}
                layer.forward = functools.partial(self._forward, layer, own)
                undo.callback(delattr, layer, "forward")
            yield

    def _noise_shapes(self, layer: nn.Module, parameter: Tensor) -> list[tuple[int, ...]]:
        if self._rank and type(layer) in (nn.Linear, CellLinear) and parameter.dim() == 2:
            return [(self._pairs, side, self._rank) for side in parameter.shape]
        return [(self._pairs, *parameter.shape)]

    def _forward(self, layer: nn.Module, noise: dict[str, Noise], *inputs: Tensor) -> Tensor:
        if type(layer) not in (nn.Linear, CellLinear):
            return self._one_by_one(layer, noise, inputs)
        output = type(layer).forward(layer, *inputs).contiguous()
        left, right = noise["weight"]
        pairs = len(left)
        if isinstance(layer, CellLinear):
            active = layer.active(inputs[0]).unflatten(0, (2, pairs))
            active += (
                torch.arange(pairs, dtype=torch.int32, device=active.device)[:, None]
                * left.shape[1]
            )
            change = nn.functional.embedding_bag(
                active.flatten(0, 1), left.flatten(0, 1), mode="sum"
            )
            change = change.view(2, pairs, 1, -1)
            change = change if right is None else _times(change, right)
        else:
            given = inputs[0].reshape(2, pairs, -1, inputs[0].shape[-1])
            change = _times(given, left) if right is None else _times(_times(given, right.mT), left)
            if "bias" in noise:
                change += noise["bias"].left[:, None]
        halves = output.view(change.shape)
        halves[0].add_(change[0], alpha=self._sigma)
        halves[1].sub_(change[1], alpha=self._sigma)
        return output

    def _one_by_one(
        self, layer: nn.Module, noise: dict[str, Noise], inputs: tuple[Tensor, ...]
    ) -> Tensor:
        """Any other layer runs under `vmap`, with each member's weights built in full."""
        members = {
            name: parameter + self._sigma * torch.cat([noise[name].left, -noise[name].left])
            for name, parameter in layer.named_parameters()
        }

        def member(weights: dict[str, Tensor], *own: Tensor) -> Tensor:
            return torch.func.functional_call(layer, weights, tuple(x[None] for x in own))[0]

        perturbing = vars(layer).pop("forward")
        try:
            return torch.vmap(member)(members, *inputs)
        finally:
            layer.forward = perturbing


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """`vectors` `[2, pairs, k, n]` times the transpose of each pair's matrix `[pairs, m, n]`."""
    # At rank one, a broadcast product is several times faster than a batch of tiny matmuls.
    if matrices.shape[2] == 1:
        return vectors * matrices.mT
    if matrices.shape[1] == 1:
        return (vectors * matrices).sum(-1, keepdim=True)
    return torch.einsum("spkn,pmn->spkm", vectors, matrices)
