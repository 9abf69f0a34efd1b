"""The built-in network of multi-agent games, and the wrapper that gives each agent its own weights.

A sample is one agent's observation at one step, so the agents of an environment are separate
entries of the batch. The field `agent_index` says whose each sample is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers.networks.encoders import one_hot, orthogonal_linear
from torchgrid.trainers.networks.hidden_layers import (
    check_cell,
    make_cell,
    make_head,
    make_hidden_layers,
    make_layer_norms,
    run_hidden_layers,
)
from torchgrid.trainers.networks.hidden_state import flat_size
from torchgrid.trainers.networks.inputs import EntryBounds, Inputs
from torchgrid.trainers.networks.interface import run_network
from torchgrid.trainers.networks.traits import memory_size, network_traits

_MAX_NARROW_WIDTH = 3


class VaryingEntries(nn.Module):
    """Flattens a field, keeps the entries whose declared bounds differ, and rescales them.

    Most entries of a board's planes never change, such as those of its walls. Leaving them out
    loses nothing, and makes the next layer several times smaller.

    Attributes:
        size: The number of entries that it keeps.
    """

    indices: Tensor
    offset: Tensor
    scale: Tensor

    def __init__(self, bounds: EntryBounds) -> None:
        super().__init__()
        low, high = torch.tensor(bounds, dtype=torch.get_default_dtype())
        indices = (low < high).nonzero().view(-1)
        low, high = low[indices], high[indices]
        width = high - low
        # A narrow entry, such as a bit or a small count, stays as it is. Most are 0, and centring
        # them all would drown the few that are not. A wide one, such as a coordinate, is centred.
        # It is divided by only the root of its width, so that neighbouring values stay far apart.
        is_wide = (width > _MAX_NARROW_WIDTH) & width.isfinite()
        self.size = len(indices)
        self.register_buffer("indices", indices, persistent=False)
        offset = torch.where(is_wide, (low + high) / 2, 0)
        self.register_buffer("offset", offset, persistent=False)
        self.register_buffer("scale", torch.where(is_wide, width.rsqrt(), 1), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """Turn `[B, ...]` into floats `[B, size]`."""
        entries = values.flatten(1)
        if self.size < entries.shape[1]:
            entries = entries.index_select(1, self.indices)
        return (entries.to(self.scale.dtype) - self.offset) * self.scale


class AgentNetwork(nn.Module):
    """An actor-critic MLP over one agent's flattened observation and its one-hot index.

    It is called as `Network` is, with fields `[B, ...]`. If the agents observe the global `state`,
    the value comes from a second MLP, which reads that too (MAPPO). The logits never depend on it.
    Otherwise one head gives the logits and the value (IPPO).

    Args:
        sim: The `AgentBatch` that the network must fit, or its `Inputs`.
        hidden: The width of each hidden layer.
        recurrent: Put a recurrent cell after the actor's first hidden layer.
        memory: The recurrent cell: "gru", "lstm", "min_gru" or "attention".
        layer_norm: Normalise each hidden layer before its activation, as Q-learning needs.
        memory_layers: How many layers the recurrent cell has.
        memory_steps: How many earlier steps each layer of "attention" reads.

    Raises:
        InputError: There is no such recurrent cell, or the game is not a multi-agent one.
    """

    independent_samples = True

    def __init__(
        self,
        sim: Simulator | Inputs,
        hidden: Sequence[int] = (64, 64),
        recurrent: bool = False,
        memory: str = "gru",
        layer_norm: bool = False,
        memory_layers: int = 1,
        memory_steps: int = 16,
    ) -> None:
        super().__init__()
        check_cell(memory, memory_layers, memory_steps)
        inputs = sim if isinstance(sim, Inputs) else Inputs.of(sim)
        if not inputs.agents:
            raise InputError("AgentNetwork is for multi-agent games: use Network")
        self.agent_count = inputs.agents
        self.observation_entries = VaryingEntries(inputs.bounds)
        input_size = self.observation_entries.size + inputs.agents

        self.encoder = orthogonal_linear(input_size, hidden[0])
        self.cell = make_cell(memory, hidden[0], memory_layers, memory_steps) if recurrent else None
        self.memory_size = 0 if self.cell is None else flat_size(self.cell.size)
        self.layers = make_hidden_layers(hidden)
        self.norms = make_layer_norms(hidden, layer_norm)
        self.head = make_head(hidden[-1], inputs.actions)
        self.critic = None
        if inputs.state_shape is not None:
            self.critic = _CentralCritic(input_size, inputs.state_bounds, hidden, layer_norm)

    def forward(
        self, observed: Fields, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        entries = self.observation_entries(observed["observation"])
        identity = one_hot(observed["agent_index"], self.agent_count, entries.dtype)
        own_inputs = torch.cat([entries, identity], 1)
        features, memory = run_hidden_layers(
            self.encoder(own_inputs), self.layers, self.norms, self.cell, memory, starts
        )
        output = self.head(features)
        logits = output[:, :-1]
        value = output[:, -1] if self.critic is None else self.critic(own_inputs, observed["state"])
        if memory is None:
            return logits, value
        return logits, value, memory


class _CentralCritic(nn.Module):
    """A feed-forward value network over an agent's own inputs and the global state."""

    def __init__(
        self, own_size: int, state_bounds: EntryBounds, hidden: Sequence[int], layer_norm: bool
    ) -> None:
        super().__init__()
        self.state_entries = VaryingEntries(state_bounds)
        self.encoder = orthogonal_linear(own_size + self.state_entries.size, hidden[0])
        self.layers = make_hidden_layers(hidden)
        self.norms = make_layer_norms(hidden, layer_norm)
        self.head = orthogonal_linear(hidden[-1], 1, gain=0.01)

    def forward(self, own_inputs: Tensor, state: Tensor) -> Tensor:
        features = self.encoder(torch.cat([own_inputs, self.state_entries(state)], 1))
        features, _ = run_hidden_layers(features, self.layers, self.norms, None, None, None)
        return self.head(features)[:, 0]


class SeparateNetworks(nn.Module):
    """One network for each agent, behind the interface of a single network.

    A minibatch mixes the samples of all agents in any order. So every network runs on the whole
    batch, and each sample takes the outputs of its own agent's network. With A agents that costs
    about A times as much as shared weights do.

    Args:
        networks: The networks, in the order of the agents. All have the same `memory_size`. This
            module's own hidden state is always the flat form of theirs.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.memory_size = memory_size(networks[0])
        self.prior_knowledge = network_traits(networks[0]).prior_knowledge

    @property
    def independent_samples(self) -> bool:
        """Whether no sample's output depends on the rest of the batch, as each network declares."""
        return all(network_traits(network).independent_samples for network in self.networks)

    def forward(
        self, observed: Fields, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        agent_index = observed["agent_index"]
        if memory is None or starts is None:  # Feed-forward networks ignore both.
            memory = starts = agent_index.new_empty(0)
        logits, value, next_memory = run_network(self.networks[0], dict(observed), memory, starts)
        for agent in range(1, len(self.networks)):
            outputs = run_network(self.networks[agent], dict(observed), memory, starts)
            is_own = agent_index == agent
            logits = torch.where(is_own[:, None], outputs[0], logits)
            value = torch.where(is_own, outputs[1], value)
            if self.memory_size:
                # A sequence belongs to one agent, so its first step says whose the hidden state is.
                is_own_sequence = is_own.view(starts.shape)[0]
                next_memory = torch.where(is_own_sequence[:, None], outputs[2], next_memory)
        if self.memory_size:
            return logits, value, next_memory
        return logits, value
