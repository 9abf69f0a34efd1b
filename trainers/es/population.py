"""A whole population of perturbed networks in one forward pass.

Members come in antithetic pairs: row `i` of a batch has the weights `W + σE` of pair `i`, and row
`pairs + i` has `W - σE`. With low rank, `E = A·Bᵀ/√r`, so the population shares the product with
`W` and adds a small term of its own, and no member's weights are ever built.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.errors import InputError
from torchgrid.game.tables import constant, settled
from torchgrid.trainers.networks.network import CELL_CLASSES, CellLinear

MAX_NOISE_BYTES = 2**33
_CELL_ROWS = sum(CELL_CLASSES)
_VALUES = math.prod(CELL_CLASSES)
_PAIRS_AT_ONCE = 256  # so that unpacked signs stay in cache


class Noise(NamedTuple):
    """The noise on one parameter, for each pair."""

    left: Tensor
    """`[pairs, *shape]`, or with low rank `A`, as `[pairs, rows, r]`. For a `CellLinear` its
    entries are signs, and those of one cell's rows are the bits of an int32: `[pairs, r, cells]`.
    """
    right: Tensor | None = None
    """With low rank, `B/√r` as `[pairs, columns, r]`."""

    def of(self, pairs: slice | Tensor) -> "Noise":
        return Noise(self.left[pairs], None if self.right is None else self.right[pairs])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The sum over pairs of `weights` `[pairs]` times the noise."""
        starts = range(0, len(weights), _PAIRS_AT_ONCE)
        parts = (slice(start, start + _PAIRS_AT_ONCE) for start in starts)
        sums = (self.of(part)._summed(weights[part]) for part in parts)
        return functools.reduce(Tensor.add_, sums)

    def _summed(self, weights: Tensor) -> Tensor:
        left = self.left
        if not left.is_floating_point():
            bits = torch.arange(_CELL_ROWS, dtype=left.dtype, device=left.device)
            left = (left[..., None] >> bits).bitwise_and_(1).flatten(2).float().mul_(2).sub_(1).mT
        if self.right is None:
            return torch.tensordot(weights, left, 1)
        right = self.right * weights[:, None, None]
        return (right.mT.flatten(0, 1).T @ left.mT.flatten(0, 1)).T.contiguous()


class Generation(NamedTuple):
    """Every tensor that a perturbed pass reads. The dicts go by the network's parameters."""

    sigma: Tensor
    """`[σ, -σ]`"""
    centre: dict[nn.Parameter, Tensor]
    """The weights, in the form that their layer reads fastest."""
    noise: dict[nn.Parameter, Noise]

    def of(self, pairs: slice | Tensor) -> "Generation":
        return self._replace(noise={key: drawn.of(pairs) for key, drawn in self.noise.items()})

    def moved(self, output: Tensor, change: Tensor) -> Tensor:
        """The shared output plus the change for the first of a pair, and minus for the second."""
        sigma = self.sigma[:, None, None, None]
        return settled(output.reshape(change.shape).addcmul(sigma, change)).view(output.shape)


class Population:
    def __init__(self, network: nn.Module, pairs: int, rank: int, sigma: float) -> None:
        self._rank, self._sigma = rank, sigma
        self._layers = [m for m in network.modules() if next(m.parameters(False), None) is not None]
        for layer in self._layers:
            if next(layer.children(), None) is not None:
                raise InputError(
                    f"ES perturbs layer by layer, and {type(layer).__name__} has both layers and "
                    "parameters of its own: move those parameters into a layer"
                )
        self._signed = {layer.weight for layer in self._layers if type(layer) is CellLinear}
        self._shapes = {
            parameter: self._noise_shapes(layer, parameter)
            for layer in self._layers
            for parameter in layer.parameters()
        }
        each = sum(math.prod(shape) for shapes in self._shapes.values() for shape in shapes)
        size = 4 * pairs * each
        if size > MAX_NOISE_BYTES:
            raise InputError(
                f"the population's noise needs {size / 2**30:.0f} GiB, and the limit is "
                f"{MAX_NOISE_BYTES // 2**30}: lower [es] population, or use a low [es] rank"
            )

    @property
    def all_linear(self) -> bool:
        return all(type(layer) in (nn.Linear, CellLinear) for layer in self._layers)

    def draw(self, random: torch.Generator, pairs: int) -> dict[nn.Parameter, Noise]:
        """Noise of unit variance. The same seed gives the same on every rank."""
        noise, device = {}, random.device
        for parameter, (first, *second) in self._shapes.items():
            if parameter in self._signed:
                left = torch.empty(pairs, *first, dtype=torch.int32, device=device)
                left.random_(2**_CELL_ROWS, generator=random)
            else:
                left = torch.randn(pairs, *first, generator=random, device=device)
            right = [torch.randn(pairs, *s, generator=random, device=device) for s in second]
            noise[parameter] = Noise(left, *(r.div_(math.sqrt(self._rank)) for r in right))
        return noise

    def generation(self, noise: dict[nn.Parameter, Noise]) -> Generation:
        centre = {p: _whole_cell_table(p.data) if p in self._signed else p.data for p in noise}
        device = next(iter(noise)).device
        return Generation(torch.tensor([self._sigma, -self._sigma], device=device), centre, noise)

    @contextlib.contextmanager
    def perturbed(self, generation: Generation) -> Iterator[None]:
        """Within this, each row of the network's batch is another member."""
        with contextlib.ExitStack() as undo:
            for layer in self._layers:
                method = {nn.Linear: _linear, CellLinear: _cells}.get(type(layer), _one_by_one)
                layer.forward = functools.partial(method, layer, generation)
                undo.callback(delattr, layer, "forward")
            yield

    def _noise_shapes(self, layer: nn.Module, parameter: Tensor) -> list[tuple[int, ...]]:
        if parameter in self._signed:
            cells, width = len(parameter) // _CELL_ROWS, parameter.shape[1]
            return [(self._rank, cells), (width, self._rank)] if self._rank else [(width, cells)]
        if self._rank and type(layer) is nn.Linear and parameter.dim() == 2:
            return [(side, self._rank) for side in parameter.shape]
        return [tuple(parameter.shape)]


