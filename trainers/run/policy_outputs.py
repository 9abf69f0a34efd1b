"""What a run's policy reports besides its action, for a video's overlay and for a run's page.

`torchgrid/evaluation/output_recorder.py` lists the keys, and reads them.
"""

import math

from torch import Tensor

from torchgrid.evaluation.output_recorder import VALUE_KEY
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.interface import MASKED_LOGIT
from torchgrid.trainers.rollout.choice import Choice, EpsilonGreedy


def name_outputs(
    logits: Tensor, value: Tensor, choice: type[Choice], has_value: bool
) -> dict[str, Tensor]:
    """Return a network's outputs at one step, under the keys that say what they are.

    Args:
        logits: Its first output, `[..., actions]`.
        value: What `choice.values` gives for its outputs, `[...]`.
        choice: The rule that selects the actions. Only sampling makes probabilities of `logits`.
        has_value: Whether the network's second output was trained to be the state's value.
    """
    if choice.actions is Choice.actions:
        key = "logits"
    elif issubclass(choice, EpsilonGreedy):
        key = "action_value"
    else:
        key = "action_scores"
    outputs = {key: logits.masked_fill(logits == MASKED_LOGIT, -math.inf)}
    if has_value or choice.values is not Choice.values:
        # `run_network` gives exact zeros for a network that returns no value.
        outputs[VALUE_KEY] = value.masked_fill(value == 0, math.nan)
    return outputs


def learns_values(config: Config) -> bool:
    """Return whether a run's algorithm is known to train its network's value."""
    name = config.train.algo
    return name in algorithms.names() and algorithms.find(name).learns_values


def options_for_values(config: Config) -> dict[str, bool]:
    """Return the options of `make` that a run's policy needs in order to report its values.

    A centralised critic reads a multi-agent game's global state. No action depends on that state.
    """
    if learns_values(config) and algorithms.find(config.train.algo).uses_global_state(config):
        return {"global_state": True}
    return {}
