"""The `Viewer`, which does the work of `env.render`: it draws frames and sends them on.

It holds all that an environment must remember between frames:

- the traces, which are the lines that show where each agent has walked;
- the steps of a replayed episode, whose agent is drawn as a pale ghost beside the live one;
- the video that is being written, and the window that is open.

`sim` is the simulator of a batch of environments, and a `Scene` is one of them, copied to the host
to be drawn. A *tile* is the picture of one cell, and a *level* is an episode's starting layout.
"""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchgrid.engine import trials
from torchgrid.engine.recording.episode import Episode
from torchgrid.engine.recording.playback import make_replay_sim
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.files.numbered import unused_path
from torchgrid.game import Shape
from torchgrid.observe import sprites
from torchgrid.render import captions, compose, perspective, popup, text, top_down, video
from torchgrid.render.policy_panel import PolicyStep, draw_panel
from torchgrid.render.scene import GHOST_COLOUR, Scene, Trace
from torchgrid.render.views import RenderView, parse_view, wants_window
from torchgrid.validation import check_int

MAX_ENVS_IN_FRAME = 64
_MIN_FRAME_SIDE = 64  # pixels
_MIN_LEGIBLE_TILE = 12  # pixels

# All viewers share these numbers for default file names. A video has no file until its first
# frame, so looking for an unused name is not enough.
_VIDEO_NUMBERS = itertools.count(1)

_DRAW_FUNCTIONS = {
    RenderView.FULL_SIM_STATE: top_down.draw_full_state,
    RenderView.BEV_AGENT_OBS: top_down.draw_observation,
    RenderView.AGENT_PERSP: perspective.draw_perspective,
}


class _EpisodeTraces(NamedTuple):
    """The traces of one environment's agents, as far as they have been drawn."""

    episode_key: tuple[int | None, ...]  # the episode's number, level id and meta-RL trial, if any
    step_count: int
    traces: list[Trace]


class _Replay(NamedTuple):
    """A recorded episode, and the scene at its start and after each of its steps."""

    episode: Episode
    scenes: list[Scene]


