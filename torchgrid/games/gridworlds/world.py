"""What the GridWorlds.jl games share: layers, the two kinds of controls, and observations."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import Tensor

from torchgrid.board import MAX_SIDE, Board
from torchgrid.errors import InputError, check_int
from torchgrid.game import Game, Level, Shape, Sight, State, Thing
from torchgrid.rng import Rng
from torchgrid.tables import constant, lookup, settled
from torchgrid.window import Axis, pose_of, window

HEADINGS = ((0, 1), (-1, 0), (0, -1), (1, 0))
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
PICK_UP, DROP = 4, 5
MAX_WINDOW = 63

_LOOKS = {
    "WALL": Thing("wall"),
    "GOAL": Thing("goal", "green"),
    "TARGET": Thing("target", "green"),
    "TARGET1": Thing("target", "blue"),
    "TARGET2": Thing("target", "orange"),
    "DOOR": Thing("locked door", "yellow"),
    "KEY": Thing("key", "yellow"),
    "GEM": Thing("gem", "teal"),
    "OBSTACLE": Thing("obstacle", "purple"),
    "BOX": Thing("crate", "brown"),
    "BODY": Thing("body", "red"),
    "FOOD": Thing("food", "orange"),
}


class Layer(int):
    """One bit of a cell, with its name."""

    name: str

    def __new__(cls, bit: int, name: str) -> Self:
        layer = super().__new__(cls, bit)
        layer.name = name
        return layer

    @property
    def thing(self) -> Thing:
        return _LOOKS.get(self.name, Thing(self.name.lower()))


def layers(*names: str) -> tuple[Layer, ...]:
    """A bit for each layer but the agent's, in the order of the observation. WALL comes first."""
    if len(names) > 8 or "WALL" in names[1:]:
        raise InputError("a game has at most 8 layers, and WALL must be the first if it is one")
    return tuple(Layer(1 << index, name) for index, name in enumerate(names))


(WALL,) = layers("WALL")


