"""RND, NovelD and E3B against their papers' equations, each written again as a plain loop."""

import copy
import math
import statistics

import pytest
import torch

import torchgrid
from torchgrid.trainers import E3B, RND, Collector, Network, NovelD, ppo, train

NUM_ENVS = 3
NUM_STEPS = 16
NUM_ROLLOUTS = 3
TASK = "MiniGrid-DoorKey-5x5-v0"
both_observations = pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="symbolic", marks=pytest.mark.quick),
        pytest.param({"encoding": "rgb"}, id="pixels"),
    ],
)


def bonus_and_rollouts(bonus_class, options, **settings):
    """Return a bonus, and random rollouts whose episodes end within them and run across them."""
    torch.manual_seed(0)
    env = torchgrid.make(TASK, NUM_ENVS, seed=0, compile=False, max_steps=21, **options)
    env.reset()
    collector = Collector(env.sim, Network(env.sim), ppo.Settings(rollout_steps=NUM_STEPS))
    settings = bonus_class.Settings(width=16, features=6, batch_size=8, **settings)
    return bonus_class.create(env.sim, settings), (collector.collect() for _ in range(NUM_ROLLOUTS))


def steps_of(rollout):
    """Yield each step's time, environment, observation and next observation, as batches of one."""
    for t in range(NUM_STEPS):
        for n in range(NUM_ENVS):
            before = {name: value[t, n, None] for name, value in rollout.observed.items()}
            after = {name: value[t, n, None] for name, value in rollout.next_observed.items()}
            yield t, n, before, after


@torch.no_grad()
def squared_error(distillation, observation):
    predicted = distillation.predictor(observation)[0].tolist()
    target = distillation.target(observation)[0].tolist()
    return sum((a - b) ** 2 for a, b in zip(predicted, target, strict=True))


def as_bytes(observation):
    return b"".join(value.numpy().tobytes() for value in observation.values())


@both_observations
def test_rnd_is_the_squared_error_over_the_deviation_of_its_discounted_sums(options):
    bonus, rollouts = bonus_and_rollouts(RND, options, gamma=0.9, weight=0.25)
    assert (bonus.discount, bonus.episodic, bonus.advantage_weight) == (0.9, False, 0.25)
    latest_sums = [0.0] * NUM_ENVS
    all_sums = []
    for rollout in rollouts:
        errors = torch.zeros(NUM_STEPS, NUM_ENVS)
        for t, n, _, after in steps_of(rollout):
            error = squared_error(bonus.distillation, after)
            errors[t, n] = error
            latest_sums[n] = 0.9 * latest_sums[n] + error  # An episode's end does not reset it.
            all_sums.append(latest_sums[n])
        torch.testing.assert_close(bonus(rollout)[0], errors / statistics.pstdev(all_sums))


def test_rnd_without_a_value_head_weights_the_reward_itself():
    results = []
    for weight in (1.0, 0.25):
        bonus, rollouts = bonus_and_rollouts(RND, {}, gamma=None, weight=weight)
        assert bonus.discount is None
        results.append(bonus(next(rollouts))[0])
    torch.testing.assert_close(results[1], 0.25 * results[0])


@both_observations
def test_noveld_is_the_clipped_rise_in_novelty_at_first_visits(options):
    # With so large an `alpha`, some differences are negative.
    bonus, rollouts = bonus_and_rollouts(NovelD, options, weight=0.3, alpha=1.0)
    visited = [set() for _ in range(NUM_ENVS)]
    cases = set()
    for rollout in rollouts:
        expected = torch.zeros(NUM_STEPS, NUM_ENVS)
        for t, n, before, after in steps_of(rollout):
            if rollout.start[t, n]:
                visited[n] = set()
            visited[n].add(as_bytes(before))
            rise = math.sqrt(squared_error(bonus.distillation, after))
            rise -= math.sqrt(squared_error(bonus.distillation, before))
            if rollout.done[t, n]:
                cases.add("ended")
            elif as_bytes(after) in visited[n]:
                cases.add("repeated")
            else:
                cases.add("rose" if rise > 0 else "fell")
                expected[t, n] = 0.3 * max(rise, 0)
        torch.testing.assert_close(bonus(rollout)[0], expected, rtol=1e-3, atol=1e-6)
    assert cases == {"ended", "repeated", "rose", "fell"}


