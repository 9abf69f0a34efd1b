"""The builder of MiniGrid levels."""

import torch
from torch import Tensor

from torchgrid.game import Level, Rng, Shape
from torchgrid.game.board import Number
from torchgrid.games.minigrid.cells import EMPTY, GREY_WALL


class Layout(Level):
    """A MiniGrid level under construction. Its agent faces right and holds nothing."""

    def __init__(self, rng: Rng, shape: Shape, walled: bool = True) -> None:
        super().__init__(rng, shape, EMPTY)
        self.direction = self.board.each(0)
        self.carrying = self.board.each(EMPTY, torch.uint8)
        if walled:
            self.walls(0, 0, shape[0] - 1, shape[1] - 1)

    def walls(self, top: Number, left: Number, bottom: Number, right: Number) -> None:
        """The outline of a rectangle, or a straight wall if it is one cell thick."""
        self.board.fill(GREY_WALL, self.board.outline(top, left, bottom, right))

    def put(self, thing: Number, row: Number, col: Number) -> Tensor:
        position = self.board.at(row, col)
        self.board.put(thing, position)
        return position

    def put_agent(self, row: Number, col: Number, direction: Number = 0) -> None:
        self.agent = self.reserve(self.board.at(row, col))
        self.direction = self.board.each(direction)

    def place_agent(self, within: Tensor | None = None) -> None:
        self.agent = self.reserve(self.free_cell(within))
        self.direction = self._rng.integers(0, 4)

    def scatter_with_agent(self, things: Tensor) -> Tensor:
        """Put `things` `[N, k]` and the agent on different empty cells, and return the things'."""
        if things.shape[1] > 4:  # one partial sort costs less than so many passes over the board
            spots = self._rng.pick_many(self._free(), things.shape[1] + 1)
            self.board.put(things, spots[:, 1:])
            self.agent, self.direction = self.reserve(spots[:, 0]), self._rng.integers(0, 4)
            return spots[:, 1:]
        spots = torch.stack([self.place(thing) for thing in things.unbind(1)], 1)
        self.place_agent()
        return spots

    def start_agent(self, start: tuple[int, int] | None, direction: int) -> None:
        """At `start`, which is (x, y) as in MiniGrid, or anywhere if there is none."""
        if start is None:
            self.place_agent()
        else:
            self.put_agent(start[1], start[0], direction)
