import copy

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE

from tests.helpers import DOOR_KEY, IDS, ROOM, eager
from torchgrid.trainers import Network
from torchgrid.trainers.config import ini
from torchgrid.trainers.es import players
from torchgrid.trainers.es.learner import centred_ranks
from torchgrid.trainers.es.population import Population
from torchgrid.trainers.networks.network import act, sample
from torchgrid.trainers.ppo.learner import advantages
from torchgrid.trainers.run.training import new_learner


def learner_for(env_id, **settings):
    flags = {
        "env.id": env_id,
        "env.compile": False,
        "env.num_envs": 8,
        "env.max_steps": 5,
        "train.hidden": 8,
    }
    flags |= {"ppo.rollout_steps": 12, "ppo.minibatches": 2, "ppo.epochs": 1, "es.population": 8}
    learner, sim = new_learner(ini.resolve(ini.read_flags(flags | settings)))
    sim.reset()
    return learner, sim


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def test_advantages_equal_torchrls_gae_on_the_same_play():
    (learner, _), (_, twin) = (learner_for(ROOM, **{"env.num_envs": 64}) for _ in range(2))
    torch.nn.init.normal_(learner.network.head.weight)
    rollout = learner._roll_out(bonus=0)
    ours = advantages(rollout, 0.9, 0.8)

    steps = []
    for action in rollout["action"]:
        value = learner.network(twin.observe())[1][:, None]
        after = twin.step(action)
        after["state_value"] = learner.network(twin.last_observation())[1][:, None]
        steps.append(TensorDict({"state_value": value, "next": after}, [64]))
    data = torch.stack(steps, 1).detach()
    assert data["next", "terminated"].any() and data["next", "truncated"].any()
    theirs = GAE(gamma=0.9, lmbda=0.8, value_network=None)(data)["advantage"]
    torch.testing.assert_close(ours, theirs[..., 0].T)


def test_sharing_repeated_observations_leaves_the_update_as_it_is():
    (shared, _), (plain, _) = (learner_for(DOOR_KEY, **{"env.num_envs": 64}) for _ in range(2))
    plain._first_alike = lambda flat: None
    before = weights(plain.network)
    assert shared.update(0)[1] == pytest.approx(plain.update(0)[1], abs=1e-6)
    torch.testing.assert_close(weights(shared.network), weights(plain.network), atol=1e-4, rtol=0)
    assert (weights(plain.network) - before).abs().max() > 1e-3


def test_the_sparse_first_layer_is_the_same_with_and_without_gradients():
    sim = eager(num_envs=16).sim
    network = Network(sim)
    with torch.no_grad():
        expected = network(sim.observe())
    torch.testing.assert_close(network(sim.observe()), expected)


def test_memory_is_cleared_at_episode_starts_and_sequences_equal_single_steps():
    learner, sim = learner_for(DOOR_KEY, **{"train.recurrent": True})
    rollout = learner._roll_out(bonus=0)
    observed = {name: rollout[name].flatten(0, 1) for name in sim.sample}
    assert rollout["start"][0].all() and rollout["start"][5].all()
    logits, _, _ = act(learner.network, observed, torch.randn(8, 8), rollout["start"])
    torch.testing.assert_close(logits, rollout["logits"].flatten(0, 1))
    remembering, _, _ = act(learner.network, observed, torch.zeros(8, 8), rollout["start"] & False)
    assert not torch.allclose(remembering[40:], logits[40:])


def test_the_bonus_is_paid_once_for_each_new_cell_of_an_episode():
    learner, _ = learner_for(
        ROOM, **{"ppo.bonus": 0.25, "env.max_steps": 6, "ppo.rollout_steps": 30}
    )
    rollout = learner._roll_out(bonus=0.25)
    cells = rollout["observation"][:, :, 0].flatten(2).argmax(2)
    for row in range(8):
        visited = set()
        for t in range(29):
            visited = {int(cells[t, row])} | (set() if rollout["start"][t, row] else visited)
            new = not rollout["done"][t, row] and int(cells[t + 1, row]) not in visited
            assert rollout["reward"][t, row] == rollout["success"][t, row] + 0.25 * new


def test_sampling_follows_the_softmax():
    chances = torch.tensor([0.1, 0.0, 0.6, 0.3])
    actions = sample(chances.log().expand(1000, 4), (torch.arange(1000) + 0.5) / 1000)
    assert torch.bincount(actions).tolist() == [100, 0, 600, 300]


def test_ties_share_their_rank():
    assert centred_ranks(torch.tensor([0.0, 5, 0, 0, 1])).tolist() == [
        -0.25,
        0.5,
        -0.25,
        -0.25,
        0.25,
    ]


