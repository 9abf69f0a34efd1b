"""`goal_pos` and `goal_position`, against MiniGrid's own."""

import gymnasium
import numpy as np
import pytest
from minigrid.envs import CrossingEnv, DistShiftEnv, LavaGapEnv, MultiRoomEnv

import torchgrid
from torchgrid.interop.gymnasium import TorchgridEnv

MEMBERS = {
    "MiniGrid-DistShift2-v0": (DistShiftEnv, "goal_pos"),
    "MiniGrid-LavaGapS6-v0": (LavaGapEnv, "goal_pos"),
    "MiniGrid-MultiRoom-N2-S4-v0": (MultiRoomEnv, "goal_pos"),
    "MiniGrid-SimpleCrossingS9N2-v0": (CrossingEnv, "goal_position"),
}


def typed(value):
    """The value, its type and the types of its entries."""
    entries = [*value] if isinstance(value, tuple | np.ndarray) else [value]
    return type(value), entries, [*map(type, entries)]


@pytest.mark.parametrize("env_id", MEMBERS)
def test_the_value_and_type_are_minigrids(env_id):
    minigrid_class, member = MEMBERS[env_id]
    real = gymnasium.make(env_id).unwrapped
    assert isinstance(real, minigrid_class)
    env = gymnasium.make(f"torchgrid/{env_id}", compile=False).unwrapped
    assert typed(getattr(env, member, "absent")) == typed(getattr(real, member, "absent"))

    real.reset(seed=1)
    batch = torchgrid.from_minigrid([real], compile=False)
    env = TorchgridEnv(batch.sim.game, levels=batch.levels, compile=False)
    env.reset()
    assert typed(getattr(env, member)) == typed(getattr(real, member))
    assert not hasattr(env, "goal_position" if member == "goal_pos" else "goal_pos")
    with pytest.raises(AttributeError):
        setattr(env, member, (1, 1))


def test_each_environment_of_a_vector_has_its_own_goal():
    envs = gymnasium.make_vec("torchgrid/MiniGrid-MultiRoom-N2-S4-v0", 3, compile=False, slip=0.1)
    envs.reset(seed=0)
    goals = envs.get_attr("goal_pos")
    assert len({*goals}) == 3
    for grid, goal in zip(envs.get_attr("grid"), goals, strict=True):
        assert grid.get(*goal).type == "goal"


def test_four_rooms_keeps_its_parameter_of_that_name():
    env = gymnasium.make("torchgrid/MiniGrid-FourRooms-v0", goal_pos=(3, 15), compile=False)
    assert env.unwrapped.goal_pos == (3, 15)
