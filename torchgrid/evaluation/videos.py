"""Functions that write a whole video in one call.

`record` plays a policy and records it as it goes. `film` and `film_together` make videos from
`Episode`s, each of which is a first state and the actions that were taken from it.

A *level* is such a first state, and its *mission* is the text that tells the agent what to do. A
`RenderView` is a camera. Each environment has a `viewer`, which draws its frames and captions, and
sends them to the video file and to any window.
"""

import collections
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgrid.engine.arguments import validate_level_list
from torchgrid.engine.recording.episode import Episode
from torchgrid.engine.recording.playback import make_replay_sim
from torchgrid.engine.recording.policy_outputs import PolicyOutputs
from torchgrid.env.factory import make
from torchgrid.env.grid_env import GridEnv
from torchgrid.errors import InputError
from torchgrid.evaluation.episodes import play_episodes
from torchgrid.evaluation.output_recorder import OutputRecorder
from torchgrid.evaluation.policy_runner import RANDOM_POLICY, PolicyRunner
from torchgrid.evaluation.transforms import check_transform
from torchgrid.game import Game
from torchgrid.game.overrides import parts_of
from torchgrid.render.compose import side_by_side
from torchgrid.render.policy_panel import select_step
from torchgrid.render.viewer import Viewer
from torchgrid.render.views import RenderView, parse_view
from torchgrid.validation import check_int

_View = RenderView | int | str

_EXPERT_NAME = "expert"
_MAX_WAITING_FRAMES = 4  # How many drawn frames may wait for the encoder.


class PlannedVideo(NamedTuple):
    """A video that is yet to be recorded. It holds its episode, so it can be recorded at any time.

    Attributes:
        episode_index: The episode's index in `Report.per_episode`.
        path: The file to write, or None if the episode is only shown in a window.
        frame_count: The number of frames that the episode has.
        record: Records the video.
    """

    episode_index: int
    path: Path | None
    frame_count: int
    record: Callable[[], None]


def record(
    env_id: str | Game,
    policy: Any,
    path: str | os.PathLike[str],
    *,
    episodes: int = 1,
    view_mode: RenderView | int | str = RenderView.FULL_SIM_STATE,
    agent_id: int | None = None,
    caption: bool | None = None,
    overlay: bool = False,
    greedy: bool = False,
    transform: Any = None,
    level_ids: Any = None,
    **options: Any,
) -> Path:
    """Record a video of a policy. An episode has a frame for its first state and for each step.

    Args:
        env_id: An id, or an instance of a `Game`.
        policy: Anything that TorchRL's `rollout` takes. None takes random actions. A multi-agent
            game also takes a list, with a policy for each agent.
        path: The .mp4, .webm or .gif to write.
        episodes: How many episodes to record, one after another.
        view_mode: A `RenderView`, or its number or name.
        agent_id: The agent that the view follows, if there are several.
        caption: Add the mission, step and return to each frame. None adds them only in BabyAI and
            XLand, and for a language model.
        overlay: Add the policy's action probabilities and value, as the `Evaluator` does.
        greedy: Take the likeliest action instead of a sampled one.
        transform: The TorchRL transform that the policy was trained behind. A copy is used.
        level_ids: The levels to play, in place of `episodes` new ones.
        options: They go to `make`.

    Returns:
        The video's path.

    Raises:
        InputError: An option can't be used, or the path can't be written.
    """
    view = parse_view(view_mode)
    check_transform(transform)
    check_int("episodes", episodes, 1, 10**6)
    if policy is None:
        policy = RANDOM_POLICY
    options.setdefault("compile", False)  # Drawing a frame takes longer than an uncompiled step.
    seed = options.get("seed")
    with (
        make(env_id, video_path=path, **options) as env,
        PolicyRunner(
            policy, env, greedy=greedy, seed=seed, transform=transform, keep_outputs=overlay
        ) as runner,
    ):
        if level_ids is None:
            for _ in range(episodes):
                _record_episode(runner, env, None, view, agent_id, caption)
        else:
            stored_level_count = env.sim.source.count  # None if the levels are generated
            checked_ids = validate_level_list(level_ids, env.device, stored_level_count)
            for level_id in checked_ids.split(1):
                _record_episode(runner, env, level_id, view, agent_id, caption)
    return Path(path)


