"""Videos in one line: of a live policy, or of a recorded episode."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torchrl.envs.utils import ExplorationType

from torchgrid.engine.episode import Episode
from torchgrid.engine.playback import sim_at
from torchgrid.env.factory import make
from torchgrid.env.grid_env import GridEnv
from torchgrid.errors import check_int
from torchgrid.evaluation.acting import Actor
from torchgrid.game import Game
from torchgrid.render.views import RenderView, view_of


def record(
    env_id: str | Game,
    policy: Any,
    path: str | os.PathLike[str],
    *,
    episodes: int = 1,
    view_mode: RenderView | int | str = RenderView.FULL_SIM_STATE,
    caption: bool = False,
    greedy: bool = False,
    **options: Any,
) -> Path:
    """Film `episodes` of a policy, or of random play if it is None. `options` go to `make`.

    Each episode gives a frame for its first state and one for each step.
    """
    view_mode = view_of(view_mode)
    check_int("episodes", episodes, 1, 10**6)
    options = {"compile": False} | options  # drawing takes longer than an eager step
    with make(env_id, video_path=path, **options) as env:
        mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        with Actor(policy, env, mode, options.get("seed")) as actor:
            for _ in range(episodes):
                data = actor.start()
                env.render(view_mode, caption=caption)
                while not (data["done"][0] or env.window_closed):
                    data = actor.go_on(actor.step(data))
                    env.render(view_mode, caption=caption)
    return Path(path)


def replay_env(episode: Episode, **options: Any) -> GridEnv:
    """A batch of one that stands at the episode's first state. `options` go to `make`."""
    env = make(episode.game or episode.env_id, compile=False, **(episode.options | options))
    env.viewer.title = episode.env_id
    return GridEnv(episode.env_id, sim_at(env.sim.setup, episode), env.viewer)


def replay_steps(env: GridEnv, episode: Episode) -> Iterator[int]:
    """Play the episode's actions, pausing at the first state and after each step."""
    yield 0
    for step, action in enumerate(episode.actions, 1):
        env.sim.advance(torch.tensor([action]))
        yield step


def film(
    episode: Episode,
    path: str | os.PathLike[str] | None,
    view_mode: RenderView | int | str = RenderView.FULL_SIM_STATE,
    *,
    caption: bool = False,
    beside: Episode | None = None,
    **options: Any,
) -> None:
    """Write a recorded episode as a video, with another on the same level `beside` it if given."""
    with replay_env(episode, video_path=path, **options) as env:
        for _ in replay_steps(env, episode):
            env.render(view_mode, caption=caption, replay=beside)
            if env.window_closed:
                break
