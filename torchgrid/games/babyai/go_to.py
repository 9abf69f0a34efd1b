from dataclasses import dataclass

import torch
from torch import Tensor

from torchgrid.game import Rng
from torchgrid.games.babyai.language import (
    GO_TO,
    Clause,
)
from torchgrid.games.babyai.recipes import (
    doors_all_round,
    furnished_maze,
    furnished_room,
    locked_maze,
)
from torchgrid.games.babyai.rooms import Rooms, described
from torchgrid.games.babyai.task import (
    BabyTask,
    MiddleRoom,
    OneRoom,
    fixed,
)
from torchgrid.games.minigrid.cells import (
    BALL,
    BLUE,
    CLOSED_DOOR,
    GREY,
    OPEN_DOOR,
    RED,
    cell,
    colour_of,
    item,
    kind_of,
)


@dataclass(frozen=True)
class GoToRedBall(OneRoom):
    """Go to a red ball, among other objects."""

    num_dists: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_objects("num_dists", 0)

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        ball = level.board.each(cell(BALL, RED))
        furnished_room(level, torch.cat([ball[:, None], self.distractors(level)], 1))
        return Clause(GO_TO, described(ball))

    def distractors(self, level: Rooms) -> Tensor:
        return level.items(self.num_dists)


@dataclass(frozen=True)
class GoToRedBallGrey(GoToRedBall):
    """Go to the red ball, among grey objects."""

    def distractors(self, level: Rooms) -> Tensor:
        return item(kind_of(level.items(self.num_dists)), GREY)


@dataclass(frozen=True)
class GoToRedBlueBall(GoToRedBall):
    """Go to the one ball that is red or blue."""

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        others, ball = level.items(self.num_dists), cell(BALL, rng.choice((RED, BLUE)))
        level.require(((others != cell(BALL, RED)) & (others != cell(BALL, BLUE))).all(1))
        furnished_room(level, torch.cat([others, ball[:, None]], 1))
        return Clause(GO_TO, described(ball))


@dataclass(frozen=True)
class GoToObj(OneRoom):
    """Go to the only object in the room."""

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        level.start_in(0)
        level.scatter(things := level.items(1))
        return Clause(GO_TO, described(things[:, 0]))


@dataclass(frozen=True)
class GoToLocal(OneRoom):
    """Go to one of the objects in the room."""

    num_dists: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_objects("num_dists", 1)

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        things = furnished_room(level, level.items(self.num_dists))
        return Clause(GO_TO, described(level.one_of(things)))


@dataclass(frozen=True)
class GoTo(BabyTask):
    """Go to an object, which may be in another room."""

    num_dists: int = 18
    doors_open: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_objects("num_dists", 1, self.num_rows * self.num_cols)

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        things, board = furnished_maze(level, self.num_dists), level.board
        if self.doors_open:
            opened = cell(OPEN_DOOR, colour_of(board.cells))
            board.cells = torch.where(kind_of(board.cells) == CLOSED_DOOR, opened, board.cells)
        return Clause(GO_TO, described(level.one_of(things)))


@dataclass(frozen=True)
class GoToImpUnlock(BabyTask):
    """Go to an object, of which one is in a locked room. Nothing says to unlock it."""

    fewest_rooms = 2, 2

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        room, _ = locked_maze(level, rng, self.num_rows * self.num_cols, each=2)
        level.scatter(things := level.items(1), room)
        return Clause(GO_TO, described(things[:, 0]))


@dataclass(frozen=True)
class GoToDoor(MiddleRoom):
    """Go to a door of the room."""

    room_size: int = fixed(7)

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        doors = doors_all_round(level, rng, may_lock=True)
        level.start_in(level.middle)
        return Clause(GO_TO, described(level.one_of(doors)))


@dataclass(frozen=True)
class GoToObjDoor(MiddleRoom):
    """Go to an object or a door of the room."""

    room_size: int = fixed(8)

    def furnish(self, level: Rooms, rng: Rng) -> Clause:
        level.start_in(level.middle)
        level.scatter(things := level.items(8), level.middle)
        doors = doors_all_round(level, rng, may_lock=True)
        level.require_reachable()
        return Clause(GO_TO, described(level.one_of(torch.cat([things, doors], 1))))
