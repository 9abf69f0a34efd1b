"""A network as a TorchRL policy, and the one that a run's config describes."""

import os
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type

from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.network import Network, act, memory_size
from torchgrid.trainers.networks.sampling import sample
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.first_version import inferred_inputs


class _Chooser(nn.Module):
    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network = network
        self._names = names

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        observed = dict(zip(self._names, inputs, strict=False))
        rows, size = len(inputs[0]), memory_size(self.network)
        memory, starts = inputs[len(self._names) :] if size else (None, None)
        if memory is None:
            memory = torch.zeros(rows, size, device=inputs[0].device)
        if starts is None:
            starts = memory.new_zeros(rows, dtype=torch.bool)
        with torch.no_grad():
            logits, _, memory = act(self.network, observed, memory, starts.view(1, rows))
        if exploration_type() in (None, ExplorationType.RANDOM):
            action = sample(logits, torch.rand(rows, device=logits.device))
        else:
            action = logits.argmax(1)
        return (action, memory) if size else action


def as_policy(network: nn.Module, inputs: Inputs) -> TensorDictModule:
    """The live network, not a copy. It samples unless TorchRL's exploration type says otherwise.

    A recurrent one keeps its state under `memory`, which TorchRL carries from step to step.
    """
    names, recurrent = ["observation", *inputs.shown], memory_size(network) > 0
    return TensorDictModule(
        _Chooser(network, names),
        in_keys=[*names, "memory", "is_init"] if recurrent else names,
        out_keys=["action", "memory"] if recurrent else ["action"],
    )


def new_network(config: Config, inputs: Inputs) -> nn.Module:
    train = config.train
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(train.seed)
        return Network(inputs, train.hidden, train.encoder, train.recurrent, train.memory)


def load_policy(
    run: str | os.PathLike[str], network: nn.Module | None = None, device: str = "cpu"
) -> TensorDictModule:
    """Load the policy of a run.

    Args:
        run: The run's folder, or its checkpoint.
        network: A new instance of the network, if the run trained one of your own.
        device: Where the policy is to run.

    Returns:
        A TorchRL policy. It samples its actions, unless the exploration type is deterministic.

    Raises:
        InputError: There is no checkpoint, it is damaged, or it does not fit the network.
    """
    return policy_from(checkpoint.load(run), network).to(device)


def policy_from(
    contents: dict[str, Any], network: nn.Module | None = None, sim: Sim | None = None
) -> TensorDictModule:
    """`sim` is where the policy will play, if not where it trained."""
    if network is None and contents["own_network"]:
        raise InputError(
            "this run trained a network of your own, and a checkpoint holds no code: "
            "call load_policy(run, network=...) from Python"
        )
    config = checkpoint.config_of(contents)
    if sim is not None:
        inputs = Inputs.of(sim)
    elif contents["inputs"] is not None:
        inputs = Inputs(**contents["inputs"])
    else:
        inputs, config = inferred_inputs(config, contents)
    network = new_network(config, inputs) if network is None else network
    checkpoint.load_weights(network, contents)
    return as_policy(network, inputs)
