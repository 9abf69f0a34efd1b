"""The pictures of a page, as grids of indices into one atlas of tiles.

The renderer chooses what each cell shows, and draws each tile, exactly as it does for a video. But
no picture is ever assembled here. An agent that fails mostly walks in circles, so an episode's
distinct states, its *frames*, are laid out only once each. For that reason there are no traces of
where an agent has walked, which would make every step's picture differ.
"""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchgrid.engine import trials
from torchgrid.engine.hashing import hash_each
from torchgrid.engine.sim import Sim
from torchgrid.engine.state import state_key
from torchgrid.game import Fields, Game, MultiAgentGame, Thing
from torchgrid.game.overrides import parts_of
from torchgrid.render.scene import NO_OVERLAY, UNSEEN_CELL, Overlay, Scene, things_by_cell_value
from torchgrid.render.tiles import HIGHLIGHT_OFFSET, draw_tile
from torchgrid.render.top_down import Layout, lay_out_full_state, lay_out_observation
from torchgrid.trainers.page.contents import AtlasShape
from torchgrid.trainers.page.replay import Replay, wrap_states

TILE_SIZE = 64  # pixels
BLANK_TILE = 0  # The page draws nothing for this index.

_ATLAS_COLUMNS = 32
_MAX_LIVE_ENVS = 256  # A simulator keeps the views of this many environments, which a scene reads.


class _Tile(NamedTuple):
    """All that decides a tile's pixels."""

    things: tuple[Thing, ...] | None  # None for a cell that the agent does not see
    overlay: Overlay
    is_highlighted: bool


class TileAtlas:
    """Numbers the distinct tiles of all games on a page, from 1, and draws them into one image."""

    shape = AtlasShape(tile_size=TILE_SIZE, columns=_ATLAS_COLUMNS)

    def __init__(self) -> None:
        self._indices: dict[_Tile, int] = {}
        # For each game and each value of a cell, the index of its tile without an overlay. That is
        # `BLANK_TILE` until the value has been met.
        self._plain_indices: dict[Game, np.ndarray] = {}

    def tile_indices(self, game: Game, layout: Layout) -> np.ndarray:
        """Return the index `[rows, columns]` of each cell's tile."""
        plain_indices = self._plain_indices.get(game)
        if plain_indices is None:
            plain_indices = np.full(2 * HIGHLIGHT_OFFSET, BLANK_TILE, np.int32)
            self._plain_indices[game] = plain_indices
        cells = layout.cells
        indices = plain_indices[cells]
        if indices.min() == BLANK_TILE:
            for value in np.unique(cells).tolist():
                plain_indices[value] = self._find_or_add(game, value, NO_OVERLAY)
            indices = plain_indices[cells]
        height, width = cells.shape
        for (row, column), overlay in layout.overlays.items():
            if 0 <= row < height and 0 <= column < width:
                indices[row, column] = self._find_or_add(game, cells.item(row, column), overlay)
        return indices

    def to_png(self) -> bytes:
        """Draw every tile."""
        rows = len(self._indices) // _ATLAS_COLUMNS + 1
        image = Image.new("RGB", (_ATLAS_COLUMNS * TILE_SIZE, rows * TILE_SIZE))
        for tile, index in self._indices.items():
            row, column = divmod(index, _ATLAS_COLUMNS)
            pixels = draw_tile(tile.things, tile.overlay, TILE_SIZE, tile.is_highlighted)
            image.paste(pixels.convert("RGB"), (column * TILE_SIZE, row * TILE_SIZE))
        file = io.BytesIO()
        image.save(file, "png")
        return file.getvalue()

    def _find_or_add(self, game: Game, cell_value: int, overlay: Overlay) -> int:
        things = things_by_cell_value(game).get(cell_value % HIGHLIGHT_OFFSET)
        tile = _Tile(things, overlay, is_highlighted=cell_value >= HIGHLIGHT_OFFSET)
        return self._indices.setdefault(tile, len(self._indices) + 1)


class EpisodePictures(NamedTuple):
    """The pictures of an episode with T steps and F frames.

    Attributes:
        frame_of_step: `[T + 1]`, the frame of the first state and of that after each step.
        missions: The mission in each frame.
        boards: For each agent, the tile indices `[F, rows, columns]` of the board, on which the
            cells that this agent sees are highlighted.
        observations: The same for the picture of what each agent observes.
    """

    frame_of_step: np.ndarray
    missions: list[str]
    boards: list[np.ndarray]
    observations: list[np.ndarray]


