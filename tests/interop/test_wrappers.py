"""MiniGrid's own wrappers and attributes, on the adapter and on the real thing."""

import inspect
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from minigrid import wrappers

from tests.helpers import DOOR_KEY, ROOM
from torchgrid import from_minigrid

LAVA, FETCH = "MiniGrid-LavaCrossingS9N1-v0", "MiniGrid-Fetch-8x8-N3-v0"
WRAPPERS = {
    name: value
    for name, value in vars(wrappers).items()
    if inspect.isclass(value) and value.__module__ == wrappers.__name__
}
ARGUMENTS = {
    "NoDeath": {"no_death_types": ("lava",)},
    "ViewSizeWrapper": {"agent_view_size": 5},
    "ReseedWrapper": {"seeds": [3]},
    "StochasticActionWrapper": {"prob": 0.5},
}


def pair(env_id, **options):
    """The real environment, and the adapter with the level that seed 3 gives there."""
    real = gymnasium.make(env_id, **options)
    real.reset(seed=3)
    levels = from_minigrid([real], compile=False).levels
    options |= {"levels": levels, "max_steps": real.unwrapped.max_steps, "mission_text": True}
    return real, gymnasium.make(f"torchgrid/{env_id}", compile=False, **options)


@pytest.mark.filterwarnings("ignore:.*ReseedWrapper")
@pytest.mark.parametrize("env_id", [DOOR_KEY, LAVA, FETCH])
@pytest.mark.parametrize("name", WRAPPERS)
def test_every_wrapper_gives_what_it_gives_on_minigrid(name, env_id):
    assert name in (Path(__file__).parents[2] / "docs" / "minigrid.md").read_text()
    real, ours = (WRAPPERS[name](env, **ARGUMENTS.get(name, {})) for env in pair(env_id))
    if (name, env_id) == ("DirectionObsWrapper", FETCH):
        for env in (real, ours):
            with pytest.raises(ValueError, match="Goal"):
                env.reset()
        return
    np.testing.assert_equal(ours.reset(seed=3)[0], real.reset(seed=3)[0])
    for env in (real, ours):  # MiniGrid has drawn its level from this generator
        env.unwrapped.np_random = np.random.default_rng(0)
    rewards, random = [], np.random.default_rng(1)
    for _ in range(25 if "RGB" in name else 200):
        action = random.choice([0, 1, 2, 2, 2, 3, 4, 5])
        (seen, reward, *ends, _), (same, paid, *ended, _) = ours.step(action), real.step(action)
        np.testing.assert_equal(seen, same)
        assert (reward, ends) == (pytest.approx(paid), ended)
        assert (seen in ours.observation_space) == (same in real.observation_space)
        rewards.append(reward)
        if any(ends):
            break
    assert (name, env_id) != ("NoDeath", LAVA) or -1 in rewards[:-1]


@pytest.mark.parametrize("env_id", [DOOR_KEY, FETCH, "MiniGrid-BlockedUnlockPickup-v0"])
def test_the_attributes_are_minigrids(env_id):
    real, ours = (env.unwrapped for env in pair(env_id, agent_view_size=5))
    assert ours.agent_pos is None and (ours.width, ours.height) == (real.width, real.height)
    assert ours.observation_space["image"] == real.observation_space["image"]
    assert {a.name: a.value for a in ours.actions} == {a.name: a.value for a in real.actions}
    ours.reset()
    plain = "agent_pos agent_dir step_count max_steps steps_remaining mission front_pos right_vec"
    carried = False
    for action in np.random.default_rng(0).choice([0, 1, 2, 2, 3], 200):
        ours.step(action), real.step(action)
        for name in [*plain.split(), "agent_view_size", "see_through_walls"]:
            np.testing.assert_equal(np.array(getattr(ours, name)), np.array(getattr(real, name)))
        mine, theirs = (
            [
                t and (t.encode(), t.contains and t.contains.encode())
                for t in (e.carrying, *e.grid.grid)
            ]
            for e in (ours, real)
        )
        assert mine == theirs and ours.pprint_grid() == real.pprint_grid()
        carried |= real.carrying is not None
    assert carried


def test_a_box_shows_what_it_holds():
    env = gymnasium.make("torchgrid/MiniGrid-ObstructedMaze-1Dlh-v0", compile=False).unwrapped
    env.reset(seed=0)
    (key,) = (thing.contains for thing in env.grid.grid if thing and thing.contains)
    (door,) = (thing for thing in env.grid.grid if thing and thing.type == "door")
    assert (key.type, key.color, door.is_locked) == ("key", door.color, True)


def test_a_write_that_would_change_nothing_raises():
    env = gymnasium.make(f"torchgrid/{DOOR_KEY}", compile=False).unwrapped
    env.reset()
    for name in [
        "agent_pos",
        "carrying",
        "grid",
        "width",
        "height",
        "step_count",
        "max_steps",
        "mission",
        "actions",
    ]:
        with pytest.raises(AttributeError, match=name):
            setattr(env, name, getattr(env, name))
    with pytest.raises(TypeError):
        env.grid.set(1, 1, None)
    other = gymnasium.make(f"torchgrid/{ROOM}", compile=False).unwrapped
    assert other.actions.up == 0 and not hasattr(other, "grid") and not hasattr(other, "agent_dir")
