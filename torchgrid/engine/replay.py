"""A batch of one that stands at a stored first state."""

from dataclasses import replace
from typing import Any

import torch

from torchgrid.engine.sim import Setup, Sim
from torchgrid.engine.snapshot import check_values
from torchgrid.errors import InputError, check_int
from torchgrid.rng import Rng


def sim_at(setup: Setup, start: dict[str, Any], level_id: int) -> Sim:
    """An eager CPU `Sim` with the rules of `setup`, about to play the level `start`."""
    game, shape = setup.rules.game, setup.rules.shape
    like = game.generate(Rng(torch.arange(1))).fields()
    try:
        level = {name: torch.tensor([start[name]], dtype=like[name].dtype) for name in like}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the episode's first state is damaged: {error!r}") from None
    for name, value in level.items():
        per_cell = name in ("board", *game.per_cell)
        if value.shape[1:] != ((shape[0] * shape[1],) if per_cell else like[name].shape[1:]):
            raise InputError(f"the episode's first state has a {name!r} of the wrong size")
    check_values(level, game, shape, "the episode")

    cpu = torch.device("cpu")
    sim = Sim(replace(setup, levels=level, num_envs=1, device=cpu, compile=False), seed=0)
    sim.reset()
    # Random events follow from the id, so the row takes the recorded one.
    sim.state["level_id"].fill_(check_int("the episode's level_id", level_id, 0, 2**63 - 1))
    return sim
