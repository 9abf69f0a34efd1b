from dataclasses import dataclass

import torch
from torch import Tensor

from torchgrid.game import Count, Declared, Fields, Level, Outcome, Position, Rng, Shape, State
from torchgrid.games.gridworlds.world import MOVES, Room, layers

LAYERS = WALL, BODY, FOOD = layers("WALL", "BODY", "FOOD")


@dataclass(frozen=True)
class Snake(Room):
    """Eat to grow. Food pays 1, and filling the room pays its area more and ends the episode.
    Running into a wall or the body costs the area and ends it too.

    `trail` holds the move that the head made from each cell of the body, for the `tail` to follow.
    """

    layers = LAYERS
    random_steps = True

    def __post_init__(self) -> None:
        self.check_room(objects=2)

    def state_fields(self) -> Declared:
        return {"tail": Position(), "trail": Count(len(MOVES), per_cell=True)}

    def generate(self, rng: Rng) -> Level:
        level = self.room_with(rng, FOOD)
        level.board.put(BODY, level.agent)
        level.tail = level.agent
        level.trail = torch.zeros_like(level.board.cells)
        return level

    def step(self, state: State, action: Tensor, rng: Rng) -> Outcome:
        board, trail = state.board, state.board.beside(state.trail)
        ahead = state.agent + self.steer(state, action)
        dies, eats = board.has(WALL | BODY, ahead), board.has(FOOD, ahead)
        slides = ~dies & ~eats
        food = rng.pick(board.cells == 0)  # eating neither frees a cell nor takes a free one
        full = eats & (food < 0)

        trail.put(action, state.agent, where=~dies)
        tail_move = trail[state.tail]
        trail.put(0, state.tail, where=slides)
        board.put(BODY, ahead, where=~dies)
        board.put(0, state.tail, where=slides)
        board.put(FOOD, food, where=eats & ~full)
        state.tail = state.tail + slides * board.offsets(*MOVES)[tail_move.long() & 3]
        state.agent = torch.where(dies, state.agent, ahead)

        area = board.level_height * board.level_width
        return Outcome(eats.float() + area * (full.float() - dies.float()), dies | full, full)

    def implied(self, drawn: Fields, shape: Shape) -> Fields:
        return {
            "board": drawn["board"].scatter(1, drawn["agent"][:, None], BODY),
            "tail": drawn["agent"],
        }

    def faults(self, drawn: Fields, shape: Shape) -> dict[str, Tensor]:
        longer = torch.count_nonzero(drawn["board"] & BODY, 1) > 1
        message = "a snake with a body needs its `tail` and `trail`, as env.state_text() gives them"
        return {message: longer & (drawn["tail"] == drawn["agent"])}
