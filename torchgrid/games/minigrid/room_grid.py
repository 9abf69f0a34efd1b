"""The builder of levels that are a grid of square rooms, and the goal of picking something up."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgrid.game import Declared, Position, Rng, State
from torchgrid.game.board import Number
from torchgrid.game.tables import constant, select
from torchgrid.games.minigrid.cells import (
    CLOSED_DOOR,
    EMPTY,
    GREY_WALL,
    LOCKED_DOOR,
    WALL,
    cell,
    is_any,
    kind_of,
)
from torchgrid.games.minigrid.task import PICKUP, Layout, MiniGridTask, Move
from torchgrid.games.minigrid.view import HEADINGS

EAST, SOUTH, WEST, NORTH = range(4)

Room = tuple[Number, Number]
"""(column, row) in the grid of rooms, as MiniGrid orders them."""


class RoomGrid(Layout):
    """Rooms share their walls. Each shared wall has one drawn place where a door may go."""

    def __init__(self, rng: Rng, room_size: int, rows: int, cols: int) -> None:
        self._pitch = pitch = room_size - 1
        self._rows, self._cols = rows, cols
        super().__init__(rng, (rows * pitch + 1, cols * pitch + 1), walled=False)
        board = self.board
        down, across = board.coordinates()
        board.fill(GREY_WALL, (down % pitch == 0) | (across % pitch == 0))

        # The shared walls: first those east of a room, then those south of one.
        grid = list(itertools.product(range(rows), range(cols)))
        self._walls = [((c, r), (c + 1, r)) for r, c in grid if c < cols - 1]
        self._walls += [((c, r), (c, r + 1)) for r, c in grid if r < rows - 1]
        corners = board.offsets(*((r * pitch, c * pitch) for _, (c, r) in self._walls))
        along = board.offsets(*((b[0] - a[0], b[1] - a[1]) for a, b in self._walls))
        self._doorways = corners + along * rng.integers(1, pitch, len(self._walls))
        self._joined: list[Number] = []
        self._locked: list[Number] = []

    def add_door(self, room: Room, side: int, colour: Tensor, locked: bool) -> Tensor:
        """Put a door in one wall of a room, and return its position."""
        door = cell(LOCKED_DOOR if locked else CLOSED_DOOR, colour)
        return self._put_door(door, self._wall(room, side), self._number(room) if locked else None)

    def before_door(self, door: Tensor, side: int) -> Tensor:
        """The cell inside the room in front of its door on `side`."""
        return door - self.board.offsets(*HEADINGS)[side]

    def remove_wall(self, room: tuple[int, int], side: int) -> None:
        wall, pitch = self._wall(room, side), self._pitch
        (col, row), (next_col, next_row) = self._walls[int(wall)]
        top, left = next_row * pitch + (row == next_row), next_col * pitch + (col == next_col)
        bottom = (row + 1) * pitch - (row == next_row)
        right = (col + 1) * pitch - (col == next_col)
        self.board.fill(EMPTY, self.board.rect(top, left, bottom, right))
        self._joined.append(wall)

    def place_in(self, room: Room, thing: Number) -> Tensor:
        """Put something on an empty cell of a room. As in MiniGrid, it keeps clear of the middle
        of the middle room, where the agent waits until it is placed. It never lands on the agent.
        """
        board, spots = self.board, self._spots(room)
        row, col = self._middle()
        clear = (board.row_of(spots) - row).abs() + (board.col_of(spots) - col).abs() >= 2
        for taken in [*self._reserved, *([self.agent] if hasattr(self, "agent") else [])]:
            clear = clear & (spots != taken[:, None])
        position = spots.gather(1, self._pick((board[spots] == EMPTY) & clear)[:, None])[:, 0]
        board.put(thing, position)
        return position

    def place_agent_in(self, room: Room) -> None:
        """Anywhere in a room, facing any way that has no object or door straight ahead."""
        board, spots = self.board, self._spots(room)
        ahead = kind_of(board[spots[:, :, None] + board.offsets(*HEADINGS)])
        allowed = (board[spots] == EMPTY)[:, :, None] & is_any(ahead, EMPTY, WALL)
        chosen = self._pick(allowed.flatten(1))
        self.agent = self.reserve(spots.gather(1, chosen[:, None] // 4)[:, 0])
        self.direction = chosen % 4

    def connect_all(self, not_colour: Tensor | None = None) -> None:
        """Add closed doors in random order, none to a locked room, until all rooms are joined.

        Each wall gets a random time at which its door would be added. The last room is reached at
        the smallest time that joins everything, and exactly the doors up to then are kept. None
        has its row's `not_colour`, unless that is -1.
        """
        if not self._walls:
            return
        device, count, never = self._rng.device, len(self._walls), 2**30
        first, second = (
            constant(device, tuple(int(self._number(w[i])) for w in self._walls)) for i in (0, 1)
        )
        walls = torch.arange(count, device=device)
        time = self._rng.integers(1, never, count)
        for room in self._locked:
            number = self.board.each(room)[:, None]
            time = torch.where((first == number) | (second == number), never, time)
        for wall in self._joined:
            time = torch.where(walls == self.board.each(wall)[:, None], 0, time)

        neighbours, between = (constant(device, side).view(-1, 4) for side in self._adjacency())
        rooms, crossing = len(neighbours), time[:, between]
        reached = ((torch.arange(rooms, device=device) > 0) * never).expand(time.shape[0], -1)
        for _ in range(rooms - 1):
            reached = reached.minimum(reached[:, neighbours].maximum(crossing).amin(2))
        added = (time > 0) & (time <= reached.amax(1, keepdim=True))
        self.require(reached.amax(1) < never)  # a locked room may cut others off
        if not_colour is None:
            colours = self._rng.integers(0, 6, count)
        else:
            skips = not_colour[:, None] >= 0
            colours = self._rng.integers(0, 6 - skips.long(), count)
            colours = colours + (skips & (colours >= not_colour[:, None]))
        self.board.put(cell(CLOSED_DOOR, colours), self._doorways, added)

    def _put_door(
        self, door: Number, wall: Number, locked_room: Number | None, where: Tensor | None = None
    ) -> Tensor:
        """Note the wall and any locked room for `connect_all`, and return the door's position."""
        position = select(self._doorways.unbind(1), self.board.each(wall))
        self.board.put(door, position, where)
        self._joined.append(wall if where is None else torch.where(where, wall, -1))
        if locked_room is not None:
            self._locked.append(
                locked_room if where is None else torch.where(where, locked_room, -1)
            )
        return position

    def _middle(self) -> tuple[int, int]:
        row, col = (n // 2 * self._pitch + (self._pitch + 1) // 2 for n in (self._rows, self._cols))
        return row, col

    def _adjacency(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Four (neighbour, wall) for each room. A missing neighbour is the room itself."""
        pairs = []
        for row, col in itertools.product(range(self._rows), range(self._cols)):
            own = [
                (int(self._number(b if a == (col, row) else a)), i)
                for i, (a, b) in enumerate(self._walls)
                if (col, row) in (a, b)
            ]
            pairs += own + [(row * self._cols + col, 0)] * (4 - len(own))
        neighbours, walls = zip(*pairs, strict=True)
        return neighbours, walls

    def _number(self, room: Room) -> Number:
        return room[1] * self._cols + room[0]

    def _wall(self, room: Room, side: int) -> Number:
        col, row = room[0] - int(side == WEST), room[1] - int(side == NORTH)
        if side in (EAST, WEST):
            return row * (self._cols - 1) + col
        return self._rows * (self._cols - 1) + row * self._cols + col

    def _spots(self, room: Room) -> Tensor:
        """The positions `[N, k]` of a room, with its walls, which may have been removed."""
        square = itertools.product(range(self._pitch + 1), range(self._pitch + 1))
        corner = self.board.at(room[1] * self._pitch, room[0] * self._pitch)
        return corner[:, None] + self.board.offsets(*square)

    def _pick(self, allowed: Tensor) -> Tensor:
        chosen = self._rng.pick(allowed)
        self.require(chosen >= 0)
        return chosen.clamp(min=0)


@dataclass(frozen=True)
class PickUpTask(MiniGridTask):
    """Picking up the object that lies at `target_at` wins."""

    @property
    @abstractmethod
    def target_kind(self) -> int:
        """`KEY`, `BALL` or `BOX`."""

    def state_fields(self) -> Declared:
        return {"target_at": Position()}

    def goal(self, state: State, move: Move) -> tuple[Tensor, Tensor | None]:
        takes = (move.action == PICKUP) & (move.held == EMPTY) & (move.ahead == state.target_at)
        # A box can be destroyed, and something else dropped in its place.
        return takes & (kind_of(move.faced) == self.target_kind), None
