import io

import numpy as np
import pytest
import torch
from PIL import Image

import torchgrid
from torchgrid.game import MultiAgentGame
from torchgrid.render import top_down
from torchgrid.render.scene import Scene
from torchgrid.trainers.page.pictures import BLANK_TILE, TILE_SIZE, TileAtlas, draw_episodes
from torchgrid.trainers.page.replay import replay

CASES = [
    ("MiniGrid-KeyCorridorS3R1-v0", {}),
    ("MiniGrid-Dynamic-Obstacles-5x5-v0", {"view": "full"}),
    ("MiniGrid-MultiRoom-N2-S4-v0", {"trials": 2, "max_steps": 4}),
    ("GridWorlds-CollectGemsMultiAgentUndirected-v0", {"view": "agent"}),
    ("XLand-MiniGrid-R1-9x9-v0", {}),
    ("rware-tiny-2ag-v2", {}),
    ("Overcooked-cramped_room-v2", {}),
]


def assemble(atlas_image, indices):
    """Paste a picture together from its tiles, without any blank padding."""
    is_drawn = indices != BLANK_TILE
    indices = indices[is_drawn.any(1)][:, is_drawn.any(0)]
    columns = TileAtlas.shape["columns"]
    tiles = atlas_image.reshape(-1, TILE_SIZE, columns, TILE_SIZE, 3)
    cells = tiles[indices // columns, :, indices % columns]
    return cells.swapaxes(1, 2).reshape(len(indices) * TILE_SIZE, -1, 3)


@pytest.mark.parametrize(("task", "options"), CASES, ids=[task for task, _ in CASES])
def test_the_tiles_make_up_the_renderers_own_pictures(task, options):
    sim = torchgrid.make(task, 2, compile=False, **options).sim
    agent_shape = (sim.game.agent_count,) if isinstance(sim.game, MultiAgentGame) else ()
    generator = torch.Generator().manual_seed(0)
    actions = torch.randint(len(sim.game.actions), (8, 2, *agent_shape), generator=generator)
    replayed = replay(sim, [5, 6], [7, 8], [actions[:3, 0].tolist(), actions[:, 1].tolist()])
    atlas = TileAtlas()
    _, pictures = draw_episodes(replayed, atlas)
    atlas_image = np.asarray(Image.open(io.BytesIO(atlas.to_png())))

    sim.reset(level_ids=[5, 6], event_keys=[7, 8])
    last_agent = len(pictures.boards) - 1
    for step_actions, frame in zip(actions, pictures.frame_of_step, strict=False):
        scene = Scene(sim, 1, last_agent if agent_shape else None)
        for draw, indices in (
            (top_down.draw_full_state, pictures.boards[last_agent][frame]),
            (top_down.draw_observation, pictures.observations[last_agent][frame]),
        ):
            picture = assemble(atlas_image, indices)
            np.testing.assert_array_equal(picture, draw(scene, picture.shape[:2]))
        sim.advance(step_actions)


def test_a_state_that_recurs_is_stored_once():
    sim = torchgrid.make("MiniGrid-Empty-5x5-v0", compile=False).sim
    (pictures,) = draw_episodes(replay(sim, [0], [0], [[0] * 9]), TileAtlas())  # It turns left.
    assert pictures.frame_of_step.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert len(pictures.boards[0]) == 4
