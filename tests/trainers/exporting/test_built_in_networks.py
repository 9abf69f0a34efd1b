"""Every built-in network exports. Converting to ONNX is slow, so each case joins many features."""

import json
import subprocess
import sys

import pytest
import torch

import torchgrid
from tests.trainers.exporting.helpers import (
    DOOR_KEY,
    assert_same_on_rollout,
    load_export,
    read_description,
    train_briefly,
)
from torchgrid import cli
from torchgrid.trainers import export, kept_steps, load_policy

RECURRENT = {"train.recurrent": True}
GO_TO_LOCAL = "BabyAI-GoToLocal-v0"

# By name: the suffix, the id, the options of the environment, and other settings.
CASES = {
    "grounding, previous and stacked LSTMs": (
        ".pt2",
        "MiniGrid-Fetch-5x5-N2-v0",
        {},
        RECURRENT
        | {"train.grounding": True, "train.previous": True}
        | {"train.memory": "lstm", "train.memory_layers": 2},
    ),
    "pixels, a sentence and a GRU": (
        ".onnx",
        GO_TO_LOCAL,
        {"encoding": "rgb", "tile_size": 2},
        RECURRENT | {"train.memory": "gru"},
    ),
    "film and attention": (
        ".onnx",
        GO_TO_LOCAL,
        {},
        RECURRENT | {"train.encoder": "film", "train.memory": "attention", "train.memory_steps": 3},
    ),
    "maze and cloning": (
        ".onnx",
        GO_TO_LOCAL,
        {},
        {"train.encoder": "maze", "train.algo": "bc", "bc.dagger": True},
    ),
    "conv and PQN": (".pt2", DOOR_KEY, {}, {"train.encoder": "conv", "train.algo": "pqn"}),
    "centred and ES": (
        ".pt2",
        "GridWorlds-SingleRoomDirected-v0",
        {},
        {"train.encoder": "centred", "train.algo": "es"},
    ),
}


@pytest.mark.parametrize(("suffix", "env_id", "options", "settings"), CASES.values(), ids=CASES)
def test_an_export_follows_the_loaded_policy(suffix, env_id, options, settings, tmp_path, capfd):
    settings = settings | {f"env.{name}": value for name, value in options.items()}
    run = train_briefly(tmp_path, env_id, settings)
    capfd.readouterr()
    path = export(run, tmp_path / f"policy{suffix}")
    assert capfd.readouterr() == ("", "")
    assert_same_on_rollout(path, load_policy(run), env_id, **options)
    assert b"trainers/networks" not in path.read_bytes()  # No path of this machine is in the file.
    is_q_learning = settings.get("train.algo") == "pqn"
    assert (read_description(path)["choice"]["name"] == "epsilon_greedy") == is_q_learning


def test_agents_with_masks_a_central_critic_and_separate_weights(tmp_path):
    env_id = "Foraging-5x5-2p-1f-v3"
    settings = {"env.action_masks": True, "ppo.critic": "central", "train.share_weights": False}
    run = train_briefly(tmp_path, env_id, settings | RECURRENT)
    path = export(run, tmp_path / "policy.onnx")

    data = torchgrid.make(env_id, 4, action_masks=True, global_state=True, compile=False).reset()
    logits, values = load_policy(run).logits_and_value(data)
    outputs = load_export(path)(
        observation=data["agents", "observation"].flatten(0, 1),
        action_mask=data["agents", "action_mask"].flatten(0, 1),
        agent_index=torch.arange(2).repeat(4),
        state=data["state"].float().repeat_interleave(2, 0),
        memory=torch.zeros(8, read_description(path)["inputs"]["memory"]["shape"][1]),
    )
    assert (logits == -1e9).any()
    torch.testing.assert_close(outputs["logits"], logits.flatten(0, 1))
    torch.testing.assert_close(outputs["value"], values.flatten())


def test_a_mixture_lists_the_missions_of_each_task(tmp_path):
    tasks = ["MiniGrid-GoToDoor-5x5-v0", "MiniGrid-Fetch-5x5-N2-v0", DOOR_KEY]
    run = train_briefly(tmp_path, tasks, {"env.weights": "4, 2, 1"})
    description = read_description(export(run, tmp_path / "policy.pt2"))
    assert description["inputs"]["mission"]["shape"] == ["batch", 3]
    go_to_door, fetch, door_key = (description["tasks"][task] for task in tasks)
    assert go_to_door["missions"]["go to the green door"] == [1, 0, 0]
    assert len(fetch["missions"]["get a blue ball"]) == 3
    assert list(door_key["missions"].values()) == [[0, 0, 0]]
    assert door_key["codes"]["object type"]["5"] == "key"


LOAD_WITHOUT_TORCHGRID = """
import json, sys, torch

sys.modules.update(dict.fromkeys(["torchgrid", "torchrl", "tensordict"]))  # Importing them fails.
files = {"torchgrid": ""}
policy = torch.export.load(sys.argv[1], extra_files=files).module()
description = json.loads(files["torchgrid"])
inputs = {
    name: torch.ones(1, *spec["shape"][1:], dtype=getattr(torch, spec["dtype"]))
    for name, spec in sorted(description["inputs"].items())
}
print(json.dumps({"logits": policy(**inputs)["logits"].tolist(), "description": description}))
"""


@pytest.mark.quick
def test_the_command_exports_a_kept_checkpoint_that_loads_without_torchgrid(tmp_path):
    settings = {"train.total_steps": 256, "train.keep_checkpoints": 1, "train.recurrent": False}
    run = train_briefly(tmp_path, settings=settings)
    (step,) = kept_steps(run)
    path = tmp_path / "new folder" / "policy.pt2"
    assert cli.main(["export", str(run), "--out", str(path), "--step", str(step)]) == 0

    command = [sys.executable, "-c", LOAD_WITHOUT_TORCHGRID, path]
    printed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    description = printed["description"]
    assert description == read_description(path)
    assert (description["version"], description["run"]["step"]) == (1, step)
    assert description["actions"] == list(torchgrid.make(DOOR_KEY, compile=False).sim.game.actions)

    data = torchgrid.make(DOOR_KEY, 1, compile=False).reset().apply(torch.ones_like)
    kept_logits, _ = load_policy(run, step=step).logits_and_value(data)
    last_logits, _ = load_policy(run).logits_and_value(data)
    torch.testing.assert_close(torch.tensor(printed["logits"]), kept_logits)
    assert not torch.allclose(kept_logits, last_logits, atol=1e-4)
