"""A function to compile, and the check that compares its compiled code with eager."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgrid import global_generators

Function = Callable[..., Sequence[Tensor]]


class Mismatch(RuntimeError):
    """Two forms of one function give different results."""


@dataclass(frozen=True)
class Job:
    """A function of contiguous tensors, which may change them in place.

    The first dimension of each argument in `free` may vary. Those whose examples have the same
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
    free: Container[int] = range(2**31)
    """The places of the arguments whose length may vary."""
    deep: bool = False
    """Whether it runs a network, where a rounding error can switch a unit on or off."""
    checks_indices: bool = False
    """Whether an index may be out of range, which must then be an error as it is eager."""
    only_read: Container[int] = ()
    """The places of large arguments that it never changes, of which the check makes no copies."""

    def example(self, rows: int) -> list[Tensor]:
        return next(iter(self.examples(rows)))

    def check(self, compiled: Function, rows: int, exact: bool = False) -> None:
        """Refuse code whose results, or whose changes to its arguments, differ from eager's."""
        for example in self.examples(rows):
            ours, theirs = (self._copied(example) for _ in range(2))
            with global_generators.preserved(example[0].device):
                actual = [*compiled(*ours), *ours]
            expected = [*self.function(*theirs), *theirs]
            before: list[Tensor | int] = [*[0] * (len(actual) - len(example)), *example]
            agree = functools.partial(self._agree, exact)
            if len(actual) != len(expected) or not all(map(agree, actual, expected, before)):
                raise Mismatch(f"the compiled code of {self.name} is wrong")

    def _copied(self, example: list[Tensor]) -> list[Tensor]:
        return [x if place in self.only_read else x.clone() for place, x in enumerate(example)]

    def _agree(self, exact: bool, ours: Tensor, theirs: Tensor, before: Tensor | int) -> bool:
        if ours is theirs:
            return True
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if not ours.is_floating_point():
            return torch.equal(ours, theirs)
        if exact:
            return torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
        if self.deep and (ours - theirs).norm() <= 1e-2 * (theirs - before).norm():
            return True
        return torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)  # sums may differ