@pytest.mark.parametrize(
    ("env_id", "options", "rank"),
    [
        (DOOR_KEY, {}, 1),
        *((DOOR_KEY, {"recurrent": True}, rank) for rank in (0, 1, 3)),
        (ROOM, {}, 1),
        (ROOM, {"encoder": "conv"}, 2),
    ],
)
@torch.no_grad()
def test_the_population_equals_explicitly_perturbed_networks(env_id, options, rank):
    """Each member is built from the very noise that the update would add for it."""
    sim, sigma = eager(env_id, 6).sim, 0.3
    network, observed = Network(sim, (8, 5), **options), sim.observe()
    memory, starts = torch.randn(6, 8), torch.zeros(1, 6, dtype=torch.bool)
    population = Population(network, 3, rank, sigma)
    noise = population.draw(torch.Generator().manual_seed(0), 3)
    with population.perturbed(population.generation(noise)):
        together = act(network, observed, memory, starts)[0]

    for member in range(6):
        alone = copy.deepcopy(network)
        for own, parameter in zip(alone.parameters(), network.parameters(), strict=True):
            change = noise[parameter].weighted_sum(torch.eye(3)[member % 3])
            own += sigma * change * (1 if member < 3 else -1)
        expected = act(alone, observed, memory, starts)[0][member]
        torch.testing.assert_close(together[member], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_the_noise_on_every_weight_has_mean_zero_and_variance_one(rank):
    network, pairs = Network(eager().sim, (8,)), 1000
    noise = Population(network, pairs, rank, 0.1).draw(torch.Generator().manual_seed(0), pairs)
    for drawn in noise.values():
        each = torch.stack(
            [drawn.of(slice(i, i + 1)).weighted_sum(torch.ones(1)) for i in range(pairs)]
        )
        assert each.mean(0).abs().max() < 0.2 and (each.std(0) - 1).abs().max() < 0.2
        total = drawn.weighted_sum(torch.ones(pairs))
        torch.testing.assert_close(total, each.sum(0), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"train.recurrent": True, "es.rank": 2}])
def test_the_compiled_population_plays_and_learns_as_the_eager_one(settings):
    settings = settings | {"train.algo": "es", "es.population": 64, "env.max_steps": 20}
    (slow, slow_sim), (fast, fast_sim) = (
        learner_for("MiniGrid-Empty-Random-5x5-v0", **settings, **{"env.compile": choice})
        for choice in (False, True)
    )
    assert fast._players._program.compiled
    before = weights(slow.network)
    for _ in range(2):
        assert fast.update(0) == slow.update(0)
        assert (fast_sim.state == slow_sim.state).all()
    torch.testing.assert_close(weights(fast.network), weights(slow.network))
    assert not torch.equal(weights(fast.network), before)


def test_skipping_pairs_that_have_ended_changes_no_episode(monkeypatch):
    settings = {"train.algo": "es", "es.population": 64, "env.max_steps": 60}
    states = []
    for share in (0.99, 0):
        monkeypatch.setattr(players, "_WORTH_SHRINKING", share)
        learner, sim = learner_for(ROOM, **settings, **{"train.recurrent": True, "es.sigma": 0.3})
        learner.update(0)
        states.append(sim.state)
    assert len(states[0]["step_count"].view(2, -1).amax(0).unique()) > 3
    assert (states[0] == states[1]).all()


def test_a_pair_plays_the_same_level_with_the_same_dice():
    learner, sim = learner_for(ROOM, **{"train.algo": "es", "es.sigma": 1e-9, "es.population": 64})
    before = weights(learner.network)
    learner.update(0)
    assert (sim.state[:32].exclude("stream") == sim.state[32:].exclude("stream")).all()
    assert torch.equal(weights(learner.network), before)


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.parametrize("algo", ["ppo", "es"])
def test_both_trainers_run_on_every_id(algo, env_id):
    learner, _ = learner_for(
        env_id, **{"train.algo": algo, "ppo.rollout_steps": 5, "ppo.bonus": 0.1}
    )
    steps, metrics = learner.update(0)
    assert (
        8 <= steps <= 40 and metrics["episodes"] >= 8 and weights(learner.network).isfinite().all()
    )


@pytest.mark.parametrize("algo", ["ppo", "es"])
@pytest.mark.parametrize(
    "settings",
    [
        {"env.encoding": "rgb"},
        {"env.view": "full", "train.encoder": "conv"},
        {"env.encoding": "one_hot"},
    ],
)
def test_every_observation_has_an_encoder(algo, settings):
    learner, _ = learner_for(
        "MiniGrid-GoToDoor-6x6-v0",
        **{"train.algo": algo, "es.population": 256, "es.sigma": 0.1},
        **settings,
    )
    before = weights(learner.network.encoder)
    learner.update(0)
    assert not torch.equal(weights(learner.network.encoder), before)
