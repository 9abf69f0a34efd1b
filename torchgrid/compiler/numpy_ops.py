"""NumPy's form of the commonest tensor ops. On a few numbers it takes a tenth of torch's time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = Callable[[], object]
_ALIKE = "add bitwise_and bitwise_or bitwise_xor bitwise_not abs minimum maximum"
_UFUNCS: dict[str, Any] = {name: getattr(np, name) for name in _ALIKE.split()} | {
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"__lshift__": np.left_shift, "__rshift__": np.right_shift},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_BY_A_NUMBER = {"floor_divide": np.floor_divide, "remainder": np.remainder}


def in_numpy(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
) -> list[Call] | None:
    """Calls that compute an op into `result` again, or None if NumPy might give other bits."""
    out = result.numpy()
    assign = functools.partial(out.__setitem__, ...)
    if name in ("_to_copy", "clone", "copy"):
        source = args[name == "copy"].numpy()
        exact = source.dtype.kind != "f" or out.dtype.kind == "f"
        return [functools.partial(assign, source)] if exact else None
    if name == "index" and not any(each is None for each in args[1]):
        values, places = args[0].numpy(), tuple(each.numpy() for each in args[1])
        if len(places) == 1:
            return [functools.partial(values.take, places[0], 0, out)]
        return [lambda: assign(values[places])]
    if kwargs:
        return None
    if name == "where" and all(out.dtype.kind != "f" or x.dtype == result.dtype for x in args[1:]):
        mask, chosen, other = (each.numpy() for each in args)
        if mask.size == 1:
            return [lambda: assign(chosen if mask else other)]
        return [lambda: assign(np.where(mask, chosen, other))]
    if name == "sum" and out.dtype.kind == "i" and [] not in args[1:] and args[0].dim():
        axes = tuple(args[1]) if args[1:] and args[1] else None
        keep = any(args[2:])
        return [functools.partial(np.add.reduce, args[0].numpy(), axes, out.dtype, out, keep)]
    if name == "clamp" and not result.is_floating_point():
        return _clamped(args[0], args[1:], result)
    if name == "rsub" and len(args) == 2:
        name, args = "sub", args[::-1]
    if name in _BY_A_NUMBER and type(args[1]) is int and args[1] > 0 and out.dtype.kind != "f":
        return _elementwise(_BY_A_NUMBER[name], args, result)
    return _elementwise(_UFUNCS[name], args, result) if name in _UFUNCS else None


def _clamped(values: Tensor, limits: Sequence[Any], result: Tensor) -> list[Call] | None:
    calls: list[Call] = []
    for ufunc, limit in zip((np.maximum, np.minimum), limits, strict=False):
        if limit is not None:
            call = _elementwise(ufunc, (result if calls else values, limit), result)
            if call is None or isinstance(limit, Tensor):
                return None
            calls += call
    return calls


def _elementwise(ufunc: Any, args: Sequence[Any], result: Tensor) -> list[Call] | None:
    if len(args) != ufunc.nin:
        return None
    dtype = torch.result_type(*args) if len(args) == 2 else args[0].dtype
    dtype = result.dtype if ufunc is np.divide else dtype
    if dtype == torch.float16:
        return None
    operands, calls = [], list[Call]()
    for value in args:
        converted = torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)
        converted = converted.to(dtype)
        if isinstance(value, Tensor) and value.dtype != dtype:
            calls.append(functools.partial(converted.numpy().__setitem__, ..., value.numpy()))
        elif type(value) is int and converted.item() != value:
            return None
        operands.append(converted.numpy())
    if ufunc in (np.minimum, np.maximum):  # which take `out` only by name
        return [*calls, functools.partial(ufunc, *operands, out=result.numpy())]
    return [*calls, functools.partial(ufunc, *operands, result.numpy())]
