"""How MiniGrid's tasks are observed, drawn and written as text."""

import torch
from torch import Tensor

from torchgrid.errors import InputError, check_int
from torchgrid.game import Board, Shape, Sight, State, Thing
from torchgrid.game.parts import Looks, Notation, Row, Vision
from torchgrid.games.minigrid import cells, view
from torchgrid.games.minigrid.cells import EMPTY, cell
from torchgrid.observe.window import pose_of, window

MAX_VIEW = 61


class ObjectVision(Vision):
    default_view = "agent"
    headings = view.HEADINGS
    window_heading = 3

    def __init__(self, see_through_walls: bool) -> None:
        self._see_through_walls = see_through_walls

    def window_size(self, view_size: object) -> Shape:
        size = check_int("view_size", view_size, 3, MAX_VIEW)
        if size % 2 == 0:
            raise InputError(f"view_size must be odd, to have the agent in the middle, not {size}")
        return size, size

    def observe(self, state: State, size: Shape | None, one_hot: bool) -> Tensor:
        if size is None:
            shape = state.board.height, state.board.width
            board = Board(state.board.cells.clone(), shape)
            board.put(cell(cells.AGENT, state.direction), state.agent)
            seen = board.cells.view(-1, *shape).transpose(1, 2)
        else:
            seen = view.view(state, size[0], self._see_through_walls)
        return cells.one_hot(seen) if one_hot else cells.symbolic(seen)

    def observation_high(self, one_hot: bool) -> int:
        return 1 if one_hot else cells.AGENT

    def sight(self, state: State, size: Shape, position: Tensor) -> Sight:
        seen = view.view(state, size[0], self._see_through_walls).transpose(1, 2)
        pose = pose_of(state.board, position, state.direction)
        positions, inside = window(state.board, pose, *view.axes(size[0])[::-1])
        return Sight(seen, torch.where(inside, positions, -1), seen != cells.UNSEEN)


class ObjectLooks(Looks):
    def things(self) -> dict[int, tuple[Thing, ...]]:
        return cells.THINGS

    def carried(self, row: Row) -> tuple[Thing, ...]:
        return cells.THINGS[row["carrying"]]

    def concealed(self, row: Row) -> dict[int, Thing]:
        contents = enumerate(row.get("contents", ()))
        return {at: cells.THINGS[inside][0] for at, inside in contents if inside != EMPTY}


class ObjectNotation(Notation):
    portable = cells.ITEMS

    def names(self) -> dict[str, int]:
        return cells.NAMES