def film(
    episode: Episode,
    path: str | os.PathLike[str] | None,
    view_mode: RenderView | int | str = RenderView.FULL_SIM_STATE,
    *,
    agent_id: int | None = None,
    caption: bool | None = None,
    beside: Episode | None = None,
    overlay: bool = False,
    **options: Any,
) -> None:
    """Make a video of a recorded episode.

    Args:
        episode: The episode to replay.
        path: The .mp4, .webm or .gif to write, or None to only show it in a window.
        view_mode: A `RenderView`, or its number or name.
        agent_id: The agent that the view follows, if there are several.
        caption: Add the mission, step and return to each frame. None adds them only in BabyAI and
            XLand, and for a language model.
        beside: An expert's episode of the same level, which plays beside it in pastel green.
        overlay: Add the episode's `policy_outputs`: the action probabilities and the value.
        options: They go to `make`, such as `frame_size` or `render_mode`.

    Raises:
        InputError: The episode is damaged, an option can't be used, or the path can't be written.
    """
    episodes = {"": episode} if beside is None else {"agent": episode, _EXPERT_NAME: beside}
    film_together(
        episodes, path, view_mode, agent_id=agent_id, caption=caption, overlay=overlay, **options
    )


def film_together(
    episodes: Mapping[str, Episode],
    path: str | os.PathLike[str] | None,
    view_mode: _View | Sequence[_View] = RenderView.FULL_SIM_STATE,
    *,
    agent_id: int | None = None,
    caption: bool | None = True,
    overlay: bool = False,
    **options: Any,
) -> None:
    """Make one video of several episodes of a level, side by side, until all have ended.

    Args:
        episodes: The episodes, by the name that each one's caption shows. The agent of one named
            "expert" is pastel green.
        path: The .mp4, .webm or .gif to write, or None to only show it in a window.
        view_mode: A `RenderView`, or its number or name. With a list of them, each episode is shown
            in all those views.
        agent_id: The agent that the views follow, if there are several.
        caption: Add the mission, action, outcome, name and level. None adds them only in BabyAI
            and XLand, and for a language model.
        overlay: Add the action probabilities and the value of each episode that has
            `policy_outputs`. In a multi-agent game they are those of the followed agent.
        options: They go to `make`, such as `frame_size` or `fps`.

    Raises:
        InputError: The levels differ, an option can't be used, or the path can't be written.
    """
    levels = {(episode.env_id, episode.level_id) for episode in episodes.values()}
    if len(levels) != 1:
        raise InputError("the episodes must be of one level: play them with the same level_ids")
    if overlay and not any(episode.policy_outputs for episode in episodes.values()):
        raise InputError(
            "overlay needs the policy's outputs, which a saved episode lacks: take the episode "
            "from an Evaluator that has keep_outputs=True"
        )
    if any(episode.answers is not None for episode in episodes.values()):
        # All pictures must have one size, so every caption gets room for a language model's answer.
        episodes = {
            name: replace(episode, answers=episode.answers or [])
            for name, episode in episodes.items()
        }

    first_episode, *other_episodes = episodes.values()
    # The first environment owns the video and any window. The others only draw.
    with make_replay_env(first_episode, video_path=path, **options) as first_env:
        headless_options = options | {"render_mode": "headless"}
        envs = [first_env]
        envs += [make_replay_env(episode, **headless_options) for episode in other_episodes]
        replays = []
        for env, (name, episode) in zip(envs, episodes.items(), strict=True):
            env.viewer.player_name = name
            env.viewer.as_ghost = name == _EXPERT_NAME  # which draws the agent in pastel green
            replays.append(replay_steps(env, episode, overlay))
        views: Sequence[Any] = view_mode if isinstance(view_mode, list | tuple) else [view_mode]
        frames = _draw_frames(envs, replays, views, agent_id, caption)
        if first_env.viewer.uses_window:
            for frame in frames:
                first_env.viewer.send(frame)
                if first_env.window_closed:
                    break
        else:
            _encode_while_drawing(frames, first_env.viewer)


def make_replay_env(episode: Episode, **options: Any) -> GridEnv:
    """Make a single environment that is in an episode's first state. `options` go to `make`."""
    # Only this environment's validated options and viewer are kept. Its simulator is replaced.
    env = make(episode.game or episode.env_id, compile=False, **(episode.options | options))
    env.viewer.title = episode.env_id
    return type(env)(episode.env_id, make_replay_sim(env.sim.setup, episode), env.viewer)


