"""The contract that every game meets.

A game is a frozen dataclass of its parameters. It knows nothing of TorchRL, resets, time limits,
compiling or pixels. It never reads a tensor's value on the host and never loops over rows.
"""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchgrid.board import Board, Number
from torchgrid.rng import Rng

Fields = dict[str, Tensor]
"""Named tensors with the batch first."""

Shape = tuple[int, int]


class State(SimpleNamespace):
    """A batch of episodes: a `board`, the `agent`'s position, and any other tensors `[N, ...]`.

    A uint8 field holds cells. A step writes to the board through its methods, and assigns new
    tensors to the other fields.
    """

    board: Board
    agent: Tensor

    @classmethod
    def of(cls, fields: Fields, shape: Shape, live: Tensor | None = None) -> "State":
        return cls(**{**fields, "board": Board(fields["board"], shape, live)})

    def fields(self) -> Fields:
        named = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {**named, "board": self.board.cells}


class Level(State):
    """A state under construction, in a generator."""

    def __init__(self, rng: Rng, shape: Shape, empty: int) -> None:
        size = (rng.rows, shape[0] * shape[1])
        self.board = Board(torch.full(size, empty, dtype=torch.uint8, device=rng.device), shape)
        self._rng = rng
        self._empty = empty
        self._reserved: list[Tensor] = []
        self._valid = self.board.each(True, torch.bool)

    def require(self, condition: Tensor) -> None:
        """Have the engine draw the whole level again in the rows where `condition` fails."""
        self._valid = self._valid & condition

    def valid(self) -> Tensor:
        return self._valid

    def reserve(self, position: Tensor) -> Tensor:
        """Keep later objects off a cell that the board shows as empty, such as an agent's."""
        self._reserved.append(position)
        return position

    def free_cell(self, within: Tensor | None = None) -> Tensor:
        """A uniformly drawn empty cell. A level that has none is drawn again."""
        free = self.board.cells == self._empty
        if within is not None:
            free = free & within
        for position in self._reserved:
            free = free & ~self.board.only(position)
        position = self._rng.pick(free)
        self.require(position >= 0)
        return position

    def place(self, cell: Number, within: Tensor | None = None) -> Tensor:
        """Put `cell` on a uniformly drawn empty cell, and return where."""
        position = self.free_cell(within)
        self.board.put(cell, position)
        return position


class Outcome(NamedTuple):
    """What a step came to, each `[N]`."""

    reward: Tensor
    terminated: Tensor
    success: Tensor

    @classmethod
    def of(cls, won: Tensor, lost: Tensor | None = None, penalty: float = 0.0) -> "Outcome":
        """An ending that pays 1 where `won`, and costs `penalty` where `lost`."""
        if lost is None:
            return cls(won.float(), won, won)
        won = won & ~lost
        return cls(won.float() - penalty * lost.float(), won | lost, won)


class Thing(NamedTuple):
    """Something that lies on a cell, in the words that pictures and text levels share."""

    kind: str
    colour: str = ""


class Sight(NamedTuple):
    """What an agent's window holds, each `[N, rows, columns]`, the way up that it is pictured."""

    cells: Tensor
    positions: Tensor
    """Where on the board each entry lies, or -1."""
    seen: Tensor


