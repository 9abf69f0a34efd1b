"""A compiled function at one batch size, reduced to its results and one call of its kernel.

Inductor's wrapper allocates every temporary at every call, which is half of a small step, and it
can only write into tensors of its own.
"""

import operator
import types
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from torchgrid.compiler.job import Function

_guards: Any = torch._C._dynamo.guards
_allocate, _shifted = _guards._empty_strided_cpu, _guards._reinterpret_tensor
_KERNEL = "cpp_fused"
_BOOKKEEPING = {"clear", "size", "torch", "empty_strided_cpu", "reinterpret_tensor"}


class Plan:
    """A direct call of a compiled kernel. Kernels take bare pointers, so a plan only has to know
    where each comes from: a result, an argument, or a temporary or constant that it keeps.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        passed: Sequence[Any],
        results: Sequence[Tensor],
        arguments: Sequence[Tensor],
    ) -> None:
        self._kernel = kernel
        self._layouts = [(tuple(r.shape), r.stride(), r.dtype) for r in results]
        self._kept = list(passed)
        self._offsets: list[tuple[int, int]] = []
        slots = {_storage(t): slot for slot, t in enumerate([*results, *arguments])}
        order = []
        for index, value in enumerate(passed):
            slot = slots.get(_storage(value)) if isinstance(value, Tensor) else None
            if slot is None:
                order.append(len(slots) + index)
                continue
            self._kept[index] = None
            if value.storage_offset():
                self._offsets.append((slot, value.storage_offset()))
                slot = len(slots) + len(passed) + len(self._offsets) - 1
            order.append(slot)
        self._pick = operator.itemgetter(*order)

    def fill(self, results: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
        """Write into contiguous `results` of the right sizes, which nothing checks."""
        values = [*results, *arguments, *self._kept]
        for slot, offset in self._offsets:
            values.append(_shifted(values[slot], (), (), offset))
        self._kernel(*self._pick(values))

    def function(self, reused: int = 0) -> Function:
        """Return a function that allocates its results, but for the first `reused`, which each call
        overwrites.
        """
        old, layouts = [*starmap(_allocate, self._layouts[:reused])], self._layouts[reused:]
        kernel, pick, kept, offsets = self._kernel, self._pick, self._kept, self._offsets

        def call(*arguments: Tensor) -> list[Tensor]:
            results = [*old, *starmap(_allocate, layouts)]
            if offsets:
                self.fill(results, arguments)
            else:  # the same, without the cost of a call
                kernel(*pick([*results, *arguments, *kept]))
            return results

        return call


def rehearse(
    wrapper: Any, inputs: Callable[[Sequence[Tensor]], list[Any]], arguments: Sequence[Tensor]
) -> Plan | None:
    """Run Inductor's `wrapper` with a kernel that only notes what it is given. `inputs` makes the
    wrapper's list from the arguments.

    There is no plan if the wrapper does more than allocate and call one kernel.
    """
    known, names = wrapper.__globals__, set(wrapper.__code__.co_names) - _BOOKKEEPING
    others = [
        name
        for name in names
        if not isinstance(known.get(name, getattr(torch, name, None)), Tensor | torch.dtype)
    ]
    if len(others) != 1 or not others[0].startswith(_KERNEL):
        return None
    calls: list[tuple[Any, ...]] = []
    noting = known | {others[0]: lambda *passed: calls.append(passed)}
    stand_ins = [torch.empty_like(argument) for argument in arguments]
    results = types.FunctionType(wrapper.__code__, noting)(None, inputs(stand_ins))
    given = [*results, *stand_ins]
    whole = all(r.is_contiguous() and r.nbytes == r.untyped_storage().nbytes() for r in results)
    if len(calls) != 1 or not whole or len(set(map(_storage, given))) < len(given):
        return None
    return Plan(known[others[0]], calls[0], results, stand_ins)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
