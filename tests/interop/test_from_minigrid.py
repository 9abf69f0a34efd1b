import gymnasium
import numpy as np
import pytest
from minigrid.core.world_object import Goal
from minigrid.envs import EmptyEnv

from torchgrid import InputError, from_minigrid


def ready(env):
    env = gymnasium.make(env) if isinstance(env, str) else env
    env.reset(seed=0)
    return env


class OwnReward(EmptyEnv):
    def _reward(self):
        return 1


class Treasure(Goal):
    pass


class OwnObject(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.put_obj(Treasure(), 3, 3)


class Gap(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.grid.set(0, 3, None)


def test_each_row_starts_its_own_layout_again():
    envs = [gymnasium.make("MiniGrid-DoorKey-8x8-v0", max_steps=1) for _ in range(3)]
    images = [env.reset(seed=seed)[0]["image"] for seed, env in enumerate(envs)]
    batch = from_minigrid(envs, compile=False)
    assert np.array_equal(batch.reset()["observation"], images)
    assert np.array_equal(batch.sim.step([1, 1, 1])["observation"], images)


@pytest.mark.parametrize(
    ("envs", "cause"),
    [
        (lambda: [], "one or more"),
        (lambda: [ready("CartPole-v1")], "not a MiniGrid environment"),
        (lambda: [EmptyEnv()], r"call its reset\(\) first"),
        (lambda: [ready(EmptyEnv()), ready(EmptyEnv(size=5))], r"number 1 has the size \(5, 5\)"),
        (lambda: [ready(EmptyEnv()), ready("MiniGrid-DoorKey-8x8-v0")], "the class DoorKeyEnv"),
        (lambda: [ready(OwnReward())], "rules of its own, in _reward"),
        (lambda: [ready(OwnObject())], "object of its own, a Treasure"),
        (lambda: [ready(Gap())], r"edge at \(x, y\) = \(0, 3\)"),
        (lambda: [ready("BabyAI-GoToObj-v0")], "not supported yet"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(envs, cause):
    with pytest.raises(InputError, match=cause):
        from_minigrid(envs(), compile=False)
