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

    Only the CPU looks, since there a read costs no wait. A GPU takes all the turns, to the same
    result. A game that uses this sets `generator_loops`, because such a loop can't be traced.
    """
    for count in range(1, (1 if device.type == "meta" else at_most) + 1):
        turn()
        pause_point()
        if device.type == "cpu" and count % between_looks == 0 and finished().all():
            return
