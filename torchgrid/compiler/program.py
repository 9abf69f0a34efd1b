"""A function that runs compiled where it can, and eager where it can't."""

import contextlib
import functools
import os
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchgrid.compiler import torch_compile
from torchgrid.compiler.job import Function, Job
from torchgrid.errors import InputError

if TYPE_CHECKING:
    from torchgrid.compiler._inductor.plan import Plan
    from torchgrid.compiler.cache import CachedBuild

Filler = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""A call that writes its results into given tensors. It takes those, and then the arguments."""

MAX_OPERATIONS = 3_000
_EAGER = "runs eager, which is much slower"
_lock = threading.RLock()  # tracing and Inductor keep global state
_warned: set[str] = set()
_spent = [0.0]


def should_compile(choice: bool | None, device: torch.device) -> bool:
    """Decide whether to compile, from the `compile` option of `make` and the compilers at hand."""
    if choice is False or device.type == "meta":
        return False
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler):
        return True
    cause = f"no C++ compiler was found ({compiler!r}; install one, or name it in CXX)"
    if choice:
        raise InputError(f"compile=True, but {cause}")
    warn_once(_EAGER, cause)
    return False


class Program:
    """A `Job` on a device. `run` is its eager function until it is compiled.

    `rows` is the batch size of its usual calls, if it has one. `torch.compile` needs that.
    """

    def __init__(self, job: Job, device: torch.device, rows: int | None = None) -> None:
        self.job = job
        self.run = job.function
        self._on_cpu, self._rows = device.type == "cpu", rows
        self._plans = False

    @property
    def compiled(self) -> bool:
        return self.run is not self.job.function

    @functools.cached_property
    def cached(self) -> "CachedBuild":
        from torchgrid.compiler.cache import CachedBuild

        with compiling():
            return CachedBuild(self.job)

    def compile(self, strict: bool) -> None:
        compile_all([self], strict)

    def plan(self, arguments: Sequence[Tensor]) -> "Plan | None":
        """Return a `Plan` for arguments of exactly these sizes, or None if there can be none."""
        return self.cached.plan(arguments) if self._plans else None

    def sized(self, arguments: Sequence[Tensor], reused: int = 0) -> Function:
        """Return the fastest form of `run` for arguments of these sizes. Each call of it may
        overwrite the first `reused` results of the call before.
        """
        plan = self.plan(arguments)
        return plan.function(reused) if plan else self.run

    def filler(self, arguments: Sequence[Tensor]) -> Filler:
        """Like `sized`, but the results go into contiguous tensors that the caller gives."""

        def copy(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
            for result, value in zip(results, self.run(*arguments), strict=True):
                result.copy_(value.view_as(result))

        plan = self.plan(arguments)
        return plan.fill if plan else copy

    def through_inductor(self, strict: bool) -> None:
        if not self._on_cpu:
            return
        if self.cached.fingerprint.operations > MAX_OPERATIONS and not strict:
            raise _TooLong(f"{self.job.name} would take many minutes to compile")
        self.cached.load()
        self.run, self._plans = self.cached, True

    def _through_torch_compile(self, strict: bool) -> None:
        if self._rows is not None:
            self.run = torch_compile.compile_for(self.job, self._rows)


def compile_all(programs: Sequence[Program], strict: bool) -> None:
    """Compile each program by the first route that works. Unless `strict`, failures only warn."""
    causes, outcome = [], "falls back to torch.compile, which is slower"
    for program in programs:
        with compiling():
            for route in (program.through_inductor, program._through_torch_compile):
                try:
                    if not program.compiled:
                        route(strict)
                except _TooLong as error:
                    causes.append(f"{error}; compile=True insists")
                    break
                except Exception as error:
                    if strict or isinstance(error, torch.OutOfMemoryError):
                        raise
                    causes.append(f"compiling failed with {first_line(error)}")
    if causes:
        usual = [program for program in programs if program._rows is not None]
        if not all(program.compiled for program in usual):
            outcome = _EAGER
        warn_once(outcome if usual else "falls back to slower code", causes[0])


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def warn_once(outcome: str, cause: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"torchgrid {outcome}: {cause}", stacklevel=3)


class _TooLong(Exception):
    pass


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with _lock, torch.inference_mode(False), torch.no_grad():
        start = running_time()
        try:
            yield
        finally:
            _spent[0] += running_time() - start


def running_time() -> float:
    """Return this process's CPU-seconds, less those in which it compiled."""
    return time.process_time() - _spent[0]