def test_noveld_subtracts_the_fraction_alpha():
    bonus, rollouts = bonus_and_rollouts(NovelD, {}, weight=1.0, alpha=0.4)
    rollout = next(rollouts)
    untrained = copy.deepcopy(bonus.distillation)
    rewards, _ = bonus(rollout)
    assert rewards.any()
    for t, n, before, after in steps_of(rollout):
        if rewards[t, n]:
            novelties = [math.sqrt(squared_error(untrained, side)) for side in (before, after)]
            assert rewards[t, n] == pytest.approx(novelties[1] - 0.4 * novelties[0], rel=1e-4)


@both_observations
def test_e3b_is_the_quadratic_form_of_the_episodes_inverse_covariance(options):
    bonus, rollouts = bonus_and_rollouts(E3B, options, weight=0.3, ridge=0.2)
    covariances = [None] * NUM_ENVS
    all_bonuses = []
    for rollout in rollouts:
        expected = torch.zeros(NUM_STEPS, NUM_ENVS)
        for t, n, before, after in steps_of(rollout):
            if rollout.start[t, n]:
                covariances[n] = 0.2 * torch.eye(6, dtype=torch.float64)
            features, next_features = (
                bonus.encoder(o)[0].detach().double() for o in (before, after)
            )
            covariances[n] += torch.outer(features, features)
            if not rollout.done[t, n]:
                expected[t, n] = next_features @ torch.linalg.inv(covariances[n]) @ next_features
            all_bonuses.append(expected[t, n].item())
        expected *= 0.3 / statistics.pstdev(all_bonuses)
        torch.testing.assert_close(bonus(rollout)[0], expected, rtol=1e-3, atol=1e-5)


def test_e3b_learns_to_predict_the_action_except_where_an_episode_ends():
    bonus, _ = bonus_and_rollouts(E3B, {})
    before, after = torch.randn(2, 4, 6)
    action = torch.tensor([0, 2, 5, 1])
    logits = bonus.loss.classifier(torch.cat([before, after], 1))
    expected = torch.nn.functional.cross_entropy(logits[:3], action[:3], reduction="sum") / 4
    done = torch.tensor([False, False, False, True])
    torch.testing.assert_close(bonus.loss(before, after, action, done), expected)


@pytest.mark.parametrize("bonus_class", [RND, NovelD, E3B])
def test_the_loss_falls_on_a_repeated_rollout_and_a_target_network_stays_fixed(bonus_class):
    bonus, rollouts = bonus_and_rollouts(bonus_class, {}, steps=30, learning_rate=0.01)
    rollout = next(rollouts)
    initial = copy.deepcopy(bonus.state_dict())
    losses = [bonus(rollout)[1]["loss"] for _ in range(4)]
    assert losses[-1] < 0.8 * losses[0]
    for name, parameter in bonus.named_parameters():
        assert torch.equal(parameter, initial[name]) == (".target." in name), name


@pytest.mark.parametrize("name", ["rnd", "noveld", "e3b"])
def test_a_resumed_run_equals_an_uninterrupted_one(name, tmp_path):
    def run(folder, total_steps, **arguments):
        settings = {"train.recipe": "plain", "ppo.explore": name, f"{name}.batch_size": 16}
        settings |= {"env.compile": False, "env.num_envs": 4, "env.max_steps": 21, "ppo.epochs": 1}
        settings |= {"eval.episodes": 0, "eval.curve_episodes": 0, "train.total_steps": total_steps}
        latest = {}

        def keep_latest(metrics, policy):
            latest.update(metrics)

        train(TASK, tmp_path / folder, settings=settings, callbacks=[keep_latest], **arguments)
        return [latest[key] for key in ("policy_loss", f"bonus/{name}", f"bonus/{name}/loss")]

    run("resumed", 256)
    assert run("resumed", 640, resume=True) == run("whole", 640)
