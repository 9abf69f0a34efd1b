"""`from_minigrid`: the layouts and goals of real MiniGrid environments, as one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchgrid.env.factory import make
from torchgrid.env.grid_env import GridEnv
from torchgrid.errors import InputError, import_extra
from torchgrid.game import Shape
from torchgrid.game.overrides import parts_of
from torchgrid.game.rng import Rng
from torchgrid.game.schema import schema_of
from torchgrid.games import registry
from torchgrid.games.minigrid import cells
from torchgrid.games.minigrid.task import Layout, MiniGridTask
from torchgrid.levels.bank import Levels
from torchgrid.levels.samplers import OwnRow
from torchgrid.levels.text.drawing import Drawing

_RULE_METHODS = (
    "step",
    "_reward",
    "gen_obs",
    "gen_obs_grid",
    "get_view_exts",
    "front_pos",
    "dir_vec",
)

_TWINS = {
    "EmptyEnv": "Empty-8x8",
    "DoorKeyEnv": "DoorKey-8x8",
    "CrossingEnv": "LavaCrossingS9N1",
    "LavaGapEnv": "LavaGapS7",
    "DistShiftEnv": "DistShift1",
    "FourRoomsEnv": "FourRooms",
    "LockedRoomEnv": "LockedRoom",
    "MultiRoomEnv": "MultiRoom-N6",
    "PlaygroundEnv": "Playground",
    "DynamicObstaclesEnv": "Dynamic-Obstacles-8x8",
    "FetchEnv": "Fetch-8x8-N3",
    "GoToDoorEnv": "GoToDoor-8x8",
    "GoToObjectEnv": "GoToObject-8x8-N2",
    "PutNearEnv": "PutNear-8x8-N3",
    "MemoryEnv": "MemoryS9",
    "RedBlueDoorEnv": "RedBlueDoors-8x8",
    "KeyCorridorEnv": "KeyCorridorS6R3",
    "UnlockEnv": "Unlock",
    "UnlockPickupEnv": "UnlockPickup",
    "BlockedUnlockPickupEnv": "BlockedUnlockPickup",
    "ObstructedMazeEnv": "ObstructedMaze-1Dl",
}
"""For each of MiniGrid's classes, a task with its rules. The board comes from the environments."""

_POSITIONS: dict[str, Callable[[Any], list[Any]]] = {
    "target_at": lambda env: [
        env.target_pos if hasattr(env, "target_pos") else _find(env, env.obj)
    ],
    "success_at": lambda env: [env.success_pos],
    "failure_at": lambda env: [env.failure_pos],
    "red_at": lambda env: [_find(env, env.red_door)],
    "blue_at": lambda env: [_find(env, env.blue_door)],
    "door_at": lambda env: [_find(env, env.door)],
    "obstacles": lambda env: [_find(env, ball) for ball in env.obstacles],
}


@dataclass(frozen=True)
class OwnLayouts(MiniGridTask):
    """MiniGrid's plain rules, on boards that a user's subclass laid out."""

    missions: tuple[str, ...] = ("",)
    see_through_walls: bool = False  # type: ignore[misc]

    @property
    def shape(self) -> Shape:
        return 3, 3

    def mission_sizes(self) -> tuple[int, ...]:
        return (len(self.missions),) if len(self.missions) > 1 else ()

    def mission_text(self, mission: list[int]) -> str:
        return self.missions[mission[0] if mission else 0]

    def generate(self, rng: Rng) -> Layout:
        """Levels are always given. This only shows what a state holds."""
        level = Layout(rng, self.shape)
        level.put_agent(1, 1)
        if self.mission_sizes():
            level.mission = level.direction[:, None]
        return level


def from_minigrid(envs: Sequence[Any], **options: Any) -> GridEnv:
    """Carry the layouts and goals of real MiniGrid environments over to one batch.

    Args:
        envs: Environments of one class and size that have just been reset. Wrappers are ignored.
        options: They go to `make`. Give those that match the wrappers.

    Returns:
        A batch whose row `i` starts every episode as `envs[i]` stands now.

    Raises:
        InputError: The environments differ, or have rules or objects of their own.
    """
    base = import_extra("minigrid.minigrid_env", "minigrid").MiniGridEnv
    if not isinstance(envs, Sequence) or not envs:
        raise InputError("from_minigrid takes a list of one or more MiniGrid environments")
    envs = [getattr(env, "unwrapped", env) for env in envs]
    for index, env in enumerate(envs):
        if not isinstance(env, base):
            raise InputError(f"item {index} is a {type(env).__name__}, not a MiniGrid environment")
        _check_rules(env, f"environment {index} ({type(env).__name__})")
        for name, value in _settings(env).items():
            if value != (first := _settings(envs[0])[name]):
                raise InputError(
                    f"a batch can't mix environments: number {index} has the {name} {value}, "
                    f"and number 0 has {first}"
                )

    first, game = envs[0], _game(envs)
    shape = first.height, first.width
    boxes = any(thing and thing.contains for env in envs for thing in env.grid.grid)
    states = schema_of(game).blank(len(envs), shape, ["contents"] * boxes)
    missions = parts_of(game).missions.missions_by_text()
    for index, env in enumerate(envs):
        name = f"environment {index} ({type(env).__name__})"
        if "mission" in states and env.mission not in missions:
            raise InputError(f"{name} has a mission that its task does not: {env.mission!r}")
        for field, value in _fields(env, game, name, missions).items():
            if field in states:
                states[field][index] = torch.tensor(value).view(states[field].shape[1:])

    defaults = {
        "max_steps": first.max_steps,
        "view_size": first.agent_view_size,
        "sampler": OwnRow(),
    }
    return make(game, len(envs), levels=Levels.of_game(game, states, shape), **(defaults | options))


