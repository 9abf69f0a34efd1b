"""Deduplication: finding the observations of a batch that are equal.

An agent that sees only a few cells around it meets the same observation again and again. So a
network has to compute only a fraction of a rollout's observations.

A batch of `B` observations is a dict of tensors (`Fields`), each `[B, ...]`. Observations are
compared by a 64-bit hash of all their bytes, which are read in *words* of eight bytes. The hash is
built from `fold_in(key, counter)`, which mixes two integers into a pseudo-random int64.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchgrid.compiler.compiled_function import wait_for_builds
from torchgrid.compiler.spec import FunctionSpec
from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.game.rng import fold_in
from torchgrid.game.tables import constant

_STANDARD_LENGTH_BITS = 5
_WORD_BYTES = 8
_MAX_BYTES_PER_CALL = 2**23  # A larger batch is hashed in pieces, to limit temporary memory.


class Groups(NamedTuple):
    """The groups of equal values in a batch.

    Attributes:
        first_indices: The index of each group's first sample, in increasing order.
        inverse: For each sample, the number of its group, as int32 `[B]`.
    """

    first_indices: Tensor
    inverse: Tensor


class _HashInputs(NamedTuple):
    fields: list[Tensor]  # each field of the observations, as int64 `[B, words]`


class ObservationHasher:
    """Computes `hash_observations` with compiled code, for observations of one shape.

    Args:
        sim: The environments, which give the device and say whether to compile.
        sample: Observations with the fields and the shapes to hash.
        first_word_index: Each word is hashed together with its position in its field, and this is
            the position of the first word. Leave it at 1 unless hashes must match stored ones. With
            0 the hash has a flaw: a field's first word and its bitwise complement hash alike. No
            environment gives such a pair of observations. The exploration bonuses pass 0, because
            their checkpoints hold hashes that were made with it.
    """

    def __init__(self, sim: Simulator, sample: Fields, first_word_index: int = 1) -> None:
        words_per_field = [as_int64_words(value).shape[1] for value in sample.values()]
        self._max_batch_size = max(1, _MAX_BYTES_PER_CALL // (_WORD_BYTES * sum(words_per_field)))
        spec = FunctionSpec(
            "the hash of observations",
            functools.partial(_hash_words, first_word_index),
            functools.partial(_example_words, words_per_field, sim.device),
        )
        self._hash = sim.compile_context.compile(spec)

    def wait_for_build(self) -> None:
        """Wait until the hash's compilation has ended. Several threads may then use the hasher.

        Only one thread may do the waiting.
        """
        wait_for_builds([self._hash], strict=False)

    def __call__(self, observed: Fields) -> Tensor:
        """Return the hash of each observation, as int64 `[B]`."""
        if len(observed["observation"]) <= self._max_batch_size:
            return self._hash.run(*map(as_int64_words, observed.values()))[0]
        split_fields = [value.split(self._max_batch_size) for value in observed.values()]
        pieces = zip(*split_fields, strict=True)
        return torch.cat([self._hash.run(*map(as_int64_words, piece))[0] for piece in pieces])


def hash_observations(observed: Fields) -> Tensor:
    """Return a hash of all the fields of each observation, as int64 `[B]`, without compiling."""
    fields = [as_int64_words(value) for value in observed.values()]
    return _hash_words(first_word_index=1, inputs=_HashInputs(fields))[0]


def select_samples(fields: Fields, indices: Tensor) -> Fields:
    """Index each field along its first dimension."""
    return {name: value.index_select(0, indices) for name, value in fields.items()}


def pad_to_standard_length(indices: Tensor) -> Tensor:
    """Pad indices with zeros, to the next length that has at most five significant bits.

    That adds up to a sixteenth. Few lengths then occur, which saves time, because a convolution
    and the compiled loop of a recurrent cell each do some setup for every new batch size.
    """
    length = indices.shape[0]
    granularity = 1 << max(0, length.bit_length() - _STANDARD_LENGTH_BITS)
    return functional.pad(indices, (0, -length % granularity))


def as_int64_words(values: Tensor) -> Tensor:
    """Reinterpret the bytes of each sample `[B, ...]` as int64 `[B, words]`, padded with zeros."""
    content = values.contiguous().view(len(values), -1).view(torch.uint8)
    missing_bytes = -content.shape[1] % _WORD_BYTES
    if missing_bytes:
        content = functional.pad(content, (0, missing_bytes))
    return content.view(torch.int64)


def group_duplicates(hashes: Tensor) -> Groups:
    """Group the equal values among hashes `[B]`, which must be on the CPU."""
    first_indices, inverse = _unique_small(_first_occurrences(hashes.numpy()), len(hashes))
    return Groups(torch.from_numpy(first_indices), torch.from_numpy(inverse))


def is_first_occurrence(hashes: Tensor) -> Tensor:
    """Return whether each of the hashes `[B]` is the first with its value, on any device."""
    if hashes.is_cpu:
        return torch.from_numpy(_first_occurrences(hashes.numpy()) == np.arange(len(hashes)))
    # `unique` would synchronise with the host, because its result's shape depends on the values.
    sorted_hashes, original_indices = hashes.sort(stable=True)
    starts_a_group = sorted_hashes.diff(prepend=sorted_hashes[:1] - 1) != 0
    return torch.zeros_like(hashes, dtype=torch.bool).scatter_(0, original_indices, starts_a_group)


def unique_of_selected(values: Tensor, selection: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Compute `values[selection].unique(return_inverse=True)` on the CPU, without sorting.

    The values must be whole numbers from 0 to `limit - 1`.
    """
    unique, inverse = _unique_small(values.numpy()[selection.numpy()], limit)
    return torch.from_numpy(unique), torch.from_numpy(inverse)


