"""Training on a GPU gives the CPU's results, and synchronises with the host once an update."""

import dataclasses

import pytest
import torch

import torchgrid
from tests.gpu import stand_in
from tests.helpers import DOOR_KEY, ROOM, SMALL_DOOR_KEY, SOKOBAN, cases
from tests.trainers.helpers import Tempered, learner_for, weights
from torchgrid.engine import level_queue
from torchgrid.trainers.rollout.rollout import advantages
from torchgrid.trainers.run import checkpoint, loop, training
from torchgrid.trainers.run_files import read_metrics
from torchgrid.trainers.update.objective import Objective

pytestmark = pytest.mark.cuda

SETUPS = {
    "plain": (DOOR_KEY, {}),
    "mission": ("MiniGrid-Fetch-5x5-N2-v0", {"ppo.bonus": 0.1, "ppo.explore": "rare_visit"}),
    "words": ("BabyAI-GoToLocal-v0", {}),
    "muon": (
        DOOR_KEY,
        {"ppo.optimizer": "muon", "train.hidden": (16, 16), "ppo.explore": "irreversible"},
    ),
    "planes": (ROOM, {"train.recurrent": True, "ppo.scale_rewards": True}),
    "gru": (DOOR_KEY, {"train.recurrent": True, "train.memory": "gru"}),
    "lstm": (DOOR_KEY, {"train.recurrent": True, "train.memory": "lstm", "train.previous": True}),
    "centred": ("GridWorlds-MazeDirected-v0", {"train.encoder": "centred"}),
    "conv": (DOOR_KEY, {"train.encoder": "conv"}),
    "pixels": (DOOR_KEY, {"env.encoding": "rgb", "env.tile_size": 2}),
    "maze": ("BabyAI-GoToLocal-v0", {"train.encoder": "maze", "ppo.explore": "first_visit"}),
    "replay": (SOKOBAN, {"ppo.level_replay": True}),
    "ippo": ("Overcooked-cramped_room-v2", {"env.random_reset": True, "ppo.scale_rewards": True}),
    "mappo": ("Foraging-5x5-3p-2f-v3", {"ppo.critic": "central", "env.action_masks": True}),
    "separate_agents": (
        "Foraging-5x5-3p-2f-v3",
        {"train.share_weights": False, "train.recurrent": True},
    ),
}
CASES = cases(SETUPS, rare={"conv", "gru", "pixels"})


def make_learner(device, setup, **more_settings):
    """Return an algorithm and its simulator, which are compiled unless they are on the CPU."""
    env_id, setup_settings = SETUPS[setup]
    settings = {"ppo.rollout_steps": 6, "env.max_steps": 4} | setup_settings
    settings |= {"env.device": device, "env.compile": device != "cpu"}
    return learner_for(env_id, **settings | more_settings)


def cpu_weights(learner):
    return weights(learner.network).cpu().clone()


def assert_learnt_the_same(learner, reference, initial_weights):
    """Compare how far the weights have moved, which may be less than any absolute tolerance."""
    change = cpu_weights(learner) - initial_weights
    expected_change = cpu_weights(reference) - initial_weights
    error = (change - expected_change).norm()
    assert error < 0.1 * expected_change.norm(), "the weights have not moved as they should"


@pytest.mark.parametrize("setup", CASES)
def test_an_update_of_ppo_reads_once_and_its_graphs_change_nothing(setup, gpu, expect_syncs):
    learner, _ = make_learner(gpu, setup)
    uncompiled, _ = make_learner(gpu, setup, **{"env.compile": False})
    initial_weights = cpu_weights(learner)
    for progress in (0.0, 0.1, 0.2):
        learner.update(progress)
        uncompiled.update(progress)
    for progress in (0.3, 0.4):
        with expect_syncs(1):
            _, logged = learner.update(progress)
        _, expected = uncompiled.update(progress)
        for name in ("episodes", "mean_length", "loss", "entropy", "gradient_norm"):
            assert logged[name] == pytest.approx(expected[name], rel=1e-2, abs=1e-4)
    torch.testing.assert_close(cpu_weights(learner), cpu_weights(uncompiled), rtol=0, atol=1e-3)
    assert_learnt_the_same(learner, uncompiled, initial_weights)


