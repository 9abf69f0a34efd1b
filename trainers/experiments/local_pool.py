"""Worker processes on this machine, which are loky's. They never import the user's script."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any

import loky
from loky.backend import get_context

from torchgrid.trainers.experiments.parcel import Job

_GRACE_S = 3  # in which a parent that is still alive ends an idle worker tidily
_busy = threading.Lock()


def cores() -> int:
    """The cores that this process may use, within any limit of a container or a scheduler."""
    return int(loky.cpu_count())


class LocalPool:
    """Each job at a time has an executor to itself, because a crash fails every job of an executor.

    Args:
        new_executor: Makes an executor with one worker. The default's workers save and end when
            their parent does, however it ends.
    """

    def __init__(self, new_executor: Callable[[], Executor] | None = None) -> None:
        self._their_end, self._lifeline = get_context("loky").Pipe(duplex=False)
        self._new_executor = new_executor or self._with_lifeline
        self._last: dict[Executor, Future[Any]] = {}

    def submit(self, job: Job) -> Future[Any]:
        """Give the job to an idle worker that is still alive, or else to a new one."""
        for executor in [executor for executor, last in self._last.items() if last.done()]:
            try:
                return self._submit_to(executor, job)
            except BrokenExecutor:
                del self._last[executor]
                executor.shutdown()
        return self._submit_to(self._new_executor(), job)

    def close(self) -> None:
        self._lifeline.close()
        for executor in self._last:
            executor.shutdown()
        self._their_end.close()

    def _submit_to(self, executor: Executor, job: Job) -> Future[Any]:
        self._last[executor] = executor.submit(_run, job)
        return self._last[executor]

    def _with_lifeline(self) -> Executor:
        return loky.ProcessPoolExecutor(
            1, context=get_context("loky"), initializer=_watch, initargs=[self._their_end]
        )


def in_place_of(broken: Any) -> tuple[LocalPool, int]:
    """Return a pool to go on with after a user's executor has broken, and how many workers it had.

    A process pool's initializer and start method may decide what a job does, so the new workers
    get the same. Only private attributes tell them. Of another kind of executor nothing is known,
    so its jobs go on here one at a time.
    """
    if isinstance(broken, ProcessPoolExecutor):
        kind = functools.partial(ProcessPoolExecutor, mp_context=broken._mp_context)
    elif isinstance(broken, loky.ProcessPoolExecutor):
        kind = functools.partial(loky.ProcessPoolExecutor, context=broken._context, env=broken._env)
    else:
        return LocalPool(), 1
    new_executor = functools.partial(
        kind, max_workers=1, initializer=broken._initializer, initargs=broken._initargs
    )
    return LocalPool(new_executor), broken._max_workers


def _watch(lifeline: Any) -> None:
    def end_with_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        if _busy.locked():
            signal.raise_signal(signal.SIGTERM)
        with _busy:
            pass
        time.sleep(_GRACE_S)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on, by the lifeline
    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(job: Job) -> Any:
    with _busy:
        return job()
