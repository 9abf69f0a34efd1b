"""Worker processes on this machine, which are loky's. They never import the user's script."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import Future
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
    All workers save and end when their parent does, however it ends.
    """

    def __init__(self) -> None:
        self._their_end, self._lifeline = get_context("loky").Pipe(duplex=False)
        self._last: dict[Any, Future[Any]] = {}

    def submit(self, job: Job) -> Future[Any]:
        executor = next((each for each, last in self._last.items() if last.done()), None)
        if executor is not None and self._last.pop(executor).exception():
            executor.shutdown()
            executor = None
        executor = executor or loky.ProcessPoolExecutor(
            1, context=get_context("loky"), initializer=_watch, initargs=[self._their_end]
        )
        self._last[executor] = future = executor.submit(_run, job)
        return future

    def close(self) -> None:
        self._lifeline.close()
        for executor in self._last:
            executor.shutdown()
        self._their_end.close()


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
