import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from minigrid.wrappers import ImgObsWrapper

from tests.helpers import DOOR_KEY, IDS, ROOM, eager
from torchgrid import generate_levels


@pytest.mark.filterwarnings("error", "ignore:.*is out of date")
@pytest.mark.parametrize("env_id", IDS)
def test_every_id_passes_the_checker(env_id):
    check_env(
        gymnasium.make(f"torchgrid/{env_id}", compile=False).unwrapped,
        skip_render_check=True,
        skip_close_check=True,
    )
    envs = gymnasium.make_vec(f"torchgrid/{env_id}", 3, compile=False)
    assert envs.reset(seed=0)[0] in envs.observation_space
    assert envs.step(envs.action_space.sample())[0] in envs.observation_space


def test_the_single_env_is_the_same_game():
    env = gymnasium.make(
        f"torchgrid/{DOOR_KEY}", compile=False, render_mode="rgb_array", max_steps=2
    )
    env, twin = (
        gymnasium.wrappers.RecordEpisodeStatistics(ImgObsWrapper(env)),
        eager(seed=4, max_steps=2),
    )
    _, info = env.reset(seed=4)
    assert info["mission"].startswith("use the key") and np.array_equal(env.render(), twin.render())
    for action in (1, 2):
        image, _, terminated, truncated, info = env.step(action)
        assert np.array_equal(image, twin.sim.advance([action])["observation"][0])
    assert (terminated, truncated, info["episode"]["l"]) == (False, True, 2)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_vector_env_equals_gymnasiums_loop_over_single_ones(mode):
    options = {
        "compile": False,
        "max_steps": 6,
        "levels": generate_levels(ROOM, 1, height=4, width=5),
        "height": 4,
        "width": 5,
    }
    batched = gymnasium.make_vec(f"torchgrid/{ROOM}", 4, autoreset_mode=mode, **options)
    looped = gymnasium.make_vec(f"torchgrid/{ROOM}", 4, "sync", {"autoreset_mode": mode}, **options)
    assert batched.metadata["autoreset_mode"] == mode
    pair = [gymnasium.wrappers.vector.RecordEpisodeStatistics(envs) for envs in (batched, looped)]
    for envs in pair:
        envs.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=(40, 4)):
        (*ours, info), (*theirs, expected) = (envs.step(action) for envs in pair)
        np.testing.assert_equal(ours, theirs)
        np.testing.assert_equal(
            list(info.get("final_obs", ())), list(expected.get("final_obs", ()))
        )
    assert list(pair[0].return_queue) == list(pair[1].return_queue) and 1 in pair[0].return_queue
    assert list(pair[0].length_queue) == list(pair[1].length_queue)
