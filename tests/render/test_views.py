"""What each of the three views draws, with traces, replays and captions."""

import numpy as np
import pytest
import torch

import torchgrid
from tests.helpers import (
    DOOR_KEY,
    IDS,
    ROOM,
    SOKOBAN,
    drawn,
    eager,
    every,
    play,
    random_actions,
)
from torchgrid import InputError, RenderView
from torchgrid.observe import sprites
from torchgrid.render import tiles

FULL, OBSERVED, PERSPECTIVE = RenderView
MULTI = "GridWorlds-CollectGemsMultiAgentUndirected-v0"


def count(frame, colour):
    return int((frame == sprites.PALETTE.get(colour, colour)).all(2).sum())


@pytest.mark.parametrize("env_id", every(IDS, each_class=False))
def test_every_game_draws_its_agent_in_every_view(env_id):
    env = eager(env_id, frame_size=300)
    views = (
        RenderView if env_id.startswith("GridWorlds") or "Random" in env_id else (FULL, OBSERVED)
    )
    frames = [env.render(view) for view in views]
    assert {frame.shape for frame in frames} == {frames[0].shape} and frames[0].dtype == np.uint8
    assert all(count(frame, "red") for frame in frames)


def test_things_are_drawn_where_the_state_has_them():
    frame = drawn(DOOR_KEY, "######\n#>.#G#\n#..#.#\n######", frame_size=384).render()
    tiles = frame.reshape(4, 64, 6, 64, 3).transpose(0, 2, 1, 3, 4)
    assert count(tiles[1, 1], "red") == count(frame, "red") > 0
    assert count(tiles[1, 4], "green") == count(frame, "green") > 0
    assert (
        count(tiles[2, 4], sprites.GROUND) > 3000 and count(tiles[2, 2], sprites.GROUND) == 0
    )  # shaded


def test_a_small_level_in_a_padded_batch_fills_the_frame():
    small = "#####\n#@$.#\n#   #\n#   #\n#####"
    large = "\n".join(["#" * 20, "#@$." + " " * 15 + "#", *["#" + " " * 18 + "#"] * 17, "#" * 20])
    env = drawn(SOKOBAN, f"{small}\n\n{large}", frame_size=500)
    env.reset(level_ids=[0])
    assert np.array_equal(env.render(), drawn(SOKOBAN, small, frame_size=500).render())


def test_nothing_hidden_leaks_into_the_agents_view():
    level = "#######\n#..#{}.#\n#>{}#..#\n#######\nQ = grey box holding red key"
    first, second = (drawn(DOOR_KEY, level.format(*things)) for things in ("GB", "LQ"))
    assert np.array_equal(first.render(OBSERVED), second.render(OBSERVED))
    assert not np.array_equal(first.render(FULL), second.render(FULL))


def test_the_agents_view_has_no_trace_where_it_cannot_see():
    env = drawn(DOOR_KEY, "#######\n#>...G#\n#######")
    for _ in range(3):
        env.render()
        play(env, "forward")
    assert np.array_equal(env.render(OBSERVED), env.render(OBSERVED, draw_traces=False))
    play(env, "turn left", "turn left")
    assert not np.array_equal(env.render(OBSERVED), env.render(OBSERVED, draw_traces=False))


@pytest.mark.parametrize("view", RenderView)
def test_traces_show_the_path_and_clear_with_the_episode(view):
    env = drawn(ROOM, "######\n#A..G#\n######")
    start = env.render(view)
    env.sim.step([3])
    assert not np.array_equal(env.render(view), env.render(view, draw_traces=False))
    env.sim.step([3])
    env.sim.step([3])
    assert np.array_equal(env.render(view), start)


def test_the_perspective_view_has_depth_and_height():
    def ball(distance, before="."):
        row = "#>" + "." * (distance - 2) + before + "O" + "." * (7 - distance) + "#"
        blue = (
            drawn(
                DOOR_KEY,
                "\n".join(["#" * 10, *["#........#"] * 3, row, *["#........#"] * 4, "#" * 10]),
            )
            .render(PERSPECTIVE)
            .astype(int)
        )
        return (blue[..., 2] > blue[..., 0] + 90).sum()

    assert ball(2) > 1.3 * ball(5) > 0
    assert ball(5, before="#") > 0.9 * ball(5)  # A wall in front of it hides almost nothing.


