"""The ids of the games."""

import dataclasses
import importlib.util
import re
from typing import Any

from torchgrid.errors import InputError, suggestion
from torchgrid.game import Game
from torchgrid.games import gridworlds, minigrid

_games: dict[str, Game] = {**gridworlds.GAMES, **minigrid.GAMES}


def list_envs() -> list[str]:
    """Every id, sorted."""
    return sorted(_games)


def register(env_id: str, game: Game) -> None:
    """Make `game`, whose parameters become the defaults, available to `make` under a new id."""
    if not isinstance(game, Game):
        raise InputError(f"register takes an instance of a game, such as MyGame(), not {game!r}")
    if not re.fullmatch(r"[\w.-]+-v\d+", env_id):
        raise InputError(f"an id is letters, digits and dashes, ending like -v0, not {env_id!r}")
    if env_id in _games:
        raise InputError(f"{env_id} is already registered: give changed rules a new version")
    _games[env_id] = game
    _register_with_gymnasium(env_id)


def find(env_id: str) -> Game:
    if env_id in _games:
        return _games[env_id]
    if re.match("BabyAI-|MiniGrid-WFC", str(env_id), re.IGNORECASE):
        raise InputError(f"{env_id} is not supported yet: BabyAI and WFC tasks are not included")
    raise InputError(
        f"unknown id {env_id!r}.{suggestion(str(env_id), _games)} `torchgrid list` shows them all."
    )


def name_of(game: Game) -> str:
    """The game's id if it is registered, or else the name of its class."""
    return next((env_id for env_id, other in _games.items() if other == game), type(game).__name__)


def parameters(game: Game) -> dict[str, Any]:
    """The parameters that `make` may change, with their values."""
    free = (field.name for field in dataclasses.fields(game) if not field.metadata.get("fixed"))
    return {name: getattr(game, name) for name in free}


def _register_with_gymnasium(*env_ids: str) -> None:
    if importlib.util.find_spec("gymnasium") is None:
        return
    import gymnasium

    for env_id in env_ids:
        gymnasium.register(
            f"torchgrid/{env_id}",
            entry_point="torchgrid.interop.gymnasium:TorchgridEnv",
            vector_entry_point="torchgrid.interop.gymnasium:TorchgridVectorEnv",
            kwargs={"env_id": env_id},
        )


_register_with_gymnasium(*_games)
