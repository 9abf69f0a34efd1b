"""The builder of BabyAI's levels. A room is named by its number, in reading order."""

import itertools

import torch
from torch import Tensor

from torchgrid.game import Rng
from torchgrid.game.board import Number
from torchgrid.game.tables import constant
from torchgrid.games.babyai import reach
from torchgrid.games.babyai.language import DOOR, Description
from torchgrid.games.babyai.marking import bearings, nouns_of
from torchgrid.games.babyai.ties import highest
from torchgrid.games.minigrid.cells import (
    CLOSED_DOOR,
    COLOURS,
    EMPTY,
    ITEMS,
    KEY,
    LOCKED_DOOR,
    WALL,
    cell,
    colour_of,
    item,
    kind_of,
)
from torchgrid.games.minigrid.room_grid import RoomGrid

SORTS = len(ITEMS) * len(COLOURS)
_SCORES = 2**24


def described(things: Tensor) -> Description:
    """Cells `[N]` by their colour and kind."""
    return Description(nouns_of(things), colour_of(things))


class Rooms(RoomGrid):
    """A `RoomGrid` in which each level may choose its own rooms and sides, as BabyAI's do."""

    def __init__(self, rng: Rng, room_size: int, rows: int, cols: int) -> None:
        super().__init__(rng, room_size, rows, cols)
        self._count = rows * cols
        self._added: list[Tensor] = []  # each `[N, k]`
        self._waiting = self.board.at(*self._middle())

    @property
    def middle(self) -> int:
        """BabyAI's room (1, 1)."""
        return self._cols + 1

    def any_room(self, but: Tensor | None = None) -> Tensor:
        """`but` may be -1, for no room."""
        if but is None:
            return self._rng.integers(0, self._count)
        room = self._rng.integers(0, self._count - (but >= 0).long())
        return room + ((but >= 0) & (room >= but))

    def any_side(self, room: Tensor) -> Tensor:
        """One of those that have a room beyond them."""
        return self._pick(self._sides()[room] >= 0)

    def any_wall(self) -> tuple[Tensor, Tensor]:
        """A room and such a side, each pair as likely as another."""
        pair = self._pick((self._sides() >= 0).view(1, -1).expand(self._rng.rows, -1))
        return pair // 4, pair % 4

    def door(
        self,
        room: Number,
        side: Number,
        colour: Number,
        locked: Tensor | bool = False,
        where: Tensor | None = None,
    ) -> Tensor:
        """Put a door in a wall, in the rows where `where` holds, and return its cell."""
        board = self.board
        wall, locked = (
            self._sides()[board.each(room), board.each(side)],
            board.each(locked, torch.bool),
        )
        colour = board.each(colour)
        door = torch.where(locked, cell(LOCKED_DOOR, colour), cell(CLOSED_DOOR, colour))
        self._put_door(door, wall, torch.where(locked, board.each(room), -1), where)
        return door

    def start_in(self, room: Number) -> None:
        self.place_agent_in((room % self._cols, room // self._cols))
        self._room, self._waiting = room, self.agent

    def items(self, count: int, unique: bool = False) -> Tensor:
        """Keys, balls and boxes `[N, count]` of any colour. If `unique`, no two are alike, and none
        is like one that was added before.
        """
        sorts = torch.arange(SORTS, device=self._rng.device)
        every = item(KEY + sorts % len(ITEMS), sorts // len(ITEMS))
        if not unique:
            return every[self._rng.integers(0, SORTS, count)]
        unused = self.board.each(True, torch.bool)[:, None].expand(-1, SORTS)
        for things in self._added:
            unused = unused & (things[:, :, None] != every).all(1)
        return every[self._rng.pick_many(unused, count)]

    def add(self, thing: Number, room: Number, where: Tensor | None = None) -> Tensor:
        """`scatter` for one thing. Returns its position."""
        things = self.board.each(thing)[:, None]
        return self.scatter(things, room, None if where is None else where[:, None])[:, 0]

    def scatter(
        self, things: Tensor, room: Number | None = None, where: Tensor | None = None
    ) -> Tensor:
        """Put `things` `[N, k]` on empty cells, and return their positions.

        `room` is `[N]`, or `[N, k]` with one for each, or None for any. No thing lands next to the
        agent, which waits in the middle of the board until it is placed. `where` is `[N, k]`.
        """
        board, count = self.board, things.shape[1]
        if room is None:
            room = self._rng.integers(0, self._count, count) if self._count > 1 else 0
        room = board.each(room)
        several = room.dim() == 2
        spots = (
            self._floors().expand(things.shape[0], -1, -1)
            if several
            else self._floors()[room, None]
        )
        rows, cols = (
            (of(spots.short()) - of(self._waiting).short()[:, None, None]).abs()
            for of in (board.row_of, board.col_of)
        )
        free = (board[spots] == EMPTY) & (rows + cols >= 2)

        # Each room's free cells in a random order, which its things take in turn.
        area = spots.shape[2]
        noise = self._rng.integers(1, _SCORES, spots.shape[1] * area).view(spots.shape)
        scores, order = highest(noise.int() * free, min(count, area))
        index = torch.arange(count, device=things.device)
        turn, start = index.expand_as(things), torch.zeros_like(index)
        if several:
            earlier = (room[:, :, None] == room[:, None]) & (index[:, None] > index)
            turn, start = earlier.sum(2), room * order.shape[2]
        chosen = start + turn.clamp(max=order.shape[2] - 1)
        fits = (turn < area) & (scores.flatten(1).gather(1, chosen) > 0)
        positions = spots.gather(2, order).flatten(1).gather(1, chosen)
        self.require((fits if where is None else fits | ~where).all(1))
        board.put(things, positions, where)
        self._added.append(things)
        return positions

    def one_of(self, things: Tensor) -> Tensor:
        """Any one `[N]` of `things` `[N, k]`."""
        return self.some_of(things, 1)[0]

    def some_of(self, things: Tensor, count: int) -> list[Tensor]:
        indices = self._rng.distinct(count, things.shape[1])
        return [things.gather(1, index[:, None])[:, 0] for index in indices]

    def require_reachable(self, reachable: bool = True) -> None:
        """Whether the agent can walk up to every object without moving any, if doors all open."""
        nouns = nouns_of(self.board.cells)
        floor, wanted = (nouns == EMPTY) | (nouns == DOOR), (nouns != EMPTY) & (nouns != WALL)
        things = sum(added.shape[1] for added in self._added)
        rounds = 3 + min(self._count, 2 * (self._rows + self._cols)) + things // 8
        complete, sure = reach.all_reached(self.board, self.agent, floor, wanted, rounds)
        self.require(sure & (complete == reachable))

    def region(self, room: Number) -> Tensor:
        """A room with its walls."""
        top, left = room // self._cols * self._pitch, room % self._cols * self._pitch
        return self.board.rect(top, left, top + self._pitch, left + self._pitch)

    def bearings(self) -> Tensor:
        return bearings(self.board, self.agent, self.direction, self.region(self._room))

    def locked_colours(self) -> Tensor:
        """`[N, walls]`: the colour of each locked door, and -1 for every other wall."""
        doors = self.board[self._doorways]
        return torch.where(kind_of(doors) == LOCKED_DOOR, colour_of(doors).long(), -1)

    def _floors(self) -> Tensor:
        """The positions `[rooms, area]` within each room's walls."""
        pitch, inner = self._pitch, range(1, self._pitch)
        cells = itertools.product(range(self._rows), range(self._cols), inner, inner)
        offsets = self.board.offsets(*((r * pitch + y, c * pitch + x) for r, c, y, x in cells))
        return offsets.view(self._count, -1)

    def _sides(self) -> Tensor:
        """`[rooms, 4]`: the wall on each side, or -1 at the edge of the board."""
        sides = [-1] * (4 * self._count)
        for wall, (near, far) in enumerate(self._walls):
            side = int(near[1] != far[1])  # east or south
            sides[4 * int(self._number(near)) + side] = wall
            sides[4 * int(self._number(far)) + side + 2] = wall
        return constant(self._rng.device, tuple(sides)).view(-1, 4)
