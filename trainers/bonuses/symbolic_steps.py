"""The inputs of the compiled functions in the bonuses that read symbolic cells.

A rollout has `T` steps of `N` environments, and `B` is their product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgrid.trainers.rollout.rollout import Rollout


class Steps(NamedTuple):
    """A rollout's steps as one flat batch of contiguous tensors."""

    before: Tensor  # The observations `[B, rows, columns, integers of a cell]`.
    after: Tensor  # Those that the steps led to.
    action: Tensor  # `[B]`
    done: Tensor  # `[B]`


def flatten_steps(rollout: Rollout) -> Steps:
    """Return the rollout's steps, with time and the environments in one dimension."""
    observations = rollout.all_observed["observation"]
    by_step = (observations[:-1], observations[1:], rollout.action, rollout.done)
    return Steps(*(tensor.flatten(0, 1).contiguous() for tensor in by_step))


def random_observations(like: Tensor, classes: tuple[int, ...], batch_size: int) -> Tensor:
    """Return seeded random observations, on which the compiler can trace and check a function.

    Args:
        like: A batch of real observations, whose grid size, dtype and device are copied.
        classes: How many values each of a cell's integers can take.
        batch_size: How many observations to make.
    """
    random = torch.Generator().manual_seed(0)
    shape = (batch_size, *like.shape[1:3])
    integers = [torch.randint(count, shape, generator=random) for count in classes]
    return torch.stack(integers, 3).to(like)
