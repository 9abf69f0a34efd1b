"""A rollout that is played from tapes equals the collector's loop in Python."""

import pytest
import torch

from tests.helpers import DOOR_KEY, ROOM
from tests.trainers.helpers import Tempered, learner_for
from torchgrid import InputError
from torchgrid.engine.cpu.taped_steps import TapedSteps
from torchgrid.engine.sim import Sim
from torchgrid.trainers import Choice, Collector, threads
from torchgrid.trainers.rollout.taped_rollout import TapedRollout

pytestmark = pytest.mark.compiled

# Episodes are so short that many are truncated, and that the queue of levels runs out.
SETTINGS = {"env.compile": True, "env.num_envs": 300, "env.max_steps": 3, "ppo.rollout_steps": 13}
WITH_MEMORY = {"train.recurrent": True, "train.previous": True}


def collect_four(env_id, num_threads, own=None, **settings):
    """Return every tensor of four rollouts, between which the weights change."""
    torch.manual_seed(0)  # for the weights of a user's network
    with threads.using(num_threads, by_slices=True):
        learner, _ = learner_for(env_id, own, **SETTINGS | settings)
        learner.collector._buffers.keep_true_next()
        rollouts = []
        for _ in range(4):
            rollout = learner.collector.collect()
            tensors = {k: v for k, v in vars(rollout).items() if isinstance(v, torch.Tensor)}
            tensors |= rollout.observed | {f"results/{k}": v for k, v in rollout.results.items()}
            tensors |= {f"true_next/{k}": v for k, v in rollout.true_next_observed.items()}
            rollouts.append({name: value.clone() for name, value in tensors.items()})
            for parameter in learner.network.parameters():
                parameter.data.mul_(1.5)
    return rollouts


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or method(*args))
    return calls


@pytest.mark.parametrize(("env_id", "settings"), [(ROOM, {}), (DOOR_KEY, WITH_MEMORY)])
def test_tapes_give_the_rollouts_of_the_python_loop(env_id, settings, monkeypatch):
    plays = count_calls(monkeypatch, TapedRollout, "play")
    supplies = count_calls(monkeypatch, TapedSteps, "supply_levels")
    taped = collect_four(env_id, 1, **settings)
    assert len(supplies) > len(plays) == 4  # A tape has paused for levels.
    assert taped[-1]["results/truncated"].any()
    in_three_threads = collect_four(env_id, 3, **settings)

    monkeypatch.setattr(Sim, "taped_steps", lambda *_: None)
    torch.testing.assert_close(taped, collect_four(env_id, 1, **settings), rtol=0, atol=0)
    looped_in_three_threads = collect_four(env_id, 3, **settings)
    torch.testing.assert_close(in_three_threads, looped_in_three_threads, rtol=0, atol=0)
    torch.testing.assert_close(in_three_threads, taped, rtol=1e-4, atol=1e-5)
    assert len(plays) == 8


class Independent(Tempered):
    independent_samples = True


@pytest.mark.parametrize(("network", "num_slices"), [(Tempered, 1), (Independent, 2)])
def test_a_users_network_gets_slices_only_if_it_declares_that_it_may(
    network, num_slices, monkeypatch
):
    tapes = count_calls(monkeypatch, TapedRollout, "_write_tape")
    compiled = collect_four(ROOM, 2, {"network": network})
    assert len(tapes) == num_slices
    eager = collect_four(ROOM, 1, {"network": network}, **{"env.compile": False})
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-5)


def test_a_weight_that_has_moved_is_followed():
    learner, _ = learner_for(ROOM, **SETTINGS)
    assert learner.collector.collect().value.abs().max() < 1
    learner.network.head.bias.data = torch.full_like(learner.network.head.bias, 100)
    assert learner.collector.collect().value.min() > 99


class OutOfRange(Choice):
    @staticmethod
    def actions(logits, uniform, exploration):
        return logits.argmax(0) + 100 * (uniform > 0.999)


def test_an_action_out_of_range_is_refused():
    learner, sim = learner_for(ROOM, **SETTINGS)
    collector = Collector(sim, learner.network, learner.settings, learner.random, OutOfRange)
    with pytest.raises(InputError, match="action"):
        collector.collect()
