"""Compiling in another process, for programs that are seldom a cost, such as generators."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence

import cloudpickle
import torch
from torch import Tensor

from torchgrid.compiler.job import Job
from torchgrid.compiler.program import Program, first_line, warn_once

_BUSY_S = 0.2
_WORTH_S = 0.01  # for each operation: about a third of what compiling it takes
_MAX_OPERATIONS = 1_200  # a longer function takes minutes to compile


class BackgroundProgram:
    """A program that starts eager and never makes its caller wait for a compiler.

    Once it is busy, it takes a cached build if there is one. Otherwise, when it has cost enough,
    another process makes the build. That process ends with this object.
    """

    def __init__(self, job: Job, device: torch.device, compile: bool) -> None:
        self.program = Program(job, device)
        self._waiting = compile and device.type == "cpu"
        self._spent, self._due = 0.0, _BUSY_S
        self._worker: subprocess.Popen[bytes] | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        if not self._waiting:
            return self.program.run(*arguments)
        start = time.perf_counter()
        results = self.program.run(*arguments)
        self._spent += time.perf_counter() - start
        if self._spent > self._due:
            try:
                self._move_on()
            except Exception as error:
                self._waiting = False
                cause = f"compiling failed with {first_line(error)}"
                warn_once(f"leaves {self.program.job.name} eager", cause)
        return results

    def compile(self) -> None:
        """Compile it here and now, if it would ever be compiled."""
        if self._waiting:
            self._waiting = False
            if self.program.cached.fingerprint.operations <= _MAX_OPERATIONS:
                self.program.compile(strict=False)

    def _move_on(self) -> None:
        cached = self.program.cached
        operations = cached.fingerprint.operations
        if self._worker is not None and self._worker.poll() is None:
            return
        if cached.path.exists() or operations > _MAX_OPERATIONS:
            self.compile()
        elif self._worker is not None:
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            raise RuntimeError(lines[-1] if self._worker.returncode and lines else "no build came")
        elif self._spent < operations * _WORTH_S:
            self._due = operations * _WORTH_S
        else:
            self._start_worker()

    def _start_worker(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed with this object
        with tempfile.TemporaryFile() as order:
            cloudpickle.dump(self.program.job, order)  # which carries a script's own classes
            order.seek(0)
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=order,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        weakref.finalize(self, _stop, self._worker, self._errors.close)


def _stop(worker: subprocess.Popen[bytes], close: Callable[[], None]) -> None:
    worker.kill()
    worker.wait()
    close()


if __name__ == "__main__":  # the other process, which puts the job on its input in the cache
    Program(pickle.load(sys.stdin.buffer), torch.device("cpu")).compile(strict=True)
