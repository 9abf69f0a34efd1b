"""One eager call, recorded and then replayed on the same memory, for a machine with no compiler.

In a small batch, a step's cost is Python and torch's dispatch of hundreds of ops. A replay runs
none of the game's Python, skips views, constants and repeats, and calls NumPy's cheaper form of an
op where that gives the same bits.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchgrid.compiler.job import Function
from torchgrid.compiler.numpy_ops import Call, in_numpy

_FILLED = ("zeros", "ones", "full")
_UNSTEADY = (
    torch.Tag.nondeterministic_seeded,
    torch.Tag.inplace_view,
    torch.Tag.data_dependent_output,
)


class _Op(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]


class _Recorder(TorchDispatchMode):
    """Notes each op. At the places in `steady`, whose results nothing changes later, an op that has
    been done already on the same values gives its earlier result.
    """

    def __init__(self, steady: Container[int] = ()) -> None:
        super().__init__()
        self.ops: list[_Op] = []
        self.writes = Counter[int]()
        self._steady, self._places, self._done = steady, itertools.count(), dict[str, Any]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        by_index = func is torch.ops.aten.index.Tensor and all(
            each is None or each.dtype in (torch.int32, torch.int64) for each in args[1]
        )
        shaped_by_data = torch.Tag.dynamic_output_shape in func.tags and not by_index
        if shaped_by_data or any(tag in func.tags for tag in _UNSTEADY):
            raise RuntimeError(f"{func} can't be replayed")
        if steady := next(self._places) in self._steady:
            key = f"{func}{tree_map_only(Tensor, self._value_of, (args, kwargs))}"
            if key in self._done:
                return self._done[key]
        result = func(*args, **(kwargs or {}))
        self.ops.append(_Op(func, args, kwargs or {}, _tensors(result)))
        if steady:
            self._done[key] = result
        if func._schema.is_mutable:
            self.writes.update(map(_memory, _tensors(result)))
        return result

    def _value_of(self, tensor: Tensor) -> str:
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return f"{layout}{self.writes[_memory(tensor)]}"


def recorded(function: Function, example: Sequence[Tensor]) -> Function:
    """Return a function that does the same, for arguments of the example's sizes."""
    first, own = ([value.clone() for value in example] for _ in range(2))
    with _Recorder() as trial:
        function(*first)
    steady = {
        place
        for place, op in enumerate(trial.ops)
        if not op.function.is_view and not any(trial.writes[_memory(x)] for x in op.results)
    }
    with _Recorder(steady) as recorder:
        results = function(*own)
    written = {*recorder.writes}
    varying, read, calls = {*map(_memory, own)} | written, {*map(_memory, results)}, list[Call]()
    for op in recorder.ops:
        inputs = {*map(_memory, _tensors((op.args, op.kwargs)))}
        outputs = {*map(_memory, op.results)}
        if op.function is torch.ops.aten.lift_fresh.default and outputs & written:
            raise RuntimeError("a literal tensor is changed in place, which can't be replayed")
        name, mutates = op.function.overloadpacket.__name__, op.function._schema.is_mutable
        if name.removeprefix("new_").removesuffix("_like") in _FILLED:
            if outputs & written:
                fresh = op.function(*op.args, **op.kwargs).numpy()
                calls.append(functools.partial(op.results[0].numpy().__setitem__, ..., fresh))
        elif (mutates or not outputs <= inputs) and (inputs | outputs) & varying:
            varying, read = varying | outputs, read | inputs
            plain = name if name.endswith("__") else name.removesuffix("_")
            cheaper = in_numpy(plain, op.args, op.kwargs, *op.results[:1])
            calls += cheaper or [functools.partial(_in_torch, op)]
    taken = [(place, value.numpy()) for place, value in enumerate(own) if _memory(value) in read]
    changed = [(place, array) for place, array in taken if _memory(own[place]) in written]
    returned = [value.numpy() for value in results]

    def replay(*arguments: Tensor) -> Sequence[Tensor]:
        given = {place: arguments[place].numpy() for place, _ in taken}
        for place, array in taken:
            array[...] = given[place]
        for call in calls:
            call()
        for place, array in changed:
            given[place][...] = array
        return [torch.from_numpy(array.copy()) for array in returned]

    return replay


def _in_torch(op: _Op) -> None:
    new = op.function(*op.args, **op.kwargs)
    for result, value in zip(op.results, [new] if isinstance(new, Tensor) else new, strict=True):
        if value is not result:
            result.copy_(value)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
