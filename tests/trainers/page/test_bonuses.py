import numpy as np
import pytest
import torch

import torchgrid
from tests.trainers.page.helpers import (
    MAX_STEPS,
    TASK,
    actions_of,
    episodes_of,
    index_of,
    series_of,
    train_small,
)
from torchgrid import trainers
from torchgrid.trainers import Bonus
from torchgrid.trainers.config import bonuses as bonus_table


class Tally(Bonus):
    """Pays the number of earlier rollouts, plus a hundredth for each step of the episode."""

    def __init__(self, sim):
        super().__init__(sim)
        self.history = {"rollouts": 0}
        self.steps = torch.zeros(sim.num_envs)

    def forward(self, rollout):
        rewards = []
        for start in rollout.start:
            self.steps = torch.where(start, 1, self.steps + 1)
            rewards.append(self.history["rollouts"] + self.steps / 100)
        self.history["rollouts"] += 1
        return torch.stack(rewards)


class OfValue(Bonus):
    def forward(self, rollout):
        return (rollout.value > 0).float()


@pytest.fixture(autouse=True)
def own_table_of_bonuses(monkeypatch):
    monkeypatch.setattr(bonus_table, "_user_bonuses", {})


def first_sights(task, level_id, actions, agent=...):
    """Return whether each step leads to an observation that is new, and does not end the game."""
    sim = torchgrid.make(task, compile=False, max_steps=MAX_STEPS).sim

    def identify(fields):
        return str([fields[name][0][agent].tolist() for name in sim.sample])

    earlier = {identify(sim.reset(level_ids=[int(level_id)]))}
    are_new = []
    for action in actions:
        result = sim.advance(action[None])
        are_new.append(identify(result) not in earlier and not result["done"])
        earlier.add(identify(result))
    return np.array(are_new)


def test_first_visit_pays_for_each_new_observation(runs):
    for summary, block in episodes_of(trainers.view(runs / "a", episodes=3, pick_from=3)):
        are_new = first_sights(TASK, summary["level_id"], actions_of(block))
        np.testing.assert_allclose(series_of(block)["Bonus first_visit"], 0.01 * are_new)


def test_each_agent_has_its_own_bonus(tmp_path):
    settings = {"ppo.explore": "first_visit", "ppo.critic": "own"}
    run = train_small(tmp_path / "run", "Foraging-2s-8x8-2p-2f-v3", settings)
    for summary, block in episodes_of(trainers.view(run, episodes=2, pick_from=2)):
        for agent in (0, 1):
            are_new = first_sights(summary["task"], summary["level_id"], actions_of(block), agent)
            assert ((series_of(block, agent)["Bonus first_visit"] > 0) == are_new).all()


def test_a_users_bonus_goes_on_from_the_checkpoint_and_leaves_it_alone(tmp_path, monkeypatch):
    run = train_small(tmp_path / "run", settings={"ppo.rollout_steps": 16}, bonus=Tally)
    files = {path: path.read_bytes() for path in run.rglob("*.*")}
    for _, block in episodes_of(trainers.view(run, episodes=3, pick_from=3, bonus=Tally)):
        bonus = series_of(block)["Bonus tally"]
        rollout_count = 512 // (8 * 16)
        np.testing.assert_allclose(bonus, rollout_count + np.arange(1, len(bonus) + 1) / 100, 1e-6)
    assert files == {path: path.read_bytes() for path in run.rglob("*.*")}

    monkeypatch.setattr(bonus_table, "_user_bonuses", {})  # as in a new process
    (policy,) = index_of(trainers.view(run, episodes=1, pick_from=1))["policies"]
    assert "not plotted" in policy["notes"][0] and "--bonus" in policy["notes"][0]


def test_a_bonus_that_reads_what_the_page_lacks_is_left_out_with_a_note(tmp_path):
    run = train_small(tmp_path / "run", bonus=OfValue)
    page = trainers.view(run, episodes=1, pick_from=1, bonus=OfValue)
    ((_, block),) = episodes_of(page)
    assert series_of(block).keys() == {"Value", "Reward"}
    assert (
        "are not plotted: one reads the rollout's values"
        in index_of(page)["policies"][0]["notes"][0]
    )


def test_the_published_bonuses_and_that_for_new_cells_are_plotted(tmp_path):
    settings = {"ppo.explore": "rare_visit, rnd, noveld, e3b", "ppo.bonus": 0.1}
    page = trainers.view(train_small(tmp_path / "run", settings=settings), episodes=3, pick_from=3)
    blocks = [block for _, block in episodes_of(page)]
    for name in ("rare_visit", "rnd", "noveld", "e3b", "new_cells"):
        assert max(series_of(block)[f"Bonus {name}"].max() for block in blocks) > 0
    # A new bonus would pay 0.01 for some observation. This one has counted them all in training.
    assert series_of(blocks[0])["Bonus rare_visit"].max() < 0.009
    labels = {series["name"]: series["label"] for series in blocks[0]["agents"][0]["series"]}
    assert "value head" in labels["Bonus rnd"] and "value head" not in labels["Bonus e3b"]
