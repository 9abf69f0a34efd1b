"""The bonuses for visits, objects and cells, and the scaling of rewards."""

import collections
import copy
import sys
from dataclasses import dataclass

import pytest
import torch

from tests.helpers import DOOR_KEY, ROOM, eager
from tests.trainers.helpers import learner_for, weights
from torchgrid import Sim, make
from torchgrid.game.rng import fold_in
from torchgrid.games import registry
from torchgrid.games.minigrid import Empty
from torchgrid.games.minigrid.layout import Layout
from torchgrid.trainers import ppo
from torchgrid.trainers.bonuses.new_objects import count_bits
from torchgrid.trainers.config import bonuses, layers
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.run.factory import make_algorithm

NUM_ENVS, STEPS = 5, 7


@pytest.mark.parametrize("name", ["first_visit", "rare_visit"])
def test_a_bonus_equals_its_plain_form_across_rollouts(name):
    random = torch.Generator().manual_seed(0)
    bonus = bonuses.find(name)(eager(DOOR_KEY, NUM_ENVS).sim, ppo.Settings())
    keys = fold_in(torch.randint(9, (10 * STEPS + 1, NUM_ENVS), generator=random), 1)
    starts = torch.rand(keys.shape, generator=random) < 0.1
    seen, counts = [{key} for key in keys[0].tolist()], collections.Counter()
    for first in range(0, 10 * STEPS, STEPS):
        window, new = slice(first, first + STEPS + 1), []
        for step in range(first + 1, window.stop):
            for env, key in enumerate(keys[step].tolist()):
                seen[env] = {key} if starts[step, env] else seen[env]
                new.append((key, key not in seen[env]))
                seen[env].add(key)
        counts.update(key for key, is_new in new if is_new)
        rarity = 0.5 if name == "rare_visit" else 0
        expected = torch.tensor([is_new / max(counts[key], 1) ** rarity for key, is_new in new])
        torch.testing.assert_close(bonus.novelty(keys[window], starts[window]).flatten(), expected)


def test_the_bonus_is_in_the_rewards_and_never_in_the_returns():
    settings = {"ppo.explore": "first_visit", "ppo.explore_weight": 0.25}
    rollout = learner_for(DOOR_KEY, **settings)[0].collector.collect(left=0.5)
    assert set(rollout.reward.unique().tolist()) == {0, 0.25 * 0.5**3}
    assert not rollout.results["episode_reward"].any()
    logged = rollout.metrics()
    assert logged["bonus"] == logged["bonus/first_visit"] == pytest.approx(rollout.reward.mean())


def test_new_objects_pays_once_for_each_kind_in_an_episode():
    bonus = bonuses.find("new_objects")(eager(DOOR_KEY, 1).sim, ppo.Settings(object_weight=1))
    key, locked, opened, wall = (5, 4, 0), (4, 4, 2), (4, 4, 0), (2, 5, 0)
    shown = [[], [wall], [key, locked], [key], [opened], [key], [], [locked]]
    seen = torch.zeros(len(shown), 1, 7, 7, 3, dtype=torch.uint8)
    for step, cells in enumerate(shown):
        for place, cell in enumerate(cells):
            seen[step, 0, 0, place] = torch.tensor(cell)
    seen[5, 0, 3, 6] = torch.tensor(key)  # in hand
    starts = (torch.arange(len(shown)) % 6 == 0)[:, None]
    paid = [bonus({"observation": seen[s]}, starts[s], 1) for s in (slice(4), slice(3, 8))]
    assert torch.cat(paid).view(-1).tolist() == [0, 2, 0, 1, 1, 0, 1]


@dataclass(frozen=True)
class Cellar(Empty):
    """The same room, inside a larger board. Every position and the level's size differ."""

    @property
    def shape(self):
        return 12, 13

    def time_limit(self, shape):
        return 100

    def generate(self, rng):
        room, level = Empty(size=5).generate(rng), Layout(rng, self.shape)
        level.board.cells.view(-1, 12, 13)[:, 4:9, 3:8] = room.board.cells.view(-1, 5, 5)
        level.put_agent(5, 4)
        return level

    see_through_walls = False


@dataclass(frozen=True)
class Room(Empty):
    see_through_walls = False


class SealedSim(Sim):
    """A simulator that hides the game's state from the trainers."""

    @property
    def world(self):
        return None if is_called_by_trainers() else super().world

    @property
    def state(self):
        state = super().state
        return state.select("step_count", "episode_reward") if is_called_by_trainers() else state


