from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchgrid.game import Count, Declared, Fields, Level, Outcome, Rng, Shape, State
from torchgrid.games.gridworlds.world import GridWorld, layers

LAYERS = WALL, BOX, TARGET = layers("WALL", "BOX", "TARGET")


@dataclass(frozen=True)
class Sokoban(GridWorld):
    """Push every box onto a target. The reward is the change in the number of boxes on targets.

    A deadlock does not end the episode. The levels come from `levels`, or `file` as the original
    calls it; without either, from a small built-in set.
    """

    layers = LAYERS
    default_levels = Path(__file__).with_name("sokoban.txt")

    @property
    def shape(self) -> Shape:
        return 3, 3

    def state_fields(self) -> Declared:
        return {"boxes_left": Count()}

    def generate(self, rng: Rng) -> Level:
        """Levels are always stored ones. This only shows what a state holds."""
        level = self.blank_level(rng)
        level.agent = level.board.at(1, 1)
        level.boxes_left = level.board.each(0)
        return level

    def step(self, state: State, action: Tensor, rng: Rng) -> Outcome:
        board, move = state.board, self.steer(state, action)
        near, far = state.agent + move, state.agent + 2 * move
        at_near, at_far = board[near], board[far]

        pushes = ((at_near & BOX) != 0) & ((at_far & (WALL | BOX)) == 0)
        walks = pushes | ((at_near & (WALL | BOX)) == 0)
        gain = pushes * (((at_far & TARGET) != 0).long() - ((at_near & TARGET) != 0).long())

        board.remove(BOX, near, where=pushes)
        board.add(BOX, far, where=pushes)
        state.agent = torch.where(walks, near, state.agent)
        state.boxes_left = state.boxes_left - gain
        solved = state.boxes_left == 0
        return Outcome(gain.float(), solved, solved)

    def implied(self, drawn: Fields, shape: Shape) -> Fields:
        return {"boxes_left": torch.count_nonzero(drawn["board"] == BOX, 1)}

    def faults(self, drawn: Fields, shape: Shape) -> dict[str, Tensor]:
        boxes, targets = (torch.count_nonzero(drawn["board"] & bit, 1) for bit in (BOX, TARGET))
        unequal = (boxes != targets) | (boxes == 0)
        return {"boxes and targets must be equal in number, and at least one": unequal}
