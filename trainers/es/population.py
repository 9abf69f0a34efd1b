"""Running a whole population of perturbed networks in one forward pass, for evolution strategies.

Members come in antithetic pairs. If pair `i` has the noise `E`, then sample `i` of a batch is
computed with the weights `W + σE`, and sample `pairs + i` with `W - σE`.

The noise on a weight matrix usually has a low rank `r`: `E = A·Bᵀ/√r`. The whole population then
shares one product with `W`, each member adds a small term of its own, and no member's weights are
ever built. A first layer over binary inputs is cheaper still: see `sign_noise.py`.

A *plane* is a channel of zeros and ones that marks one kind of object on the board. `materialize`
returns its argument's values, and only makes the compiler store them in memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.errors import InputError
from torchgrid.game.fusion import materialize
from torchgrid.trainers.es.sign_noise import SignNoiseLayer, as_sign_noise_layer
from torchgrid.trainers.fast.embedding_bags import embedding_sum
from torchgrid.trainers.networks.attention import GatedTransformer

MAX_NOISE_BYTES = 2**33
_BYTES_PER_NUMBER = 4
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_PAIRS_PER_CHUNK = 256  # The unpacked signs of so many pairs fit in the CPU's cache.


class Noise(NamedTuple):
    """The noise on one parameter, for every pair.

    Attributes:
        left: With full rank, the noise itself, `[pairs, *shape]`. With low rank, the factor `A`,
            `[pairs, rows, r]`. For a `SignNoiseLayer`, random signs `[pairs, r, groups]`, where
            the bits of each int32 are the signs of one group of the layer's inputs.
        right: With low rank, the factor `B/√r`, `[pairs, columns, r]`. Otherwise None.
    """

    left: Tensor
    right: Tensor | None = None

    def select_pairs(self, pairs: slice | Tensor) -> "Noise":
        """Return the noise of some of the pairs, given as a slice or as indices."""
        right = None if self.right is None else _select(self.right, pairs)
        return Noise(_select(self.left, pairs), right)


class Generation(NamedTuple):
    """The tensors that a perturbed forward pass reads.

    Attributes:
        sigma: The noise's scale for the two members of a pair, `[σ, -σ]`.
        centre: Each parameter's unperturbed value, in the form that its layer reads fastest.
        noise: Each parameter's noise.
    """

    sigma: Tensor
    centre: dict[nn.Parameter, Tensor]
    noise: dict[nn.Parameter, Noise]

    def select_pairs(self, pairs: slice | Tensor) -> "Generation":
        """Return the generation of some of the pairs, given as a slice or as indices."""
        noise = {parameter: noise.select_pairs(pairs) for parameter, noise in self.noise.items()}
        return self._replace(noise=noise)

    def perturb(self, output: Tensor, noise_output: Tensor) -> Tensor:
        """Add ±σ times a layer's output under the noise alone to its unperturbed `output`.

        `noise_output` is `[2, pairs, k, features]`, with `k` vectors for each member.
        """
        sigma = self.sigma[:, None, None, None]
        perturbed = output.reshape(noise_output.shape).addcmul(sigma, noise_output)
        return materialize(perturbed).view(output.shape)


class _NoiseShape(NamedTuple):
    """The shapes of a `Noise`'s tensors for one pair."""

    left: tuple[int, ...]
    right: tuple[int, ...] | None = None

    def numel(self) -> int:
        return sum(math.prod(shape) for shape in self if shape is not None)


