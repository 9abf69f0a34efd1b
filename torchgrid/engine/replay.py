"""A batch of one that stands at a stored first state."""

from dataclasses import replace
from typing import Any

import torch

from torchgrid.board import MAX_SIDE
from torchgrid.engine.sim import Setup, Sim
from torchgrid.engine.snapshot import check_values
from torchgrid.errors import InputError, check_int
from torchgrid.game import blank_state


def sim_at(setup: Setup, start: dict[str, Any], level_id: int) -> Sim:
    """An eager CPU `Sim` with the rules of `setup`, about to play the level `start`."""
    game, shape = setup.rules.game, setup.rules.shape
    for side in shape:
        check_int("a side of the episode's board", side, 1, MAX_SIDE)
    level = blank_state(game, 1, shape, optional=bool(start.keys() & game.optional))
    for name, blank in level.items():
        try:
            level[name] = torch.tensor([start[name]], dtype=blank.dtype).view(blank.shape)
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise InputError(f"the episode's first state has no usable {name!r}") from None
    check_values(level, game, shape, "the episode")

    cpu = torch.device("cpu")
    sim = Sim(replace(setup, levels=level, num_envs=1, device=cpu, compile=False), seed=0)
    sim.reset()
    # Random events follow from the id, so the row takes the recorded one.
    sim.state["level_id"].fill_(check_int("the episode's level_id", level_id, 0, 2**63 - 1))
    return sim