@pytest.mark.parametrize("distance", [2, 4, 6])
def test_the_floor_of_a_room_of_one_cell_shows_in_perspective(distance):
    def floor_pixels(cell):
        row = ("#>" + "#" * (distance - 1) + cell).ljust(9, "#")
        walls = ["#" * 9] * 4
        frame = drawn(DOOR_KEY, "\n".join([*walls, row, *walls])).render(PERSPECTIVE)
        return (frame[..., 0] > 230).sum()

    assert floor_pixels(".") > floor_pixels("#") + 200


@pytest.mark.parametrize(
    ("level", "is_crosswise"),
    [
        ("#######\n#..#..#\n#>.Z..#\n#..#..#\n#######", True),
        ("#######\n#>....#\n###Z###\n#.....#\n#######", False),
    ],
)
def test_an_open_doors_posts_stand_against_its_wall(level, is_crosswise):
    frame = drawn(DOOR_KEY, f"{level}\nZ = blue open door").render(PERSPECTIVE)
    is_top_of_post = (frame == sprites.PALETTE["blue"]).all(2)
    rows, columns = (np.flatnonzero(is_top_of_post.any(axis)) for axis in (1, 0))
    # The way through the door is a gap between the two posts.
    assert (np.diff(columns).max() > 10) == is_crosswise
    assert (np.diff(rows).max() > 10) != is_crosswise


def test_colours_and_door_states_can_be_told_apart_in_perspective():
    names = [
        f"{colour} {kind}"
        for colour in ("red", "blue")
        for kind in ("key", "ball", "box", "open door", "closed door", "locked door")
    ]
    frames = np.stack(
        [drawn(DOOR_KEY, f"#####\n#>.Z#\n#####\nZ = {name}").render(PERSPECTIVE) for name in names]
    ).astype(int)
    differing = (np.abs(frames[:, None] - frames).max(4) > 40).sum((2, 3))
    assert (differing + 10**6 * np.eye(len(names)) > 100).all()


def test_agent_id_picks_whom_to_follow():
    env = eager(MULTI, view="agent", view_size=1)
    assert count(env.render(OBSERVED, agent_id=1), "blue") and not count(
        env.render(OBSERVED, agent_id=1), "red"
    )
    assert count(env.render(OBSERVED), "red")


def test_a_replay_is_drawn_in_pastel_green_on_its_own_level_only():
    env = eager(ROOM, 2)
    expert = torchgrid.solve(env).episode(0)
    assert (
        count(env.render(replay=expert), "pastel green") > count(env.render(), "pastel green") == 0
    )
    with pytest.raises(InputError, match="the replay is of level"):
        env.render(env_id=1, replay=expert)


def test_captions_and_tiles():
    env = eager(num_envs=4)
    single = env.render(env_id=3)
    tiled = env.render(env_id=range(4))
    captioned = env.render(env_id=3, caption=True)
    assert np.array_equal(tiled[-512:, -512:], single) and np.array_equal(captioned[:512], single)
    env.sim.advance(torch.full((4,), 6))
    assert not np.array_equal(env.render(env_id=3, caption=True)[512:], captioned[512:])


def test_a_very_large_map_gets_small_tiles():
    assert eager(ROOM, height=255, width=101).render().shape == (1020, 404, 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env_id": 2}, "env_id must be .* 0 to 1"),
        ({"agent_id": 4}, "agent_id"),
        ({"view_mode": 3}, "no view 3"),
        ({"env_id": []}, "1 to 64"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        eager(MULTI, 2).render(**options)


def test_frames_stay_the_same_when_the_cache_of_tiles_is_emptied(monkeypatch):
    def frames():
        tiles.cached_atlas.cache_clear()
        env = eager(frame_size=96)
        return [(env.sim.step(action), env.render())[1] for action in random_actions(env, 40)]

    roomy = frames()
    monkeypatch.setattr(tiles, "_MAX_CACHED_TILES", 3)
    assert np.array_equal(frames(), roomy)
