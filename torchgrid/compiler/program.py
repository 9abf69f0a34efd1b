"""A function that runs compiled where it can, and eager where it can't."""

import contextlib
import functools
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from torchgrid.compiler import torch_compile
from torchgrid.compiler.job import Function, Job
from torchgrid.compiler.reporting import (
    compiling,
    first_line,
    is_compiling,
    is_untested_torch,
    warn_of_failed_build,
    warn_once,
)
from torchgrid.errors import InputError

if TYPE_CHECKING:
    from torchgrid.compiler._inductor.plan import Plan
    from torchgrid.compiler.cache import CachedBuild

Filler = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""A call that writes its results into given tensors. It takes those, and then the arguments."""
Call = TypeVar("Call", bound=Callable[..., Any])

MAX_OPERATIONS = 3_000
_EAGER = "runs eager, which is much slower"
_LOOK_S = 0.02  # of eager calls, between two looks for a build
_CALLS_BEFORE_REPLAY = 64
_BUILDS = "torchgrid.compiler.builds"
_COMPILERS = {
    "linux": ("g++", "`sudo apt install g++`, or without root `conda install cxx-compiler`"),
    "darwin": ("clang++", "`xcode-select --install`"),
    "win32": (
        "cl",
        "`winget install Microsoft.VisualStudio.2022.BuildTools --override "
        '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"`, '
        "and then work in its x64 Native Tools Command Prompt",
    ),
}
_collecting: list[list["Program"]] = []


def should_compile(choice: bool | None, device: torch.device) -> bool:
    """Decide whether to compile, from the `compile` option of `make` and the compilers at hand."""
    if choice is False or device.type == "meta":
        return False
    if device.type != "cpu":  # Triton needs only a C compiler, and CUDA graphs need none
        return True
    default, install = _COMPILERS.get(sys.platform, _COMPILERS["linux"])
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler):
        return True
    cause = f"no C++ compiler was found ({compiler!r}): name one in CXX, or run {install}"
    if choice:
        raise InputError(f"compile=True, but {cause}")
    warn_once(_EAGER, cause)
    return False


class Program:
    """A `Job` on a device. `run` is its eager function until it is ordered.

    If the cache lacks its build, the program is `pending`. One whose compiled code gives the same
    bits as eager then runs eager until the build arrives. Any other waits at its first call, so
    that no result depends on what the cache held.

    `rows` is the batch size of its usual calls, if it has one. `torch.compile` needs that.

    Attributes:
        on_arrival: Called when it is no longer pending.
        is_withdrawn: Whether it runs eager for good, as its code has changed or can't be traced.
        replays: Whether `sized` replays a recording of the eager function, as no compiler is there.
    """

    def __init__(self, job: Job, device: torch.device, rows: int | None = None) -> None:
        self.job = job
        self.run = job.function
        self.compiled = self.pending = self.replays = self.is_withdrawn = False
        self.on_arrival: Callable[[], None] = lambda: None
        self._on_cpu, self._rows = device.type == "cpu", rows
        self._plans = self._strict = False
        self._eager_seconds = self._next_look = 0.0

    @functools.cached_property
    def cached(self) -> "CachedBuild":
        from torchgrid.compiler.cache import CachedBuild

        with compiling():
            return CachedBuild(self.job)

    @property
    def must_wait(self) -> bool:
        return self.pending and (self._strict or not self.cached.fingerprint.exact)

    def order(self, strict: bool, busy_for: float = 0.0) -> None:
        """Load the build, or plan it. Unless `strict`, a failure only warns."""
        self._eager_seconds = busy_for
        order_all([self], strict)

    def compile(self, strict: bool) -> None:
        compile_all([self], strict)

    def withdraw(self) -> None:
        """Run the eager function from now on. Ask `sized` and `filler` again after this."""
        if self.pending:
            _builds().forget(self.cached)
        self.run = self.job.function
        self.compiled = self.pending = self._plans = False
        self.is_withdrawn = True

    def plan(self, arguments: Sequence[Tensor]) -> "Plan | None":
        """Return a `Plan` for arguments of exactly these sizes, or None if there can be none."""
        return self.cached.plan(arguments) if self._plans else None

    def sized(self, arguments: Sequence[Tensor], reused: int = 0) -> Function:
        """Return the fastest form of `run` for arguments of these sizes. Each call of it may
        overwrite the first `reused` results of the call before.
        """

        def chosen() -> Function:
            return plan.function(reused) if (plan := self.plan(arguments)) else self.run

        return _replaying(self.job, self._rows) if self.replays else self._once_built(chosen)

    def filler(self, arguments: Sequence[Tensor]) -> Filler:
        """Like `sized`, but the results go into contiguous tensors that the caller gives."""

        def copy(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
            for result, value in zip(results, self.run(*arguments), strict=True):
                result.copy_(value.view_as(result))

        return self._once_built(lambda: plan.fill if (plan := self.plan(arguments)) else copy)

    def _once_built(self, choose: Callable[[], Call]) -> Call:
        """Return the function that `choose` gives, which chooses again once the build has come."""
        if not self.pending:
            return choose()
        function, final = choose(), False

        def call(*arguments: Any) -> Any:
            nonlocal function, final
            if not final:
                if self.must_wait and not is_compiling():
                    wait_for([self], self._strict)
                if not self.pending:
                    with torch.inference_mode(False):
                        function, final = choose(), True
            return function(*arguments)

        return call  # type: ignore[return-value]

    def _while_pending(self, *arguments: Tensor) -> Sequence[Tensor]:
        if self.pending and not is_compiling() and (self.must_wait or self._is_due()):
            wait_for([self], self._strict)
        if not self.pending:
            return self.run(*arguments)
        start = time.perf_counter()
        results = self.job.function(*arguments)
        self._eager_seconds += time.perf_counter() - start
        return results

    def _is_due(self) -> bool:
        if self._eager_seconds < self._next_look:
            return False
        self._next_look = self._eager_seconds + _LOOK_S
        with compiling():
            return bool(_builds().is_due(self.cached, self._eager_seconds))

    def _load_or_plan(self, strict: bool) -> None:
        if not self._on_cpu:
            return
        cached, builds, self._strict = self.cached, _builds(), strict
        if cached.fingerprint.operations > MAX_OPERATIONS and not strict:
            raise _TooLong(f"{self.job.name} would take many minutes to compile")
        with contextlib.suppress(Exception):  # what is missing, damaged or wrong is made again
            cached.load()
            return self._use(cached, plans=True)
        builds.plan(cached, needed=strict or not cached.fingerprint.exact)
        self.run, self.pending = self._while_pending, True
        for collected in _collecting:
            collected.append(self)

    def _take(self, strict: bool) -> None:
        try:
            _builds().take(self.cached)
        except Exception:
            self.run, self.pending = self.job.function, False
            _builds().forget(self.cached)
            raise
        _builds().forget(self.cached)
        self._use(self.cached, plans=True)

    def _through_torch_compile(self, strict: bool) -> None:
        if self._rows is not None:
            self._use(torch_compile.compile_for(self.job, self._rows), plans=False)

    def _use(self, function: Function, plans: bool) -> None:
        self.run, self._plans, self.compiled, self.pending = function, plans, True, False


def _replaying(job: Job, rows: int | None) -> Function:
    """Return the eager function, which a checked recording of it replaces once it is busy."""
    function, calls = job.function, 0

    def call(*arguments: Tensor) -> Sequence[Tensor]:
        nonlocal function, calls
        if (calls := calls + 1) == _CALLS_BEFORE_REPLAY and rows is not None:
            try:
                from torchgrid.compiler._inductor.replay import recorded

                with compiling():
                    job.check(replay := recorded(job.function, arguments), rows, exact=True)
                function = replay
            except Exception as error:
                warn_once(f"runs {job.name} more slowly still", first_line(error))
        return function(*arguments)

    return call


def order_all(programs: Sequence[Program], strict: bool) -> None:
    """Load each program's build, or plan it. Only another route than the CPU's compiles now."""
    fresh = [each for each in programs if not (each.compiled or each.pending or each.is_withdrawn)]
    _by_first_route(fresh, Program._load_or_plan, strict)


def compile_all(programs: Sequence[Program], strict: bool) -> None:
    """Order the programs, and wait for their builds."""
    order_all(programs, strict)
    wait_for(programs, strict)


def wait_for(programs: Sequence[Program], strict: bool) -> None:
    pending = [each for each in programs if each.pending]
    for program in pending:
        _builds().need(program.cached)
    _by_first_route(pending, Program._take, strict)
    for program in pending:
        program.on_arrival()


def make_planned(everything: bool = False) -> None:
    """Make now, on every core, each planned build that a program would have to wait for."""
    if _BUILDS in sys.modules:
        with compiling():
            _builds().make_needed(everything)


def stop_building() -> None:
    if _BUILDS in sys.modules:
        _builds().stop()


@contextlib.contextmanager
def collecting() -> Iterator[list[Program]]:
    """Collect the programs whose builds are planned meanwhile."""
    _collecting.append([])
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def _by_first_route(
    programs: Sequence[Program], first: Callable[[Program, bool], None], strict: bool
) -> None:
    """Try `first` for each program, and then `torch.compile`.

    If it is `strict`, a failure of `first` is an error. On an untested torch, where that may be no
    fault of the code, it is one only if `torch.compile` fails too.
    """
    failures: list[Exception] = []
    for program in programs:
        with compiling():
            for route in (first, Program._through_torch_compile):
                try:
                    route(program, strict)
                except _TooLong as error:
                    warn_once(_EAGER, f"{error}; compile=True insists")
                    break
                except Exception as error:
                    may_go_on = not strict or (route is first and is_untested_torch())
                    if not may_go_on or isinstance(error, torch.OutOfMemoryError):
                        raise
                    failures.append(error)
                if program.compiled or program.pending:
                    break
    if not failures:
        return
    of_fixed_size = [program for program in programs if program._rows is not None]
    if not of_fixed_size:
        outcome = "falls back to slower code"
    elif all(program.compiled or program.pending for program in of_fixed_size):
        outcome = "falls back to torch.compile, which is slower"
    else:
        outcome = _EAGER
    warn_of_failed_build(outcome, first_line(failures[0]))


def _builds() -> ModuleType:
    """It uses torch's private names, so it is imported where a failure can be caught."""
    from torchgrid.compiler import builds

    return builds


class _TooLong(Exception):
    pass
