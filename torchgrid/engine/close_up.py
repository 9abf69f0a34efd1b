"""One row of a live batch, for pictures. Only this row leaves the device."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchgrid.engine.inductor import Function
from torchgrid.engine.program import Program
from torchgrid.game import Fields


class CloseUp:
    """It holds views of the state, so it stays current."""

    def __init__(
        self, state: Fields, world: Sequence[str], row: int, sight: Program, compile: bool
    ) -> None:
        self._fields = {name: value[row] for name, value in state.items()}
        self.board = self._fields.pop("board")
        self._world = [state[name][row : row + 1] for name in world]
        self._agents = state["agent"][row].view(-1, 1).unbind()
        self._program, self._compile = sight, compile

    def values(self) -> dict[str, Any]:
        """Every field but the board, as plain numbers and lists."""
        return {name: value.tolist() for name, value in self._fields.items()}

    def sight(self, agent: int) -> Sequence[Tensor]:
        """The cells and positions `[1, rows, columns]` in an agent's window, or -1 where it sees
        nothing.
        """
        return self._sight(self._agents[agent], *self._world)

    @functools.cached_property
    def _sight(self) -> Function:
        if self._compile and not self._program.compiled:
            self._program.compile(strict=False)
        return self._program.sized([self._agents[0], *self._world])
