"""Loops in a generator whose length depends on the level."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgrid.game.slicing import pause_point


def repeat_until(
    turn: Callable[[], None],
    finished: Callable[[], Tensor],
    at_most: int,
    device: torch.device,
    between_looks: int = 32,
) -> None:
    """Call `turn` until every row is `finished`. A turn must leave a finished row's result alone.

    The host looks after every `between_looks` turns. So a game that uses this sets
    `generator_loops`, and its generator is neither compiled nor captured in a CUDA graph.
    """
    for count in range(1, (1 if device.type == "meta" else at_most) + 1):
        turn()
        pause_point()
        if device.type != "meta" and count % between_looks == 0 and finished().all():
            return
