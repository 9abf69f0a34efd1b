"""`PolicyStep`, the module that is exported: one step of a policy, on named tensors."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.envs import Transform

from torchgrid.game import Fields
from torchgrid.trainers.networks.interface import run_network
from torchgrid.trainers.networks.traits import memory_size
from torchgrid.trainers.run.policy import NetworkPolicy


class PolicyStep(nn.Module):
    """Computes a policy's outputs for one step of `B` environments.

    Args:
        policy: The policy.
        transform: The TorchRL transform to apply to the observed fields first, if there is one.
    """

    def __init__(self, policy: NetworkPolicy, transform: Transform | None) -> None:
        super().__init__()
        self.network = policy.module.network
        self.transform = transform
        self.training = False  # `eval()` would also call the `train` method of a user's network.
        self._choice = policy.module.choice
        self._field_names = list(policy.module.field_names)
        self._is_recurrent = memory_size(self.network) > 0

    def forward(self, **inputs: Tensor) -> Fields:
        """Take the observed fields `[B, ...]`, and if the network is recurrent `memory` `[B, H]`.

        Returns:
            `logits` `[B, actions]` and `value` `[B]`, and from a recurrent network `next_memory`.
        """
        observed = self._read_fields(inputs)
        if self._is_recurrent:
            memory = inputs["memory"]
        else:
            memory = torch.zeros(observed["observation"].shape[0], 0)
        # A hidden state of zeros starts an episode. The network is told so, since it may do more
        # there than clear its state, such as to use a learnt initial one.
        starts = (memory == 0).all(1)[None]
        logits, value, next_memory = run_network(self.network, observed, memory, starts)
        outputs = {"logits": logits, "value": self._choice.values(logits.T, value)}
        if self._is_recurrent:
            outputs["next_memory"] = next_memory
        return outputs

    def _read_fields(self, inputs: Fields) -> Fields:
        """Return the fields that the network reads, after any transform."""
        if self.transform is None:
            return {name: inputs[name] for name in self._field_names}
        # An environment calls `_step` on its transform. Not every transform has a `forward`.
        transformed = self.transform._step(TensorDict(), TensorDict(inputs))
        return {name: transformed[name] for name in self._field_names}