@dataclass(frozen=True)
class Game(ABC):
    """The rules of one game, with its parameters as fields. Check them in `__post_init__`."""

    default_view: ClassVar[str]
    headings: ClassVar[tuple[tuple[int, int], ...]]
    """The (rows, columns) that each value of `direction` faces."""
    window_heading: ClassVar[int]
    """The direction that an agent faces in a picture of its own window."""
    random_steps: ClassVar[bool] = False
    """Whether `step` draws random numbers."""
    reward_decay: ClassVar[float] = 0.0
    """The share of the reward for success that is lost by the time limit."""
    positions: ClassVar[tuple[str, ...]] = ()
    """The state's fields, other than `agent`, that hold positions."""
    per_cell: ClassVar[tuple[str, ...]] = ()
    """The state's fields, other than `board`, that hold a byte for each cell."""
    optional: ClassVar[tuple[str, ...]] = ()
    """Fields of cells that a stored level may bring even if the generator makes none."""
    portable: ClassVar[tuple[str, ...]] = ()
    """The kinds of thing that a drawn level may put in the agent's hands."""
    barriers: ClassVar[tuple[str, ...]] = ("wall",)
    """The kinds of thing that must enclose the agent in a drawn level, if any must."""
    default_levels: ClassVar[Path | None] = None
    """A file of levels to play in place of generated ones."""
    endless: ClassVar[bool] = False
    """Whether lasting until the time limit is the way to succeed."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The (height, width) of generated boards."""

    @property
    @abstractmethod
    def actions(self) -> tuple[str, ...]:
        """The name of each action."""

    @abstractmethod
    def time_limit(self, shape: Shape) -> int:
        """The default `max_steps` on a board of this shape."""

    @abstractmethod
    def generate(self, rng: Rng) -> Level:
        """One new level for each row of `rng`."""

    def feasible(self, rng: Rng) -> Tensor | None:
        """For a generator that rejects most of its levels: which rows `[N]` it would accept with
        these draws, found without building their boards.
        """
        return None

    @abstractmethod
    def step(self, state: State, action: Tensor, rng: Rng) -> Outcome:
        """Apply the actions `[N]` to `state`."""

    @abstractmethod
    def window_size(self, view_size: object) -> Shape:
        """The (rows, columns) of the agent's window for a user's `view_size`."""

    @abstractmethod
    def observe(self, state: State, size: Shape | None, one_hot: bool) -> Tensor:
        """The uint8 observation of a window of `size`, or of the whole board."""

    @abstractmethod
    def observation_high(self, one_hot: bool) -> int:
        """The largest value in an observation."""

    @abstractmethod
    def sight(self, state: State, size: Shape, position: Tensor) -> Sight:
        """The window of the agent at `position`."""

    @abstractmethod
    def things(self) -> dict[int, tuple[Thing, ...]]:
        """For every byte that a cell can hold, what lies there, lowest first."""

    @abstractmethod
    def names(self) -> dict[str, int]:
        """The cell that each name in a legend stands for. A cell's first name is its usual one."""

    def shown(self) -> dict[str, int]:
        """The state's fields that are observed too, each with its number of values."""
        return {}

    def limits(self, shape: Shape) -> dict[str, int]:
        """The number of values of each field that a restored state must stay within."""
        return dict.fromkeys(("agent", *self.positions), shape[0] * shape[1]) | self.shown()

    def implied(self, drawn: Fields, shape: Shape) -> Fields:
        """The fields that follow from a drawn level's `board` and `agent`. Others start at 0."""
        return {}

    def faults(self, drawn: Fields, shape: Shape) -> dict[str, Tensor]:
        """Each reason to refuse a drawn level, with the levels `[N]` that it applies to."""
        return {}

    def agents(self, state: State) -> Tensor:
        """The positions `[N, agents]` of all who can be controlled."""
        return state.agent[:, None]

    def acting(self, state: State) -> Tensor:
        """The position `[N]` of the agent whose turn it is."""
        return state.agent

    def mission_sizes(self) -> tuple[int, ...]:
        """The number of values of each entry of `mission`."""
        return ()

    def mission_text(self, mission: list[int]) -> str:
        """One row's mission in words."""
        return ""

    def missions_by_text(self) -> dict[str, list[int]]:
        """The inverse of `mission_text`."""
        every = map(list, itertools.product(*map(range, self.mission_sizes())))
        return {self.mission_text(mission): mission for mission in every}

    def goal_text(self, row: dict[str, Any]) -> str:
        """What a caption says that the agent must do, given one row's fields."""
        return self.mission_text(row.get("mission", []))

    def carried(self, row: dict[str, Any]) -> tuple[Thing, ...]:
        """What the agent holds, given one row's fields as plain numbers and lists."""
        return ()

    def concealed(self, row: dict[str, Any]) -> dict[int, Thing]:
        """By position, what the state holds that the board does not show."""
        return {}


def blank_state(game: Game, count: int, shape: Shape, optional: bool = False) -> Fields:
    """`count` states with each of the game's fields at rest: cells empty and numbers 0."""
    sample = game.generate(Rng(torch.arange(1))).fields()
    if optional:
        sample |= dict.fromkeys(game.optional, sample["board"][:, 0])
    state, empty = {}, game.names()["empty"]
    for name, value in sample.items():
        size = (shape[0] * shape[1],) if name in ("board", *game.per_cell) else value.shape[1:]
        state[name] = value.new_full((count, *size), empty if value.dtype == torch.uint8 else 0)
    return state
