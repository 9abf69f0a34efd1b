"""Choosing between the built-in networks, by the settings of a training run.

`Network` is the general actor-critic network. `MazeNetwork` is for BabyAI's tasks with many rooms,
and builds a map from its views. `AgentNetwork` is for multi-agent games.
"""

from collections.abc import Sequence

from torch import nn

from torchgrid.errors import InputError
from torchgrid.trainers.networks.agent_network import AgentNetwork
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.maze.network import MazeNetwork
from torchgrid.trainers.networks.network import Network


def make_built_in_network(
    inputs: Inputs,
    *,
    hidden: Sequence[int],
    encoder: str,
    recurrent: bool,
    memory: str,
    memory_layers: int,
    memory_steps: int,
    grounding: bool,
    object_prior: bool | None,
    layer_norm: bool,
    previous: bool,
) -> nn.Module:
    """Make an `AgentNetwork`, a `MazeNetwork` if `encoder` is "maze", or else a `Network`.

    The weights are drawn from torch's global random generator. The maze network uses only
    `inputs`, `hidden`, `layer_norm` and the three arguments about the recurrent cell.

    Args:
        inputs: A description of the environment's observations and actions.
        hidden: The width of each hidden layer.
        encoder: The kind of first layer: "auto", "mlp", "conv", "centred" or "film". Or "maze".
        recurrent: Whether the network has a recurrent cell.
        memory: The kind of that cell: "gru", "min_gru", "lstm" or "attention".
        memory_layers: How many layers the recurrent cell has.
        memory_steps: How many earlier steps each layer of "attention" reads.
        grounding: Whether a mission (the agent's instruction) of several integers is read with a
            `Grounding` layer, which finds the cells in view that match it.
        object_prior: Whether objects start with larger weights than walls and floor. None turns
            that on for a recurrent network whose first layer is "mlp" on MiniGrid's symbolic cells.
        layer_norm: Whether each hidden layer is normalised.
        previous: Whether the network also reads the previous action and reward.
    """
    if inputs.agents:
        if encoder not in ("auto", "mlp"):
            raise InputError(
                f"[train] encoder = {encoder} takes only single-agent games: use mlp, or a network "
                "of your own"
            )
        return AgentNetwork(
            inputs, hidden, recurrent, memory, layer_norm, memory_layers, memory_steps
        )
    if encoder == "maze":
        return MazeNetwork(inputs, hidden, memory, layer_norm, memory_layers, memory_steps)
    return Network(
        inputs,
        hidden,
        encoder,
        recurrent,
        memory,
        grounding,
        object_prior,
        layer_norm,
        previous,
        memory_layers,
        memory_steps,
    )