def is_called_by_trainers():
    """Return whether the function that read a property is in the trainers' package."""
    return sys._getframe(2).f_globals["__name__"].startswith("torchgrid.trainers")


def test_the_recipe_reads_nothing_but_observations_rewards_and_endings(monkeypatch):
    """Two games that differ in all else give the same weights, and the state is out of reach."""

    def trained(game, **overrides):
        monkeypatch.setitem(registry._games, "Own-v0", game)
        flags = {"env.id": "Own-v0", "env.compile": False, "env.num_envs": 8, "env.max_steps": 20}
        with monkeypatch.context() as patch:
            patch.setattr("torchgrid.trainers.run.factory.make", make_sealed)
            learner = make_algorithm(resolve_with_defaults(layers.read_flags(flags | overrides)))
        assert sum(learner.update(0.1)[1]["episodes"] for _ in range(3)) > 8
        return weights(learner.network)

    def make_sealed(*arguments, **options):
        env = make(*arguments, **options)
        env.sim.__class__ = SealedSim
        return env

    assert torch.equal(trained(Room(size=5)), trained(Cellar()))
    with pytest.raises(TypeError):
        trained(Room(size=5), **{"ppo.bonus": 0.1})


@dataclass(frozen=True)
class Paying(Empty):
    """Each step to the right costs `unit`."""

    unit: float = 1

    def step(self, state, action, rng):
        before = state.agent.clone()
        outcome = super().step(state, action, rng)
        return outcome._replace(reward=-self.unit * (state.agent == before + 1).float())


def test_the_recipe_learns_the_same_from_larger_rewards_and_reports_the_games_own(monkeypatch):
    def untrained(unit, **overrides):
        monkeypatch.setitem(registry._games, "Own-v0", Paying(size=5, unit=unit))
        flags = {"env.id": "Own-v0", "env.compile": False, "env.num_envs": 8, "env.max_steps": 20}
        return make_algorithm(resolve_with_defaults(layers.read_flags(flags | overrides)))

    def trained(unit, **overrides):
        learner = untrained(unit, **overrides)
        return learner.update(0.1)[1]["mean_return"], weights(learner.network), learner

    small_return, usual, _ = trained(1)
    large_return, scaled, learner = trained(64)
    assert large_return == 64 * small_return < 0 and torch.equal(usual, scaled)
    unscaled = {"ppo.scale_rewards": False}
    assert not torch.equal(usual, trained(64, **unscaled)[1])
    assert torch.equal(trained(0.5)[1], trained(0.5, **unscaled)[1])

    resumed = untrained(64)
    resumed.load_state_dict(learner.state_dict())
    assert resumed.collector.state_dict()["scale"] == 64


def test_the_cell_bonus_is_paid_once_for_each_new_cell_of_an_episode():
    learner, _ = learner_for(ROOM, **{"ppo.bonus": 0.5, "env.max_steps": 9, "ppo.rollout_steps": 4})
    rollouts = [copy.deepcopy(learner.collector.collect(left=0.5)) for _ in range(8)]
    agent_planes = torch.cat([rollout.observed["observation"][:, :, 0] for rollout in rollouts])
    cells = agent_planes.flatten(2).argmax(2)
    start = torch.cat([rollout.start for rollout in rollouts])
    done = torch.cat([rollout.done for rollout in rollouts])
    reward = torch.cat([rollout.reward for rollout in rollouts])
    success = torch.cat([rollout.results["success"] for rollout in rollouts])
    for env in range(8):
        visited = set()
        for t in range(31):
            if start[t, env]:
                visited = set()
            visited.add(int(cells[t, env]))
            is_new = not done[t, env] and int(cells[t + 1, env]) not in visited
            assert reward[t, env] == success[t, env] + 0.25 * is_new


def test_count_bits_equals_pythons():
    words = torch.cat([fold_in(torch.arange(100), 1), torch.tensor([0, -1, -(2**63)])])
    assert count_bits(words).tolist() == [(word % 2**64).bit_count() for word in words.tolist()]


def test_each_bonus_is_described_with_what_it_knows():
    flags = {"env.id": DOOR_KEY, "ppo.explore": "first_visit, new_objects", "ppo.bonus": 0.1}
    config = layers.resolve(layers.read_flags(flags))
    assert config.bonus_names() == ["first_visit", "new_objects", "new_cells"]
    assert ppo.PPO.describe_bonuses(config) == [
        "first_visit (from observations)",
        "new_objects (from observations, and a prior: which of MiniGrid's cells are objects)",
        "new cells (from the agent's position in the state)",
    ]