class Population:
    """Draws noise for a network's trainable parameters, and runs all perturbed copies at once.

    Args:
        network: The unperturbed network.
        num_pairs: The number of antithetic pairs. It is used only to check that the noise fits.
        rank: The rank of the noise on weight matrices. 0 means full rank.
        sigma: The noise's standard deviation.
        example_observations: A batch of typical observations, by which a first layer over planes
            scales its noise.

    Attributes:
        is_compilable: Whether no parameter is frozen and no layer needs `torch.vmap`. Any layer
            with parameters needs it, except an `nn.Linear` or a `SignNoiseLayer`.

    Raises:
        InputError: The network can't be perturbed, or the noise would take too much memory.
    """

    def __init__(
        self,
        network: nn.Module,
        num_pairs: int,
        rank: int,
        sigma: float,
        example_observations: Tensor,
    ) -> None:
        _refuse_unsupported_layers(network)
        self._rank = rank
        self._example_observations = example_observations
        self._sigmas = torch.tensor([sigma, -sigma], device=example_observations.device)
        self._is_trainable = _trainability(network)
        self._noise_shapes: dict[nn.Parameter, _NoiseShape] = {}
        self._sign_layers: dict[nn.Parameter, SignNoiseLayer] = {}
        # For each layer, a function of a `Generation` and the layer's usual arguments.
        self._perturbed_forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        self.is_compilable = all(self._is_trainable.values())
        self._add_layer(network)
        if not self._noise_shapes:
            raise InputError("the network has nothing to train: no parameter has requires_grad")
        self._check_noise_memory(num_pairs)

    def matches(self, network: nn.Module) -> bool:
        """Return whether the network still has the same parameters, with the same ones frozen."""
        return _trainability(network) == self._is_trainable

    def draw(self, random: torch.Generator, num_pairs: int) -> dict[nn.Parameter, Noise]:
        """Draw each parameter's noise, with unit variance, on the generator's device."""
        device = random.device
        noise = {}
        for parameter, shape in self._noise_shapes.items():
            if parameter in self._sign_layers:
                left = torch.empty(num_pairs, *shape.left, dtype=torch.int32, device=device)
                left.random_(2 ** self._sign_layers[parameter].group_size, generator=random)
            else:
                left = torch.randn(num_pairs, *shape.left, generator=random, device=device)
            right = None
            if shape.right is not None:
                right = torch.randn(num_pairs, *shape.right, generator=random, device=device)
                right /= math.sqrt(self._rank)
            noise[parameter] = Noise(left, right)
        return noise

    def generation(self, noise: dict[nn.Parameter, Noise]) -> Generation:
        """Combine noise from `draw` with the network's current weights."""
        centre = {}
        for parameter in noise:
            if parameter in self._sign_layers:
                centre[parameter] = self._sign_layers[parameter].embedding_table()
            else:
                centre[parameter] = parameter.data
        return Generation(self._sigmas, centre, noise)

    def weighted_sum(self, parameter: nn.Parameter, noise: Noise, weights: Tensor) -> Tensor:
        """Sum a parameter's noise over the pairs, with `weights` `[pairs]`, into its own shape."""
        if parameter not in self._sign_layers:
            return _weighted_sum(noise, weights)
        layer = self._sign_layers[parameter]

        def sum_chunk(start: int) -> Tensor:
            pairs = slice(start, start + _PAIRS_PER_CHUNK)
            signs, right = noise.select_pairs(pairs)
            return _weighted_sum(Noise(layer.unpack_signs(signs).mT, right), weights[pairs])

        total = sum_chunk(0)
        for start in range(_PAIRS_PER_CHUNK, len(weights), _PAIRS_PER_CHUNK):
            total += sum_chunk(start)
        return layer.to_weight_layout(total) * layer.scale

    @contextlib.contextmanager
    def perturbed(self, generation: Generation) -> Iterator[None]:
        """Within this context, the network computes each sample with another member's weights."""
        with contextlib.ExitStack() as undo:
            for layer, forward in self._perturbed_forwards.items():
                layer.forward = functools.partial(forward, generation)
                undo.callback(delattr, layer, "forward")  # This uncovers the class's own method.
            yield

    @contextlib.contextmanager
    def scaled_step(self) -> Iterator[None]:
        """Shrink each weight's change within this context by the factor that shrinks its noise.

        Call the optimiser's `step` inside the context. A `SignNoiseLayer` gives some weights less
        noise, and Adam alone would move those as far as the others, whatever their gradients' size.
        """
        before = {weight: weight.clone() for weight in self._sign_layers}
        yield
        for weight, layer in self._sign_layers.items():
            weight.copy_(before[weight].lerp_(weight, layer.scale))

    def _add_layer(self, layer: nn.Module) -> None:
        """Choose the noise and the perturbed forward pass of a layer, or else of its children."""
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        is_fully_trained = len(trained) == len(list(layer.parameters()))
        shapes = {parameter: _NoiseShape(tuple(parameter.shape)) for parameter in trained}
        sign_layer = None
        if is_fully_trained:
            sign_layer = as_sign_noise_layer(layer, self._example_observations)

        if sign_layer is not None:
            self._sign_layers[sign_layer.weight] = sign_layer
            shapes[sign_layer.weight] = self._sign_noise_shape(sign_layer)
            forward = functools.partial(_sign_noise_forward, sign_layer)
        elif is_fully_trained and type(layer) is nn.Linear:
            if self._rank:
                rows, columns = layer.weight.shape
                low_rank = _NoiseShape((rows, self._rank), (columns, self._rank))
                shapes[layer.weight] = low_rank  # type: ignore[index]
            forward = functools.partial(_linear_forward, layer)
        elif not any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            for child in layer.children():
                self._add_layer(child)
            return
        elif not list(layer.children()):
            forward = functools.partial(_vmapped_forward, layer)
            self.is_compilable = False
        else:
            raise InputError(
                f"ES perturbs layer by layer, and {type(layer).__name__} has both layers and "
                "parameters of its own: move those parameters into a layer"
            )
        self._noise_shapes |= shapes
        self._perturbed_forwards[layer] = forward

    def _sign_noise_shape(self, layer: SignNoiseLayer) -> _NoiseShape:
        if self._rank:
            return _NoiseShape((self._rank, layer.num_groups), (layer.out_features, self._rank))
        return _NoiseShape((layer.out_features, layer.num_groups))

    def _check_noise_memory(self, num_pairs: int) -> None:
        numbers_per_pair = sum(shape.numel() for shape in self._noise_shapes.values())
        num_bytes = _BYTES_PER_NUMBER * num_pairs * numbers_per_pair
        if num_bytes > MAX_NOISE_BYTES:
            raise InputError(
                f"the population's noise needs {num_bytes / 2**30:.0f} GiB, and the limit is "
                f"{MAX_NOISE_BYTES // 2**30}: lower population, or use a low rank above 0"
            )


