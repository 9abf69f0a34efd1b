"""A network as a TorchRL policy, and the one that a run's config describes."""

import os
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type

from torchgrid.engine.sim import Sim
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.games.registry import title
from torchgrid.trainers.config.schema import NETWORK_KEYS, Config
from torchgrid.trainers.learner import called
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.network import Network, act, memory_size
from torchgrid.trainers.networks.sampling import sample
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.first_version import inferred_inputs

OwnNetwork = nn.Module | Callable[..., nn.Module]


class _Chooser(nn.Module):
    def __init__(self, network: nn.Module, names: list[str], dimensions: int) -> None:
        super().__init__()
        self.network = network
        self._names, self._dimensions = names, dimensions

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """One step, from the observed fields and then any `memory` and `is_init`."""
        data = dict(zip([*self._names, "memory", "is_init"], inputs, strict=False))
        with torch.no_grad():
            logits, _, memory = self.outputs(data, data.get("memory"))
        return (_chosen(logits), memory) if memory_size(self.network) else _chosen(logits)

    def outputs(self, data: Any, memory: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The logits and values of one step of a batch of any shape, and the memory after it."""
        observation, size = data["observation"], memory_size(self.network)
        lead, starts = (
            observation.shape[: observation.dim() - self._dimensions],
            data.get("is_init", None),
        )
        rows = lead.numel()
        observed = {k: data[k].reshape(rows, *data[k].shape[len(lead) :]) for k in self._names}
        if memory is None:
            memory = torch.zeros(rows, size, device=observation.device)
        if starts is None:
            starts = memory.new_zeros(rows, dtype=torch.bool)
        logits, value, memory = act(
            self.network, observed, memory.reshape(rows, size), starts.reshape(1, rows)
        )
        return logits.reshape(*lead, -1), value.reshape(lead), memory.reshape(*lead, size)


class _Policy(TensorDictModule):
    """It samples unless TorchRL's exploration type says otherwise.

    A recurrent one keeps its state under `memory`, which TorchRL carries from step to step. So a
    rollout has the state after each step there, and the one before it under `earlier_memory`.
    """

    dist_sample_keys: ClassVar = ["action"]
    log_prob_keys: ClassVar = ["action_log_prob"]

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or options or not isinstance(arguments[0], TensorDictBase):
            return super().forward(*arguments, **options)
        data, recurrent = arguments[0], memory_size(self.module.network) > 0
        with torch.no_grad():
            if recurrent and data.names[-1:] == ["time"]:
                logits = self.logits_and_value(data)[0]
            else:
                before = data.get("memory", None) if recurrent else None
                logits, _, memory = self.module.outputs(data, before)
                if recurrent:
                    data["earlier_memory"] = torch.zeros_like(memory) if before is None else before
                    data["memory"] = memory
        data["action"] = action = _chosen(logits)
        data["action_log_prob"] = logits.log_softmax(-1).gather(-1, action[..., None])[..., 0]
        return data

    def get_dist(self, data: TensorDictBase) -> torch.distributions.Categorical:
        """What TorchRL's losses ask an actor for."""
        return torch.distributions.Categorical(logits=self.logits_and_value(data)[0])

    def logits_and_value(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Of steps that were taken before. A memory runs along a rollout's time dimension."""
        memory = data.get("earlier_memory", None)
        if not memory_size(self.module.network) or data.names[-1:] != ["time"]:
            return self.module.outputs(data, memory)[:2]
        memory, steps = None if memory is None else memory[..., 0, :], []
        for step in data.select(*self.in_keys, strict=False).unbind(-1):
            *outputs, memory = self.module.outputs(step, memory)
            steps.append(outputs)
        logits, values = zip(*steps, strict=True)
        return torch.stack(logits, -2), torch.stack(values, -1)


def _chosen(logits: Tensor) -> Tensor:
    if exploration_type() not in (None, ExplorationType.RANDOM):
        return logits.argmax(-1)
    flat = logits.reshape(-1, logits.shape[-1])
    return sample(flat, torch.rand(len(flat), device=flat.device)).view(logits.shape[:-1])


def as_policy(network: nn.Module, inputs: Inputs) -> TensorDictModule:
    """The live network, not a copy."""
    names, recurrent = ["observation", *inputs.shown], memory_size(network) > 0
    return _Policy(
        _Chooser(network, names, inputs.dimensions),
        in_keys=[*names, "memory", "is_init"] if recurrent else names,
        out_keys=["action", "memory"] if recurrent else ["action"],
    )


def new_network(config: Config, inputs: Inputs) -> nn.Module:
    train = config.train
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(train.seed)
        return Network(inputs, **{key: getattr(train, key) for key in NETWORK_KEYS})


def built(network: OwnNetwork, sim: Sim | Inputs) -> nn.Module:
    """A class or function is called, with `sim` if it needs an argument."""
    if isinstance(network, nn.Module):
        return network
    made = called(network, sim)
    if not isinstance(made, nn.Module):
        raise InputError(f"network= must make a torch module, not {type(made).__name__}")
    return made


def load_policy(
    run: str | os.PathLike[str], network: OwnNetwork | None = None, device: str = "cpu"
) -> TensorDictModule:
    """Load the policy of a run.

    Args:
        run: The run's folder, or its checkpoint.
        network: If the run trained one of your own: a new instance, or what `train` was given.
        device: Where the policy is to run.

    Returns:
        A TorchRL policy. It samples its actions, unless the exploration type is deterministic.
        It also writes `action_log_prob`, and serves as the actor of TorchRL's losses.
        `policy.logits_and_value(data)` gives both for a step or a rollout.

    Raises:
        InputError: There is no checkpoint, it is damaged, or it does not fit the network.
    """
    return policy_from(checkpoint.load(run), network).to(device)


def policy_from(
    contents: dict[str, Any], network: OwnNetwork | None = None, sim: Sim | None = None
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
        require_fit(contents, inputs, title(sim.game))
    elif contents["inputs"] is not None:
        inputs = Inputs(**contents["inputs"])
    else:
        inputs, config = inferred_inputs(config, contents)
    if network is not None and not isinstance(network, nn.Module) and sim is None:
        options: dict[str, Any] = config.game_options() | {"device": "cpu", "compile": False}
        sim = make(config.env.id, config.env.num_envs, **options).sim
    module = new_network(config, inputs) if network is None else built(network, sim or inputs)
    checkpoint.load_weights(module, contents)
    trained = contents["sources"].get("network", {}).get("name")
    if trained not in (None, type(module).__name__):
        warnings.warn(f"the run trained a {trained}, not a {type(module).__name__}", stacklevel=3)
    return as_policy(module, inputs)


def require_fit(contents: dict[str, Any], inputs: Inputs, what: str) -> None:
    """A network of the user's may take any size, and version 1 does not say what its own took."""
    if contents["inputs"] is not None and not contents["own_network"]:
        Inputs(**contents["inputs"]).require_same(inputs, what)
