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

from torchgrid.engine.program import Program
from torchgrid.errors import InputError
from torchgrid.trainers.networks import CELL_CLASSES, CellLinear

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
    def __init__(
        self, network: nn.Module, pairs: int, rank: int, sigma: float, compile: bool = False
    ) -> None:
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

        self._readers = {
            layer: _cell_reader(layer, self._shapes[layer.weight][0], compile)
            for layer in self._layers
            if isinstance(layer, CellLinear)
        }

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
                if isinstance(layer, CellLinear):
                    table = _whole_cell_table(layer.weight)
                    forward = functools.partial(self._cells, layer, own["weight"], table)
                else:
                    method = self._linear if type(layer) is nn.Linear else self._one_by_one
                    forward = functools.partial(method, layer, own)
                layer.forward = forward
                undo.callback(delattr, layer, "forward")
            yield

    def _noise_shapes(self, layer: nn.Module, parameter: Tensor) -> list[tuple[int, ...]]:
        if self._rank and type(layer) in (nn.Linear, CellLinear) and parameter.dim() == 2:
            return [(self._pairs, side, self._rank) for side in parameter.shape]
        return [(self._pairs, *parameter.shape)]

    def _cells(self, layer: CellLinear, noise: Noise, table: Tensor, observation: Tensor) -> Tensor:
        plus, minus = observation.reshape(2, len(noise.left), -1, 3)
        cells, change = self._readers[layer].run(plus, minus, noise.left)
        output = nn.functional.embedding_bag(cells.flatten(0, 1), table, mode="sum")
        change = change[:, :, None]
        return self._moved(output, change if noise.right is None else _times(change, noise.right))

    def _linear(self, layer: nn.Module, noise: dict[str, Noise], inputs: Tensor) -> Tensor:
        left, right = noise["weight"]
        given = inputs.reshape(2, len(left), -1, inputs.shape[-1])
        change = _times(given, left) if right is None else _times(_times(given, right.mT), left)
        if "bias" in noise:
            change += noise["bias"].left[:, None]
        return self._moved(type(layer).forward(layer, inputs).contiguous(), change)

    def _moved(self, output: Tensor, change: Tensor) -> Tensor:
        """The shared output plus the change for the first of a pair, and minus for the second."""
        halves = output.view(change.shape)
        halves[0].add_(change[0], alpha=self._sigma)
        halves[1].sub_(change[1], alpha=self._sigma)
        return output

    def _one_by_one(self, layer: nn.Module, noise: dict[str, Noise], *inputs: Tensor) -> Tensor:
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


def _whole_cell_table(weight: Tensor) -> Tensor:
    """A row for each place and (type, colour, state), so a cell takes one look-up, not three."""
    kind, colour, state = weight.unflatten(0, (-1, sum(CELL_CLASSES))).split(list(CELL_CLASSES), 1)
    return (kind[:, :, None, None] + colour[:, None, :, None] + state[:, None, None]).flatten(0, 3)


def _cell_reader(layer: CellLinear, noise_shape: tuple[int, ...], compile: bool) -> Program:
    """From both members' cells `[pairs, cells, 3]` and their pair's noise: each cell's row in the
    table, and the one-hot input times the noise. Eager, this would be most of a step.
    """
    count, device = len(layer.weight) // sum(CELL_CLASSES), layer.weight.device
    kinds, colours, states = CELL_CLASSES

    def read(plus: Tensor, minus: Tensor, noise: Tensor) -> list[Tensor]:
        pair = torch.arange(noise.shape[0], device=device)[:, None]
        place = torch.arange(count, device=device)
        first = place * sum(CELL_CLASSES)
        rows, products = [], []
        for cells in (plus, minus):
            kind, colour, state = cells.long().unbind(2)
            rows.append((((place * kinds + kind) * colours + colour) * states + state).int())
            ones = (first + kind, first + kinds + colour, first + kinds + colours + state)
            a, b, c = (noise[pair, index] for index in ones)
            products.append((a + b + c).sum(1))
        return [torch.stack(rows), torch.stack(products)]

    def example() -> list[Tensor]:
        cells = [torch.zeros(3, count, 3, dtype=torch.uint8, device=device) for _ in range(2)]
        return [*cells, torch.zeros(3, *noise_shape[1:], device=device)]

    program = Program("the population's first layer", read, example, threads=False)
    if compile:
        program.compile(strict=False)
    return program


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """`vectors` `[2, pairs, k, n]` times the transpose of each pair's matrix `[pairs, m, n]`."""
    # At rank one, a broadcast product is several times faster than a batch of tiny matmuls.
    if matrices.shape[2] == 1:
        return vectors * matrices.mT
    if matrices.shape[1] == 1:
        return (vectors * matrices).sum(-1, keepdim=True)
    return torch.einsum("spkn,pmn->spkm", vectors, matrices)
