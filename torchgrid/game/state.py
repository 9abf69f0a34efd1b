"""The state that a step changes, and the level that a generator builds."""

from types import SimpleNamespace

import torch
from torch import Tensor

from torchgrid.game.board import Board, Number, Sizes
from torchgrid.game.rng import Rng

Fields = dict[str, Tensor]
"""Named tensors with the batch first."""

Shape = tuple[int, int]


class State(SimpleNamespace):
    """A batch of episodes: a `board`, the `agent`'s position, and any other tensors `[N, ...]`.

    A step writes to the board through its methods, and assigns new tensors to the other fields.
    """

    board: Board
    agent: Tensor

    @classmethod
    def of(
        cls, fields: Fields, shape: Shape, live: Tensor | None = None, sizes: Sizes | None = None
    ) -> "State":
        return cls(**{**fields, "board": Board(fields["board"], shape, live, sizes)})

    def fields(self) -> Fields:
        named = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {**named, "board": self.board.cells}


class Level(State):
    """A state under construction, in a generator. Each attribute that you set becomes a field.

    Args:
        rng: The generator's random numbers, one stream for each row.
        shape: The board's (height, width).
        empty: The cell that the board starts out full of.
    """

    def __init__(self, rng: Rng, shape: Shape, empty: int) -> None:
        size = (rng.rows, shape[0] * shape[1])
        self.board = Board(torch.full(size, empty, dtype=torch.uint8, device=rng.device), shape)
        self._rng = rng
        self._empty = empty
        self._reserved: list[Tensor] = []
        self._valid = self.board.each(True, torch.bool)

    def require(self, condition: Tensor) -> None:
        """Have the engine draw the whole level again in the rows where a condition fails.

        Args:
            condition: Bool `[N]`.
        """
        self._valid = self._valid & condition

    def valid(self) -> Tensor:
        return self._valid

    def reserve(self, position: Tensor) -> Tensor:
        """Keep later objects off a cell that the board shows as empty, such as an agent's.

        Args:
            position: The cell `[N]`.

        Returns:
            The same position.
        """
        self._reserved.append(position)
        return position

    def free_cell(self, within: Tensor | None = None) -> Tensor:
        """Draw an empty cell that is not reserved. A level that has none is drawn again.

        Args:
            within: A region to draw from, or None for the whole board.

        Returns:
            Its position `[N]`.
        """
        position = self._rng.pick(self._free(within))
        self.require(position >= 0)
        return position

    def place(self, cell: Number, within: Tensor | None = None) -> Tensor:
        """Put something on a `free_cell`.

        Args:
            cell: What to put there.
            within: A region to draw from, or None for the whole board.

        Returns:
            Its position `[N]`.
        """
        position = self.free_cell(within)
        self.board.put(cell, position)
        return position

    def _free(self, within: Tensor | None = None) -> Tensor:
        free = self.board.cells == self._empty
        if within is not None:
            free = free & within
        for position in self._reserved:
            free = free & ~self.board.only(position)
        return free
