import enum
import pickle

import gymnasium
import numpy as np
import pytest
from minigrid import envs as stock
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Goal, Key
from minigrid.envs import EmptyEnv
from minigrid.wrappers import FullyObsWrapper, NoDeath

from torchgrid import InputError, from_minigrid


def ready(env):
    env = gymnasium.make(env) if isinstance(env, str) else env
    env.reset(seed=0)
    return env


class OwnReward(EmptyEnv):
    def _reward(self):
        return 1


class Treasure(Goal):
    def can_pickup(self):
        return True


class OwnObject(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.put_obj(Treasure(), 3, 3)


class Gap(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.grid.set(0, 3, None)


def changed(kind, change, seed=0, **options):
    """An instance of a user's subclass, which calls `change` at the end of each reset."""

    class Own(kind):
        def reset(self, **arguments):
            super().reset(**arguments)
            change(self)
            return self.gen_obs(), {}

    env = Own(**options)
    env.reset(seed=seed)
    return env


def setting(**values):
    return lambda env: vars(env).update(values)


def holding_the_key(env):
    at = next(i for i, thing in enumerate(env.grid.grid) if isinstance(thing, Key))
    env.carrying, env.grid.grid[at] = env.grid.grid[at], None
    env.agent_pos, env.agent_dir = (env.door.cur_pos[0] - 1, env.door.cur_pos[1]), 0


def another_target(env):
    """The text still names the first."""
    things = [thing for thing in env.grid.grid if thing and thing.can_pickup()]
    other = max(things, key=lambda t: (t.color, t.type) != (env.targetColor, env.targetType))
    env.targetColor, env.targetType = other.color, other.type


def own_words(env):
    env.mission = f"Bring me thing number {env.agent_dir}!"


REVERSED = enum.IntEnum("Actions", "done toggle drop pickup forward right left", start=0)
MOVES = enum.IntEnum("Actions", "forward left right", start=0)
THREE = gymnasium.spaces.Discrete(3)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (stock.UnlockEnv, holding_the_key),
        (stock.UnlockEnv, setting(mission="do it")),
        (stock.UnlockEnv, own_words),
        (stock.UnlockPickupEnv, own_words),
        (stock.FetchEnv, own_words),
        (stock.FetchEnv, another_target),
        (stock.PutNearEnv, own_words),
        (stock.GoToDoorEnv, setting(mission="find it", see_through_walls=False)),
        (stock.GoToObjectEnv, setting(actions=REVERSED)),
        (stock.KeyCorridorEnv, setting(see_through_walls=True)),
        (stock.MemoryEnv, setting(action_space=THREE)),
        (EmptyEnv, setting(action_space=THREE)),
        (EmptyEnv, setting(action_space=THREE, actions=MOVES, max_steps=9, agent_view_size=3)),
        (EmptyEnv, lambda env: vars(env).update(carrying=Box("red", Key("blue")))),
        (stock.DoorKeyEnv, setting(actions=REVERSED, see_through_walls=True)),
    ],
)
def test_a_subclass_plays_as_it_does_in_minigrid(kind, change):
    options = {"size": 9} if kind is stock.MemoryEnv else {}
    envs = [changed(kind, change, seed, **options) for seed in range(12)]
    batch = pickle.loads(pickle.dumps(from_minigrid(envs, compile=False)))
    data = batch.reset()
    assert batch.mission_text(data) == [env.mission for env in envs]
    assert batch.action_spec.space.n == envs[0].action_space.n
    assert np.array_equal(data["observation"], [env.gen_obs()["image"] for env in envs])
    live, rewards = set(range(12)), []
    for actions in np.random.default_rng(0).integers(envs[0].action_space.n, size=(150, 12)):
        ours = batch.sim.advance(actions)
        for row in sorted(live):
            seen, reward, terminated, truncated, _ = envs[row].step(actions[row])
            assert np.array_equal(ours["observation"][row], seen["image"])
            assert (ours["terminated"][row], ours["truncated"][row]) == (terminated, truncated)
            assert ours["reward"][row].item() == pytest.approx(reward)
            rewards.append(reward)
            live -= {row} if terminated or truncated else set()
    assert max(rewards) > 0.5 or change not in (holding_the_key, another_target)


def test_a_wrapper_that_changes_the_game_is_named(recwarn):
    from_minigrid([ready(FullyObsWrapper(gymnasium.make("MiniGrid-Empty-5x5-v0")))], compile=False)
    assert not [w for w in recwarn if "leaves out" in str(w.message)]
    with pytest.warns(UserWarning, match="leaves out the wrappers NoDeath, TimeLimit"):
        limited = gymnasium.make("MiniGrid-Empty-5x5-v0", max_episode_steps=3)
        from_minigrid([ready(NoDeath(limited, ("lava",)))], compile=False)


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
        (lambda: [changed(EmptyEnv, lambda env: env.step(0))], "not at the start"),
        (lambda: [changed(EmptyEnv, setting(actions=MOVES))], "action 3 must be just one of"),
        (lambda: [changed(EmptyEnv, setting(grid=Grid(9, 9)))], "grid of another size"),
        (lambda: [changed(EmptyEnv, setting(carrying=Goal()))], "carries a goal"),
        (lambda: [changed(EmptyEnv, setting(action_space=gymnasium.spaces.Box(0, 1)))], "Discrete"),
        (
            lambda: [changed(EmptyEnv, setting()), changed(EmptyEnv, setting(action_space=THREE))],
            "mix",
        ),
        (lambda: [changed(EmptyEnv, lambda e: setting(process_vis=0)(e.grid))], "in process_vis"),
        (
            lambda: [changed(EmptyEnv, lambda e: setting(toggle=0)(e.grid.get(0, 0)))],
            "object of its",
        ),
        (
            lambda: [changed(EmptyEnv, lambda e: e.put_obj(Door("red", True, True), 2, 2))],
            "both open",
        ),
        (lambda: [changed(stock.UnlockPickupEnv, setting(obj=Ball()))], "its target is a ball"),
        (lambda: [changed(stock.UnlockPickupEnv, setting(carrying=Box("red")))], "a second box"),
        (
            lambda: [changed(stock.FetchEnv, setting(targetType="box"))],
            "target that its task never",
        ),
        (lambda: [changed(stock.MemoryEnv, setting(actions=REVERSED), size=9)], "renumbers"),
        (
            lambda: [changed(stock.RedBlueDoorEnv, lambda e: e.blue_door.toggle(e, 0))],
            "starts open",
        ),
    ],
)
def test_what_cannot_be_carried_over_is_refused(envs, cause):
    with pytest.raises(InputError, match=cause):
        from_minigrid(envs(), compile=False)


def test_a_subclass_that_only_sets_a_colour_is_carried_over():
    class Prize(Goal):
        def __init__(self):
            super().__init__()
            self.color = "purple"

    env = ready(EmptyEnv(size=5))
    env.put_obj(Prize(), 2, 1)
    batch = from_minigrid([env], compile=False)
    assert np.array_equal(batch.reset()["observation"][0], env.gen_obs()["image"])
    assert batch.sim.advance([2])["reward"].item() == pytest.approx(env.step(2)[1])
