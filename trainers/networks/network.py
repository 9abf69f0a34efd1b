"""The actor-critic network that every algorithm trains, unless it is given another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.trainers.networks.encoders import CellLinear
from torchgrid.trainers.networks.hidden_layers import (
    check_cell,
    make_cell,
    make_head,
    make_hidden_layers,
    make_layer_norms,
    run_hidden_layers,
)
from torchgrid.trainers.networks.hidden_state import flat_size
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.observation import ObservationEncoder, flatten_batch


class Network(ObservationEncoder):
    """An actor-critic network: an encoder, an optional recurrent cell, hidden layers and a head.

    `forward(observed)` takes a dict of the observation's fields, each `[B, ...]`. It returns the
    logits `[B, actions]` and the values `[B]`. A network of your own is called in the same way, and
    may return the logits alone if its algorithm needs no values.

    A recurrent network has an attribute `memory_size`, the length of its hidden state, and is
    called as `forward(observed, memory, starts)`. Then `observed` holds `T` steps of `N`
    environments as `[T * N, ...]`, `memory` is the hidden state `[N, memory_size]` before the first
    step, and the bool tensor `starts` `[T, N]` marks the first step of each episode. The hidden
    state after the last step is returned as a third tensor.

    This network also takes a TorchRL rollout `[N, T]`, and returns `[N, T, ...]`. Pass the
    rollout's `is_init` as `starts`. The hidden state starts at zero unless it is given.

    Args:
        sim: The `env.sim` of an environment whose observations and actions the network must fit, or
            an `Inputs`, which describes those.
        hidden: The width of each hidden layer.
        encoder: The kind of first layer: "mlp", "conv", "centred" (a window around the agent),
            "film" (layers that the mission modulates), or "auto", which chooses between the first
            two. `ObservationEncoder` has the details.
        recurrent: Put a recurrent cell after the first hidden layer.
        memory: The recurrent cell: "gru", "lstm", "min_gru", which trains about twice as fast, or
            "attention", which is a `GatedTransformer`.
        grounding: Read the mission, which is the agent's instruction, with a `Grounding` layer,
            which finds the cells in view that match the mission. Otherwise the mission's integers
            are read one-hot. A mission that is a sentence, as in BabyAI, always gets that layer,
            and a mission of a single integer never does.
        object_prior: Initialise the first layer with larger weights for doors, keys, balls, boxes,
            goals and lava. It needs the "mlp" encoder on MiniGrid's usual observation, which is a
            type, a colour and a state for each cell. None turns it on for a recurrent network
            that has such an encoder.
        layer_norm: Normalise each hidden layer before its activation, as Q-learning needs.
        previous: Also read the previous step's action and reward, from the observation's fields
            `previous_action` and `previous_reward`. The trainers add those.
        memory_layers: How many layers the recurrent cell has.
        memory_steps: How many earlier steps each layer of "attention" reads.

    Raises:
        InputError: There is no such recurrent cell, or an observation does not have three
            dimensions.
    """

    # No sample's output depends on the rest of the batch, so a trainer may divide a batch among
    # threads. Any network may declare this. A subclass does not inherit it.
    independent_samples = True

    def __init__(
        self,
        sim: Simulator | Inputs,
        hidden: Sequence[int] = (64, 64),
        encoder: str = "auto",
        recurrent: bool = False,
        memory: str = "gru",
        grounding: bool = False,
        object_prior: bool | None = None,
        layer_norm: bool = False,
        previous: bool = False,
        memory_layers: int = 1,
        memory_steps: int = 16,
    ) -> None:
        check_cell(memory, memory_layers, memory_steps)
        super().__init__(sim, hidden[0], encoder, grounding, previous=previous)
        # Stored weights call the recurrent cell `gru`, whatever its kind.
        self.gru = make_cell(memory, self.width, memory_layers, memory_steps) if recurrent else None
        self.memory_size = 0 if self.gru is None else flat_size(self.gru.size)
        if object_prior is None:  # `CellLinear` is the "mlp" encoder of MiniGrid's observation.
            object_prior = recurrent and encoder != "film" and isinstance(self.encoder, CellLinear)
        if object_prior:
            self._apply_object_prior()
        self.layers = make_hidden_layers(hidden)
        self.head = make_head(hidden[-1], self.inputs.actions)
        self.norms = make_layer_norms(hidden, layer_norm)

    def forward(
        self, observed: Fields, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        batch_shape = observed["observation"].shape[:-3]
        fields = self._select_fields(observed)
        if self.gru is not None and len(batch_shape) == 2:
            output, memory = self._run_rollout(fields, memory, starts)
        elif len(batch_shape) == 1:
            output, memory = self._run_flat_batch(fields, memory, starts)
        else:
            output, memory = self._run_flat_batch(
                flatten_batch(fields, batch_shape), memory, starts
            )
            output = output.view(*batch_shape, -1)
        logits = output[..., :-1]
        value = output[..., -1]
        if memory is None:
            return logits, value
        return logits, value, memory

    def _run_rollout(
        self, fields: Fields, memory: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Run a recurrent network on a TorchRL rollout `[N, T]`. The cell needs time first."""
        num_envs, num_steps = fields["observation"].shape[:2]
        time_first_shape = torch.Size([num_steps, num_envs])
        time_first = {name: value.transpose(0, 1) for name, value in fields.items()}
        if starts is None:
            starts = fields["observation"].new_zeros(time_first_shape, dtype=torch.bool)
        else:
            starts = starts.reshape(num_envs, num_steps).T
        flat_fields = flatten_batch(time_first, time_first_shape)
        output, memory = self._run_flat_batch(flat_fields, memory, starts)
        return output.unflatten(0, time_first_shape).transpose(0, 1), memory

    def _run_flat_batch(
        self, fields: Fields, memory: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the head's output `[B, actions + 1]` and the next hidden state."""
        features = self.encode(fields)
        if self.gru is not None:
            if starts is None:  # Take the batch as one step of B environments.
                starts = features.new_zeros((1, features.shape[0]), dtype=torch.bool)
            if memory is None:
                memory = features.new_zeros(starts.shape[1], self.memory_size)
        features, memory = run_hidden_layers(
            features, self.layers, self.norms, self.gru, memory, starts
        )
        return self.head(features), memory
