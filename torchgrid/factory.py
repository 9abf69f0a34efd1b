"""`make`: from an id and a user's options to an environment."""

import dataclasses
import inspect
import os
from typing import Any

import torch

from torchgrid import registry
from torchgrid.engine.program import should_compile
from torchgrid.engine.sim import MAX_ENVS, Sampler, Setup, Sim
from torchgrid.engine.transitions import Rules
from torchgrid.env import GridEnv
from torchgrid.errors import InputError, check_choice, check_int, suggestion
from torchgrid.game import Game
from torchgrid.levels.loading import as_levels
from torchgrid.observe import Observer
from torchgrid.render.viewer import Viewer


def make(
    env_id: str | Game,
    num_envs: int = 1,
    device: torch.device | str = "cpu",
    seed: int | None = None,
    *,
    compile: bool | None = None,
    max_steps: int | None = None,
    view: str | None = None,
    view_size: int | tuple[int, int] = 7,
    encoding: str = "symbolic",
    tile_size: int = 8,
    binary_reward: bool = False,
    levels: Any = None,
    sampler: Sampler | None = None,
    render_mode: int | str = "headless",
    video_path: str | os.PathLike[str] | None = None,
    frame_size: int = 512,
    fps: int = 8,
    **parameters: Any,
) -> GridEnv:
    """A batch of `num_envs` copies of a game, as a TorchRL environment.

    docs/getting-started.md describes each option, and docs/games.md each game's parameters.
    """
    if levels is None and "file" in parameters and configured_game(env_id, {}).default_levels:
        levels = parameters.pop("file")  # GridWorlds.jl's name for it
    game = configured_game(env_id, parameters)
    env_id = env_id if isinstance(env_id, str) else registry.name_of(game)
    num_envs = check_int("num_envs", num_envs, 1, MAX_ENVS)
    device = _checked_device(device)
    check_choice("compile", compile, (None, True, False))
    check_choice("binary_reward", binary_reward, (True, False))
    observer = Observer.of(game, view, _plain(view_size), encoding, tile_size)
    viewer = Viewer(env_id, render_mode, video_path, frame_size, fps)

    chosen = game.default_levels if levels is None else levels
    bank = None if chosen is None else as_levels(chosen)
    stored, shape = (None, game.shape) if bank is None else bank.states(game)
    if sampler is not None and not callable(getattr(sampler, "sample", None)):
        raise InputError(f"a sampler needs a method sample(rows), and {sampler!r} has none")
    if max_steps is None:
        max_steps = game.time_limit(shape)
    rules = Rules(game, shape, check_int("max_steps", max_steps, 1, 2**31), bool(binary_reward))
    compiled = should_compile(compile, device)
    setup = Setup(rules, observer, stored, num_envs, device, compiled, strict=bool(compile))
    return GridEnv(env_id, Sim(setup, seed, sampler), viewer, bank)


def configured_game(env_id: str | Game, parameters: dict[str, Any]) -> Game:
    game = env_id if isinstance(env_id, Game) else registry.find(env_id)
    known = registry.parameters(game)
    for name in parameters.keys() - known.keys():
        options = [*known, *list(inspect.signature(make).parameters)[1:-1]]
        raise InputError(
            f"{env_id} has no option {name!r}.{suggestion(name, options)} "
            f"Its own parameters are: {', '.join(known) or 'none'}."
        )
    for name, value in parameters.items():
        if isinstance(known[name], bool):
            check_choice(name, value, (True, False))
    return dataclasses.replace(game, **{name: _plain(v) for name, v in parameters.items()})


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and lists as tuples, so that games can be hashed and saved."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _checked_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        raise InputError(f"device {device!r} is not available: {cause}") from None
