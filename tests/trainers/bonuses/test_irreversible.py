"""`Irreversible`, against what is known of MiniGrid's rules and on made-up rollouts."""

from types import SimpleNamespace

import pytest
import torch

import torchgrid
from torchgrid.errors import InputError
from torchgrid.trainers import Collector, Irreversible, Network, RolloutSettings, train

DOOR, BOX = 4, 7
OPEN, LOCKED = 0, 2
LEFT, PICKUP, DROP, TOGGLE = 0, 3, 4, 5
AHEAD, CARRIED = (3, 5), (3, 6)


def targets_of(bonus, action):
    return {tuple(cell) for cell in bonus.is_target[action].view(7, 7).nonzero().tolist()}


def pay(bonus, action, *views, done=False, late_share=1.0):
    """Return the bonuses of a new episode's steps, between views given as `{cell: type}`."""
    observations = torch.zeros(len(views), 1, 7, 7, 3, dtype=torch.uint8)
    for step, view in enumerate(views):
        for cell, cell_type in view.items():
            observations[step, 0, *cell, 0] = cell_type
    shape = (len(views) - 1, 1)
    rollout = SimpleNamespace(
        all_observed={"observation": observations},
        action=torch.full(shape, action),
        done=torch.full(shape, done),
        all_starts=torch.tensor([[True], *[[done]] * shape[0]]),
        late_share=late_share,
    )
    return bonus(rollout).flatten().tolist()


@pytest.fixture
def bonus():
    sim = torchgrid.make("MiniGrid-Empty-5x5-v0", 1, compile=False).sim
    return Irreversible.create(sim, Irreversible.Settings(weight=1.0))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_in_minigrid_it_comes_to_pay_for_unlocking_doors_and_opening_boxes(compile):
    torch.manual_seed(0)
    sim = torchgrid.make(
        "MiniGrid-ObstructedMaze-1Dlh-v0", 256, max_steps=400, seed=0, compile=compile
    ).sim
    bonus = Irreversible(sim)
    collector = Collector(sim, Network(sim), RolloutSettings(rollout_steps=64), bonuses=[bonus])
    sim.reset()
    for _ in range(5):
        collector.collect()
    assert targets_of(bonus, LEFT) == set()
    assert targets_of(bonus, PICKUP) == targets_of(bonus, DROP) == {AHEAD, CARRIED}
    assert targets_of(bonus, TOGGLE) == {AHEAD}

    num_unlocked = num_boxes = 0
    for _ in range(5):
        rollout = collector.collect()
        ahead = rollout.all_observed["observation"][:, :, *AHEAD]
        is_locked = (ahead[..., 0] == DOOR) & (ahead[..., 2] == LOCKED)
        toggles = (rollout.action == TOGGLE) & ~rollout.done
        unlocks = toggles & is_locked[:-1] & ~is_locked[1:]
        opens_box = toggles & (ahead[:-1, :, 0] == BOX)
        # Random play seldom closes a door, so that may not have been undone yet in each colour.
        closes_door = toggles & (ahead[:-1, :, 0] == DOOR) & (ahead[:-1, :, 2] == OPEN)
        expected = 0.2 * (unlocks | opens_box)
        assert torch.equal(rollout.bonuses["irreversible"][~closes_door], expected[~closes_door])
        num_unlocked += unlocks.sum()
        num_boxes += opens_box.sum()
    assert num_unlocked > 0 and num_boxes > 0


def test_a_change_pays_until_any_action_has_reversed_it(bonus):
    assert pay(bonus, PICKUP, {AHEAD: 5}, {AHEAD: 1}) == [1.0]
    assert pay(bonus, PICKUP, {AHEAD: 5}, {AHEAD: 1}, late_share=0.25) == [0.25]
    pay(bonus, DROP, {AHEAD: 2}, {AHEAD: 3})  # This finds the action's target.
    assert pay(bonus, DROP, {AHEAD: 1}, {AHEAD: 5}) == [1.0]
    assert pay(bonus, PICKUP, {AHEAD: 5}, {AHEAD: 1}) == [0.0]
    assert pay(bonus, DROP, {AHEAD: 1}, {AHEAD: 5}) == [0.0]


def test_changes_by_an_action_that_proves_to_have_no_target_are_forgotten(bonus):
    pay(bonus, TOGGLE, {AHEAD: 7}, {AHEAD: 5})
    pay(bonus, LEFT, {AHEAD: 5}, {AHEAD: 7})
    assert pay(bonus, TOGGLE, {AHEAD: 7}, {AHEAD: 5}) == [0.0]
    assert pay(bonus, LEFT, {CARRIED: 5}, {CARRIED: 7}) == [0.0]
    assert pay(bonus, TOGGLE, {AHEAD: 7}, {AHEAD: 5}) == [1.0]


def test_a_cycle_of_three_codes_pays_only_once_in_each_episode(bonus):
    cycle = [{AHEAD: 1}, {AHEAD: 2}, {AHEAD: 3}]
    for _ in range(2):
        assert pay(bonus, TOGGLE, *cycle, *cycle) == [1.0, 1.0, 1.0, 0.0, 0.0]


def test_a_reset_is_no_change(bonus):
    assert pay(bonus, TOGGLE, {CARRIED: 7}, {CARRIED: 5}, done=True) == [0.0]
    assert bonus.is_target.all()


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    def run(folder, total_steps, **arguments):
        settings = {"train.recipe": "plain", "ppo.explore": "irreversible", "ppo.epochs": 1}
        settings |= {"env.compile": False, "env.num_envs": 16, "train.total_steps": total_steps}
        settings |= {"eval.episodes": 0, "eval.curve_episodes": 0}
        logged = []

        def keep(metrics, policy):
            logged.append((metrics["policy_loss"], metrics["bonus/irreversible"]))

        task = "MiniGrid-ObstructedMaze-1Dlh-v0"
        train(task, tmp_path / folder, settings=settings, callbacks=[keep], **arguments)
        return logged

    in_two_parts = run("resumed", 1024) + run("resumed", 3072, resume=True)
    assert in_two_parts == run("whole", 3072)
    assert any(mean_bonus > 0 for _, mean_bonus in in_two_parts[2:])


def test_it_refuses_pixels():
    sim = torchgrid.make("MiniGrid-Empty-5x5-v0", 2, encoding="rgb", compile=False).sim
    with pytest.raises(InputError, match="irreversible needs symbolic cells"):
        Irreversible(sim)