def _is_own(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("minigrid", "gymnasium", "typing", "builtins")


def _check_rules(env: Any, name: str) -> None:
    if any(".babyai" in cls.__module__ for cls in type(env).__mro__):
        raise InputError(f"{name}: BabyAI is not supported yet")
    for owner in (env, *filter(_is_own, type(env).__mro__)):
        for method in set(_RULE_METHODS) & vars(owner).keys():
            raise InputError(
                f"{name} has rules of its own, in {method}: only a layout can be carried over"
            )
    if env.agent_pos is None or getattr(env, "step_count", None) != 0:
        raise InputError(f"{name} is not at the start of an episode: call its reset() first")


def _settings(env: Any) -> dict[str, Any]:
    return {
        "class": type(env).__name__,
        "size": (env.width, env.height),
        "max_steps": env.max_steps,
        "agent_view_size": env.agent_view_size,
        "see_through_walls": env.see_through_walls,
        "obstacle_type": getattr(getattr(env, "obstacle_type", None), "__name__", None),
        "obj_type": getattr(env, "obj_type", None),
        "n_obstacles": len(getattr(env, "obstacles", ())),
    }


def _game(envs: list[Any]) -> MiniGridTask:
    env, settings = envs[0], _settings(envs[0])
    family = next((c for c in type(env).__mro__ if c.__name__ in _TWINS and not _is_own(c)), None)
    if family is not None and ("step" in vars(family) or family is type(env)):
        env_id = f"MiniGrid-{_TWINS[family.__name__]}-v0"
        parameters = {
            k: settings[k]
            for k in registry.parameters(registry.find(env_id)).keys()
            & {"obstacle_type", "obj_type", "n_obstacles"}
        }
        if "n_obstacles" in parameters:
            parameters["size"] = max(env.width, 2 * parameters["n_obstacles"])
        game = registry.configured(env_id, parameters)
        assert isinstance(game, MiniGridTask)
        if game.see_through_walls == env.see_through_walls:
            return game
        if "step" in vars(family):
            raise InputError(
                f"{type(env).__name__} changes see_through_walls, which its task fixes"
            )
    missions = tuple(dict.fromkeys(each.mission for each in envs))
    return OwnLayouts(missions=missions, see_through_walls=bool(env.see_through_walls))


def _fields(env: Any, game: MiniGridTask, name: str, missions: dict[str, Any]) -> dict[str, Any]:
    things, (x, y) = env.grid.grid, env.agent_pos
    board = [_cell(thing, name) for thing in things]
    inside = [thing and thing.contains for thing in things]
    if any(thing and thing.contains for thing in inside):
        raise InputError(f"{name} has a box within a box that holds something: that is too deep")

    barriers = parts_of(game).notation.barriers
    blocks = [any(thing.kind in barriers for thing in cells.THINGS[cell]) for cell in board]
    rows = [
        "".join("#" if b else "." for b in blocks[r : r + env.width])
        for r in range(0, len(board), env.width)
    ]
    if gap := Drawing(name, 1, rows, []).gap((y, x)):
        raise InputError(
            f"in {name} the agent can reach the edge at (x, y) = {gap[::-1]}: wall it in"
        )

    return {
        "board": board,
        "contents": [_cell(thing, name) for thing in inside],
        "agent": int(y * env.width + x),
        "direction": int(env.agent_dir),
        "mission": missions.get(env.mission),
        **{
            field: [int(y * env.width + x) for x, y in _POSITIONS[field](env)]
            for field in schema_of(game).positions
        },
    }


def _cell(thing: Any, name: str) -> int:
    if thing is None:
        return cells.EMPTY
    kind = thing.type
    if kind == "door":
        kind = f"{'open' if thing.is_open else 'locked' if thing.is_locked else 'closed'} door"
    if _is_own(type(thing)) or f"{thing.color} {kind}" not in cells.NAMES:
        raise InputError(
            f"{name} has an object of its own, a {type(thing).__name__}: "
            "only MiniGrid's can be carried over"
        )
    return cells.NAMES[f"{thing.color} {kind}"]


def _find(env: Any, thing: Any) -> tuple[int, int]:
    """The (x, y) of one very object."""
    for index, other in enumerate(env.grid.grid):
        if other is thing:
            return index % env.width, index // env.width
    raise InputError(f"{type(env).__name__}'s goal needs a {thing.type} that is not on its grid")
