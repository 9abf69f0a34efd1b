"""Refusing what a `Sim` is given, with a message that says what to change."""

from typing import Any

import torch
from torch import Tensor

from torchgrid.engine.supply import MIN_DEPTH
from torchgrid.errors import InputError
from torchgrid.game import Fields

MAX_BYTES = 2**34


def check_size(rows: int, level: Fields, observed: Fields) -> None:
    each = sum(v.nbytes for v in observed.values())
    each += (1 + MIN_DEPTH) * sum(v.nbytes for v in level.values())
    if rows * each > MAX_BYTES:
        raise InputError(
            f"num_envs={rows:,} needs {rows * each / 2**30:,.0f} GiB, and the limit is "
            f"{MAX_BYTES // 2**30} GiB: with these options at most {MAX_BYTES // each:,} fit"
        )


def whole_numbers(name: str, values: Any, length: int, device: torch.device) -> Tensor:
    """`values` as a contiguous int64 `[length]`."""
    try:
        tensor = torch.as_tensor(values, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor of integers: {error}") from error
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InputError(f"{name} must be of an integer dtype, not {tensor.dtype}")
    if tensor.shape != (length,):
        raise InputError(f"{name} must have shape [{length}], not {list(tensor.shape)}")
    return tensor.long().contiguous()


def checked_ids(values: Any, length: int, device: torch.device, count: int | None) -> Tensor:
    ids = whole_numbers("level ids", values, length, device)
    last = (count or 2**63) - 1
    if not ids.is_meta and (outside := ids[(ids < 0) | (ids > last)]).numel():
        raise InputError(f"level id {outside[0].item()} is outside 0 to {last}")
    return ids


def out_of_range(actions: Tensor, count: int) -> InputError:
    row = int(((actions < 0) | (actions >= count)).nonzero()[0])
    return InputError(
        f"action {int(actions[row])} in row {row} is out of range: use 0 to {count - 1}"
    )
