"""Real inputs for an export, from episodes that the original policy plays.

An export is traced on one of these examples, and then checked on all of them.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgrid.engine.simulator import Simulator
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.games import registry
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.previous_step import (
    PREVIOUS_FIELDS,
    episode_start_fields,
    previous_step_fields,
)
from torchgrid.trainers.networks.traits import memory_size
from torchgrid.trainers.rollout.agent_batch import AgentBatch
from torchgrid.trainers.run.policy import NetworkPolicy

_MIN_ENVS = 16
_STEPS = 48


class Example(NamedTuple):
    """One step of a batch of `B` environments, or in a multi-agent game of `B` agents."""

    inputs: Fields
    """What the export takes: the game's observed fields `[B, ...]`, and any `memory` `[B, H]`."""
    original_inputs: Fields
    """What the original policy takes: the same after any transform, and `is_init` `[B]`."""

    def select(self, indices: Tensor) -> "Example":
        """Return a copy of the samples at these batch indices."""
        return Example(
            {name: tensor[indices] for name, tensor in self.inputs.items()},
            {name: tensor[indices] for name, tensor in self.original_inputs.items()},
        )


def make_environments(config: Config, inputs: Inputs | None) -> Simulator:
    """Make a few eager environments on the CPU that play a run's training levels.

    Args:
        config: The run's settings.
        inputs: What its network was trained on, or None if the checkpoint does not record that.
    """
    options: dict[str, Any]
    try:
        options = LevelChoice(config).training
    except (InputError, OSError) as error:  # The run may have been copied without its level files.
        print(f"torchgrid: the export is checked on generated levels: {error}", file=sys.stderr)
        options = config.game_options()
    # Without `weights`, all tasks of a mixture get equal shares of the environments.
    options = options | {"device": "cpu", "compile": False, "seed": 0, "weights": None}
    num_envs = max(_MIN_ENVS, len(registry.task_ids(config.env.id)))
    if inputs is None or not inputs.agents:
        return make(config.env.id, num_envs, **options).sim
    options["global_state"] = inputs.state_shape is not None
    return AgentBatch(make(config.env.id, num_envs, **options).sim)


def run_original(policy: NetworkPolicy, example: Example) -> Fields:
    """Return the original policy's outputs for an example, under the names of the export's."""
    inputs = example.original_inputs
    step_outputs = policy.module.run_step(inputs, inputs.get("memory"))
    outputs = {"logits": step_outputs.logits, "value": step_outputs.value}
    if "memory" in inputs:
        outputs["next_memory"] = step_outputs.hidden_state
    return outputs


def play_examples(policy: NetworkPolicy, sim: Simulator) -> list[Example]:
    """Play some steps, and return an example for each. Episodes that end are started again.

    The actions are sampled from the logits even for a greedy policy, which may otherwise get stuck.
    """
    network = policy.module.network
    sim.reset()
    starts = torch.ones(sim.num_envs, dtype=torch.bool)
    # These are the inputs that come from the step before, and not from the game.
    carried = episode_start_fields(network, sim.num_envs, sim.device)
    if memory_size(network):
        carried["memory"] = torch.zeros(sim.num_envs, memory_size(network))

    examples = []
    for _ in range(_STEPS):
        example = Example(
            inputs=_copy(sim.untransformed.observe()) | carried,
            original_inputs=_copy(sim.observe()) | carried | {"is_init": starts},
        )
        examples.append(example)
        outputs = run_original(policy, example)
        actions = torch.multinomial(outputs["logits"].softmax(1).nan_to_num(1.0), 1)[:, 0]
        results = sim.step(actions)
        starts = results["done"].view(-1).clone()
        if PREVIOUS_FIELDS[0] in carried:
            carried |= previous_step_fields(actions, results["reward"], starts)
        if "memory" in carried:
            carried["memory"] = outputs["next_memory"].masked_fill(starts[:, None], 0)
    return examples


def _copy(fields: Fields) -> Fields:
    """Copy a simulator's fields, which its next step may overwrite."""
    return {name: tensor.clone() for name, tensor in fields.items()}
