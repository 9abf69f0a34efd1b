"""Keeping page faults out of a step. On the CPU they can cost more than the step itself."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgrid.engine.inductor import Function

REUSED_BYTES = 2**25 - 2**16
"""glibc can be made to reuse blocks up to this size. Larger ones always come fresh."""


def keep_freed_memory() -> None:
    """Free one large untouched block. glibc then keeps blocks up to that size for reuse, where it
    would hand them back to the system and fault every page in again at the next step.
    """
    torch.empty(REUSED_BYTES, dtype=torch.uint8, device="cpu")


def in_pieces(function: Function, arguments: Sequence[Tensor], rows: int) -> list[Tensor]:
    """`function(*arguments)`, `rows` rows at a time, so that its temporaries stay small."""
    total, results = len(arguments[0]), []
    for start in range(0, total, rows):
        parts = function(*(value[start : start + rows] for value in arguments))
        if not start:  # NumPy asks the system for huge pages, and torch does not
            shapes = [((total, *part.shape[1:]), part.numpy().dtype) for part in parts]
            results = [torch.from_numpy(np.empty(*shape)) for shape in shapes]
        for result, part in zip(results, parts, strict=True):
            result[start : start + rows] = part
    return results