def _cells(layer: Any, generation: Generation, observation: Tensor) -> Tensor:
    """A cell has three ones in the one-hot input, so its noise is three bits of its signs."""
    signs, right = generation.noise[layer.weight]
    kinds, colours, states = CELL_CLASSES
    pairs, _, cells = signs.shape
    # One flat loop over the bytes, which the C++ compiler vectorises: the masks free it of checks.
    kind, colour, state = (observation.reshape(-1, 3).int() & 15).unbind(1)
    value = (kind * colours + colour) * states + state
    codes = settled(value << 16 | kind | colour << 4 | state << 8).view(2, pairs, 1, cells)

    first = constant(signs.device, tuple(range(0, cells * _VALUES, _VALUES)), torch.int32)
    rows = settled((codes >> 16) + first).view(-1, cells)
    output = functional.embedding_bag(rows, generation.centre[layer.weight], mode="sum")
    a, b, c = (
        (signs >> start >> (codes >> 4 * part & 15)) & 1
        for part, start in enumerate((0, kinds, kinds + colours))
    )
    change = (2 * (a + b + c).sum(3, dtype=torch.int32) - 3 * cells).float()[:, :, None]
    return generation.moved(output, change if right is None else _times(change, right))


def _linear(layer: Any, generation: Generation, inputs: Tensor) -> Tensor:
    left, right = generation.noise[layer.weight]
    given = inputs.reshape(2, left.shape[0], -1, inputs.shape[-1])
    change = _times(given, left) if right is None else _times(_times(given, right.mT), left)
    if layer.bias is not None:
        change = change + generation.noise[layer.bias].left[:, None]
    weight, bias = generation.centre[layer.weight], generation.centre.get(layer.bias)
    return generation.moved(functional.linear(inputs, weight, bias), change)


def _one_by_one(layer: Any, generation: Generation, *inputs: Tensor) -> Tensor:
    """Any other layer runs under `vmap`, with each member's weights built in full."""
    noise, sigmas = generation.noise, generation.sigma
    members = {
        name: parameter + torch.cat([noise[parameter].left * sigma for sigma in sigmas])
        for name, parameter in layer.named_parameters()
    }

    def member(weights: dict[str, Tensor], *own: Tensor) -> Tensor:
        return torch.func.functional_call(layer, weights, tuple(x[None] for x in own))[0]

    perturbing = vars(layer).pop("forward")
    try:
        return torch.vmap(member)(members, *inputs)
    finally:
        layer.forward = perturbing


def _whole_cell_table(weight: Tensor) -> Tensor:
    """A row for each place and (type, colour, state), so a cell takes one look-up, not three."""
    kind, colour, state = weight.unflatten(0, (-1, _CELL_ROWS)).split(list(CELL_CLASSES), 1)
    return (kind[:, :, None, None] + colour[:, None, :, None] + state[:, None, None]).flatten(0, 3)


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """`vectors` `[2, pairs, k, n]` times the transpose of each pair's matrix `[pairs, m, n]`."""
    # At rank one, a broadcast product is several times faster than a batch of tiny matmuls.
    if matrices.shape[2] == 1:
        return vectors * matrices.mT
    if matrices.shape[1] == 1:
        return (vectors * matrices).sum(-1, keepdim=True)
    return torch.einsum("spkn,pmn->spkm", vectors, matrices)
