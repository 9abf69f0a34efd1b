"""The last action and reward, as two more observed fields for a network that asks for them."""

import torch
from torch import Tensor, nn

from torchgrid.game import Fields

PREVIOUS = ("previous_action", "previous_reward")


def reads_previous(network: nn.Module) -> bool:
    return any(getattr(layer, "reads_previous", False) for layer in network.modules())


def previous(action: Tensor, reward: Tensor, starts: Tensor) -> Fields:
    """Return the fields that follow a step. Where an episode `starts`, they are -1 and 0."""
    values = action.masked_fill(starts, -1), reward.view_as(action).masked_fill(starts, 0)
    return dict(zip(PREVIOUS, values, strict=True))


def at_start(network: nn.Module, rows: int, device: torch.device) -> Fields:
    """Return those fields `[rows]` at an episode's start, or none if the network reads none."""
    zeros = torch.zeros(rows, device=device)
    return previous(zeros.long(), zeros, zeros == 0) if reads_previous(network) else {}
