from dataclasses import dataclass

import torch

from torchgrid.errors import InputError
from torchgrid.game import Level, Rng
from torchgrid.games.gridworlds.single_room import GOAL, WALL, ReachGoal
from torchgrid.games.gridworlds.world import HEADINGS, Room


@dataclass(frozen=True)
class Maze(ReachGoal, Room):
    """Find the goal in a maze carved by depth-first search. It pays 1 and ends the episode."""

    height: int = 9
    width: int = 9

    def __post_init__(self) -> None:
        self.check_room(objects=2)
        if self.height % 2 == 0 or self.width % 2 == 0:
            raise InputError(f"a maze's height and width must be odd, not {self.shape}")

    def generate(self, rng: Rng) -> Level:
        level = self.blank_level(rng)
        board, nodes = level.board, (self.height // 2, self.width // 2)
        board.fill(WALL, board.rect(0, 0, self.height, self.width))
        inside = board.rect(1, 1, self.height - 2, self.width - 2)[0]
        way_back = board.beside(torch.zeros_like(board.cells))
        steps = board.offsets(*HEADINGS)

        here = board.at(2 * rng.integers(0, nodes[0]) + 1, 2 * rng.integers(0, nodes[1]) + 1)
        board.put(0, here)
        # The search enters each node once and leaves it once, so this many moves always finish.
        for _ in range(2 * nodes[0] * nodes[1] - 3):
            unvisited = inside[here[:, None] + steps] & board.has(WALL, here[:, None] + 2 * steps)
            onward = rng.pick(unvisited)
            step = steps[torch.where(onward >= 0, onward, way_back[here].long())]
            board.put(0, here + step)
            here = here + 2 * step
            board.put(0, here)
            way_back.put((onward + 2) % 4, here, where=onward >= 0)

        level.agent = level.reserve(level.free_cell())
        level.place(GOAL)
        return level
