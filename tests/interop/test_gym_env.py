"""TorchRL's `GymEnv` on the Gymnasium ids, as its tutorials use it."""

import gymnasium
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import (
    GymEnv,
    InitTracker,
    StepCounter,
    ToTensorImage,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import ConvNet, LSTMModule, QValueModule
from torchrl.objectives import DQNLoss

from torchgrid import InputError

FETCH, EMPTY = "MiniGrid-Fetch-5x5-N2-v0", "MiniGrid-Empty-5x5-v0"
BOTH_NAMESPACES = pytest.mark.parametrize("namespace", ["torchgrid", "torchgrid-text"])


def gym_env(env_id, namespace="torchgrid", **options):
    env = GymEnv(f"{namespace}/{env_id}", compile=False, frame_size=64, **options)
    env.set_seed(0)
    return env


@BOTH_NAMESPACES
@pytest.mark.parametrize("batch", [{}, {"num_envs": 2}])
@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, {"image", "direction", "mission"}),
        ({"from_pixels": True}, {"pixels"}),
        ({"from_pixels": True, "pixels_only": False}, {"pixels", "image", "direction", "mission"}),
    ],
)
def test_the_specs_hold_across_episodes(namespace, batch, options, keys):
    env = gym_env(FETCH, namespace, max_steps=2, **options, **batch)
    assert {*env.observation_spec.keys()} == keys
    check_env_specs(env, break_when_any_done=False)
    if "pixels" in keys:
        assert env.reset()["pixels"].float().std() > 0


@pytest.mark.parametrize("batch", [{}, {"num_envs": 2}])
def test_frame_skip_repeats_the_action(batch):
    env = gym_env(EMPTY, frame_skip=3, categorical_action_encoding=True, **batch)
    turn_right = torch.ones(env.batch_size, dtype=torch.int64)
    step = env.step(env.reset().set("action", turn_right))
    assert (step["next", "direction"] == 3).all()


def test_a_batch_plays_what_single_environments_do():
    """That includes the last observation of an episode, and each environment's own mission."""
    env = gym_env(FETCH, "torchgrid-text", num_envs=3, categorical_action_encoding=True)
    singles = [gymnasium.make(f"torchgrid-text/{FETCH}", compile=False) for _ in range(3)]
    expected = [single.reset(seed=seed)[0] for seed, single in enumerate(singles)]
    data = env.reset(seed=[0, 1, 2])
    torch.manual_seed(0)
    partial_resets = 0
    for _ in range(40):
        assert [*data["mission"]] == [observation["mission"] for observation in expected]
        step, data = env.step_and_maybe_reset(data.set("action", torch.randint(4, (3,))))
        for row, single in enumerate(singles):
            observation, _, terminated, truncated, _ = single.step(int(step["action"][row]))
            assert (step["next", "image"][row].numpy() == observation["image"]).all()
            assert step["next"][row]["mission"] == observation["mission"]
            assert bool(step["next", "done"][row]) == (terminated or truncated)
            expected[row] = single.reset()[0] if terminated or truncated else observation
        partial_resets += 0 < step["next", "done"].sum() < 3
    assert partial_resets


@BOTH_NAMESPACES
def test_a_mistyped_option_is_explained(namespace):
    with pytest.raises(InputError, match="Did you mean view_size"):
        gym_env(EMPTY, namespace, veiw_size=5)
    with pytest.raises(TypeError, match="unexpected keyword argument 'frameskip'"):
        gymnasium.make(f"{namespace}/{EMPTY}", frameskip=2)
    with pytest.raises(InputError, match="Did you mean view_size"):
        gymnasium.make_vec(f"{namespace}/{EMPTY}", 2, veiw_size=5)


def test_other_ids_keep_torchrls_own_vector_environment(monkeypatch):
    gym_env(EMPTY)
    monkeypatch.setattr(gymnasium.vector, "AsyncVectorEnv", len)
    assert GymEnv("CartPole-v1")._async_env([None] * 3) == 3


@BOTH_NAMESPACES
def test_a_collector_fills_a_replay_buffer(namespace):
    env = TransformedEnv(gym_env("BabyAI-GoToLocal-v0", namespace), StepCounter(4))
    buffer = ReplayBuffer(storage=LazyTensorStorage(20))
    for batch in Collector(env, None, frames_per_batch=10, total_frames=20):
        buffer.extend(batch)
    assert len(buffer) == 20 and buffer[:]["next", "step_count"].max() == 4
    assert buffer.sample(5)["image"].shape == (5, 7, 7, 3)


def test_a_recurrent_dqn_gets_gradients_from_pixels():
    torch.manual_seed(0)
    lstm = LSTMModule(input_size=8, hidden_size=8, in_key="features", out_key="features")
    env = TransformedEnv(gym_env(EMPTY, from_pixels=True, max_steps=4), ToTensorImage())
    env.append_transform(InitTracker())
    env.append_transform(lstm.make_tensordict_primer())
    encoder = torch.nn.Sequential(ConvNet(3, num_cells=[2]), torch.nn.LazyLinear(8))
    policy = TensorDictSequential(
        TensorDictModule(encoder, ["pixels"], ["features"]),
        lstm,
        TensorDictModule(torch.nn.Linear(8, 7), ["features"], ["action_value"]),
        QValueModule(spec=env.action_spec),
    )
    with torch.no_grad():
        rollout = env.rollout(8, policy, break_when_any_done=False)
    assert rollout["is_init"].sum() == 2
    loss = DQNLoss(policy, action_space=env.action_spec, delay_value=False)
    loss(rollout)["loss"].backward()
    assert all(weight.grad.abs().sum() > 0 for weight in encoder.parameters())
