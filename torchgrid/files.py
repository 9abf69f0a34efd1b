"""Files that a crash leaves either old or new, and versioned ones that run no code."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchgrid.errors import InputError


def unused_path(name: Callable[[int], Path], numbers: Iterable[int] | None = None) -> Path:
    """The first of `name(1)`, `name(2)` and so on that does not exist."""
    return next(path for path in map(name, numbers or itertools.count(1)) if not path.exists())


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_versioned(path: Path, kind: str, version: int, contents: dict[str, Any]) -> None:
    whole = {"format": f"torchgrid {kind}", "version": version, **contents}
    write_atomically(path, lambda file: torch.save(whole, file))


def load_versioned(path: Path, kind: str, version: int, keys: Iterable[str]) -> dict[str, Any]:
    """Read tensors and plain values. A file that asks for anything else is refused, not run."""
    with path.open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # the zip reader and the unpickler raise many kinds
            raise InputError(
                f"{path} can't be read: it is cut off, damaged, or not a torchgrid {kind}"
            ) from None
    if not isinstance(contents, dict) or contents.get("format") != f"torchgrid {kind}":
        raise InputError(f"{path} is not a torchgrid {kind}")
    if contents.get("version") not in range(1, version + 1):
        raise InputError(f"{path} comes from a newer torchgrid: upgrade to open it")
    for key in keys:
        if key not in contents:
            raise InputError(f"{path} is damaged: it lacks {key!r}")
    return contents
