"""The one step rule of every MiniGrid task. A task adds a generator, and sometimes a goal rule."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchgrid.board import Board, Number
from torchgrid.errors import InputError, check_int
from torchgrid.game import Game, Level, Outcome, Shape, Sight, State, Thing
from torchgrid.games.minigrid import cells, view
from torchgrid.games.minigrid.cells import (
    BALL,
    BOX,
    CLOSED_DOOR,
    EMPTY,
    FLOOR,
    GOAL,
    GREY_WALL,
    KEY,
    LAVA,
    LOCKED_DOOR,
    OPEN_DOOR,
    cell,
    colour_of,
    is_any,
    kind_of,
)
from torchgrid.rng import Rng
from torchgrid.window import pose_of, window

ACTIONS = ("turn left", "turn right", "forward", "pick up", "drop", "toggle", "done")
LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE, DONE = range(7)
MAX_VIEW = 61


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
            spots = self._rng.pick_many(self.board.cells == EMPTY, things.shape[1] + 1)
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


class Move(NamedTuple):
    """What a goal rule may ask about the step just taken, each `[N]`."""

    action: Tensor
    ahead: Tensor
    """The position that the agent faced."""
    faced: Tensor
    """The cell that was there."""
    held: Tensor
    """What the agent was carrying."""


@dataclass(frozen=True)
class MiniGridTask(Game):
    """The state has `direction` and `carrying`. Where boxes hold things it also has `contents`
    `[N, H*W]` and `carried_contents`, and where the mission varies, `mission` `[N, k]`.
    """

    default_view = "agent"
    headings = view.HEADINGS
    window_heading = 3
    reward_decay = 0.9
    per_cell = ("contents",)
    portable = cells.ITEMS
    optional = ("contents", "carried_contents")
    see_through_walls: ClassVar[bool] = False
    mission: ClassVar[str] = ""
    """The text, with a `{}` for each of `mission_words`."""
    mission_words: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """For each entry of the state's `mission`, the words that its values stand for."""

    @property
    def actions(self) -> tuple[str, ...]:
        return ACTIONS

    def time_limit(self, shape: Shape) -> int:
        return 4 * shape[0] * shape[1]

    def step(self, state: State, action: Tensor, rng: Rng) -> Outcome:
        """Walking onto a goal wins and onto lava loses, besides what the task's `goal` says."""
        move = self.act(state, action)
        forward, kind = move.action == FORWARD, kind_of(move.faced)
        won, lost = forward & (kind == GOAL), forward & (kind == LAVA)
        also_won, also_lost = self.goal(state, move)
        return Outcome.of(
            won if also_won is None else won | also_won,
            lost if also_lost is None else lost | also_lost,
        )

    def goal(self, state: State, move: Move) -> tuple[Tensor | None, Tensor | None]:
        """The task's own ways to win and to lose, judged on the state after `move`."""
        return None, None

    def act(self, state: State, action: Tensor) -> Move:
        ahead, held = front_of(state), state.carrying
        faced = state.board[ahead]
        kind, colour = kind_of(faced), colour_of(faced)

        walks = (action == FORWARD) & is_any(kind, EMPTY, FLOOR, OPEN_DOOR, GOAL, LAVA)
        takes = (action == PICKUP) & is_any(kind, KEY, BALL, BOX) & (held == EMPTY)
        drops = (action == DROP) & (kind == EMPTY)
        toggles = action == TOGGLE
        unlocks = (kind == LOCKED_DOOR) & (held == cell(KEY, colour))
        opens = toggles & ((kind == CLOSED_DOOR) | unlocks)
        closes = toggles & (kind == OPEN_DOOR)
        breaks = toggles & (kind == BOX)

        swaps = takes | drops
        left = torch.where(swaps, held, faced)
        left = torch.where(opens, cell(OPEN_DOOR, colour), left)
        left = torch.where(closes, cell(CLOSED_DOOR, colour), left)
        left = torch.where(breaks, _move_contents(state, ahead, swaps, breaks), left)

        state.board.put(left, ahead)
        state.carrying = torch.where(swaps, faced, held)
        state.agent = torch.where(walks, ahead, state.agent)
        state.direction = (state.direction + (action == RIGHT).long() - (action == LEFT).long()) & 3
        return Move(action, ahead, faced, held)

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
            seen = view.view(state, size[0], self.see_through_walls)
        return cells.one_hot(seen) if one_hot else cells.symbolic(seen)

    def observation_high(self, one_hot: bool) -> int:
        return 1 if one_hot else cells.AGENT

    def sight(self, state: State, size: Shape, position: Tensor) -> Sight:
        seen = view.view(state, size[0], self.see_through_walls).transpose(1, 2)
        pose = pose_of(state.board, position, state.direction)
        positions, inside = window(state.board, pose, *view.axes(size[0])[::-1])
        return Sight(seen, torch.where(inside, positions, -1), seen != cells.UNSEEN)

    def things(self) -> dict[int, tuple[Thing, ...]]:
        return cells.THINGS

    def names(self) -> dict[str, int]:
        return cells.NAMES

    def shown(self) -> dict[str, int]:
        if not self.mission_sizes():
            return {"direction": 4}
        return {"direction": 4, "mission": max(self.mission_sizes())}

    def mission_sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.mission_words))

    def mission_text(self, mission: list[int]) -> str:
        words = (words[i] for words, i in zip(self.mission_words, mission, strict=True))
        return self.mission.format(*words)

    def carried(self, row: dict[str, Any]) -> tuple[Thing, ...]:
        return cells.THINGS[row["carrying"]]

    def concealed(self, row: dict[str, Any]) -> dict[int, Thing]:
        contents = enumerate(row.get("contents", ()))
        return {at: cells.THINGS[inside][0] for at, inside in contents if inside != EMPTY}


def front_of(state: State) -> Tensor:
    return state.agent + state.board.offsets(*view.HEADINGS)[state.direction & 3]


def _move_contents(state: State, ahead: Tensor, swaps: Tensor, breaks: Tensor) -> Number:
    """Let what a box holds travel with it, and return what the faced cell held."""
    if not hasattr(state, "contents"):
        return EMPTY
    contents = state.board.beside(state.contents)
    inside = contents[ahead]
    contents.put(torch.where(breaks, EMPTY, state.carried_contents), ahead, where=swaps | breaks)
    state.carried_contents = torch.where(swaps, inside, state.carried_contents)
    return inside


def check_start(name: str, start: object, shape: Shape) -> None:
    """Refuse an (x, y) that is not inside the outer wall."""
    if start is None:
        return
    if not isinstance(start, tuple) or len(start) != 2:
        raise InputError(f"{name} must be a pair (x, y) or None, not {start!r}")
    check_int(f"the x of {name}", start[0], 1, shape[1] - 2)
    check_int(f"the y of {name}", start[1], 1, shape[0] - 2)


@dataclass(frozen=True)
class SquareTask(MiniGridTask):
    """A task on a board of `size` by `size` cells."""

    size: int = 8

    @property
    def shape(self) -> Shape:
        return self.size, self.size

    def room_with_goal(self, rng: Rng) -> Layout:
        level = Layout(rng, self.shape)
        level.put(cells.GREEN_GOAL, row=self.size - 2, col=self.size - 2)
        return level
