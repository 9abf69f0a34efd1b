from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchgrid.game import Count, Declared, Level, Outcome, Rng, State
from torchgrid.games.gridworlds.world import Room, layers

LAYERS = WALL, TARGET1, TARGET2 = layers("WALL", "TARGET1", "TARGET2")


@dataclass(frozen=True)
class GoToTarget(Room):
    """Go to the one of two targets that `target` names. It pays 1, the other -1, and both end."""

    layers = LAYERS

    def __post_init__(self) -> None:
        self.check_room(objects=3)

    def state_fields(self) -> Declared:
        return {"target": Count(2, shown=True)}

    def generate(self, rng: Rng) -> Level:
        level = self.room_with(rng, TARGET1, TARGET2)
        level.target = rng.integers(0, 2)
        return level

    def step(self, state: State, action: Tensor, rng: Rng) -> Outcome:
        self.walk(state, action)
        first, second = state.board.has(TARGET1, state.agent), state.board.has(TARGET2, state.agent)
        won = second.where(state.target == 1, first)
        return Outcome.of(won, lost=(first | second) & ~won, penalty=1)

    def goal_text(self, row: dict[str, Any]) -> str:
        return f"go to the {(TARGET1, TARGET2)[row['target']].thing.colour} target"
