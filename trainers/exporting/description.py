"""The description of an exported policy: all that a program needs to use the file.

docs/exporting.md lists its keys. A change to their meaning needs a new `VERSION`.
"""

import math
from typing import Any

from torch import Tensor

from torchgrid.engine.sim import Sim
from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.game.overrides import parts_of
from torchgrid.games import registry
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.exporting.tracing import BATCH
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.interface import MASKED_LOGIT
from torchgrid.trainers.run import record
from torchgrid.trainers.run.checkpoint import Checkpoint

VERSION = 1

_MAX_LISTED_MISSIONS = 10_000

_INPUT_MEANINGS = {
    "direction": "The direction that the agent faces. `headings` has one step forward for each "
    "value, as [rows down, columns right].",
    "previous_action": "The action of the step before, or -1 at the start of an episode.",
    "previous_reward": "The reward of the step before, or 0 at the start of an episode.",
    "memory": "The hidden state: zeros at the start of an episode, and afterwards the "
    "`next_memory` of the step before.",
    "agent_index": "The number of the agent, from 0. Each agent is one entry of the batch.",
    "action_mask": f"Whether each action is allowed. The others get the logit {MASKED_LOGIT:g}.",
    "state": "The global state, for the central critic. Pass zeros to act as the evaluator does, "
    "and then ignore `value`.",
}
_SENTENCE_MEANING = (
    "The mission's words in order, each as its index in `vocabulary`, and then zeros. Look them up "
    "in lower case and without punctuation."
)
_TEMPLATE_MEANING = (
    "The mission as numbers. A task's `missions` has them for each text, and its `codes` has the "
    "word that each number stands for."
)
_SYMBOLIC_LAYOUTS = {
    "objects": "Each cell as [x, y, (object type, colour, state)], like MiniGrid's `image`. "
    "The types 0, 1 and 10 are unseen, empty and the agent, and a task's `codes` has the others.",
    "layers": "Planes of zeros and ones, [plane, row, column]: one for each agent, and then one "
    "for each layer.",
}
_CHOICE_RULES = {
    "sampling": "Sample the action from the softmax of `logits`. Greedy play takes the highest.",
    "epsilon_greedy": "`logits` holds Q-values. Take the action with the highest one.",
    "own": "The run's algorithm selects actions from `logits` by a rule of its own, which is not "
    "in this file.",
}
_OUTPUT_MEANINGS = {
    "logits": "A number for each of `actions`. `choice` says how to select one.",
    "value": "The estimate of the discounted return, in the rewards that the run learnt from. It "
    "means nothing if the algorithm trains no value, as with es.",
    "next_memory": "The `memory` to pass at the next step of the same episode.",
}


def describe(
    contents: Checkpoint, config: Config, sim: Simulator, inputs: Fields, outputs: Fields
) -> dict[str, Any]:
    """Describe an export, in values that JSON can hold.

    Args:
        contents: The checkpoint that is exported.
        config: Its settings.
        sim: Environments like the run's, without any transform.
        inputs: An example of the export's inputs, each `[B, ...]`.
        outputs: An example of its outputs.
    """
    game_inputs = Inputs.of(sim)
    task_ids = registry.task_ids(config.env.id)
    num_logits = outputs["logits"].shape[1]  # A network may leave out the game's last actions.
    return {
        "format": "torchgrid policy",
        "version": VERSION,
        "run": {
            "env_id": config.env.id,
            "algo": config.train.algo,
            "step": contents["progress"]["steps"],
            "versions": record.describe_games(config)["versions"],
        },
        "inputs": {
            name: _describe_tensor(tensor) | _describe_input(name, sim, game_inputs)
            for name, tensor in inputs.items()
        },
        "outputs": {
            name: _describe_tensor(tensor) | {"meaning": _OUTPUT_MEANINGS[name]}
            for name, tensor in outputs.items()
        },
        "actions": list(sim.game.actions)[:num_logits],
        "choice": {"name": contents["choice"], "meaning": _CHOICE_RULES[contents["choice"]]},
        "vocabulary": list(parts_of(sim.game).missions.mission_vocabulary) or None,
        "tasks": {
            task_id: _describe_task(task_sim, game_inputs)
            for task_id, task_sim in zip(task_ids, sim.parts, strict=True)
        },
    }


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    return {"shape": [BATCH, *tensor.shape[1:]], "dtype": str(tensor.dtype).removeprefix("torch.")}


def _describe_input(name: str, sim: Simulator, game_inputs: Inputs) -> dict[str, Any]:
    """Return the `meaning` of an input, and any further keys that say how to make it."""
    if name == "observation":
        return _describe_observation(sim, game_inputs)
    meaning = _INPUT_MEANINGS.get(name, f"The game's observed field `{name}`.")
    if name == "mission":
        meaning = _SENTENCE_MEANING if game_inputs.sentence else _TEMPLATE_MEANING
    description: dict[str, Any] = {"meaning": meaning}
    if name in game_inputs.shown:
        _, description["num_values"] = game_inputs.shown[name]
    if name == "direction":
        description["headings"] = parts_of(sim.game).vision.headings
    return description


def _describe_observation(sim: Simulator, game_inputs: Inputs) -> dict[str, Any]:
    if game_inputs.agents:
        return {"meaning": "One agent's own observation, as the game gives it."}
    observer = sim.setup.observer
    vision = parts_of(sim.game).vision
    if observer.encoding == "rgb":
        side = observer.tile_size
        meaning = f"An image, [row, column, RGB], with {side} by {side} pixels for each cell."
    elif observer.encoding == "symbolic" and vision.symbolic_layout in _SYMBOLIC_LAYOUTS:
        meaning = _SYMBOLIC_LAYOUTS[vision.symbolic_layout]
    else:
        meaning = "The game's observation in this `encoding` and `view`, as the game gives it."
    view = "full" if observer.full else "agent"
    return {"meaning": meaning, "encoding": observer.encoding, "view": view}


def _describe_task(task_sim: Sim, game_inputs: Inputs) -> dict[str, Any]:
    """Return the names of a task's observed numbers, and its missions if they can be listed."""
    parts = parts_of(task_sim.game)
    missions = parts.missions
    codes = parts.vision.observation_codes()
    if missions.mission_vocabulary or not game_inputs.mission_length:
        return {"codes": codes, "missions": None}

    numbers_by_text = None
    if math.prod(missions.mission_sizes()) <= _MAX_LISTED_MISSIONS:
        numbers_by_text = {
            text: numbers + [0] * (game_inputs.mission_length - len(numbers))
            for text, numbers in missions.missions_by_text().items()
        }
    return {"codes": codes | missions.mission_codes(), "missions": numbers_by_text}
