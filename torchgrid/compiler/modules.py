"""Compiling code that calls a user's modules, for as long as that gives what eager would."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchgrid.compiler.job import Job, same_draws
from torchgrid.compiler.program import MAX_OPERATIONS, Program, collecting, wait_for
from torchgrid.compiler.python_state import PythonState
from torchgrid.compiler.reporting import compiling, warn_once
from torchgrid.compiler.trial import Trial, Untraceable, as_plain_ops, described

T = TypeVar("T")
Tried = Callable[[Callable[[], object], bool], Trial]
"""Makes a `Trial` of a function, and is told whether that learns."""
_PATIENCE = 32  # checks with no change, before it compiles again; it doubles each time
_CHECKED_ROWS = 19


class Arguments(NamedTuple):
    """A program's arguments, by what their first dimension is."""

    batch: list[Tensor]
    """The batch's size."""
    free: list[Tensor]
    """Any length, where those of one length in an example always agree."""
    fixed: list[Tensor]

    def flat(self) -> list[Tensor]:
        return [*self.batch, *self.free, *self.fixed]


class Guarded(Generic[T]):
    """What `build` makes of the code in `roots`, for as long as that code's Python state holds.

    After a change there is nothing, so the caller runs eager. Once the changes have stopped, it is
    built again. That goes by the number of checks, so a seed still fixes a run.
    """

    built: T | None
    _trial: Trial | None
    _state: PythonState | None
    _calm: int
    _awaited: list[Program]

    def __init__(
        self, what: str, roots: Mapping[str, Any], build: Callable[[Tried], T], device: torch.device
    ) -> None:
        self._what, self._roots, self._build, self._device = what, roots, build, device
        self._used, self._patience, self._builds = False, float(_PATIENCE), 0
        self._rebuild()

    def check(self) -> T | None:
        """Return the build if it still holds. Call it before each rollout or update."""
        if torch.is_autocast_enabled(self._device.type):
            self._warn("it is called within torch.autocast: use that inside forward instead")
            return None
        used, self._used, self._calm = self._used, True, self._calm + 1
        changed = self._state.change() if self._state else None
        if changed and not used:
            self._rebuild()
        elif changed and self._trial:
            if self.built is not None:
                self._warn(f"{changed} has changed; it is compiled again once such changes stop")
            self.built, self._calm = None, 0
            self._state = PythonState(self._roots, self._trial.executed)
        elif self.built is None and self._calm >= self._patience:
            self._patience *= 2
            self._rebuild()
        if self._awaited:
            self._wait()
        return self.built

    def identity(self) -> object:
        """Return what differs once a CUDA graph of the code is out of date."""
        tensors = self._state.tensors.values() if self._state else ()
        return self._builds, [tensor.data_ptr() for tensor in tensors]

    def _rebuild(self) -> None:
        self.built = self._trial = self._state = None
        self._calm, self._builds, self._awaited = 0, self._builds + 1, []
        try:
            with compiling(), same_draws(self._device), _without_autocast(self._device):
                with collecting() as planned:
                    self.built = self._build(self._try)
                self._awaited = [program for program in planned if program.must_wait]
        except Untraceable as cause:
            self._warn(str(cause))
            if self._trial:  # it was the compiler that failed, and it would again
                self._patience = math.inf

    def _wait(self) -> None:
        try:
            if self.built is not None:
                wait_for(self._awaited, strict=True)
        except Exception as error:
            self.built, self._patience = None, math.inf
            self._warn(f"compiling failed with {described(error)}")
        self._awaited = []

    def _try(self, function: Callable[[], object], learns: bool) -> Trial:
        self._trial = trial = Trial(self._roots, function, learns)
        self._state = trial.state
        return trial

    def _warn(self, cause: str) -> None:
        warn_once(f"runs {self._what} eager, which is slower", cause)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else contextlib.nullcontext()


def module_program(
    name: str,
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    examples: Callable[[int], Arguments],
    trial: Trial,
    rows: int,
) -> Program:
    """Order a function that passed a trial. The program takes `trial.tensors` as well, last.
    The function is given its arguments, and what stands in for those tensors meanwhile.

    A user's code may depend on the batch's size in any way, so with it the build is for `rows`
    alone. Otherwise one build serves every size.

    Raises:
        Untraceable: It can't be compiled.
    """
    tensors, foreign, usual = trial.tensors, bool(trial.executed.foreign), examples(rows)
    own = len(usual.flat())

    def with_tensors(*flat: Tensor) -> Sequence[Tensor]:
        given = zip(flat[own:], tensors, strict=True)
        stand_ins = [x.detach().requires_grad_() if real.requires_grad else x for x, real in given]
        with trial.state.swapped(tensors, stand_ins), as_plain_ops():
            return function(flat[:own], stand_ins)

    def all_examples(count: int) -> Iterator[list[Tensor]]:
        values = *(usual if foreign else examples(count)).flat(), *tensors
        yield [value.detach().clone(memory_format=torch.contiguous_format) for value in values]

    job = Job(
        name,
        with_tensors,
        all_examples,
        checked_rows=_CHECKED_ROWS,
        floats=True,
        free=range(len(usual.batch) if foreign else 0, own - len(usual.fixed)),
        deep=True,
        checks_indices=foreign,
    )
    return built(job, usual.batch[0].device, rows)


def built(job: Job, device: torch.device, rows: int) -> Program:
    """Order a job that runs a user's code, or raise `Untraceable` with the cause."""
    program = Program(job, device, rows)
    if device.type != "cpu":
        program.compile(strict=False)
        return program
    try:
        fingerprint = program.cached.fingerprint
        if fingerprint.reads_others:
            raise Untraceable("it reads a tensor that is no contiguous attribute and no argument")
        if fingerprint.operations > MAX_OPERATIONS:
            raise Untraceable(
                f"{job.name} has {fingerprint.operations:,} operations, which would take many "
                "minutes to compile; write a loop over time as a `Memory`"
            )
        program.order(strict=True)
    except Exception as error:
        raise Untraceable(f"compiling failed with {described(error)}") from None
    return program
