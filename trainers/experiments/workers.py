"""Running jobs side by side: on this machine's cores, or wherever an executor sends them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torchgrid.errors import InputError, check_int
from torchgrid.trainers.experiments.local_pool import LocalPool, cores
from torchgrid.trainers.experiments.parcel import Failure, Job, Parcel, attempt

_LOOK_S, _LOOK_AT_CLUSTER_S = 0.02, 0.5


class Workers:
    """Where jobs run, and how many at once.

    Args:
        at_once: None is one on each core, or with an executor `usual`.
        executor: Its `submit` returns something with `done`, `result` and `cancel`. None is a
            process on each core, or this process if only one job runs at a time.
    """

    def __init__(self, at_once: int | None, executor: Any = None, usual: int = 64) -> None:
        if isinstance(executor, ThreadPoolExecutor):
            raise InputError(
                "executor can't be a ThreadPoolExecutor, as runs in one process would count each "
                "other's CPU time: give one of processes, or leave it out"
            )
        if executor is not None and not callable(getattr(executor, "submit", None)):
            raise InputError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
        default = cores() if executor is None else usual
        self._at_once = default if at_once is None else check_int("jobs", at_once, 1, 4096)
        self._executor = executor

    def run(self, jobs: Iterable[Job], count: int, ended: Callable[[int, Any], object]) -> None:
        """Run `count` jobs, and call `ended` with the number of each and its result or `Failure`.

        A job is taken from `jobs` only when it can start, so it may depend on earlier results.
        """
        at_once = min(self._at_once, count)
        if self._executor is not None:
            _run_on(self._executor, jobs, at_once, ended)
        elif at_once > 1:
            with contextlib.closing(LocalPool()) as pool:
                _run_on(pool, jobs, at_once, ended)
        else:
            for number, job in enumerate(jobs):
                ended(number, attempt(job))


def _run_on(
    executor: Any, jobs: Iterable[Job], at_once: int, ended: Callable[[int, Any], object]
) -> None:
    waiting, running = enumerate(jobs), dict[int, Any]()
    try:
        while True:
            for number, job in itertools.islice(waiting, at_once - len(running)):
                running[number] = executor.submit(Parcel(job))
            if not running:
                return
            near = all(isinstance(each, Future) for each in running.values())
            time.sleep(_LOOK_S if near else _LOOK_AT_CLUSTER_S)
            for number in [number for number, each in running.items() if each.done()]:
                ended(number, _outcome(running.pop(number)))
    finally:
        for each in running.values():
            each.cancel()


def _outcome(future: Any) -> Any:
    try:
        return future.result()
    except Exception as error:  # a job returns its own errors, so this is the executor's
        if (log := getattr(getattr(future, "paths", None), "stderr", None)) is not None:
            return Failure(f"its job ended without a result: see {log}")
        return Failure(f"its process ended suddenly: {' '.join(str(error).split())[:300]}")
