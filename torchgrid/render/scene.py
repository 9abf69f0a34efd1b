"""The `Scene`: one environment's state, copied to the host as plain values that are ready to draw.

Every view is drawn from a scene. These terms are used throughout the renderer:

- A position is a cell's index in the flattened board, `row * width + column`.
- A cell's value is the byte that the board holds there. The game says which things it stands for.
- A thing is an object on a cell, such as a red key.
- A level is the layout that an episode starts from, and a mission is the agent's goal.
- A heading is a direction, as the (rows, columns) of one step.
- The engine's fields are the values that every game's state has, such as `step_count`.
- A trace is the line that shows where an agent has walked.
- A ghost is the agent of a recorded episode, drawn in pale green beside the live one.
- An overlay is everything that is drawn on a cell besides the things that its value stands for.
"""

import collections
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchgrid.engine import trials
from torchgrid.engine.simulator import Simulator
from torchgrid.engine.state import SUCCESS, TERMINATED, TRUNCATED
from torchgrid.errors import InputError
from torchgrid.game import Game, MultiAgentGame, Shape, Thing
from torchgrid.game.overrides import parts_of
from torchgrid.game.parts import AgentLook
from torchgrid.game.schema import schema_of
from torchgrid.observe import sprites
from torchgrid.observe.sprites import Heading
from torchgrid.validation import check_int

CLOCKWISE_HEADINGS: tuple[Heading, ...] = ((0, 1), (1, 0), (0, -1), (-1, 0))
GHOST_COLOUR = "pastel green"
UNSEEN_CELL = 256
"""The value for a cell that the agent does not see. Real cells are bytes, so they are lower."""

_OUTCOME_WORDS = {SUCCESS: "WON", TERMINATED: "LOST", TRUNCATED: "TIME UP"}
"""The caption's word for each bit of the field `ending`, which says how an episode ended. A win
also sets `TERMINATED`, so `SUCCESS` is tested first."""
_CAPTION_GAP = "    "
_RECENT_TRACE_CELLS = 5


def rotate_heading(heading: Heading, quarter_turns: int) -> Heading:
    """Turn a heading clockwise."""
    return CLOCKWISE_HEADINGS[(CLOCKWISE_HEADINGS.index(heading) + quarter_turns) % 4]


def quarter_turns_between(start: Heading, end: Heading) -> int:
    """Return how many clockwise quarter turns lead from `start` to `end`. It may be negative."""
    return CLOCKWISE_HEADINGS.index(end) - CLOCKWISE_HEADINGS.index(start)


class Agent(NamedTuple):
    """An agent or a ghost on the board. Its heading is None in a game without directions."""

    position: int
    heading: Heading | None
    colour: str
    look: AgentLook = AgentLook()

    def sprite(self) -> "AgentSprite":
        """Return how it looks, without its position."""
        return AgentSprite(self.colour, self.heading, self.look)


class AgentSprite(NamedTuple):
    """How an agent looks, wherever it stands."""

    colour: str
    heading: Heading | None
    look: AgentLook

    def rotated(self, quarter_turns: int) -> "AgentSprite":
        """Return the sprite turned clockwise."""
        if self.heading is None:
            return self
        return self._replace(heading=rotate_heading(self.heading, quarter_turns))


class TraceSegment(NamedTuple):
    """The part of a trace on one cell: a line from the middle towards each heading in `sides`."""

    colour: str
    sides: frozenset[Heading]


class Overlay(NamedTuple):
    """What is drawn on a cell besides its own things. It is hashable, as tiles are cached by it.

    Attributes:
        segments: The traces that pass through the cell.
        agents: The ghosts and agents on it, lowest first.
        badge: A thing to show small in the corner: what the agent carries, or what a box hides.
        things: What the game's `Looks.placed_things` puts on the cell, lowest first.
    """

    segments: tuple[TraceSegment, ...] = ()
    agents: tuple[AgentSprite, ...] = ()
    badge: Thing | None = None
    things: tuple[Thing, ...] = ()


NO_OVERLAY = Overlay()


@dataclass
class Trace:
    """Where one agent has been. It holds each cell once, so it does not grow with time.

    Attributes:
        sides: By position, the sides through which the agent has entered or left that cell.
        last_position: Where the agent was last seen.
    """

    sides: dict[int, frozenset[Heading]] = field(default_factory=dict)
    last_position: int | None = None

    def visit(self, position: int, board_width: int) -> None:
        """Add a position, and join it to the last one if the two are neighbours."""
        self.sides.setdefault(position, frozenset())
        if self.last_position is not None:
            for down, across in CLOCKWISE_HEADINGS:
                if self.last_position + down * board_width + across == position:
                    self.sides[self.last_position] |= {(down, across)}
                    self.sides[position] |= {(-down, -across)}
        self.last_position = position


