"""Copies of this process that build. None outlives it, even after `kill -9`."""

import contextlib
import gc
import os
import signal
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import NoReturn

import torch

from torchgrid.compiler.processes import in_thread

CAN_FORK = sys.platform == "linux"  # on macOS, the system's libraries do not survive a fork
_WATCH_S = 0.05
_fork: Callable[[], int]
_AT_ONCE: int
_HANG_UP: int
_KILL: int
if sys.platform != "win32":
    _fork, _AT_ONCE, _HANG_UP, _KILL = os.fork, os.WNOHANG, signal.SIGHUP, signal.SIGKILL


class Workers:
    """Copies of this process, which each call `work`. They are killed with this object.

    A copy has torch imported and holds the user's own code, so nothing has to be sent to it.
    """

    def __init__(self, work: Callable[[], object], count: int) -> None:
        self.pids: list[int] = []
        self.stop = weakref.finalize(self, _kill, self.pids, parent := os.getpid())
        for _ in range(count):
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
                self.pids.append(_fork() or _serve(work, parent))  # it warns of any threads

    def are_busy(self) -> bool:
        self.pids[:] = [pid for pid in self.pids if not _has_ended(pid, _AT_ONCE)]
        return bool(self.pids)


def _serve(work: Callable[[], object], parent: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's objects are not this process's to finalise
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, _HANG_UP):
            signal.signal(number, signal.SIG_DFL)
        _let_go_of_files()
        torch.set_num_threads(1)
        thread = in_thread(work)  # which is outside any mode of torch that the caller was in
        while thread.is_alive() and os.getppid() == parent:
            thread.join(_WATCH_S)
    finally:
        os._exit(0)


def _let_go_of_files() -> None:
    """Or the copy would keep the parent's locks held and its pipes open."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {null}:
        os.dup2(null, number, inheritable=number < 3)


def _kill(pids: list[int], parent: int) -> None:
    while pids and os.getpid() == parent:
        if not _has_ended(pid := pids.pop(), _AT_ONCE):
            os.kill(pid, _KILL)
            _has_ended(pid, 0)


def _has_ended(pid: int, options: int) -> bool:
    try:
        return os.waitpid(pid, options)[0] != 0
    except ChildProcessError:  # it was waited for elsewhere, or this is a user's own fork
        return True
