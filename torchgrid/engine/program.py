"""Run a function of tensors eagerly or through Inductor, with the result cached on disk.

On the CPU the function is compiled once for all batch sizes, and Inductor's generated module is
called directly. That leaves out the guards and wrappers of `torch.compile`, which cost several
times as much as a step of a small batch. Other devices go through `torch.compile` itself.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from torchgrid.engine import inductor
from torchgrid.engine.inductor import Function
from torchgrid.engine.plan import Plan, rehearse
from torchgrid.engine.recording import Recording
from torchgrid.errors import InputError
from torchgrid.files import write_atomically

_FORMAT = 3  # of a cached build; raise it when the way of building changes
_MAX_OPERATIONS = 3_000
_lock = threading.RLock()  # tracing and Inductor keep global state
_loaded: dict[str, Function] = {}


def should_compile(choice: bool | None, device: torch.device) -> bool:
    """Settle the `compile` option of `make`."""
    if choice is False or device.type == "meta":
        return False
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler):
        return True
    cause = f"no C++ compiler was found ({compiler!r}; install one, or name it in CXX)"
    if choice:
        raise InputError(f"compile=True, but {cause}")
    _warn_eager(cause)
    return False


@functools.cache
def _warn_eager(cause: str) -> None:
    warnings.warn(f"torchgrid runs eager, which is much slower: {cause}", stacklevel=2)


@contextlib.contextmanager
def _eager_on_failure(strict: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if strict:
            raise
        _warn_eager(f"compiling failed with {str(error).strip().splitlines()[0]!r}")


class Program:
    """A function of contiguous tensors, which may change them in place.

    `example` makes small valid arguments. The first dimension of each is free to vary, and
    arguments whose examples have the same length must always agree in length.
    """

    def __init__(
        self, name: str, function: Function, example: Callable[[], list[Tensor]], threads: bool
    ) -> None:
        self.run = function
        self._name = name
        self._function = function
        self._example = example
        self._threads = threads

    @property
    def compiled(self) -> bool:
        return self.run is not self._function

    @functools.cached_property
    def _recording(self) -> Recording:
        arguments = self._example()
        with Recording(arguments) as recording:
            recording.note("return", self._function(*arguments))
        return recording

    @property
    def operations(self) -> int:
        return self._recording.operations

    @functools.cached_property
    def _path(self) -> Path:
        build = (_FORMAT, torch.__version__, sys.version, inductor.settings(self._threads))
        key = hashlib.sha256(repr(build).encode() + self._recording.digest.digest())
        return inductor.cache_folder() / f"{key.hexdigest()[:32]}.pt"

    def cached(self) -> bool:
        return self._path.exists()

    def compile(self, strict: bool) -> None:
        """Switch `run` to compiled code. Unless `strict`, a failure only warns."""
        with _lock, torch.inference_mode(False), torch.no_grad():
            if self.operations > _MAX_OPERATIONS and not strict:
                _warn_eager(
                    f"{self._name} would take many minutes to compile; compile=True insists"
                )
                return
            with _eager_on_failure(strict):
                on_cpu = self._example()[0].device.type == "cpu"
                self.run = self._for_cpu() if on_cpu else self._through_torch_compile(strict)

    def plan(self, arguments: Sequence[Tensor]) -> Plan | None:
        """A cheaper way to call `run` with arguments of just these sizes, if there is one."""
        if not isinstance(self.run, inductor.Loaded):
            return None
        return rehearse(self.run.wrapper, self.run.constants, arguments)

    def sized(self, arguments: Sequence[Tensor], reused: int = 0) -> Function:
        """`run`, through a plan if there is one. It may overwrite its first `reused` results."""
        plan = self.plan(arguments)
        return plan.function(reused) if plan else self.run

    def _through_torch_compile(self, strict: bool) -> Function:
        """It compiles for the sizes of its first call, so that is where it is checked."""
        compiled = inductor.through_torch_compile(self._function, self._example())
        chosen: Function | None = None

        def run(*arguments: Tensor) -> Sequence[Tensor]:
            nonlocal chosen
            if chosen is None:
                _say(f"compiling {self._name}.\n")
                with _eager_on_failure(strict):
                    self._check(compiled, lambda: [value.clone() for value in arguments])
                    chosen = compiled
                self.run = chosen = self._function if chosen is None else chosen
            return chosen(*arguments)

        return run

    def _for_cpu(self) -> Function:
        key = self._path.name
        if key not in _loaded:
            try:
                entry = torch.load(self._path, weights_only=True)
            except Exception:  # missing or damaged: either way it is made again
                entry = self._build()
            _loaded[key] = inductor.Loaded(entry, self._threads)
        return _loaded[key]

    def _build(self) -> inductor.Build:
        _say(f"compiling {self._name}, once; it is cached for later runs... ")
        start = time.perf_counter()
        entry = inductor.build(self._function, self._example(), self._threads)
        self._check(inductor.Loaded(entry, self._threads), self._example)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path, lambda file: torch.save(entry, file))
        _say(f"{time.perf_counter() - start:.0f} s\n", prefix="")
        return entry

    def _check(self, compiled: Function, example: Callable[[], list[Tensor]]) -> None:
        """Refuse a build that differs from eager on an example."""
        ours, theirs = example(), example()
        torch.testing.assert_close(
            [*compiled(*ours), *ours],
            [*self._function(*theirs), *theirs],
            msg=lambda detail: f"the compiled code of {self._name} is wrong: {detail}",
        )


def _say(text: str, prefix: str = "torchgrid: ") -> None:
    print(prefix + text, end="", file=sys.stderr, flush=True)
