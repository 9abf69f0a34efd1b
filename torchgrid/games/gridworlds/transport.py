from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgrid.game import Declared, Flag, Level, Outcome, Rng, State, Thing
from torchgrid.games.gridworlds.world import DROP, PICK_UP, Room, layers

LAYERS = WALL, GEM, TARGET = layers("WALL", "GEM", "TARGET")


@dataclass(frozen=True)
class Transport(Room):
    """Pick up the gem and drop it on the target, which pays 1 and ends the episode."""

    layers = LAYERS
    more_actions = ("pick up", "drop")

    def __post_init__(self) -> None:
        self.check_room(objects=3)

    def state_fields(self) -> Declared:
        return {"has_gem": Flag()}

    def generate(self, rng: Rng) -> Level:
        level = self.room_with(rng, GEM, TARGET)
        level.has_gem = level.board.each(False, torch.bool)
        return level

    def step(self, state: State, action: Tensor, rng: Rng) -> Outcome:
        self.walk(state, action)
        here = state.board[state.agent]
        takes = (action == PICK_UP) & ((here & GEM) != 0)
        drops = (action == DROP) & state.has_gem

        state.board.put(here ^ GEM, state.agent, where=takes | drops)
        state.has_gem = state.has_gem ^ (takes | drops)
        return Outcome.of(won=drops & ((here & TARGET) != 0))

    def carried(self, row: dict[str, Any]) -> tuple[Thing, ...]:
        return (GEM.thing,) if row["has_gem"] else ()
