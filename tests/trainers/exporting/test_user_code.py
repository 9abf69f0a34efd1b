"""Exporting a user's network or transform, and refusing what can't be exported truly."""

import sys

import pytest
import torch
from torch import nn
from torchrl.envs import (
    CatFrames,
    Compose,
    DTypeCastTransform,
    RewardScaling,
    TransformedEnv,
    VecNormV2,
)

import torchgrid
from tests.trainers.exporting.helpers import (
    DOOR_KEY,
    assert_same_on_rollout,
    load_export,
    train_briefly,
)
from torchgrid import InputError
from torchgrid.evaluation.transforms import frozen_copy
from torchgrid.trainers import export, load_policy


class LearntStart(nn.Module):
    """A recurrent network with a learnt initial state, and a hidden state of two tensors."""

    def __init__(self):
        super().__init__()
        self.memory_size = {"cell": 8, "steps": 1}
        self.initial = nn.Parameter(torch.randn(8))
        self.cell = nn.GRUCell(147, 8)
        self.head = nn.Linear(8, 8)

    def forward(self, observed, memory, starts):
        inputs = observed["observation"].float().view(*starts.shape, -1)
        state, steps = memory["cell"], memory["steps"]
        states = []
        for inputs_now, starts_now in zip(inputs, starts[..., None], strict=True):
            state = self.cell(inputs_now, torch.where(starts_now, self.initial, state))
            steps = torch.where(starts_now, 0, steps) + 1
            states.append(state)
        output = self.head(torch.cat(states))
        return output[:, :-1], output[:, -1], {"cell": state, "steps": steps}


class Adjusted(nn.Module):
    """A linear network whose output passes through a function."""

    def __init__(self, adjust=None):
        super().__init__()
        self.layer = nn.Linear(147, 8)
        self.adjust = adjust

    def forward(self, observed):
        output = self.layer(observed["observation"].flatten(1).float())
        if self.adjust is not None:
            output = self.adjust(output)
        return output[:, :-1], output[:, -1]


@torch.library.custom_op("export_test::double", mutates_args=())
def double(tensor: torch.Tensor) -> torch.Tensor:
    return 2 * tensor


double.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def linear_run(tmp_path_factory):
    return train_briefly(tmp_path_factory.mktemp("linear"), network=Adjusted)


def test_a_recurrent_network_is_told_where_episodes_start(tmp_path):
    run = train_briefly(tmp_path, network=LearntStart)
    path = export(run, tmp_path / "policy.onnx", network=LearntStart)
    assert_same_on_rollout(path, load_policy(run, LearntStart))


def test_a_network_may_take_the_batch_size_with_len(linear_run, tmp_path):
    network = Adjusted(lambda output: output.view(len(output), 2, 4).flip(1).flatten(1))
    generator_state = torch.get_rng_state()
    path = export(linear_run, tmp_path / "policy.pt2", network=network)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert_same_on_rollout(path, load_policy(linear_run, network))


# By name: the suffix, what the network does to its output, and a part of the error message.
REFUSED = {
    "branching on values": (".pt2", lambda x: x if x.sum() > 0 else -x, "can't trace it"),
    "branching on the batch": (".pt2", lambda x: x if x.shape[0] > 99 else -x, "can't trace it"),
    "another result for one sample": (
        ".pt2",
        lambda x: x + 1 if x.shape[0] == 1 else x,
        "differ from the original's by 1 at step 47 with a batch of 1,",
    ),
    "a small error": (
        ".pt2",
        lambda x: x + 3e-4 * torch.compiler.is_exporting(),
        "`logits` would differ from the original's by 0.0003 at step 0",
    ),
    "noise": (".pt2", lambda x: x + torch.rand_like(x), "no random numbers"),
    "NaN": (".pt2", lambda x: x * torch.nan, "has a NaN"),
    "a custom operator": (".pt2", double, "custom operator export_test.double"),
    "an operator that ONNX lacks": (".onnx", torch.special.i0e, "i0e.*try the other format"),
}


@pytest.mark.parametrize(("suffix", "adjust", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_cause_and_writes_nothing(
    suffix, adjust, cause, linear_run, tmp_path, capfd
):
    path = tmp_path / f"policy{suffix}"
    path.write_text("an earlier export")
    capfd.readouterr()
    with pytest.raises(InputError, match=cause):
        export(linear_run, path, network=Adjusted(adjust))
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "an earlier export"


@pytest.mark.quick
def test_bad_arguments_say_what_to_change(linear_run, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"ends in \.onnx or \.pt2"):
        export(linear_run, tmp_path / "policy.pt", network=Adjusted)
    with pytest.raises(InputError, match="--network"):
        export(linear_run, tmp_path / "policy.pt2")
    with pytest.raises(InputError, match="exported for the run's game"):
        export(linear_run, tmp_path / "policy.pt2", "MiniGrid-Empty-5x5-v0", network=Adjusted)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="'onnx' extra"):
        export(linear_run, tmp_path / "policy.onnx", network=Adjusted)


def make_normaliser():
    return Compose(
        DTypeCastTransform(torch.uint8, torch.float32, in_keys=["observation"]),
        VecNormV2(in_keys=["observation"], reduce_batch_dims=True),
        RewardScaling(0.0, 2.0),
    )


def test_a_transform_is_exported_with_its_statistics(tmp_path):
    run = train_briefly(tmp_path, settings={"train.recurrent": False}, transform=make_normaliser)
    with pytest.raises(InputError, match="pass transform= again"):
        export(run, tmp_path / "policy.pt2")
    path = export(run, tmp_path / "policy.pt2", transform=make_normaliser)

    transform = make_normaliser()
    policy = load_policy(run, transform=transform)
    raw = torchgrid.make(DOOR_KEY, 3, seed=100, compile=False).reset()
    env = torchgrid.make(DOOR_KEY, 3, seed=100, compile=False)
    logits, _ = policy.logits_and_value(TransformedEnv(env, frozen_copy(transform)).reset())
    outputs = load_export(path)(observation=raw["observation"], direction=raw["direction"])
    torch.testing.assert_close(outputs["logits"], logits)


def test_a_transform_that_depends_on_earlier_steps_is_refused(tmp_path):
    def make_transform():
        return CatFrames(2, dim=-1, in_keys=["observation"])

    run = train_briefly(tmp_path, transform=make_transform)
    with pytest.raises(InputError, match="treats each step alone"):
        export(run, tmp_path / "policy.pt2", transform=make_transform)
