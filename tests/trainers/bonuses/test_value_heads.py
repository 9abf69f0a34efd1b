"""The value head of a bonus that has a discount of its own."""

import pytest
import torch

from tests.helpers import DOOR_KEY, ROOM, SMALL_DOOR_KEY
from tests.trainers.helpers import Tempered, learner_for
from tests.trainers.run.helpers import saved_weights, train_quickly, untimed_metrics
from torchgrid import InputError
from torchgrid.trainers import Bonus, Network, Settings, advantages, ppo, train
from torchgrid.trainers.config import bonuses


class Constant(Bonus):
    """Pays 1 for the first action, or for every action."""

    class Settings(Settings):
        discount: float = 0.5
        episodic: bool = True
        any_action: bool = False

    advantage_weight = 2.0

    def __init__(self, sim):
        super().__init__(sim)
        self.discount = self.settings.discount
        self.episodic = self.settings.episodic

    def forward(self, rollout):
        return (rollout.action == 0) | self.settings.any_action


def learner_with(bonus, env_id=ROOM, own=None, **settings):
    torch.manual_seed(0)
    return learner_for(env_id, own, **{"train.bonuses": bonuses.register(bonus)} | settings)[0]


@pytest.mark.quick
@pytest.mark.parametrize("episodic", [True, False])
def test_the_advantage_has_the_bonus_and_the_policys_target_does_not(episodic):
    class Updater(ppo.Updater):
        def train_on(self, batch, lr_scale):
            self.labels = batch.labels
            return super().train_on(batch, lr_scale)

    class Collector(ppo.Collector):
        def collect(self, left):
            self.rollout = super().collect(left)
            return self.rollout

    parts = {"parts": ppo.Parts(updater=Updater, collector=Collector)}
    settings = {"constant.episodic": episodic, "env.num_envs": 32, "train.previous": True}
    learner = learner_with(Constant, own=parts, **settings | {"train.recurrent": True})
    first_head = Network(learner.sim)
    first_head.load_state_dict(learner.value_heads["constant"].network.state_dict())
    metrics = learner.update(0)[1]
    rollout = learner.collector.rollout
    assert rollout.terminated.any() and (rollout.done & ~rollout.terminated).any()
    assert torch.equal(rollout.reward, rollout.results["reward"])

    with torch.no_grad():
        value = first_head(rollout.observed)[1]
        following = rollout.true_next_observed if episodic else rollout.next_observed
        next_value = first_head(following)[1]
    expected = torch.zeros(13, 32)
    for t in reversed(range(12)):
        bootstraps = ~rollout.terminated[t] if episodic else 1
        continues = ~rollout.done[t] if episodic else 1
        error = (rollout.action[t] == 0) + 0.5 * bootstraps * next_value[t] - value[t]
        expected[t] = error + 0.5 * 0.95 * continues * expected[t + 1]
    own = advantages(rollout, 0.97, 0.95)
    labels = learner.updater.labels
    torch.testing.assert_close(labels.advantage, own + 2 * expected[:-1])
    torch.testing.assert_close(labels.target, own + rollout.value)
    explained = 1 - own.var() / labels.target.var()
    assert metrics["explained_variance"] == pytest.approx(float(explained), abs=1e-4)


def test_the_head_learns_the_discounted_return():
    settings = {"constant.any_action": True, "constant.episodic": False, "ppo.epochs": 2}
    learner = learner_with(Constant, own={"network": Tempered}, **settings)
    for _ in range(20):
        learner.update(0)
    values = learner.value_heads["constant"].network(learner.sim.observe())[1]
    assert values.tolist() == pytest.approx([2] * 8, abs=0.15)


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("Foraging-8x8-2p-2f-v3", {"ppo.critic": "central"}),
        (f"{SMALL_DOOR_KEY},MiniGrid-Empty-5x5-v0", {}),
        (SMALL_DOOR_KEY, {"ppo.level_replay": True, "ppo.replay_robust": True}),
    ],
)
def test_a_head_works_with_agents_mixtures_and_level_replay(env_id, settings):
    learner = learner_with(Constant, env_id, **settings)
    losses = [learner.update(0)[1]["bonus/constant/value_loss"] for _ in range(2)]
    assert min(losses) > 0


@pytest.mark.compiled
def test_a_head_is_compiled_and_leaves_the_rollout_on_tapes():
    settings = {"env.compile": True, "env.num_envs": 256, "ppo.rollout_steps": 32}
    learner = learner_with(Constant, DOOR_KEY, **settings)
    learner.update(0)
    assert learner.value_heads["constant"].updater.ran_compiled()
    assert learner.collector._taped_rollout is not None


def test_a_head_resumes(tmp_path):
    settings = {"ppo.anneal": False, "eval.curve_episodes": 0}
    whole = train_quickly(tmp_path / "whole", settings, bonus=Constant)
    cut = train_quickly(tmp_path / "cut", settings | {"train.total_steps": 256}, bonus=Constant)
    train(out=cut, resume=True, bonus=Constant, settings={"train.total_steps": 640})
    assert torch.equal(saved_weights(cut), saved_weights(whole))
    assert untimed_metrics(cut)[-1] == untimed_metrics(whole)[-1]


class Remembering(Constant):
    def make_value_network(self, sim):
        return Network(sim, recurrent=True)


@pytest.mark.parametrize(
    ("bonus", "settings", "message"),
    [
        (Constant, {"train.algo": "pqn"}, "only PPO"),
        (Constant, {"constant.discount": 2}, "use None, or 0 to 1"),
        (Constant, {"constant.discount": 1, "constant.episodic": False}, "below 1"),
        (Remembering, {}, "reads the observation alone"),
    ],
)
def test_a_head_that_cant_work_is_refused(bonus, settings, message):
    with pytest.raises(InputError, match=message):
        learner_with(bonus, **settings)


def test_a_subclass_of_ppo_that_would_drop_the_bonus_is_refused(tmp_path):
    class OnlyCollects(ppo.PPO):
        def update(self, progress):
            rollout = self.collector.collect()
            return rollout.steps, rollout.metrics()

    settings = {"env.compile": False, "env.num_envs": 4, "eval.episodes": 0}
    with pytest.raises(InputError, match="ignores the bonus rnd"):
        train("MiniGrid-Empty-5x5-v0", tmp_path, algo=OnlyCollects, bonus="rnd", settings=settings)