def _refuse_unsupported_layers(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, GatedTransformer):
            raise InputError(
                "ES can't perturb attention, whose position encodings all samples share: set "
                "[train] memory to min_gru, gru or lstm"
            )
        if isinstance(layer, _BATCH_NORMS) and layer.training:
            raise InputError(
                "in ES each sample of a batch has other weights, so batch norm would mix the "
                "members: use nn.LayerNorm, or call eval() on that layer"
            )


def _trainability(network: nn.Module) -> dict[nn.Parameter, bool]:
    return {parameter: parameter.requires_grad for parameter in network.parameters()}


def _select(values: Tensor, pairs: slice | Tensor) -> Tensor:
    return values[pairs] if isinstance(pairs, slice) else values.index_select(0, pairs)


def _weighted_sum(noise: Noise, weights: Tensor) -> Tensor:
    if noise.right is None:
        return torch.tensordot(weights, noise.left, 1)
    # With the pairs' factors stacked, the sum of their products is one matrix product.
    weighted_right = noise.right * weights[:, None, None]
    stacked_right = weighted_right.mT.flatten(0, 1)  # `[pairs * r, columns]`
    stacked_left = noise.left.mT.flatten(0, 1)  # `[pairs * r, rows]`
    return (stacked_right.T @ stacked_left).T.contiguous()


def _sign_noise_forward(
    layer: SignNoiseLayer, generation: Generation, observation: Tensor
) -> Tensor:
    """Run a first layer over binary inputs for every member."""
    signs, right = generation.noise[layer.weight]
    encoded = layer.encode(observation, signs)
    output = embedding_sum(encoded.table_rows, generation.centre[layer.weight])
    noise_output = encoded.sign_sums.to(output.dtype)[:, :, None]
    if right is not None:
        noise_output = _pairwise_linear(noise_output, right)
    if layer.bias is not None:
        output = output + generation.centre[layer.bias]
        noise_output = noise_output + generation.noise[layer.bias].left[:, None]
    return generation.perturb(output, noise_output)


def _linear_forward(layer: Any, generation: Generation, inputs: Tensor) -> Tensor:
    """Run an `nn.Linear` for every member."""
    left, right = generation.noise[layer.weight]
    num_pairs = left.shape[0]
    noise_output = inputs.reshape(2, num_pairs, -1, inputs.shape[-1])
    if right is not None:
        noise_output = _pairwise_linear(noise_output, right.mT)
    noise_output = _pairwise_linear(noise_output, left)
    if layer.bias is not None:
        noise_output = noise_output + generation.noise[layer.bias].left[:, None]
    weight = generation.centre[layer.weight]
    bias = generation.centre.get(layer.bias)
    return generation.perturb(functional.linear(inputs, weight, bias), noise_output)


def _vmapped_forward(layer: Any, generation: Generation, *inputs: Tensor) -> Tensor:
    """Run any other layer for every member, by building each member's weights in full."""
    member_weights = {}
    for name, parameter in layer.named_parameters():
        if parameter.requires_grad:
            noise = generation.noise[parameter].left
            perturbations = torch.cat([noise * sigma for sigma in generation.sigma])
            member_weights[name] = parameter + perturbations

    def run_member(weights: dict[str, Tensor], *member_inputs: Tensor) -> Tensor:
        batch_of_one = tuple(tensor[None] for tensor in member_inputs)
        return torch.func.functional_call(layer, weights, batch_of_one)[0]

    # Each member must run the layer's own `forward`, and not this function again.
    perturbed_forward = layer.forward
    del layer.forward
    try:
        return torch.vmap(run_member)(member_weights, *inputs)
    finally:
        layer.forward = perturbed_forward


def _pairwise_linear(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Apply each pair's matrix `[pairs, m, n]` to its vectors `[2, pairs, k, n]`.

    The result is `[2, pairs, k, m]`.
    """
    # At rank one, a broadcast product is several times as fast as a batch of tiny matrix products.
    if matrices.shape[2] == 1:
        return vectors * matrices.mT
    if matrices.shape[1] == 1:
        return (vectors * matrices).sum(-1, keepdim=True)
    return torch.einsum("spkn,pmn->spkm", vectors, matrices)
