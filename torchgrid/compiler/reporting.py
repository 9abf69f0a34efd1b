"""Warnings about slower paths, and the time that compiling takes."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterator

import torch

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


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The context of all tracing, building and checking. It leaves the random numbers alone."""
    with _Compiling.lock, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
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