def draw_episodes(replay: Replay, atlas: TileAtlas) -> list[EpisodePictures]:
    """Lay out the frames of each episode. This overwrites the state of the replay's simulator."""
    sim = replay.sim
    pictures = []
    for episode, length in enumerate(replay.lengths):
        states = {name: value[: length + 1, episode] for name, value in replay.states.items()}
        hashes = hash_each({name: states[state_key(name)] for name in sim.world})
        _, first_steps, frame_of_step = np.unique(
            hashes.cpu().numpy(), return_index=True, return_inverse=True
        )
        # Frames are numbered in the order of time, as similar neighbours compress better.
        order = first_steps.argsort()
        frame_steps = torch.from_numpy(first_steps[order]).to(sim.device)
        frames = {name: value[frame_steps] for name, value in states.items()}
        pictures.append(_draw_frames(sim, frames, order.argsort()[frame_of_step], atlas))
    return pictures


def _draw_frames(
    sim: Sim, frames: Fields, frame_of_step: np.ndarray, atlas: TileAtlas
) -> EpisodePictures:
    missions = []
    boards = []
    observations = []
    agent_ids: list[int | None] = [None]  # In a game with turns, that is whoever acts next.
    if isinstance(sim.game, MultiAgentGame):
        agent_ids = list(range(sim.game.agent_count))
    for agent_id in agent_ids:
        agent_boards = []
        agent_observations = []
        for scene in _make_scenes(sim, frames, agent_id):
            agent_boards.append(atlas.tile_indices(sim.game, lay_out_full_state(scene)))
            agent_observations.append(atlas.tile_indices(sim.game, lay_out_observation(scene)))
            if agent_id == agent_ids[0]:
                missions.append(_describe_mission(scene))
        boards.append(_stack_with_padding(agent_boards))
        observations.append(_stack_with_padding(agent_observations))
    return EpisodePictures(frame_of_step, missions, boards, observations)


class _SceneWithSight(Scene):
    """A scene whose field of view was found beforehand, since that is far quicker for a batch."""

    sight: tuple[np.ndarray, np.ndarray]  # what `window` returns

    def window(self) -> tuple[np.ndarray, np.ndarray]:
        return self.sight

    def visible_positions(self) -> np.ndarray:
        _, positions = self.sight
        return positions[positions >= 0]


def _make_scenes(sim: Sim, frames: Fields, agent_id: int | None) -> Iterator[Scene]:
    """Yield the scene of each state `[F, ...]`. Use each before taking the next."""
    cells, positions = _find_sight(sim, frames, agent_id)
    batch_size = min(sim.num_envs, _MAX_LIVE_ENVS)
    for frame in range(len(cells)):
        env_index = frame % batch_size
        if env_index == 0:  # A scene reads a live environment, so the next frames are put in those.
            for name, live in sim.state.items():
                batch = frames[name][frame : frame + batch_size]
                live[: len(batch)] = batch
        scene = _SceneWithSight(sim, env_index, agent_id)
        scene.sight = (cells[frame], positions[frame])
        yield scene


def _find_sight(sim: Sim, frames: Fields, agent_id: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Do what `Scene.window` does, for all states `[F, ...]` at once."""
    if sim.setup.observer.full:  # No picture has a field of view.
        unused = np.empty((len(frames["board"]), 0))
        return unused, unused
    state = wrap_states(sim, frames)
    vision = parts_of(sim.game).vision
    position: Tensor = vision.acting(state) if agent_id is None else state.agent[:, agent_id]
    sight = vision.sight(state, sim.setup.observer.window, position)
    cells = torch.where(sight.seen, sight.cells.long(), UNSEEN_CELL)
    positions = torch.where(sight.seen, sight.positions.long(), -1)
    return cells.contiguous().cpu().numpy(), positions.contiguous().cpu().numpy()


def _describe_mission(scene: Scene) -> str:
    mission = scene.parts.missions.goal_text(scene.fields)
    if trials.INDEX in scene.fields:  # a meta-RL episode, with several attempts at one task
        return f"{mission} (trial {scene.fields[trials.INDEX] + 1})"
    return mission


def _stack_with_padding(pictures: list[np.ndarray]) -> np.ndarray:
    """Stack grids of tile indices. Their sizes can differ, as between the trials of an episode."""
    rows = max(picture.shape[0] for picture in pictures)
    columns = max(picture.shape[1] for picture in pictures)
    stacked = np.full((len(pictures), rows, columns), BLANK_TILE, np.int32)
    for frame, picture in zip(stacked, pictures, strict=True):
        frame[: picture.shape[0], : picture.shape[1]] = picture
    return stacked
