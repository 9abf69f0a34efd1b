"""Extending, evaluating and starting from finished runs, including those with user code."""

import csv
import json
import sys

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage

import torchgrid
from tests.helpers import ROOM, SMALL_DOOR_KEY, decode, eager
from tests.trainers.run.helpers import QUICK, LinearNetwork, saved_weights, train_quickly
from torchgrid import InputError
from torchgrid.cli import main
from torchgrid.games import registry
from torchgrid.trainers import evaluate, load_policy, train
from torchgrid.trainers.cloning.demonstrations import discounted_returns
from torchgrid.trainers.run_files import read_metrics

EMPTY = "MiniGrid-Empty-Random-5x5-v0"
MODULE = """
from dataclasses import dataclass
import torchgrid
from torchgrid.games.minigrid import Empty

@dataclass(frozen=True)
class Mine(Empty):
    size: int = {}
    mission = "=1+1"

torchgrid.register("Mine-v0", Mine())
"""


def test_a_finished_run_is_extended_by_a_flag_or_an_edit(tmp_path):
    run = train_quickly(tmp_path, {"train.stop_at": 0.01, "train.total_steps": 10**6}, EMPTY)
    done = read_metrics(run)[-1]["step"]
    train(out=run, resume=True, settings={"train.total_steps": done + 256})
    assert read_metrics(run)[-1]["step"] == done + 256

    text = (run / "config.ini").read_text()
    (run / "config.ini").write_text(text.replace(f"= {done + 256}", f"= {done + 512} ; more"))
    assert read_metrics(train(out=run, resume=True))[-1]["step"] == done + 512
    assert "; more" in (run / "config.ini").read_text()
    (run / "config.ini").write_text(text.replace("clip = 0.2", "clip = 0.3"))
    with pytest.raises(InputError, match=r"was .*config.ini"):
        train(out=run, resume=True)


def test_weights_carry_over_to_a_task_with_the_same_specs(tmp_path):
    first = train_quickly(tmp_path / "a", {"train.hidden": "8, 8"}, EMPTY)
    settings = {k: v for k, v in QUICK.items() if k != "train.hidden"} | {"ppo.learning_rate": 1e-9}
    second = train(SMALL_DOOR_KEY, tmp_path / "b", settings=settings, init=first, seed=1)
    torch.testing.assert_close(saved_weights(second), saved_weights(first))

    few = {"eval.episodes": 3, "eval.videos": 0, "env.max_steps": 5}
    assert evaluate(first, SMALL_DOOR_KEY, settings=few)["eval"].episodes == 3
    with pytest.raises(InputError, match="'mission' was absent"):
        evaluate(first, "MiniGrid-Fetch-5x5-N2-v0", settings=few)
    with pytest.raises(InputError, match="'action' was one of 7"):
        train(ROOM, tmp_path / "c", settings=settings, init=first)


def test_a_module_is_imported_only_when_named_and_a_run_keeps_its_parameters(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(registry, "_games", dict(registry._games))
    (tmp_path / "my_tasks.py").write_text(MODULE.format(5))
    train_quickly("run", env_id="my_tasks:Mine-v0")
    assert torchgrid.__version__ in (tmp_path / "run" / "config.ini").read_text()
    del registry._games["Mine-v0"], sys.modules["my_tasks"]

    assert main(["eval", "run"]) == 2
    assert "my_tasks" not in sys.modules
    assert "module:ID" in capsys.readouterr().err
    (tmp_path / "my_tasks.py").write_text(MODULE.format(9))
    flags = "--env my_tasks:Mine-v0 --level-ids 7,8 --repeats 3 --eval.videos 0"
    assert main(["eval", "run", *flags.split()]) == 0
    saved = json.loads((tmp_path / "run/evals/1/scores.json").read_text())
    assert saved["parameters"]["Mine-v0"]["size"] == 5
    assert registry.find("Mine-v0").size == 9
    with (tmp_path / "run/evals/1/levels.csv").open() as file:
        rows = [(row["level_id"], row["mission"]) for row in csv.DictReader(file)]
    assert rows == [("7", "'=1+1"), ("8", "'=1+1")] * 3

    exec(MODULE.format(6), vars(sys.modules.pop("my_tasks")) | {"__name__": __name__})
    assert eager("Mine-v0").sim.shape == (6, 6)
    for taken in ("Mine-v0", ROOM):
        with pytest.raises(InputError, match="already registered"):
            torchgrid.register(taken, registry.find(ROOM))


class GrowingReward:
    def __init__(self):
        self.calls = 0

    def __call__(self, rollout):
        self.calls += 1
        return (rollout.action == 0) * self.calls

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class RewardPredictionLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, samples):
        return (self.scale * samples.features.mean(1) - samples.reward).square().mean()


def test_a_reward_a_loss_and_callbacks_take_part_and_resume(tmp_path):
    def note(row, policy):
        logits, value = policy.logits_and_value(eager(ROOM, 8).reset())
        assert value.shape == (8,)
        row["first"] = logits.softmax(1)[:, 0].mean().item()

    loss = RewardPredictionLoss()
    whole = train_quickly(tmp_path / "a", reward=GrowingReward(), loss=loss, callbacks=[note])
    rows = read_metrics(whole)
    assert rows[-1]["first"] > 0.3
    assert rows[-1]["mean_return"] <= 1
    assert loss.scale != 1
    assert rows[0]["extra_loss"] > 0

    part = train_quickly(
        tmp_path / "b",
        reward=GrowingReward(),
        loss=RewardPredictionLoss(),
        callbacks=[lambda *_: True],
    )
    assert len(read_metrics(part)) == 1
    with pytest.raises(InputError, match="replaced reward, extra_loss"):
        train(out=part, resume=True)
    train(out=part, resume=True, reward=GrowingReward(), loss=RewardPredictionLoss())
    assert torch.equal(saved_weights(part), saved_weights(whole))
    with pytest.raises(InputError, match=r"tensor \[8, 16\]"):
        train_quickly(tmp_path / "c", reward=lambda rollout: rollout.reward[0])


