"""The processes of a run under torchrun. Without torchrun, a process is rank 0 of 1."""

import contextlib
import functools
import io
import os
import sys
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
    if torch.cuda.is_available():  # device_count() also counts GPUs whose driver is too old
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    try:
        yield
    finally:
        _among_gpus.cache_clear()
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
        sent, group = _route(tensor)
        dist.all_reduce(sent, group=group)
        if sent is not tensor:
            tensor.copy_(sent)
    return tensor


def gathered(tensor: Tensor) -> list[Tensor]:
    if count() == 1:
        return [tensor]
    sent, group = _route(tensor.contiguous())
    parts = [torch.empty_like(sent) for _ in range(count())]
    dist.all_gather(parts, sent, group=group)
    return [part.to(tensor.device) for part in parts]


def from_first(value: T) -> T:
    """Return rank 0's `value` on every rank. The others get its tensors on the CPU."""
    if count() == 1:
        return value
    box = [_packed(None if rank() else value)]
    dist.broadcast_object_list(box)
    return cast(T, _unpacked(box[0])) if rank() else value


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
    """Return every rank's `value`. With several ranks, its tensors are on the CPU."""
    if count() == 1:
        return [value]
    values = [b""] * count()
    dist.all_gather_object(values, _packed(value))
    return [*map(_unpacked, values)]


def _packed(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _unpacked(data: bytes) -> Any:
    """A plain pickle would put each tensor on its sender's GPU, and so open every GPU."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _route(tensor: Tensor) -> tuple[Tensor, Any]:
    """The tensor to send, and the group through which it goes."""
    group = None if tensor.is_cpu else _among_gpus(tensor.device)
    return tensor.cpu() if group is None else tensor, group


@functools.cache
def _among_gpus(device: torch.device) -> Any:
    """NCCL's group, or None where there can be none."""
    card = torch.get_device_module(device).get_device_properties(device).uuid
    shared = len({*from_all(str(card))}) < count()
    if not shared and dist.is_nccl_available():
        return dist.new_group(backend="nccl")
    if not rank():
        why = "some processes share a GPU" if shared else "this torch has no NCCL"
        print(f"torchgrid: {why}, so gradients go through the CPU, slowly", file=sys.stderr)
    return None
