"""`[ppo] explore`: bonuses that follow from the observations and the episodes' starts alone."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from torchgrid.game import Fields
from torchgrid.game.rng import mix
from torchgrid.trainers.networks.repeats import is_first

_MOST_SLOTS_A_ROW, _MOST_SLOTS, _COUNTERS = 2**11, 2**24, 2**20


class Explorer(Protocol):
    state: Fields
    """What a checkpoint must hold. It is only ever changed in place."""

    def __call__(self, keys: Tensor, starts: Tensor) -> Tensor:
        """The bonus `[T, N]` of each step, from 0 to 1.

        `keys` `[T + 1, N]` has a hash of each observation, the one after the last step included,
        and `starts` says which of them are the first of an episode.
        """


class FirstVisit:
    """1 for an observation that is new in its episode.

    Each row keeps a hash table of what it has seen. The keys are mixed with the episode's number,
    so the table never needs clearing. An entry that another has replaced may be paid for again.
    """

    def __init__(self, rows: int, max_steps: int, device: torch.device) -> None:
        slots = min(4 * max_steps, _MOST_SLOTS_A_ROW, max(_MOST_SLOTS // rows, 64))
        self.state = {
            "seen": torch.zeros(rows, slots, dtype=torch.int32, device=device),
            "episode": torch.arange(rows, device=device) << 40,  # no two rows share a number
        }

    def __call__(self, keys: Tensor, starts: Tensor) -> Tensor:
        seen, before = self.state["seen"], self.state["episode"]
        episode = before + starts.cumsum(0)
        own = mix(keys, episode).T.contiguous()
        slots, marks = ((own >> 32) & (2**31 - 1)) % seen.shape[1], own.int()
        new = is_first(own.view(-1)).view(own.shape) & (seen.gather(1, slots) != marks)
        seen.scatter_(1, slots, marks)
        before.copy_(episode[-1])
        return (new.T & ~starts)[1:].float()


class RareVisit(FirstVisit):
    """The same, divided by the square root of the number of episodes that have seen it, over all
    rows. So the bonus moves on to what the agent has just learnt to reach.
    """

    def __init__(self, rows: int, max_steps: int, device: torch.device) -> None:
        super().__init__(rows, max_steps, device)
        self.state["counts"] = torch.zeros(_COUNTERS, device=device)

    def __call__(self, keys: Tensor, starts: Tensor) -> Tensor:
        new, counts = super().__call__(keys, starts), self.state["counts"]
        slots = (keys[1:] >> 32 & (_COUNTERS - 1)).view(-1)
        counts.index_add_(0, slots, new.reshape(-1))
        return new * counts.index_select(0, slots).clamp(min=1).rsqrt().view(new.shape)


EXPLORERS: dict[str, Callable[[int, int, torch.device], Explorer]] = {
    "first_visit": FirstVisit,
    "rare_visit": RareVisit,
}