def test_a_rollout_and_an_update_are_one_replay_each(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(
        level_queue, "_GPU_DEPTH", 4
    )  # so that the rollout needs a deeper level queue
    learner, _ = make_learner(stand_in_gpu, "plain")
    for _ in range(4):
        learner.update(0)
    with stand_in.watched() as log:
        learner.update(0)
    assert (log.replays, len(log.syncs), log.late_reads) == (3, 1, [])  # and one for the levels


def test_a_network_of_ones_own_is_captured_until_it_changes(stand_in_gpu):
    learners = []
    for compile in (True, False):
        torch.manual_seed(0)
        own = {"network": Tempered, "loss": lambda samples: samples.value.square().mean()}
        learners.append(make_learner(stand_in_gpu, "plain", own=own, **{"env.compile": compile})[0])

    def replays():
        learners[1].update(0)
        with stand_in.watched() as log:
            learners[0].update(0)
        torch.testing.assert_close(*(weights(x.network) for x in learners), rtol=0, atol=1e-4)
        return log.replays

    before = [replays() for _ in range(4)][-1]
    for learner in learners:
        learner.network.temperature = 0.01
    with pytest.warns(UserWarning, match="network.temperature has changed"):
        assert replays() <= before - 2


@pytest.fixture
def same_random_numbers(monkeypatch):
    """A function that replaces the random numbers, which differ by device, with fixed ones."""

    def fill_evenly(tensor, generator):
        return tensor.copy_(torch.linspace(0, 0.99, tensor.numel()).view(tensor.shape))

    def keep_order(count, generator, **options):
        return torch.arange(count, **options)

    def patch():
        monkeypatch.setattr(torch.Tensor, "uniform_", fill_evenly)
        monkeypatch.setattr(torch, "randperm", keep_order)

    return patch


def check_against_cpu(gpu, setup, use_same_random_numbers):
    """Train on both devices, and compare the rollouts and the weights."""
    on_gpu, _ = make_learner(gpu, setup)
    on_cpu, _ = make_learner("cpu", setup)
    initial_weights = cpu_weights(on_cpu)
    use_same_random_numbers()  # Not before, as the weights' initialisation draws some too.
    for _ in range(4):
        gpu_rollout = on_gpu.collector.collect()
        cpu_rollout = on_cpu.collector.collect()
        torch.testing.assert_close(
            fields_of(gpu_rollout), fields_of(cpu_rollout), rtol=0, atol=2e-3, check_device=False
        )
        on_gpu.updater.update(gpu_rollout, advantages(gpu_rollout, 0.9, 0.9), left=0.1)
        on_cpu.updater.update(cpu_rollout, advantages(cpu_rollout, 0.9, 0.9), left=0.1)
        assert_learnt_the_same(on_gpu, on_cpu, initial_weights)
    torch.testing.assert_close(cpu_weights(on_gpu), cpu_weights(on_cpu), rtol=0, atol=5e-4)


def fields_of(rollout):
    return {field.name: getattr(rollout, field.name) for field in dataclasses.fields(rollout)}


@pytest.mark.parametrize("setup", CASES)
def test_rollouts_and_gradients_are_the_cpus(setup, gpu, same_random_numbers):
    check_against_cpu(gpu, setup, same_random_numbers)


@pytest.mark.parametrize("is_zero_on_cpu_too", [False, True])
def test_that_comparison_fails_on_a_zero_gradient(
    is_zero_on_cpu_too, gpu, same_random_numbers, monkeypatch
):
    usual_call = Objective.__call__

    def without_gradient(self, *arguments):
        loss, metrics = usual_call(self, *arguments)
        if is_zero_on_cpu_too or not loss.is_cpu:
            loss = loss * 0
        return loss, metrics

    monkeypatch.setattr(Objective, "__call__", without_gradient)
    with pytest.raises(AssertionError, match="have not moved as they should"):
        check_against_cpu(gpu, "plain", same_random_numbers)


def test_a_rollout_is_captured_again_after_the_engine_is_rewired(gpu):
    learner, sim = make_learner(gpu, "plain")
    for _ in range(4):
        learner.collector.collect()
    sim.sampler = torchgrid.samplers.InOrder(3)
    for _ in range(4):
        assert learner.collector.collect().results["level_id"][-1].max() < 3


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("MiniGrid-Empty-Random-5x5-v0", {}),
        (ROOM, {"train.recurrent": True, "env.height": 4, "env.width": 5}),
    ],
)
def test_a_generation_of_es_reads_once(env_id, settings, gpu, expect_syncs):
    """The rooms are so small that some episodes succeed, without which the gradient is zero."""
    es_settings = {"train.algo": "es", "es.population": 32, "env.max_steps": 20}
    es_settings |= {"env.device": gpu, "env.compile": True}
    learner, _ = learner_for(env_id, **es_settings | settings)
    learner.update(0)
    before = cpu_weights(learner)
    with expect_syncs(1):
        steps, logged = learner.update(0)
    assert steps == round(32 * logged["mean_length"]) > 0
    assert logged["gradient_norm"] > 0
    assert not torch.equal(cpu_weights(learner), before)


@pytest.mark.parametrize("algo", ["ppo", "es"])
def test_a_checkpoint_goes_on_on_the_other_device(algo, gpu, tmp_path, monkeypatch):
    settings = {"env.num_envs": 8, "es.population": 8, "env.max_steps": 4, "train.hidden": 8}
    settings |= {"train.total_steps": 96, "ppo.rollout_steps": 4, "train.checkpoint_seconds": 0}
    settings |= {"eval.curve_episodes": 2, "ppo.minibatches": 1}
    settings |= {"eval.episodes": 2, "env.compile": False, "log.progress": False}
    update = loop.Run.update

    def once(run):
        monkeypatch.setattr(loop.Run, "update", stop)
        return update(run)

    def stop(run):
        raise KeyboardInterrupt

    for index, device in enumerate((gpu, "cpu", gpu), 1):
        monkeypatch.setattr(loop.Run, "update", once)
        run_settings = {"env.device": device} | (settings if index == 1 else {})
        try:
            training.train(
                SMALL_DOOR_KEY, tmp_path, algo=algo, settings=run_settings, resume=index > 1
            )
        except KeyboardInterrupt:
            assert index < 3
        assert checkpoint.load(tmp_path)["progress"]["steps"] == 32 * index
    assert read_metrics(tmp_path)[-1]["eval/episodes"] == 2


def test_dagger_and_its_expert_run_on_the_device(gpu):
    settings = {"train.algo": "bc", "bc.dagger": True, "train.encoder": "maze", "train.hidden": 8}
    settings |= {"ppo.rollout_steps": 4, "env.device": gpu, "env.compile": False}
    learner, _ = learner_for("BabyAI-GoToLocal-v0", **settings)
    before = weights(learner.network).clone()
    assert 0 < learner.update(0.0)[1]["agreement"] < 1
    assert not torch.equal(weights(learner.network), before)
