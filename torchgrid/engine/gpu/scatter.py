"""A scatter whose result is the same on every device."""

import torch
from torch import Tensor


def last_writes(index: Tensor, values: Tensor, width: int) -> Tensor:
    """Return `values` for a scatter along dimension 1 in which an index may occur more than once.

    The CPU keeps the last value that is written to an element, and CUDA keeps any of them. So on a
    GPU each value is replaced by the last one in its row that has the same index.

    Args:
        index: Int64 `[N, K]`, each below `width`.
        values: `[N, K]`.
        width: The length of the rows that are written to.
    """
    if index.is_cpu:
        return values
    rows, count = index.shape
    positions = torch.arange(count, dtype=torch.int32, device=index.device).expand(rows, count)
    last_position = positions.new_zeros(rows, width).scatter_reduce(1, index, positions, "amax")
    return values.gather(1, last_position.gather(1, index).long())
