"""Episodes of several trials, for meta-learning. Only the last trial's end is the episode's, so any
policy keeps its memory from one to the next.

The fields that this needs travel with the game's own, under names that start with `PREFIX`.
"""

import torch
from torch import Tensor

from torchgrid.engine.rows import replace_where
from torchgrid.game import Fields

MAX_TRIALS = 100
PREFIX = "trials."
INDEX, BEGAN, RETURNS, SUCCESSES = (PREFIX + k for k in ("index", "began", "returns", "successes"))
"""The trial under way, the step count at its start, and each trial's scores `[N, trials]`."""
_LATER = PREFIX + "later."


def of_the_game(world: Fields) -> Fields:
    return {name: value for name, value in world.items() if not name.startswith(PREFIX)}


def is_later_start(name: str) -> bool:
    """Whether a field holds a part of the first states of the later trials."""
    return name.startswith(_LATER)


def joined(starts: list[Fields]) -> Fields:
    """The first state of episodes whose trials start so."""
    first, *later = starts
    zeros = torch.zeros_like(first["board"][:, 0], dtype=torch.int64)
    scores = zeros[:, None].expand(-1, len(starts)).float().contiguous()
    own = {INDEX: zeros, BEGAN: zeros.clone(), RETURNS: scores, SUCCESSES: scores > 0}
    flat = {_LATER + k: torch.cat([_flat(each[k]) for each in later], 1) for k in first}
    return first | own | flat


def later_starts(world: Fields) -> Fields:
    """The game's fields at the start of all later trials, as `[N * (trials - 1), ...]`."""
    fields = of_the_game(world).items()
    return {name: world[_LATER + name].reshape(-1, *value.shape[1:]) for name, value in fields}


def is_last(world: Fields) -> Tensor:
    return world[INDEX] == world[RETURNS].shape[1] - 1


def go_on(world: Fields, reward: Tensor, success: Tensor, again: Tensor, steps: Tensor) -> None:
    """Score this step, and start the next trial in the rows that play `again`."""
    count, index = world[RETURNS].shape[1], world[INDEX]
    now = torch.arange(count, device=index.device) == index[:, None]
    world[RETURNS].copy_(world[RETURNS] + torch.where(now, reward[:, None], 0.0))
    world[SUCCESSES].copy_(world[SUCCESSES] | (now & success[:, None]))
    rows = torch.arange(index.shape[0], device=index.device) * (count - 1)
    places = rows + index.clamp(0, count - 2)
    following = {name: value[places] for name, value in later_starts(world).items()}
    replace_where(again, world, following | {BEGAN: steps, INDEX: index + 1})


def _flat(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 else values.flatten(1)
