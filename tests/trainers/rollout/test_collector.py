"""What a `Collector` stores, and which networks it can run."""

import math

import pytest
import torch
from torch import nn

from tests.helpers import DOOR_KEY, ROOM, SMALL_DOOR_KEY, eager
from tests.trainers.helpers import Tempered, learner_for, weights
from torchgrid import InputError
from torchgrid.trainers import Collector, Network, RolloutSettings, ppo


def test_a_rollout_reuses_its_buffers_and_stores_what_the_engine_returns():
    (learner, sim), (_, twin) = (learner_for(DOOR_KEY) for _ in range(2))
    first = learner.collector.collect()
    for t, action in enumerate(first.action):
        assert all(torch.equal(first.observed[k][t], v) for k, v in twin.observe().items())
        results = twin.step(action)
        assert all(torch.equal(value[t], results[k].view(-1)) for k, value in first.results.items())
    assert (sim.state == twin.state).all()
    assert learner.collector.collect().action.data_ptr() == first.action.data_ptr()


@pytest.mark.parametrize("change", ["encoder", "hook"])
def test_a_changed_built_in_network_is_run_as_it_is(change):
    sim, calls = eager(ROOM, 4).sim, []
    network, settings = Network(sim, (8,)), ppo.Settings(rollout_steps=3, epochs=1, minibatches=1)
    if change == "encoder":
        network.encoder = torch.nn.Sequential(*network.encoder, torch.nn.Tanh())
    else:
        network.head.register_forward_hook(lambda *_: calls.append(1))
    rollout = ppo.Collector(sim, network, settings).collect()
    observed = {"observation": rollout.observed["observation"].flatten(0, 1)}
    calls.clear()
    torch.testing.assert_close(rollout.value.view(-1), network(observed)[1])
    ppo.Updater(sim, network, settings).update(rollout, torch.randn(3, 4))
    assert len(calls) == (2 if change == "hook" else 0)


def test_a_forward_that_is_replaced_on_the_built_in_network_is_used():
    sim = eager(ROOM, 16).sim
    network = Network(sim, (8,))
    original_forward = network.forward

    def masked(observed):
        logits, value = original_forward(observed)
        return logits + torch.tensor([0, -1e9, 0, -1e9]), value

    network.forward = masked
    rollout = ppo.Collector(sim, network, ppo.Settings(rollout_steps=8)).collect()
    assert rollout.action.unique().tolist() == [0, 2]


def test_a_users_loop_may_clear_gradients_and_reset_between_updates():
    (undisturbed, _), (disturbed, sim) = (
        learner_for(DOOR_KEY, **{"train.recurrent": True}) for _ in range(2)
    )
    for _ in range(2):
        disturbed.network(sim.observe())[1].sum().backward()
        undisturbed.update(0)
        disturbed.update(0)
        disturbed.network.zero_grad()
    assert torch.equal(weights(undisturbed.network), weights(disturbed.network))
    sim.reset()
    assert disturbed.collector.collect().start[0].all()


class Walker(Network):
    """A network with logits for only the first three actions."""

    def forward(self, observed):
        logits, value = super().forward(observed)
        return logits[:, :3], value


@pytest.mark.compiled
def test_a_compiled_collector_takes_a_network_of_fewer_actions():
    sim, settings = eager(SMALL_DOOR_KEY, 8, compile=True).sim, ppo.Settings()
    network = Walker(sim)
    rollout = ppo.Collector(sim, network, settings).collect()
    updater = ppo.Updater(sim, network, settings)
    assert rollout.action.unique().tolist() == [0, 1, 2]
    entropy = updater.update(rollout, rollout.reward)["entropy"]
    assert entropy == pytest.approx(math.log(3), abs=0.01)
    with pytest.raises(InputError, match=r"must be \[32, 8\]"):
        updater.update(rollout, rollout.reward.T)


def test_batch_norm_gets_a_whole_batch_when_one_episode_is_truncated():
    sim = eager(SMALL_DOOR_KEY, 8, max_steps=5).sim
    network, sizes = Tempered(sim, nn.BatchNorm1d(8)), set()
    network.register_forward_hook(lambda module, inputs, outputs: sizes.add(len(outputs[1])))
    sim.state["step_count"][3] = 4
    rollout = Collector(sim, network, ppo.Settings(rollout_steps=2)).collect()
    assert rollout.results["truncated"].sum() == 1 and rollout.next_value[0, 3] != 0
    assert sizes == {8}


def test_transitions_are_those_of_a_torchrl_rollout():
    env, twin = (eager(SMALL_DOOR_KEY, 4, max_steps=5) for _ in range(2))
    data, _ = Collector(env.sim, Network(env.sim), RolloutSettings(rollout_steps=12)).transitions()
    actions = iter(data["action"].T)
    twin.set_seed(0)
    theirs = twin.rollout(12, lambda td: td.set("action", next(actions)), break_when_any_done=False)
    for key in data.keys(True, True):
        assert torch.equal(data[key], theirs[key]), key


class TwoStates(torch.nn.Module):
    """Counts the steps of an episode, and keeps a map, in a hidden state of two tensors."""

    def __init__(self):
        super().__init__()
        self.memory_size = {"steps": 1, "map": (2, 3)}
        self.logits = torch.nn.Parameter(torch.zeros(7))

    def forward(self, observed, memory, starts):
        steps = memory["steps"] * ~starts[0, :, None] + 1
        logits = self.logits.expand(len(steps), -1)
        return logits, steps[:, 0], {"steps": steps, "map": memory["map"] - 1}


def test_transitions_have_the_hidden_state_in_its_declared_form():
    sim = eager(SMALL_DOOR_KEY, 4, max_steps=5).sim
    collector = Collector(sim, TwoStates(), RolloutSettings(rollout_steps=7))
    data = torch.cat([collector.transitions()[0] for _ in range(2)], 1)
    assert data["next", "memory", "steps"][0, :, 0].tolist() == [t % 5 + 1 for t in range(14)]
    assert data["memory", "map"].shape == (4, 14, 2, 3)
    assert data["memory", "map"][0, :, 0, 0].tolist() == [-t for t in range(14)]
    assert (data["memory"][:, 1:] == data["next", "memory"][:, :-1]).all()


def test_a_stored_hidden_state_replays_the_rest_of_its_sequence():
    sim = eager(SMALL_DOOR_KEY, 4, max_steps=5).sim
    network = Network(sim, recurrent=True)
    data, rollout = Collector(sim, network, RolloutSettings(rollout_steps=9)).transitions()
    sequence = data[:, 3:].transpose(0, 1)
    observed = {name: sequence[name].flatten(0, 1) for name in sim.sample}
    _, value, memory = network(observed, sequence["memory"][0], sequence["is_init"][..., 0])
    torch.testing.assert_close(value.view(6, 4), rollout.value[3:])
    torch.testing.assert_close(memory, data["next", "memory"][:, -1])