class Viewer:
    """Draws an environment's frames, and sends them to its video and its window.

    It opens no file or window until the first frame.

    Args:
        title: The environment's id, which also names the window.
        render_mode: "window" shows the frames on the screen, and "headless" does not. They may
            also be given as the numbers 0 and 1.
        video_path: Where to write the frames, or None.
        frame_size: Roughly the longer side of a frame, in pixels.
        fps: The frames per second of the video and the window.

    Attributes:
        player_name: For captions: who is playing. This attribute and the next four are set by
            the code that records a video.
        last_action: For captions: the action that led to this frame, or each agent's action.
        answer: For captions: if the policy is a language model, its answer that chose that action.
            With None, frames have no strip for an answer.
        policy_steps: What each agent's policy computes in the state that is drawn. With None,
            frames have no strip for that.
        as_ghost: Whether to draw the agents themselves in the ghost's colour.
        uses_window: Whether frames are shown on the screen.
        popup: The window, once it is open.
    """

    def __init__(
        self,
        title: str,
        render_mode: int | str = "headless",
        video_path: str | os.PathLike[str] | None = None,
        frame_size: int = 512,
        fps: int = 8,
    ) -> None:
        self.title = title
        self.player_name = ""
        self.last_action: int | list[int] | None = None
        self.answer: str | None = None
        self.policy_steps: list[PolicyStep] | None = None
        self.as_ghost = False
        self._frame_size = check_int("frame_size", frame_size, _MIN_FRAME_SIDE, 2048)
        self._fps = check_int("fps", fps, 1, 100)
        self.uses_window = wants_window(render_mode)
        if self.uses_window:
            popup.check_available()
            if video_path is None and popup.needs_virtual_display():
                # Nobody can see that window, so the frames would otherwise be lost.
                video_path = unused_path(lambda n: Path(f"{title}-{n}.mp4"), _VIDEO_NUMBERS)
                print(
                    f"torchgrid: with no display, the video goes to {video_path}", file=sys.stderr
                )
        self.video_path = None if video_path is None else video.validate_video_path(video_path)
        self.popup: popup.Popup | None = None
        self._video: video.VideoWriter | None = None
        self._is_closed = False
        self._traces_by_env: dict[int, _EpisodeTraces] = {}
        self._replay: _Replay | None = None

    @property
    def window_closed(self) -> bool:
        """Whether the user has closed the window."""
        return self.popup is not None and self.popup.dismissed

    @property
    def last_actions(self) -> list[int] | None:
        """`last_action` in a multi-agent game, where it has each agent's action, or else None."""
        return None if isinstance(self.last_action, int) else self.last_action

    def render(self, *arguments: Any, **options: Any) -> np.ndarray:
        """Call `draw` with these arguments, `send` the frame, and return it."""
        frame = self.draw(*arguments, **options)
        self.send(frame)
        return frame

    def draw(
        self,
        sim: Simulator,
        view: RenderView | int | str = RenderView.FULL_SIM_STATE,
        draw_traces: bool = True,
        env_id: int | Sequence[int] = 0,
        agent_id: int | None = None,
        caption: bool = False,
        replay: Episode | None = None,
    ) -> np.ndarray:
        """Draw one frame, as uint8 `[H, W, 3]`.

        Args:
            sim: The batch.
            view: What the frame shows.
            draw_traces: Whether to show where the agents have walked.
            env_id: The index of the environment in the batch, or several to draw in a grid.
            agent_id: Which agent to follow. None is the one whose turn it is, or agent 0.
            caption: Whether to add text below each picture.
            replay: A recorded episode of the same level, to draw as a ghost.
        """
        sim.require_reset()
        draw_view = _DRAW_FUNCTIONS[parse_view(view)]
        env_indices = _parse_env_indices(env_id, sim.num_envs)
        # With more than two columns, the pictures shrink to share a width of twice `frame_size`.
        # `_choose_picture_shape` may enlarge them again, to keep them legible.
        columns = compose.grid_columns(len(env_indices))
        picture_size = self._frame_size * 2 // max(2, columns)
        picture_shape = _choose_picture_shape(sim.shape, picture_size)

        pictures = []
        for env_index in env_indices:
            scene = Scene(sim, env_index, agent_id)  # Its `focus` is the agent to follow.
            if self.as_ghost:
                scene.agents = [agent._replace(colour=GHOST_COLOUR) for agent in scene.agents]
                scene.focus = scene.focus._replace(colour=GHOST_COLOUR)
            traces = self._extend_traces(env_index, scene)
            if replay is not None:
                self._add_ghosts(sim, scene, replay, draw_traces)
            if draw_traces:
                for agent, trace in zip(scene.agents, traces, strict=True):
                    scene.traces.append((agent.colour, trace))
                scene.focus_trace = traces[scene.focus_index]
            picture = draw_view(scene, picture_shape)
            if caption or self.policy_steps is not None:
                picture = self._add_strips(picture, sim, scene, caption)
            pictures.append(picture)
        return compose.side_by_side(pictures)

    def send(self, frame: np.ndarray) -> None:
        """Add a frame to the video and show it in the window, if the viewer has either."""
        if self._is_closed:
            if self.video_path is not None:
                raise InputError(f"{self.video_path.name} was finished by close(): make a new env")
            return
        if self._video is not None:
            self._video.add(frame)
        elif self.video_path is not None:
            self._video = video.VideoWriter(self.video_path, frame, self._fps)
        if self.uses_window:
            if self.popup is None:
                height, width, _ = frame.shape
                self.popup = popup.Popup(self.title, (width, height), self._fps)
            self.popup.show(frame)

    def close(self) -> None:
        """Finish the video and close the window."""
        self._is_closed = True
        try:
            if self._video is not None:
                self._video.close()
        finally:
            if self.popup is not None:
                self.popup.close()

    def __getstate__(self) -> dict[str, Any]:
        """Let a copy draw the same frames, but leave the original's video and window alone."""
        no_outputs = {"_video": None, "popup": None, "video_path": None, "uses_window": False}
        return vars(self) | no_outputs

    def _add_strips(
        self, picture: np.ndarray, sim: Simulator, scene: Scene, has_caption: bool
    ) -> np.ndarray:
        """Add the caption and the policy's numbers below a picture, where each is wanted."""
        picture = compose.widen(picture, text.MIN_WIDTH)
        width = picture.shape[1]
        gap = text.draw_gap(width)
        lines = []
        if has_caption:
            lines += self._draw_caption(sim, scene, width)
        if self.policy_steps is not None:
            if scene.is_multi_agent:
                step = self.policy_steps[scene.focus_index]
                lines += draw_panel(step, width, owner=f"agent {scene.focus_index}")
            else:
                lines += draw_panel(self.policy_steps[0], width)
        if has_caption:
            lines += captions.draw_footer(width, self.player_name, scene.engine_field("level_id"))
        return np.concatenate([picture, gap, *lines, gap])

    def _draw_caption(self, sim: Simulator, scene: Scene, width: int) -> list[np.ndarray]:
        # The caption has the same height in every frame, so it needs room for the longest mission
        # of any task in the batch.
        token_count = len(scene.fields.get("mission", ()))
        max_letters = max(
            captions.count_mission_letters(part.game, token_count) for part in sim.parts
        )
        status, mission = scene.caption()
        if scene.is_multi_agent:
            status = f"{status}    {scene.events_caption(last_action=None)}"
            lines = captions.draw_team_caption(width, mission, max_letters, status)
            return lines + self._draw_legend(scene, width)

        assert not isinstance(self.last_action, list)
        events = scene.events_caption(self.last_action)
        lines = captions.draw_caption(width, mission, max_letters, status, events)
        if self.answer is not None:
            lines += captions.draw_answer(width, self.answer)
        return lines

    def _draw_legend(self, scene: Scene, width: int) -> list[np.ndarray]:
        """Draw each agent's colour, return and last action."""
        colours = [sprites.agent_rgb(agent.colour) for agent in scene.agents]
        entries = list(zip(colours, scene.agent_captions(self.last_actions), strict=True))
        max_action_letters = max(len(name) for name in scene.game.actions)
        return captions.draw_legend(width, entries, max_action_letters)

    def _extend_traces(self, env_index: int, scene: Scene) -> list[Trace]:
        """Extend each agent's trace to where it stands now, and return the traces.

        A new episode starts new traces. So does a new trial, which is a further attempt at the
        same task within one episode.
        """
        # `engine_field` reads a value that every game has, and `fields` has the game's own state.
        episode_key = (
            scene.engine_field("episode"),
            scene.engine_field("level_id"),
            scene.fields.get(trials.INDEX),
        )
        step_count = scene.engine_field("step_count")
        previous = self._traces_by_env.get(env_index)
        if (
            previous is not None
            and previous.episode_key == episode_key
            and step_count >= max(1, previous.step_count)  # not rewound, nor at the start
        ):
            traces = previous.traces
        else:
            traces = [scene.new_trace() for _ in scene.agents]
        for trace, agent in zip(traces, scene.agents, strict=True):
            trace.visit(agent.position, scene.shape[1])
        self._traces_by_env[env_index] = _EpisodeTraces(episode_key, step_count, traces)
        return traces

    def _add_ghosts(
        self, sim: Simulator, scene: Scene, episode: Episode, draw_traces: bool
    ) -> None:
        """Add a recorded episode's agents to the scene, as they stood at the scene's step count."""
        level_id = scene.engine_field("level_id")
        if (episode.env_id, episode.level_id) != (self.title, level_id):
            raise InputError(
                f"the replay is of level {episode.level_id} of {episode.env_id}, but this is level "
                f"{level_id} of {self.title}: reset with its level_id first"
            )
        if self._replay is None or self._replay.episode is not episode:
            self._replay = _Replay(episode, _replay_scenes(sim, episode))
        scenes_so_far = self._replay.scenes[: scene.engine_field("step_count") + 1]
        latest = scenes_so_far[-1]

        scene.ghosts = [agent._replace(colour=GHOST_COLOUR) for agent in latest.agents]
        for index, ghost in enumerate(scene.ghosts):
            # Show the cell as it was for the ghost, which may stand in a door that it has opened.
            scene.cells.flat[ghost.position] = latest.cells.flat[ghost.position]
            if draw_traces:
                trace = scene.new_trace()
                for earlier in scenes_so_far:
                    trace.visit(earlier.agents[index].position, scene.shape[1])
                scene.traces.append((GHOST_COLOUR, trace))


