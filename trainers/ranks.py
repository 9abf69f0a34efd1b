"""The processes of a run under torchrun. Without torchrun, a process is rank 0 of 1."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from torchgrid.errors import Echo, InputError

T = TypeVar("T")


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Join torchrun's group if there is one. The device `cuda` is then this process's own GPU."""
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        yield
        return
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def launched_first() -> bool:
    """Whether this is rank 0, also after the group has ended."""
    return os.environ.get("RANK", "0") == "0"


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def summed(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks in place, and return it."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def gathered(tensor: Tensor) -> list[Tensor]:
    if count() == 1:
        return [tensor]
    parts = [torch.empty_like(tensor) for _ in range(count())]
    dist.all_gather(parts, tensor.contiguous())
    return parts


def from_first(value: T) -> T:
    """Return rank 0's `value` on every rank."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def decided_by_first(decide: Callable[[], T]) -> T:
    """Call it in rank 0 alone, and give every rank its result or its error."""
    try:
        outcome = decide() if rank() == 0 else None
    except (InputError, OSError) as error:
        from_first(Echo(str(error)))
        raise
    outcome = from_first(outcome)
    if isinstance(outcome, Echo):
        raise outcome
    return cast(T, outcome)


def from_all(value: Any) -> list[Any]:
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values
