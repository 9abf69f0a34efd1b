from dataclasses import dataclass

import pytest
import torch

from tests.helpers import DOOR_KEY, IDS, eager, random_actions
from torchgrid.games import registry
from torchgrid.games.gridworlds.single_room import SingleRoom
from torchgrid.testing import check_game


def one_of_each_game():
    """The last id of each class, or its first in every other GridWorlds game, for both controls."""
    by_class = {}
    for env_id in IDS:
        by_class.setdefault(type(registry.find(env_id)), []).append(env_id)
    return {
        ids[-(index % 2)] if len(ids) == 2 else ids[-1]
        for index, ids in enumerate(by_class.values())
    }


@pytest.mark.parametrize("env_id", IDS)
def test_contract(env_id, pytestconfig):
    check_game(
        env_id, compiled=pytestconfig.getoption("compile_all") or env_id in one_of_each_game()
    )


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        (DOOR_KEY, {"view": "full", "encoding": "one_hot"}),
        (DOOR_KEY, {"view_size": 9, "encoding": "rgb", "tile_size": 2}),
        ("GridWorlds-DoorKeyDirected-v0", {"view": "agent", "view_size": (4, 5)}),
    ],
)
def test_contract_holds_for_other_observations(env_id, options):
    check_game(env_id, **options)


@dataclass(frozen=True)
class ReadsOnTheHost(SingleRoom):
    def step(self, state, action, rng):
        return super().step(state, action if action.any() else action * 0, rng)


@dataclass(frozen=True)
class UsesTheGlobalGenerator(SingleRoom):
    def generate(self, rng):
        level = super().generate(rng)
        level.agent = torch.randint_like(level.agent, 9, 15)
        return level


@dataclass(frozen=True)
class ChangesInPlace(SingleRoom):
    def generate(self, rng):
        level = super().generate(rng)
        level.clock = level.board.each(0)
        return level

    def step(self, state, action, rng):
        state.clock += 1
        return super().step(state, action, rng)


@pytest.mark.parametrize(
    ("game", "promise"),
    [
        (ReadsOnTheHost(), "never reads a value on the host"),
        (UsesTheGlobalGenerator(), "depends on its id alone"),
        (ChangesInPlace(), "ended row stays"),
    ],
)
def test_the_contract_catches_a_broken_game(game, promise):
    with pytest.raises(AssertionError, match=promise):
        check_game(game, compiled=False)


@pytest.mark.cuda
@pytest.mark.parametrize("env_id", sorted(one_of_each_game()))
def test_cuda_gives_the_cpus_trajectories(env_id):
    cpu = eager(env_id, 67, max_steps=9)
    gpu = eager(env_id, 67, max_steps=9, device="cuda", compile=True)
    for action in random_actions(cpu, 60):
        expected = cpu.sim.step(action), cpu.sim.last_observation()
        actual = gpu.sim.step(action.cuda()), gpu.sim.last_observation()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.cuda
def test_the_contract_holds_on_cuda():
    check_game(DOOR_KEY, device="cuda")
