"""Finding the rows of a batch that are alike. Small views repeat so often that a network need see
only a fraction of a rollout.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from torchgrid.compiler.job import Job
from torchgrid.engine.rows import true_rows
from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.game.rng import mix

_BYTES_AT_ONCE = 2**23


class Keys:
    """A 64-bit hash of every byte of each observation."""

    def __init__(self, sim: Sim) -> None:
        widths = [words(value).shape[1] for value in sim.sample.values()]
        self._at_once = max(1, _BYTES_AT_ONCE // (8 * sum(widths)))
        examples = functools.partial(_examples, widths, sim.device)
        self._program = sim.compiled_job(Job("the search for repeats", _hashed, examples))

    def __call__(self, observed: Fields) -> Tensor:
        """Return the hash of each observation, as int64 `[B]`."""
        pieces = zip(*(value.split(self._at_once) for value in observed.values()), strict=True)
        return torch.cat([self._program.run(*map(words, piece))[0] for piece in pieces])


def words(values: Tensor) -> Tensor:
    """The bytes of each row of `values` `[B, ...]` as int64 `[B, words]`, padded with zeros."""
    content = values.reshape(len(values), -1).view(torch.uint8)
    spare = -content.shape[1] % 8
    return (functional.pad(content, (0, spare)) if spare else content).view(torch.int64)


def first_alike(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the first of each distinct key of `keys` `[B]`, and for every key its
    place in that list.
    """
    found, group = keys.unique(sorted=False, return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    return found.scatter_reduce_(0, group, places, "amin", include_self=False), group


def is_first(keys: Tensor) -> Tensor:
    """Whether each of `keys` `[B]` is the first of its value."""
    first = torch.zeros_like(keys, dtype=torch.bool)
    if keys.is_cpu:
        return first.index_fill_(0, first_alike(keys)[0], True)
    ordered, places = keys.sort(stable=True)  # which has a fixed shape, and `unique` has not
    return first.scatter_(0, places, ordered.diff(prepend=ordered[:1] - 1) != 0)


def distinct(indices: Tensor, below: int) -> tuple[Tensor, Tensor]:
    """As `unique` with an int32 inverse, for small numbers and without the sort."""
    flat = indices.view(-1)
    present = torch.bincount(flat, minlength=below) > 0
    ranks = present.cumsum(0, dtype=torch.int32).sub_(1)
    return true_rows(present), ranks.index_select(0, flat).view(indices.shape)


def distinct_in_each(
    indices: Tensor, below: int, choices: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """`distinct(indices[chosen], below)` for each of `choices`, in a few large ops."""
    shifted = [indices.index_select(0, chosen).add_(n * below) for n, chosen in enumerate(choices)]
    present = torch.zeros(len(choices), below, dtype=torch.bool, device=indices.device)
    flat = torch.cat(shifted)
    present.view(-1).index_fill_(0, flat, True)
    ranks = present.cumsum(1, dtype=torch.int32)
    found = (true_rows(present.view(-1)) % below).split(ranks[:, -1].tolist())
    inverse = ranks.view(-1).index_select(0, flat).sub_(1).split([*map(len, choices)])
    return zip(found, inverse, strict=True)


def _hashed(*fields: Tensor) -> list[Tensor]:
    key = fields[0].new_zeros(fields[0].shape[0])
    for field in fields:
        places = torch.arange(field.shape[1], device=field.device)
        key = mix(key, 1) + mix(field, places).sum(1)
    return [key]


def _examples(widths: list[int], device: torch.device, rows: int) -> Iterator[list[Tensor]]:
    yield [mix(torch.arange(rows * n, device=device).view(rows, n), 1) for n in widths]