class RecentTrace(Trace):
    """An agent's last few moves. The whole traces of several agents would soon cover the board."""

    def __init__(self) -> None:
        super().__init__()
        self._positions: collections.deque[int] = collections.deque(maxlen=_RECENT_TRACE_CELLS)

    def visit(self, position: int, board_width: int) -> None:
        if position == self.last_position:
            return
        self._positions.append(position)
        self.sides = {}
        self.last_position = None
        for recent_position in self._positions:
            super().visit(recent_position, board_width)


class Scene:
    """One environment of a batch, ready to draw. Draw it before the environment steps again.

    Args:
        sim: The simulator of the batch.
        env_index: Which environment of the batch.
        agent_id: Which agent to follow, in a game with several. None is the one whose turn it is,
            or agent 0 if they all act at the same time.

    Attributes:
        parts: The game's helper objects, which say how it looks and what its missions mean.
        observer: The settings of the agent's observation, such as whether it is of the whole board.
        cells: `[height, width]`, the value of each cell.
        things: By a cell's value, what lies on it, lowest first.
        fields: The game's state as plain numbers and lists. Only a multi-agent game's includes
            `board`.
        engine_field: A function that reads one of the engine's fields, such as `step_count`.
        is_multi_agent: Whether the game's agents all act at the same time.
        agents: All the agents.
        placed_things: By position, the things that the state holds apart from the board.
        focus: The agent that the scene follows.
        focus_index: Its index in `agents`.
        ghosts: The ghosts. They, `traces` and `focus_trace` start empty, for the caller to fill.
        traces: The (colour, trace) of each trace to draw.
        focus_trace: The trace of `focus`.
    """

    def __init__(self, sim: Simulator, env_index: int, agent_id: int | None = None) -> None:
        # A batch can mix several tasks, each with a simulator of its own.
        task_sim, index_in_task = sim.locate(env_index)
        self.game = task_sim.game
        self.shape = task_sim.shape
        self.observer = task_sim.setup.observer
        self.parts = parts_of(self.game)
        self.things = things_by_cell_value(self.game)

        self._env = task_sim.env_view(index_in_task)
        self.fields = self._env.values()
        self.engine_field = self._env.engine_field
        self.cells = self._env.board.cpu().numpy().astype(np.int64).reshape(self.shape)
        if task_sim.setup.rules.padded:
            # A level that is smaller than the batch's boards is padded with walls. Don't draw them.
            empty = schema_of(self.game).empty
            self.cells[self.engine_field("level_height") :] = empty
            self.cells[:, self.engine_field("level_width") :] = empty

        self.is_multi_agent = isinstance(self.game, MultiAgentGame)
        if self.is_multi_agent:
            self.fields["board"] = self.cells.ravel().tolist()
        positions = self.fields["agent"]
        if not isinstance(positions, list):
            positions = [positions]
        self.agents = [
            Agent(
                position,
                self._heading_of(index),
                sprites.agent_colour_in_frames(index),
                _check_agent_look(self.parts.looks.agent_look(self.fields, index)),
            )
            for index, position in enumerate(positions)
        ]
        self.placed_things = self.parts.looks.placed_things(self.fields)
        _check_placed_things(self.placed_things, self.cells.size)
        if agent_id is None:
            agent_id = self.fields.get("current_agent", 0)
        self.focus_index = check_int("agent_id", agent_id, 0, len(self.agents) - 1)
        self.focus = self.agents[self.focus_index]

        self.ghosts: list[Agent] = []
        self.traces: list[tuple[str, Trace]] = []
        self.focus_trace = Trace()

    def _heading_of(self, agent_index: int) -> Heading | None:
        """Return the way that an agent faces, or None if the game has no directions."""
        direction = self.fields.get("direction")
        headings = self.parts.vision.headings
        if direction is None or not headings:
            return None
        if isinstance(direction, list):
            return headings[direction[agent_index]]
        return headings[direction]

    def new_trace(self) -> Trace:
        """Return an empty trace, of the kind that suits the game."""
        return RecentTrace() if self.is_multi_agent else Trace()

    def things_at(self, position: int) -> tuple[Thing, ...]:
        """Return all the things on a cell, lowest first."""
        return self.things[self.cells.item(position)] + self.placed_things.get(position, ())

    def window(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell values and the positions `[rows, columns]` in the view of `focus`.

        Where that agent sees nothing, the value is `UNSEEN_CELL` and the position is -1.
        """
        cells, positions = (part.cpu().numpy()[0] for part in self._env.sight(self.focus_index))
        return np.where(cells < 0, UNSEEN_CELL, cells), positions

    def visible_positions(self) -> np.ndarray:
        """Return the positions that `focus` sees."""
        _, window_positions = self._env.sight(self.focus_index)
        positions = window_positions.cpu().numpy()
        return positions[positions >= 0]

    def overlays(self) -> dict[int, Overlay]:
        """Return the overlay of each position that has one."""
        overlays: dict[int, Overlay] = {}
        for colour, trace in self.traces:
            for position, sides in trace.sides.items():
                segments = overlays.get(position, NO_OVERLAY).segments
                overlays[position] = Overlay((*segments, TraceSegment(colour, sides)))
        for agent in self.ghosts + self.agents:
            overlay = overlays.get(agent.position, NO_OVERLAY)
            overlays[agent.position] = Overlay(overlay.segments, (*overlay.agents, agent.sprite()))
        for position, things in self.placed_things.items():
            overlays[position] = overlays.get(position, NO_OVERLAY)._replace(things=things)
        badges = self.parts.looks.concealed(self.fields)
        for thing in self.parts.looks.carried(self.fields):
            badges[self.focus.position] = thing
        for position, thing in badges.items():
            overlays[position] = overlays.get(position, NO_OVERLAY)._replace(badge=thing)
        return overlays

    def bounds(self) -> tuple[slice, slice]:
        """Return the rows and columns that the level occupies, without any padding around it."""
        height = self.engine_field("level_height")
        width = self.engine_field("level_width")
        cells = self.cells[:height, :width]
        return _occupied_bounds(self.game, cells.shape, cells.tobytes())

    def caption(self) -> list[str]:
        """Return a line with the step, the return and what is carried, and one with the mission."""
        status = [
            f"step {self.engine_field('step_count')}",
            f"return {self.engine_field('episode_reward'):.3g}",
        ]
        if trials.INDEX in self.fields:  # a meta-RL episode, with several attempts at one level
            status.append(f"trial {self.fields[trials.INDEX] + 1}")
        for thing in self.parts.looks.carried(self.fields):
            status.append(f"carrying {thing.colour} {thing.kind}")
        return [_CAPTION_GAP.join(status), self.parts.missions.goal_text(self.fields)]

    def agent_captions(self, last_actions: list[int] | None) -> list[str]:
        """Return a text for each agent of a multi-agent game: its index, return and last action."""
        captions = []
        for index, agent_return in enumerate(self.fields["agent_returns"]):
            caption = f"{index}: return {agent_return:.3g}"
            if last_actions is not None:
                caption += f", {self.game.actions[last_actions[index]]}"
            captions.append(caption)
        return captions

    def events_caption(self, last_action: int | None) -> str:
        """Return a line with the action that led to this state, and any outcome of the episode."""
        events = []
        if last_action is not None:
            events.append(f"last action: {self.game.actions[last_action]}")
        ending = self.engine_field("ending")
        for bit, word in _OUTCOME_WORDS.items():
            if ending & bit:
                events.append(word)
                break
        return _CAPTION_GAP.join(events)


def _check_agent_look(look: object) -> AgentLook:
    """Check and return the result of a game's `agent_look`."""
    if not isinstance(look, AgentLook):
        raise InputError(f"agent_look must return an AgentLook, not {look!r:.80}")
    if not isinstance(look.label, str):
        raise InputError(f"an AgentLook's label must be text, not {look.label!r}: use str()")
    if look.held is not None and not isinstance(look.held, Thing):
        raise InputError(f"an AgentLook's held must be a Thing or None, not {look.held!r:.80}")
    _require_hashable(look, "agent_look")
    return look


def _check_placed_things(placed_things: dict[int, tuple[Thing, ...]], cell_count: int) -> None:
    """Check the result of a game's `placed_things`."""
    for position, things in placed_things.items():
        check_int("each position in placed_things", position, 0, cell_count - 1)
        if not isinstance(things, tuple) or not all(isinstance(thing, Thing) for thing in things):
            raise InputError(
                f"placed_things must give a tuple of Things for each position, not {things!r:.80}"
            )
        _require_hashable(things, "placed_things")


def _require_hashable(value: object, method_name: str) -> None:
    try:
        hash(value)
    except TypeError:
        raise InputError(
            f"the shapes that {method_name} returns must be tuples and not lists, since pictures "
            "are cached by them"
        ) from None


@functools.lru_cache(maxsize=256)
def things_by_cell_value(game: Game) -> dict[int, tuple[Thing, ...]]:
    """Return what lies on a cell of each value, lowest first."""
    return parts_of(game).looks.things()


@functools.lru_cache(maxsize=64)
def _occupied_bounds(game: Game, shape: Shape, cell_bytes: bytes) -> tuple[slice, slice]:
    """Crop the empty cells around a walled level. The board comes as bytes, to be a cache key."""
    cells = np.frombuffer(cell_bytes, np.int64).reshape(shape)
    things = things_by_cell_value(game)
    values = set(cells.ravel().tolist())
    has_walls = any(thing.kind == "wall" for value in values for thing in things[value])
    if not has_walls:
        return slice(0, shape[0]), slice(0, shape[1])
    is_occupied = np.isin(cells, [value for value in values if things[value]])
    rows = np.flatnonzero(is_occupied.any(1))
    columns = np.flatnonzero(is_occupied.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