def unique_small(values: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Compute `values.unique(return_inverse=True)` on the CPU, for whole numbers below `limit`."""
    unique, inverse = _unique_small(values.long().numpy(), limit)
    return torch.from_numpy(unique), torch.from_numpy(inverse)


def _unique_small(values: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute `np.unique(values, return_inverse=True)` for whole numbers below `limit`.

    This uses NumPy, whose indexing is several times as fast as torch's at these sizes.
    """
    occurs = np.zeros(limit, bool)
    occurs[values] = True
    (unique,) = occurs.nonzero()
    position_in_unique = np.empty(limit, np.int32)
    position_in_unique[unique] = np.arange(len(unique))
    return unique, position_in_unique[values]


def _first_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Return, for each hash, the index of the first hash that equals it.

    A hash table settles nearly all of them. Only those that collide in the table are sorted.
    """
    table_size = 4 * 2 ** len(hashes).bit_length()
    table = np.empty(table_size, np.int64)
    slots = (hashes >> 32) & (table_size - 1)
    # NumPy keeps the last of several writes to a slot, so write in reverse to keep the first index.
    table[slots[::-1]] = np.arange(len(hashes))[::-1]
    first_indices = table[slots]

    (collided,) = (hashes[first_indices] != hashes).nonzero()
    if len(collided):
        _, earliest, inverse = np.unique(hashes[collided], return_index=True, return_inverse=True)
        first_indices[collided] = collided[earliest][inverse]
    return first_indices


def _hash_words(first_word_index: int, inputs: _HashInputs) -> list[Tensor]:
    """Hash each word with its position, and add the results. The list holds one tensor, `[B]`.

    Unlike a chain of hashes, a sum lets the processor hash several words at once.
    """
    hashes = inputs.fields[0].new_zeros(inputs.fields[0].shape[0])
    for words in inputs.fields:
        positions = torch.arange(words.shape[1], device=words.device)
        # The offset is a cached tensor and not a number, so one compiled function serves any value.
        positions = positions + constant(words.device, first_word_index)
        # Mixing the total so far makes the hash depend on which field a word is in.
        hashes = fold_in(hashes, 1) + fold_in(words, positions).sum(1)
    return [hashes]


def _example_words(
    words_per_field: list[int], device: torch.device, batch_size: int
) -> Iterator[_HashInputs]:
    fields = []
    for num_words in words_per_field:
        counter = torch.arange(batch_size * num_words, device=device).view(batch_size, num_words)
        fields.append(fold_in(counter, 1))
    yield _HashInputs(fields)
