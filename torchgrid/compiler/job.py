"""A function to compile, and the check that compares its compiled code with eager."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Job:
    """A function of contiguous tensors, which may change them in place.

    The first dimension of each argument is free to vary. Arguments whose examples have the same
    length must always agree in length.
    """

    name: str
    function: Function
    examples: Callable[[int], Iterable[list[Tensor]]]
    """Sets of valid arguments for a batch of so many rows, which between them take every branch.
    The first is traced.
    """
    threads: bool = False
    checked_rows: int = 251
    any_width: bool = False
    """Whether the function only copies whole rows, so that the length of long ones is free too."""
    floats: bool = False
    """Whether its cost is in functions such as `exp`, which only Inductor can vectorise."""

    def example(self, rows: int) -> list[Tensor]:
        return next(iter(self.examples(rows)))

    def check(self, compiled: Function, rows: int) -> None:
        """Refuse code whose results, or whose changes to its arguments, differ from eager's."""
        for example in self.examples(rows):
            ours, theirs = ([value.clone() for value in example] for _ in range(2))
            actual, expected = [*compiled(*ours), *ours], [*self.function(*theirs), *theirs]
            if len(actual) != len(expected) or not all(map(_agree, actual, expected)):
                raise RuntimeError(f"the compiled code of {self.name} is wrong")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.is_floating_point():  # sums may be taken in another order
        return torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
    return torch.equal(ours, theirs)
