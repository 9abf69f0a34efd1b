"""Constant tensors, built once for each device."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


def table(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn `build(*args)` into a cached `get(device, *args)`.

    The build is hidden from tracing, so compiled code reads the finished table and does not
    compute it again at each step.
    """

    @functools.lru_cache(maxsize=1024)
    def get(device: torch.device, *args: Hashable) -> Tensor:
        with _disable_current_modes(), torch.inference_mode(False), torch.device("cpu"):
            return build(*args).contiguous().to(device)

    return get


@table
def constant(values: tuple[int, ...], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(values, dtype=dtype)


def lookup(values: Sequence[int], index: Tensor) -> Tensor:
    """`values[index]` for a tensor of indices."""
    return constant(index.device, tuple(values))[index]


def select(options: Sequence[Tensor], index: Tensor) -> Tensor:
    """For each row, its entry in the one of `options`, each `[N]`, that `index` `[N]` names."""
    return torch.stack(list(options), 1).gather(1, index[:, None])[:, 0]


def settled(tensor: Tensor) -> Tensor:
    """The same values, which the compiler must store instead of recomputing at each use."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())
