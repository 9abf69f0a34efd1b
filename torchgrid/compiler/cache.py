"""The CPU's route: one cached build for all batch sizes, whose generated module is called directly.

That leaves out the guards and wrappers of `torch.compile`, which cost several times as much as a
step of a small batch.
"""

import contextlib
import functools
import hashlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchgrid.compiler._inductor import build
from torchgrid.compiler._inductor.fingerprint import fingerprint_of
from torchgrid.compiler._inductor.plan import Plan, rehearse
from torchgrid.compiler._inductor.repair import remove_headers
from torchgrid.compiler.gc_pause import gc_paused
from torchgrid.compiler.job import Job
from torchgrid.files import write_atomically

_BUILDERS = ("fingerprint", "build", "patches", "tracing")  # an edit to these voids the cache
_loaded: dict[Path, tuple[Any, list[Tensor]]] = {}


class CachedBuild:
    """A job's compiled code in the disk cache. After `load`, call it like the job's function."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.fingerprint = fingerprint_of(job)
        self._free = [*self.fingerprint.free_sizes().values()]
        parts = (_builders(), build.everything_set(job), self.fingerprint.digest)
        key = hashlib.sha256(repr(parts).encode()).hexdigest()
        self.path = build.cache_folder() / f"{key[:32]}.pt"

    def load(self) -> None:
        """Read the build, or make it. Either way it is checked against eager for this job."""
        # A build that is missing, damaged or wrong is made again.
        with contextlib.suppress(Exception):
            known = _loaded.get(self.path)
            return self._use(known or self._open(torch.load(self.path, weights_only=True)))
        try:
            self._build()
        except Exception as error:
            if not remove_headers(getattr(error, "inner_exception", error)):
                raise
            self._build()

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self._wrapper(self._inputs(arguments))
        return results

    def plan(self, arguments: Sequence[Tensor]) -> Plan | None:
        return rehearse(self._wrapper, self._inputs, arguments)

    def _inputs(self, arguments: Sequence[Tensor]) -> list[Any]:
        given = [*self.fingerprint.tables, *map(arguments.__getitem__, self.fingerprint.used)]
        return [*[given[index].size(dim) for index, dim in self._free], *self._constants, *given]

    def _open(self, entry: build.Build) -> tuple[Any, list[Tensor]]:
        return build.load(entry, self._job), entry["constants"]

    def _use(self, opened: tuple[Any, list[Tensor]]) -> None:
        job = self._job
        self._wrapper, self._constants = opened
        job.check(self, job.checked_rows)
        rows = job.checked_rows if job.deep else 1
        if plan := self.plan(job.example(rows)):
            job.check(plan.function(), rows)
        _loaded[self.path] = opened

    def _build(self) -> None:
        from torchgrid.compiler._inductor.tracing import trace

        job, start = self._job, time.perf_counter()
        notice = f"torchgrid: compiling {job.name}, once; it is cached for later runs... "
        print(notice, end="", file=sys.stderr, flush=True)
        try:
            # Compiling makes many objects that stay alive. Looking through them is a fifth of it.
            with gc_paused():
                entry = build.build(trace(job, self.fingerprint), job)
            self._use(self._open(entry))
        finally:
            print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, lambda file: torch.save(entry, file))


@functools.cache
def _builders() -> str:
    sources = (Path(build.__file__).with_stem(name).read_bytes() for name in _BUILDERS)
    return hashlib.sha256(b"".join(sources)).hexdigest()
