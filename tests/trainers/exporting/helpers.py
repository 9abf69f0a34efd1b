"""Tiny runs to export, and a comparison that shares no code with the export's own check."""

import json

import onnxruntime
import torch

import torchgrid
from tests.trainers.run.helpers import train_quickly

DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"


def train_briefly(folder, env_id=DOOR_KEY, settings=(), **options):
    """Train for about one update, and return the run's folder."""
    brief = {"train.total_steps": 128, "eval.curve_episodes": 0}
    return train_quickly(folder / "run", brief | dict(settings), env_id, **options)


def read_description(path):
    return json.loads(path.with_name(f"{path.name}.json").read_text())


def load_export(path):
    """Return a function from named tensors to named tensors that runs an exported file."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]

    def run(**inputs):
        arrays = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, arrays), strict=True))

    return run


@torch.no_grad()
def assert_same_on_rollout(path, policy, env_id=DOOR_KEY, **options):
    """Compare an export, which carries its own hidden state, with a TorchRL policy's rollout."""
    env = torchgrid.make(env_id, 3, seed=100, max_steps=6, compile=False, **options)
    rollout = env.rollout(10, policy, break_when_any_done=False)
    assert rollout["is_init"][:, 1:].any()
    expected_logits, expected_values = policy.logits_and_value(rollout)

    exported = load_export(path)
    specs = read_description(path)["inputs"]
    memory = torch.zeros(3, *specs["memory"]["shape"][1:]) if "memory" in specs else None
    for time, step in enumerate(rollout.unbind(1)):
        inputs = {name: step[name].contiguous() for name in specs if name != "memory"}
        if memory is not None:
            inputs["memory"] = memory.masked_fill(step["is_init"], 0)
        outputs = exported(**inputs)
        memory = outputs.get("next_memory")
        torch.testing.assert_close(outputs["logits"], expected_logits[:, time], atol=1e-5, rtol=0)
        torch.testing.assert_close(outputs["value"], expected_values[:, time], atol=1e-5, rtol=0)
