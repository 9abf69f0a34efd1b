"""Attention over an episode's latest steps: the gated Transformer-XL of Parisotto et al. (2020).

A call covers `T` steps of `N` environments. Each step attends to itself and to the `L` steps before
it, so a call reads `L + T` *key positions*: `L` from the cache, oldest first, and then its own `T`.
The *cache* is the hidden state. It holds each layer's keys and values for the last `L` steps.

`materialize` returns its argument's values, and only makes compiled code store them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.game.fusion import materialize
from torchgrid.validation import check_int

_GATE_BIAS = 2.0  # The paper's b_g. A gate starts by passing on 88% of its input.
_HIDDEN_SCORE = -1e9  # The score of a position that a step must not see. Its weight becomes 0.
_LONGEST_WAVELENGTH = 10_000  # That of the sinusoids which encode a distance, divided by 2π.
# A longer sequence is computed in segments, since the scores of one grow with its length squared.
_MAX_SEGMENT_STEPS = 128


class _KeysAndValues(NamedTuple):
    """One layer's keys and values for some steps, each `[N, steps, heads, head_width]`."""

    keys: Tensor
    values: Tensor


class GatedTransformer(nn.Module):
    """The gated Transformer-XL (GTrXL) of Parisotto et al. (2020), as a recurrent cell.

    It is called as a `Memory` is: `forward(inputs, memory, starts)` takes `inputs`
    `[T * N, width]`, the hidden state `memory` `[N, size]` and the episode starts `[T, N]`. It
    returns the outputs `[T * N, width]` and the next hidden state. All `T` steps are computed at
    once, and no step sees an earlier episode.

    The hidden state caches keys and values, where the paper stores each layer's inputs. So no
    gradient reaches the layers that computed them in an earlier call.

    Args:
        width: The length of its inputs and of its outputs.
        layers: The number of layers.
        steps: How many earlier steps each layer reads. An output thus depends on up to
            `layers * steps` earlier inputs.
        heads: The number of attention heads.
        head_width: The length of a head's queries, keys and values. None is a quarter of `width`,
            rounded up. The size of the cache is proportional to `heads * head_width`.

    Attributes:
        size: The length of one environment's hidden state.
    """

    def __init__(
        self,
        width: int,
        layers: int = 1,
        steps: int = 16,
        heads: int = 2,
        head_width: int | None = None,
    ) -> None:
        super().__init__()
        check_int("width", width, 1, 2**20)
        check_int("layers", layers, 1, 2**10)
        check_int("steps", steps, 1, 2**20)
        check_int("heads", heads, 1, 2**10)
        if head_width is None:
            head_width = math.ceil(width / 4)
        check_int("head_width", head_width, 1, 2**20)
        self.layers = nn.ModuleList(_Layer(width, steps, heads, head_width) for _ in range(layers))
        self._cache_shape = (steps, heads, head_width)
        # The hidden state has each layer's keys and then its values. Last come `steps` flags, which
        # are 1 for each cached step of the current episode, and 0 for an empty place.
        self._part_sizes = [math.prod(self._cache_shape)] * (2 * layers) + [steps]
        self.size = sum(self._part_sizes)

    def forward(self, inputs: Tensor, memory: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        num_steps, num_envs = starts.shape
        if num_steps <= _MAX_SEGMENT_STEPS:
            return self._run_segment(inputs, memory, starts)
        outputs = []
        for first in range(0, num_steps, _MAX_SEGMENT_STEPS):
            stop = min(first + _MAX_SEGMENT_STEPS, num_steps)
            segment = inputs[first * num_envs : stop * num_envs]
            segment_outputs, memory = self._run_segment(segment, memory, starts[first:stop])
            outputs.append(segment_outputs)
        return torch.cat(outputs), memory

    def _run_segment(
        self, features: Tensor, memory: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        *caches, is_filled = memory.split(self._part_sizes, 1)
        is_visible = _find_same_episode(is_filled > 0.5, starts)
        # What the last step sees of the last L positions stays in the cache.
        is_kept = is_visible[:, -1, starts.shape[0] :]
        no_episode_starts = ~starts.any(0)

        # Every part of the next hidden state goes into one `cat`, so the cache is copied only once.
        next_parts = []
        for layer, keys, values in zip(self.layers, caches[::2], caches[1::2], strict=True):
            cached = _KeysAndValues(
                keys.view(-1, *self._cache_shape), values.view(-1, *self._cache_shape)
            )
            features, new = layer(features, cached, is_visible)
            next_parts += _advance_cache(keys, new.keys, is_kept, no_episode_starts)
            next_parts += _advance_cache(values, new.values, is_kept, no_episode_starts)
        return features, torch.cat([*next_parts, is_kept.to(memory.dtype)], 1)


class _Layer(nn.Module):
    """Attention and then an MLP. Each reads a normalised input, and is gated into the stream."""

    def __init__(self, width: int, steps: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = _RelativeAttention(width, steps, heads, head_width)
        self.attention_gate = _Gate(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.mlp_gate = _Gate(width)

    def forward(
        self, stream: Tensor, cached: _KeysAndValues, is_visible: Tensor
    ) -> tuple[Tensor, _KeysAndValues]:
        """Return the new stream `[T * N, width]`, and the keys and values of its `T` steps."""
        attended, new = self.attention(self.attention_norm(stream), cached, is_visible)
        stream = self.attention_gate(stream, attended.relu())
        transformed = self.mlp(self.mlp_norm(stream))
        return self.mlp_gate(stream, transformed.relu()), new


class _Gate(nn.Module):
    """The paper's GRU-type gate, which replaces a residual connection.

    For the stream x and a sublayer's output y, it computes:

        r = σ(W_r y + U_r x)
        z = σ(W_z y + U_z x - b_g)
        h = tanh(W_g y + U_g (r ⊙ x))
        (1 - z) ⊙ x + z ⊙ h
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_sublayer = nn.Linear(width, 3 * width, bias=False)  # W_r, W_z and W_g
        self.from_stream = nn.Linear(width, 2 * width, bias=False)  # U_r and U_z
        self.from_reset_stream = nn.Linear(width, width, bias=False)  # U_g
        self.identity_bias = nn.Parameter(torch.full((width,), _GATE_BIAS))

    def forward(self, stream: Tensor, sublayer: Tensor) -> Tensor:
        sublayer_reset, sublayer_update, sublayer_candidate = self.from_sublayer(sublayer).chunk(
            3, 1
        )
        stream_reset, stream_update = self.from_stream(stream).chunk(2, 1)
        reset_gate = torch.sigmoid(sublayer_reset + stream_reset)
        update_gate = torch.sigmoid(sublayer_update + stream_update - self.identity_bias)
        candidate = torch.tanh(sublayer_candidate + self.from_reset_stream(reset_gate * stream))
        return stream + update_gate * (candidate - stream)


class _RelativeAttention(nn.Module):
    """Multi-head attention with the relative positions of Transformer-XL (Dai et al., 2019).

    A query q gives a key k that is d steps old the score `(q + u)·k + (q + v)·R(d)`, divided by the
    root of the head's width. u and v are learnt, and R is a linear layer over sinusoids of d.
    """

    sinusoids: Tensor

    def __init__(self, width: int, steps: int, heads: int, head_width: int) -> None:
        super().__init__()
        self._steps = steps
        self._head_shape = (heads, head_width)
        inner_width = heads * head_width
        self.query_key_value = nn.Linear(width, 3 * inner_width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(inner_width))  # u
        self.position_bias = nn.Parameter(torch.zeros(inner_width))  # v
        distances = torch.arange(steps, -1, -1)  # In the order of the keys, which is oldest first.
        self.register_buffer("sinusoids", _sinusoids(distances, width), persistent=False)
        self.position = nn.Linear(self.sinusoids.shape[1], inner_width, bias=False)  # R
        self.output = nn.Linear(inner_width, width)

    def forward(
        self, inputs: Tensor, cached: _KeysAndValues, is_visible: Tensor
    ) -> tuple[Tensor, _KeysAndValues]:
        """Attend from each step to the key positions of its episode that are within reach.

        Args:
            inputs: `[T * N, width]`.
            cached: The keys and values of the `L` earlier steps.
            is_visible: Whether a key position is in a step's episode, `[N, T, L + T]`.

        Returns:
            The outputs `[T * N, width]`, and the keys and values of these `T` steps.
        """
        num_steps = is_visible.shape[1]
        query, key, value = self.query_key_value(inputs).chunk(3, 1)
        # Each of these is `[N, T, heads, head_width]`.
        content_query, position_query, key, value = (
            tensor.view(num_steps, -1, *self._head_shape).transpose(0, 1)
            for tensor in (query + self.content_bias, query + self.position_bias, key, value)
        )

        # The cache is read apart from the new steps, because joining the two would copy it.
        content_scores = torch.cat(
            [_dot_products(content_query, cached.keys), _dot_products(content_query, key)], 3
        )
        scores = content_scores + self._position_scores(position_query)  # [N, heads, T, L + T]
        scores = scores / math.sqrt(self._head_shape[1])
        scores = scores.masked_fill(~is_visible[:, None], _HIDDEN_SCORE)
        cache_weights, new_weights = scores.softmax(3).split([self._steps, num_steps], 3)
        attended = _weighted_sums(cache_weights, cached.values) + _weighted_sums(new_weights, value)
        outputs = self.output(attended.transpose(0, 1).reshape(query.shape))
        return outputs, _KeysAndValues(key, value)

    def _position_scores(self, query: Tensor) -> Tensor:
        """Return `[N, heads, T, L + T]`. It hides later steps, and those over `L` steps old."""
        encodings = self.position(self.sinusoids).view(1, self._steps + 1, *self._head_shape)
        by_distance = _dot_products(query, encodings)  # [N, heads, T, L + 1]
        return _shift_rows(by_distance)


def _find_same_episode(is_filled: Tensor, starts: Tensor) -> Tensor:
    """Return whether each key position is in the same episode as each step, `[N, T, L + T]`.

    `is_filled` `[N, L]` marks the cached steps that exist, and `starts` is `[T, N]`.
    """
    # The episode that was under way before the call has the number 0, and an empty place has -1.
    episode_of_step = starts.T.int()
    if starts.shape[0] > 1:
        episode_of_step = episode_of_step.cumsum(1, dtype=torch.int32)
    episode_of_key = torch.cat([is_filled.int() - 1, episode_of_step], 1)
    return episode_of_key[:, None] == episode_of_step[:, :, None]


def _dot_products(queries: Tensor, keys: Tensor) -> Tensor:
    """Turn `[N, T, heads, width]` and `[N or 1, S, heads, width]` into `[N, heads, T, S]`."""
    if queries.shape[1] == 1:  # A matrix product with one row costs more to call than to compute.
        return (queries * keys).sum(3).transpose(1, 2)[:, :, None]
    return torch.einsum("nthw,nshw->nhts", queries, keys)


def _weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    """Turn `[N, heads, T, S]` and `[N, S, heads, width]` into `[N, T, heads, width]`."""
    if weights.shape[2] == 1:  # See `_dot_products`.
        return (weights.permute(0, 3, 1, 2) * values).sum(1, keepdim=True)
    return torch.einsum("nhts,nshw->nthw", weights, values)


def _shift_rows(scores: Tensor) -> Tensor:
    """Turn `[..., T, L + 1]` into `[..., T, L + T]`, by moving row `t` to the right by `t` places.

    All other entries are `_HIDDEN_SCORE`. Each row is padded to one more than the result's width.
    Reading those numbers in rows of the result's width then starts each row one place later.
    """
    num_steps, window = scores.shape[-2:]
    if num_steps == 1:
        return scores
    num_keys = window - 1 + num_steps
    padded = materialize(functional.pad(scores, (0, num_steps), value=_HIDDEN_SCORE))
    return padded.flatten(-2)[..., : num_steps * num_keys].unflatten(-1, (num_steps, num_keys))


def _advance_cache(
    cached: Tensor, new: Tensor, is_kept: Tensor, no_episode_starts: Tensor
) -> list[Tensor]:
    """Return the last `L` steps of keys or values, as an old part and a new one, each `[N, -1]`.

    The steps of an episode that has ended become zeros, so that it leaves no trace.

    Args:
        cached: Those of the `L` earlier steps, flattened to `[N, L * heads * head_width]`.
        new: Those of this call, `[N, T, heads, head_width]`.
        is_kept: Which of the last `L` steps are in the latest episode, `[N, L]`.
        no_episode_starts: Whether that is still the episode of the cached steps, `[N]`.
    """
    num_new = min(new.shape[1], is_kept.shape[1])
    new = torch.where(is_kept[:, -num_new:, None, None], new[:, -num_new:], 0).flatten(1)
    old = torch.where(no_episode_starts[:, None], cached[:, new.shape[1] :], 0)
    return [old, new]


def _sinusoids(distances: Tensor, width: int) -> Tensor:
    """Encode each distance by sines and cosines, `[len(distances), width]` for an even `width`."""
    frequencies = _LONGEST_WAVELENGTH ** -(torch.arange(0, width, 2) / width)
    angles = distances[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)