@dataclass(frozen=True)
class GridWorld(Game):
    """A game of boolean layers. Directed, its agent faces a way and moves relative to it."""

    directed: bool = field(default=False, kw_only=True, metadata={"fixed": True})

    default_view = "full"
    headings = HEADINGS
    window_heading = 3
    layers: ClassVar[tuple[Layer, ...]]
    more_actions: ClassVar[tuple[str, ...]] = ()

    @property
    def actions(self) -> tuple[str, ...]:
        if self.directed:
            return ("forward", "backward", "turn left", "turn right", *self.more_actions)
        return ("up", "down", "left", "right", *self.more_actions)

    def time_limit(self, shape: Shape) -> int:
        return 4 * shape[0] * shape[1]

    def blank_level(self, rng: Rng) -> Level:
        level = Level(rng, self.shape, empty=0)
        if self.directed:
            level.direction = rng.integers(0, 4)
        return level

    def steer(self, state: State, action: Tensor) -> Tensor:
        """Make any turn, and return the offset of the move that `action` asks for, or 0."""
        stay = [(0, 0)] * len(self.more_actions)
        if not self.directed:
            return state.board.offsets(*MOVES, *stay)[action]
        facing = state.direction & 3
        state.direction = (facing + lookup([0, 0, 1, -1] + [0] * len(stay), action)) & 3
        ahead = state.board.offsets(*HEADINGS)[facing]
        return ahead * lookup([1, -1, 0, 0] + [0] * len(stay), action)

    def walk(self, state: State, action: Tensor, solid: Tensor | int = WALL) -> None:
        """Turn, or move unless the next cell has any layer of `solid`."""
        target = state.agent + self.steer(state, action)
        state.agent = torch.where((state.board[target] & solid) != 0, state.agent, target)

    def window_size(self, view_size: object) -> Shape:
        sides = view_size if isinstance(view_size, tuple) else (view_size, view_size)
        if len(sides) != 2:
            raise InputError(f"view_size must be a number or (rows, columns), not {view_size!r}")
        rows, columns = (check_int("view_size", side, 1, MAX_WINDOW) for side in sides)
        if self.directed and columns % 2 == 0:
            raise InputError(
                f"view_size must be odd in width, to have the agent in the middle, not {columns}"
            )
        return rows, columns

    def observe(self, state: State, size: Shape | None, one_hot: bool) -> Tensor:
        """`[N, layers, rows, columns]`. The layers are zeros and ones in either encoding."""
        board, agents = state.board, self.agents(state)
        count, device = agents.shape[1], agents.device
        bits = constant(device, (0,) * count + self.layers, torch.uint8)[:, None]
        if size is None:
            planes = ((board.cells[:, None] & bits) != 0).to(torch.uint8)
            rows = torch.arange(agents.shape[0], device=device)[:, None]
            own = agents.clamp(0, board.height * board.width - 1)
            planes[rows, torch.arange(count, device=device), own] = planes.new_ones(())
            return planes.unflatten(2, (board.height, board.width))
        sight = self.sight(state, size, self.acting(state))
        planes = ((settled(sight.cells).flatten(1)[:, None] & bits) != 0).to(torch.uint8)
        if count == 1:
            row, col = self._own_place(size)
            planes[:, 0, row * size[1] + col] = 1
        else:
            planes[:, :count] = sight.positions.flatten(1)[:, None] == agents[:, :, None]
        return planes.unflatten(2, size)

    def _own_place(self, size: Shape) -> Shape:
        """The agent's row and column in its window."""
        return 0 if self.directed else size[0] // 2, size[1] // 2

    def observation_high(self, one_hot: bool) -> int:
        return 1

    def sight(self, state: State, size: Shape, position: Tensor) -> Sight:
        (rows, columns), (row, col) = size, self._own_place(size)
        if self.directed:
            pose = pose_of(state.board, position, state.direction)
            first = Axis(HEADINGS, rows, row)
            second = Axis((*HEADINGS[1:], HEADINGS[0]), columns, col)
        else:
            pose = pose_of(state.board, position, 0)
            first = Axis(((1, 0),) * 4, rows, row)
            second = Axis(((0, 1),) * 4, columns, col)
        positions, inside = window(state.board, pose, first, second)
        return Sight(state.board[positions] * inside, torch.where(inside, positions, -1), inside)

    def things(self) -> dict[int, tuple[Thing, ...]]:
        flat_first = sorted(
            self.layers, key=lambda layer: layer.thing.kind not in ("goal", "target")
        )
        return {
            cell: tuple(layer.thing for layer in flat_first if cell & layer)
            for cell in range(2 ** len(self.layers))
        }

    def names(self) -> dict[str, int]:
        names = {
            " and ".join(layer.name.lower() for layer in self.layers if cell & layer)
            or "empty": cell
            for cell in range(2 ** len(self.layers))
        }
        # So that the symbols D and O mean the nearest thing in either family.
        also = {"locked door": "door", "ball": "obstacle"}
        return names | {alias: names[name] for alias, name in also.items() if name in names}

    def shown(self) -> dict[str, int]:
        return {"direction": 4} if self.directed else {}


@dataclass(frozen=True)
class Room(GridWorld):
    """A game inside one outer wall. `height` and `width` count the wall."""

    height: int = 8
    width: int = 8

    @property
    def shape(self) -> Shape:
        return self.height, self.width

    @property
    def interior(self) -> int:
        return (self.height - 2) * (self.width - 2)

    def check_room(self, objects: int, smallest: int = 3) -> None:
        """Refuse a room that can't hold `objects`, agents included, on different cells."""
        check_int("height", self.height, smallest, MAX_SIDE)
        check_int("width", self.width, smallest, MAX_SIDE)
        if objects > self.interior:
            raise InputError(
                f"a room of height {self.height} and width {self.width} has space for "
                f"{self.interior} objects inside its wall, and this game needs {objects}"
            )

    def walled_room(self, rng: Rng) -> Level:
        level = self.blank_level(rng)
        level.board.fill(WALL, level.board.outline(0, 0, self.height - 1, self.width - 1))
        return level

    def scatter(self, rng: Rng, board: Board, count: int) -> Tensor:
        """`count` different positions `[N, count]`, drawn from the room's interior."""
        if count <= 12:  # pairwise work on a few numbers beats a pass over the board
            drawn = torch.stack(rng.distinct(count, self.interior), 1)
        else:
            drawn = rng.pick_many(board.cells.new_ones((1, self.interior), dtype=torch.bool), count)
        rows = torch.div(drawn, self.width - 2, rounding_mode="trunc")
        return drawn + 2 * rows + self.width + 1

    def room_with(self, rng: Rng, *objects: int) -> Level:
        """A walled room with the agent and one of each object on different cells."""
        level = self.walled_room(rng)
        spots = self.scatter(rng, level.board, 1 + len(objects))
        level.agent = spots[:, 0]
        for index, layer in enumerate(objects, 1):
            level.board.put(layer, spots[:, index])
        return level