def _choose_picture_shape(board_shape: Shape, size: int) -> Shape:
    """Return a (height, width) in pixels that holds whole tiles, with the longer side near `size`.

    A large board may take up to twice `size` to keep its tiles legible. Both sides are even, which
    video codecs need.
    """
    longer_side = max(board_shape)
    legible_tile_size = min(_MIN_LEGIBLE_TILE, 2 * size // longer_side)
    tile_size = max(size // longer_side, legible_tile_size, 1)
    height = board_shape[0] * tile_size
    width = board_shape[1] * tile_size
    return max(_MIN_FRAME_SIDE, height + height % 2), max(_MIN_FRAME_SIDE, width + width % 2)


def _parse_env_indices(env_id: Any, num_envs: int) -> list[int]:
    """Check `env_id`, which is one index or a sequence, array or tensor of them."""
    if isinstance(env_id, Tensor | np.ndarray | np.generic):
        env_id = env_id.tolist()
    indices = list(env_id) if isinstance(env_id, Sequence) else [env_id]
    if not 1 <= len(indices) <= MAX_ENVS_IN_FRAME:
        raise InputError(f"a frame shows 1 to {MAX_ENVS_IN_FRAME} environments, not {len(indices)}")
    return [check_int("env_id", index, 0, num_envs - 1) for index in indices]


def _replay_scenes(sim: Simulator, episode: Episode) -> list[Scene]:
    """Play a recorded episode under the rules of `sim`, and keep the scene at each step."""
    replay_sim = make_replay_sim(sim.setup, episode)
    scenes = [Scene(replay_sim, 0)]
    for action in episode.actions:
        replay_sim.advance([action])
        scenes.append(Scene(replay_sim, 0))
    return scenes
