"""Warnings about slower paths, and the time that compiling takes."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterator

import torch

from torchgrid import global_generators

NEWEST_TESTED_TORCH = (2, 16)
_CPU = torch.device("cpu")
_UNTESTED = "an untested torch"
_warned: set[str] = set()


class _Compiling:
    lock = threading.RLock()  # tracing and Inductor keep global state
    thread: int | None = None
    seconds = 0.0


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def warn_once(outcome: str, cause: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"torchgrid {outcome}: {cause}", stacklevel=3)


def is_untested_torch() -> bool:
    """Return whether torch is newer than any that the direct Inductor route was tested with."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) > NEWEST_TESTED_TORCH


def warn_of_failed_build(outcome: str, cause: str) -> None:
    """Warn that compiling failed. On an untested torch all builds may, so one notice serves all."""
    if not is_untested_torch():
        warn_once(outcome, f"compiling failed with {cause}")
    elif _UNTESTED not in _warned:
        _warned.add(_UNTESTED)
        tested = ".".join(map(str, NEWEST_TESTED_TORCH))
        warn_once(
            "falls back to torch.compile where it can, or else to eager code, which is slower",
            f"compiling failed with {cause}. It was tested with torch up to {tested}, and this is "
            f"{torch.__version__}: update torchgrid, or install torch {tested}",
        )


@contextlib.contextmanager
def compiling(device: torch.device = _CPU) -> Iterator[None]:
    """Trace, build or check within this context, whose time counts as compiling.

    Afterwards the global random generators, with that of `device`, are as they were.
    """
    same_draws = global_generators.preserved(device)
    with _Compiling.lock, torch.inference_mode(False), torch.no_grad(), same_draws:
        start, outer, _Compiling.thread = running_time(), _Compiling.thread, threading.get_ident()
        try:
            with torch.autocast("cpu", enabled=False):
                yield
        finally:
            _Compiling.thread = outer
            _Compiling.seconds += running_time() - start


def is_compiling() -> bool:
    return _Compiling.thread == threading.get_ident()


def running_time() -> float:
    """Return this process's CPU-seconds, less those in which it compiled."""
    return time.process_time() - _Compiling.seconds


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Compiling, "lock", threading.RLock()))
