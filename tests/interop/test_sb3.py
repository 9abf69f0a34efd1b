import gymnasium
import numpy as np
import pytest
from minigrid.wrappers import FlatObsWrapper, ImgObsWrapper
from stable_baselines3.common.env_util import make_vec_env

from tests.helpers import ROOM
from torchgrid import InputError, sb3_vec_env

GO_TO = "MiniGrid-GoToDoor-5x5-v0"


@pytest.mark.filterwarnings("ignore:.*the image leaves out")
@pytest.mark.parametrize(
    ("form", "wrapper"), [("image", ImgObsWrapper), ("flat", FlatObsWrapper), ("dict", None)]
)
def test_the_batch_equals_sb3s_loop_over_single_environments(form, wrapper):
    options = {"compile": False, "max_steps": 3}
    ours = sb3_vec_env(GO_TO, 4, observation=form, **options)
    theirs = make_vec_env(
        lambda: gymnasium.make(f"torchgrid/{GO_TO}", mission_text=form == "flat", **options),
        4,
        wrapper_class=wrapper,
    )
    assert ours.observation_space == theirs.observation_space
    assert ours.seed(3) == theirs.seed(3)
    np.testing.assert_equal(
        ours.reset(), dict(theirs.reset()) if form == "dict" else theirs.reset()
    )
    limits = set()
    for action in np.random.default_rng(0).integers(7, size=(40, 4)):
        (*mine, infos), (*same, expected) = ours.step(action), theirs.step(action)
        np.testing.assert_equal(mine, same)
        for info, other, done in zip(infos, expected, mine[2], strict=True):
            for key in ("TimeLimit.truncated", "terminal_observation"):
                np.testing.assert_equal(info.get(key), other.get(key))
            assert not done or all(info["episode"][k] == other["episode"][k] for k in "rl")
            limits |= {info["TimeLimit.truncated"]} if done else set()
    assert limits == {False, True}
    assert ours.get_attr("agent_pos", [1, 2]) == theirs.get_attr("agent_pos", [1, 2])


def test_it_renders_and_says_what_it_cannot_do():
    envs = sb3_vec_env(ROOM, 2, compile=False, render_mode="rgb_array", frame_size=64)
    assert envs.reset().shape == (2, 3, 8, 8) and envs.render().std() > 0
    with pytest.warns(UserWarning, match="has a mission"):
        sb3_vec_env(GO_TO, compile=False)
    with pytest.raises(InputError, match="observation"):
        sb3_vec_env(ROOM, observation="pixels")
