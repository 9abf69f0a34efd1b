"""A policy that follows any BabyAI instruction."""

import functools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchgrid.engine.rows import true_rows
from torchgrid.env.grid_env import GridEnv
from torchgrid.env.mixing import MixedEnv
from torchgrid.errors import InputError
from torchgrid.game import Fields, Rng, State
from torchgrid.game.bit_rows import MAX_WIDTH, packed
from torchgrid.game.rng import mix
from torchgrid.game.tables import lookup
from torchgrid.games.babyai.task import BabyTask
from torchgrid.games.minigrid.cells import CLOSED_DOOR, kind_of
from torchgrid.games.minigrid.task import DONE, FORWARD, LEFT, RIGHT, TOGGLE, front_of
from torchgrid.solver import routes
from torchgrid.solver.subgoals import next_subgoal, open_clauses

_ACTIONS = (DONE, FORWARD, LEFT, RIGHT, LEFT)  # for each move of `routes`
_WATCHED = "board", "level_id", "step_count", "achieved", "carrying", "held_marks"
_CELLS_AT_ONCE = 2**18  # a search's boards stay in cache


def expert(env: GridEnv) -> Callable[[TensorDictBase], TensorDictBase]:
    """Make a policy that follows a BabyAI environment's instructions, from any state.

    It reads that environment's whole state and not the observation, so it never explores, and it
    can drive no other environment. It needs no memory of the episode, so it can label the states
    that another policy reaches. Its paths are short, but not always the shortest.

    Args:
        env: What `make` or `from_minigrid` returned, or an Evaluator's `env`.

    Returns:
        A policy for TorchRL's `rollout`: it writes the `action` for the environment as it stands.

    Raises:
        InputError: It is not a BabyAI environment, or its boards are over 62 cells wide.
    """
    if (
        not isinstance(env, GridEnv)
        or isinstance(env, MixedEnv)
        or not isinstance(env.sim.game, BabyTask)
    ):
        raise InputError(
            f"the expert takes a BabyAI environment, not {getattr(env, 'id', env)!r:.60}: "
            "for other games use torchgrid.solve"
        )
    if env.sim.shape[1] > MAX_WIDTH or env.sim.shape[0] * env.sim.shape[1] > routes.MAX_CELLS:
        raise InputError(f"the expert takes boards of up to {MAX_WIDTH} by {MAX_WIDTH} cells")
    return _Expert(env)


class _Expert:
    """It keeps each row's route until something on the board, or in hand, changes."""

    _has_route: Tensor
    _faced: Tensor

    def __init__(self, env: GridEnv) -> None:
        self._env = env
        self._planned_for: Fields = {}

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        sim = self._env.sim
        sim.require_reset()
        state = State.of(sim.world, sim.shape)
        stale = self._changed(state)
        move = routes.move_at(self._moves, state.board, state.agent, state.direction)
        stale |= self._has_route & (move == routes.UNKNOWN)
        rows = true_rows(stale & (sim.state["ending"] == 0))
        self._stale = stale.index_fill(0, rows, False)
        for part in rows.split(max(1, _CELLS_AT_ONCE // state.board.cells.shape[1])):
            if len(part):
                move[part] = self._plan(part)

        self._has_route = move != routes.UNKNOWN
        self._faced = front_of(state)
        shut = kind_of(state.board[self._faced]) == CLOSED_DOOR
        action = lookup(_ACTIONS, move).masked_fill((move == routes.FORWARD) & shut, TOGGLE)
        action = torch.where(move == routes.ARRIVED, self._last_action, action)
        return tensordict.set(
            "action", action.masked_fill(state.pending & open_clauses(state) != 0, DONE)
        )

    def _changed(self, state: State) -> Tensor:
        """The marks move only with their objects, so within a level the board stands for them."""
        sim, cells = self._env.sim, state.board.cells
        now = {name: sim.state[name].clone() for name in _WATCHED}
        before, self._planned_for = self._planned_for, now
        if not before or before["board"].device != cells.device:
            self._moves = packed(state.board, cells == 0)[:, None, :, None].repeat(1, 4, 1, 4)
            self._last_action = torch.zeros_like(state.agent)
            self._has_route = torch.zeros_like(state.agent, dtype=torch.bool)
            return ~self._has_route
        # Opening an unlocked door is part of a route, and so is no change.
        board, faced = state.board.beside(before["board"]), self._faced
        board.put(state.board[faced], faced, where=kind_of(board[faced]) == CLOSED_DOOR)
        jumped = (now["step_count"] - before.pop("step_count")) >> 1  # neither 0 nor 1 step on
        differing = ((now[k] ^ before[k]).view(len(cells), -1).amax(1) != 0 for k in before)
        return functools.reduce(torch.logical_or, differing, self._stale | (jumped != 0))

    def _plan(self, rows: Tensor) -> Tensor:
        """Returns their first moves."""
        sim = self._env.sim
        state = State.of({k: v.index_select(0, rows) for k, v in sim.world.items()}, sim.shape)
        key = mix(sim.state["event_key"][rows], sim.state["step_count"][rows])
        goal, self._last_action[rows], floor = next_subgoal(state, Rng(key))
        pose = state.agent, state.direction
        moves = routes.moves_to_face(state.board, goal, floor, *pose).contiguous()
        self._moves.index_copy_(0, rows, moves)
        return routes.move_at(moves, state.board, *pose)