def test_a_network_that_is_made_after_seeding_gives_one_result(tmp_path):
    before = torch.get_rng_state()
    runs = [train_quickly(tmp_path / str(i), network=LinearNetwork, seed=i // 2) for i in range(3)]
    assert torch.equal(before, torch.get_rng_state())
    assert [torch.equal(saved_weights(runs[0]), saved_weights(run)) for run in runs] == [
        True,
        True,
        False,
    ]
    assert isinstance(load_policy(runs[0], LinearNetwork).module.network, LinearNetwork)


@pytest.mark.parametrize("env_id", [SMALL_DOOR_KEY, "BabyAI-GoToLocalS5N2-v0"])
def test_demonstrations_replay_to_a_success_and_fill_a_replay_buffer(env_id, tmp_path, monkeypatch):
    for name in ("_MAX_POLICY_ENVS", "_MAX_SOLVER_ENVS"):
        monkeypatch.setattr(f"torchgrid.datasets.demonstrations.{name}", 4)
    data = TensorDict.load_memmap(torchgrid.write_demos(env_id, 6, tmp_path / "d", compile=False))
    assert data["traj_ids"].unique_consecutive().tolist() == [*range(6)]
    env, seen = eager(env_id), None
    for step in data.unbind(0):
        seen = env.sim.reset(level_ids=step["level_id"][None]) if step["is_init"] else seen
        assert torch.equal(seen["observation"][0], step["observation"])
        seen = env.sim.advance(step["action"][None])
        assert all(torch.equal(seen[k][0], value) for k, value in step["next"].items())
    assert data["next", "success"].sum() == 6
    sampler = SliceSampler(num_slices=2, traj_key="traj_ids", strict_length=False)
    assert (
        len(ReplayBuffer(storage=TensorStorage(data), sampler=sampler, batch_size=2).sample()) == 2
    )


def test_a_clone_learns_and_damaged_or_unfit_data_is_refused(tmp_path):
    data = torchgrid.write_demos(EMPTY, 64, tmp_path / "data", compile=False)
    settings = {
        "bc.data": data,
        "train.total_steps": 5000,
        "ppo.minibatches": 2,
        "train.algo": "bc",
    }
    settings |= {"ppo.learning_rate": 0.02, "eval.curve_episodes": 32}
    rows = read_metrics(train_quickly(tmp_path / "clone", settings, EMPTY))
    assert rows[0]["curve/success_rate"] < 0.3
    assert rows[-1]["curve/success_rate"] > 0.8
    with pytest.raises(InputError, match="'mission' is absent"):
        train_quickly(tmp_path / "other", settings, "MiniGrid-Fetch-5x5-N2-v0")
    with pytest.raises(InputError, match="in use"):
        torchgrid.write_demos(EMPTY, 1, data)
    with (data / "action.memmap").open("r+b") as file:
        file.write(b"\6")
    with pytest.raises(InputError, match="damaged"):
        train_quickly(tmp_path / "again", settings, EMPTY)


def test_a_clones_value_is_fitted_to_each_episodes_own_return():
    starts = torch.tensor([1, 0, 0, 0, 0, 1, 0]).bool()
    returns = discounted_returns(torch.tensor([0, 0, 1, 0, 16, 0, 2]), starts, 0.5)
    assert returns.tolist() == [1.25, 2.5, 5, 8, 16, 1, 2]


def test_two_runs_are_recorded_side_by_side_and_a_policy_is_drawn(tmp_path):
    runs = [
        train_quickly(tmp_path / name, env_id=SMALL_DOOR_KEY, seed=len(name))
        for name in ("a", "bb")
    ]
    flags = f"--video {tmp_path / 'both.mp4'} --level 3 --frame-size 250 --fps 3"
    assert main(["film", *map(str, runs), *flags.split()]) == 0
    frames = decode(tmp_path / "both.mp4")
    assert len(frames) == 11
    assert frames[0].shape[1] == 504
    assert main(["film", str(runs[0]), *flags.split(), "--view", "0,1,2"]) == 0
    assert len(decode(tmp_path / "both.mp4")[0]) > 2 * len(frames[0])  # They fill two rows.

    policy = load_policy(runs[0])
    maps = torchgrid.draw_policy(SMALL_DOOR_KEY, policy, 3, tmp_path / "a.png", max_steps=5)
    env = eager(SMALL_DOOR_KEY)
    logits, value = policy.logits_and_value(env.reset(level_ids=[3]))
    place = int(env.sim.world["direction"]), *divmod(int(env.sim.world["agent"]), 5)
    assert maps["value"][place] == pytest.approx(value.item(), abs=1e-6)
    assert maps["action"][place] == logits.argmax()
    assert maps["action"][0, 0, 0] == -1
    assert maps["visits"].sum() == 6
    for refused in ({"episodes": 5000}, {"transform": torch.nn.Identity()}):
        with pytest.raises(InputError, match=next(iter(refused))):
            torchgrid.draw_policy(SMALL_DOOR_KEY, policy, 3, tmp_path / "b.png", **refused)
