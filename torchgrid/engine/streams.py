"""Each row's own sequence of episodes, which follows from the seed and the row."""

import torch
from torch import Tensor

from torchgrid.game.rng import mix


def streams(seed: int | Tensor, rows: int, device: torch.device) -> Tensor:
    """The key `[N]` of each row's sequence, or with one row that of each seed."""
    root = mix(seed if isinstance(seed, Tensor) else torch.full((), seed, device=device), 1)
    return mix(mix(root, 1), torch.arange(rows, device=device))


def drawn(stream: Tensor, episode: Tensor | int) -> Tensor:
    """The key of an episode's random events. It has 53 bits, so it passes through JSON whole."""
    return (mix(stream, episode) >> 11) & (2**53 - 1)


def level_of(key: Tensor, count: int | None) -> Tensor:
    """The level of the episode with this key. A generated level's id is the key itself."""
    return key if count is None else key % count
