"""What the engine adds to a game's step: counters, endings, and the copy that restarts a row.

These are the functions that get compiled. They change the state in place.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgrid.board import along
from torchgrid.game import Fields, Game, Shape, State
from torchgrid.rng import Rng, mix

TERMINATED, TRUNCATED, SUCCESS, PAUSED = 1, 2, 4, 8
"""The bits of a row's `ending`. A row with any of them ignores steps."""
_ANY = TERMINATED | TRUNCATED | SUCCESS

EPISODE_FIELDS = {
    "level_id": torch.int64,
    "step_count": torch.int64,
    "episode_reward": torch.float32,
    "ending": torch.uint8,
}
STREAM_FIELDS = {"stream": torch.int64, "episode": torch.int64}

RESULTS = (
    "reward",
    "done",
    "terminated",
    "truncated",
    "success",
    "step_count",
    "episode_reward",
    "level_id",
)


@dataclass(frozen=True)
class Rules:
    """A game with the options that decide its rewards and endings."""

    game: Game
    shape: Shape
    max_steps: int
    binary_reward: bool

    def advance(self, world: Fields, episode: Fields, action: Tensor) -> list[Tensor]:
        """Step the rows that have not ended, and return a status followed by `RESULTS`.

        The status is the number of ended rows. If any action is out of range it is negative and
        nothing changes, so the check costs the host no pass over the actions.
        """
        game = self.game
        legal = action.clamp(0, len(game.actions) - 1)
        illegal = (legal != action).sum()
        live = (episode["ending"] == 0) & (illegal == 0)
        steps = episode["step_count"] + live

        state = State.of(world, self.shape, live)
        reward, terminated, success = game.step(state, legal, Rng(mix(episode["level_id"], steps)))

        truncated = steps >= self.max_steps
        if game.endless:
            success = success | (truncated & ~terminated)
        if self.binary_reward:
            reward = success
        elif game.reward_decay:
            # In double precision, so that it rounds to the float32 of the original's result.
            share = 1 - game.reward_decay * (steps.double() / self.max_steps)
            reward = torch.where(success, reward * share, reward)
        reward = torch.where(live, reward.float(), 0.0)
        ending = terminated * TERMINATED + truncated * TRUNCATED + success * SUCCESS
        ending = torch.where(live, ending.to(torch.uint8), episode["ending"])
        total = episode["episode_reward"] + reward

        changed = {
            name: torch.where(along(live, new), new.to(world[name].dtype), world[name])
            for name, new in state.fields().items()
            if new is not world[name]
        }
        for name, new in changed.items():
            world[name].copy_(new)
        episode["step_count"].copy_(steps)
        episode["episode_reward"].copy_(total)
        episode["ending"].copy_(ending)

        status = torch.where(illegal == 0, (ending != 0).sum(), -1)
        flags = [(ending[:, None] & bits) != 0 for bits in (_ANY, TERMINATED, TRUNCATED, SUCCESS)]
        reward, steps, total = (value[:, None].clone() for value in (reward, steps, total))
        return [status, reward, *flags, steps, total, episode["level_id"].clone()]


def restart(
    state: Fields,
    supply: Fields,
    stocked: Tensor,
    depth: Tensor,
    rows: Tensor,
    chosen: Tensor | None,
) -> tuple[Tensor, Fields]:
    """Start the next episode in `rows` `[M]`, or in those of them that are `chosen` `[M]`.

    Returns whether any row took its last level, and the state that the rows had.
    """
    episode = state["episode"][rows]
    slots = rows * depth + (episode & (depth - 1))
    before = {name: state[name][rows] for name in supply}
    fresh = {name: levels[slots] for name, levels in supply.items()}
    for name in ("step_count", "episode_reward", "ending"):
        fresh[name] = state[name].new_zeros(rows.shape)
    fresh["episode"] = episode + 1
    for name, new in fresh.items():
        if chosen is not None:
            new = torch.where(along(chosen, new), new, state[name][rows])
        state[name][rows] = new
    return (episode + 1 >= stocked[rows]).any(), before