def replay_steps(env: GridEnv, episode: Episode, overlay: bool = False) -> Iterator[int]:
    """Take an episode's actions in the environment from `make_replay_env`, one at a time.

    With `overlay`, its frames show any `policy_outputs` that the episode has.

    Yields:
        The number of steps taken so far, starting with 0. The caller can render at each.
    """
    answers = iter(episode.answers or ())
    # The caption shows a language model's answer. "" keeps room for one, and None keeps none.
    env.viewer.answer = None if episode.answers is None else ""
    outputs = episode.policy_outputs if overlay else None
    for step_count, action in enumerate(episode.actions):
        _show_outputs(env, outputs, step_count, action)
        yield step_count
        env.viewer.answer = next(answers, env.viewer.answer)
        env.sim.advance_without_observing(torch.tensor([action]))  # a step that never resets
        env.viewer.last_action = action
    _show_outputs(env, outputs, len(episode.actions), action=None)
    yield len(episode.actions)


def _show_outputs(
    env: GridEnv, outputs: list[PolicyOutputs] | None, step: int, action: int | list[int] | None
) -> None:
    """Have the next frames show one row of each agent's outputs, if there are any.

    `action` is what is played in that state, or None in the episode's last state.
    """
    if not outputs:
        return
    actions = action if isinstance(action, list) else [action] * len(outputs)
    env.viewer.policy_steps = [
        select_step(agent_outputs, step, agent_action, env.sim.game.actions)
        for agent_outputs, agent_action in zip(outputs, actions, strict=True)
    ]


def _draw_frames(
    envs: list[GridEnv],
    replays: list[Iterator[int]],
    views: Sequence[_View],
    agent_id: int | None,
    caption: bool | None,
) -> Iterator[np.ndarray]:
    """Step each environment's replay, and yield a frame of them all until every one has ended."""
    for _ in itertools.zip_longest(*replays):  # Each turn steps every unfinished replay.
        pictures = [
            env.viewer.draw(env.sim, view, agent_id=agent_id, caption=_wants_caption(caption, env))
            for env in envs
            for view in views
        ]
        yield side_by_side(pictures)


def _encode_while_drawing(frames: Iterator[np.ndarray], viewer: Viewer) -> None:
    """Send frames to a viewer's video from a second thread, while this one draws the next ones.

    The two take about as long as each other, and the encoder runs without Python's global lock.
    """
    sending: collections.deque[Future[None]] = collections.deque()
    with ThreadPoolExecutor(max_workers=1) as encoder:
        for frame in frames:
            sending.append(encoder.submit(viewer.send, frame))
            if len(sending) > _MAX_WAITING_FRAMES:
                sending.popleft().result()  # This raises any error of the encoder.
        for future in sending:
            future.result()


def _record_episode(
    runner: PolicyRunner,
    env: GridEnv,
    level_id: Tensor | None,
    view: RenderView,
    agent_id: int | None,
    caption: bool | None,
) -> None:
    """Play and render one episode, on the level `[1]` or else on the environment's next one."""
    policy_input = runner.reset(level_id)
    env.viewer.last_action = None
    # The caption shows a language model's answer. "" keeps room for one, and None keeps none.
    env.viewer.answer = None if runner.language_policy is None else ""
    has_caption = _wants_caption(caption, env)
    latest_outputs: list[PolicyOutputs] | None = None

    def render() -> None:
        env.render(view, agent_id=agent_id, caption=has_caption)

    def take_step() -> Tensor:
        nonlocal policy_input, latest_outputs
        if runner.keeps_outputs:  # The frame shows what the policy computes, so it must wait.
            runner.act(policy_input)
            recorder = OutputRecorder(are_game_actions=runner.plays_policy_actions)
            recorder.add(runner.outputs)
            latest_outputs = recorder.episode_outputs(env_index=0, step_count=1)
            _show_outputs(env, latest_outputs, 0, policy_input[env.action_key][0].tolist())
            render()
        else:
            render()
            runner.act(policy_input)
        transition = runner.take_action(policy_input)
        policy_input = runner.next_input(transition)
        env.viewer.last_action = runner.played_actions(transition)[0].tolist()
        if runner.language_policy is not None:
            env.viewer.answer = runner.language_policy.answers[0]
        return policy_input["done"][0] | env.window_closed

    if not env.window_closed:
        play_episodes(take_step)
    _show_outputs(env, latest_outputs, 0, action=None)
    render()


def _wants_caption(caption: bool | None, env: GridEnv) -> bool:
    """Resolve `caption=None`: add one if the picture would make no sense without it.

    That is so for BabyAI's missions, for XLand's goals, and for a language model's answers.
    """
    if caption is not None:
        return caption
    mission_is_a_sentence = bool(env.vocabulary)
    game_asks_for_caption = parts_of(env.sim.game).missions.caption_words > 0
    if mission_is_a_sentence or game_asks_for_caption:
        return True
    return env.viewer.answer is not None
