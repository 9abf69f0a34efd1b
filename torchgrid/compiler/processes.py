"""The processes that build. None outlives the one that started it, even after `kill -9`."""

import contextlib
import contextvars
import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

CAN_FORK = sys.platform == "linux"  # on macOS, the system's libraries do not survive a fork
_MOST_CORES = 8  # a worker and its compiler take about 1 GB
_WATCH_S = 0.05
# The command shares a process group with a shell, which kills both once its input is closed.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -9 -$$) >/dev/null 2>&1 & exec "$@" </dev/null'
_lifelines: dict[int, bool] = {}
"""The pipe to each command's shell, and whether the command is still wanted."""
_lifelines_lock = threading.Lock()


class Failed(RuntimeError):
    """A command ended with an error."""


class Stopped(RuntimeError):
    """`stop_commands` ended a command."""


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if CAN_FORK else os.cpu_count() or 1
    return min(usable, _MOST_CORES)


def run(command: Sequence[str], folder: Path) -> None:
    """Run a command in a folder, which takes its temporary files too."""
    watched = [] if sys.platform == "win32" else ["/bin/sh", "-c", _WATCHED, "sh"]
    read, write = os.pipe()
    _lifelines[write] = True
    try:
        done = subprocess.run(
            [*watched, *command],
            stdin=read,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder)},
            start_new_session=True,
        )
    finally:
        with _lifelines_lock:
            stopped = not _lifelines.pop(write)
        os.close(read)
        os.close(write)
    if stopped:
        raise Stopped(f"{command[0]} was stopped")
    if done.returncode:
        lines = [line for line in (done.stderr + done.stdout).splitlines() if "error" in line]
        raise Failed(lines[0] if lines else f"{command[0]} ended with status {done.returncode}")


def stop_commands() -> None:
    with _lifelines_lock:
        for lifeline in [*_lifelines]:
            _lifelines[lifeline] = False
            os.write(lifeline, b"\n")


def in_thread(function: Callable[[], object]) -> threading.Thread:
    """Start a thread that never holds up the exit. It has the caller's settings of Inductor."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=[function], daemon=True)
    thread.start()
    return thread


class Workers:
    """Copies of this process, which each call `work`. They are killed with this object.

    A copy has torch imported and holds the user's own code, so nothing has to be sent to it.
    """

    def __init__(self, work: Callable[[], object], count: int) -> None:
        self.pids: list[int] = []
        self.stop = weakref.finalize(self, _kill, self.pids, parent := os.getpid())
        for _ in range(count):
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
                self.pids.append(os.fork() or _serve(work, parent))  # it warns of any threads

    def are_busy(self) -> bool:
        self.pids[:] = [pid for pid in self.pids if not _has_ended(pid, os.WNOHANG)]
        return bool(self.pids)


def _serve(work: Callable[[], object], parent: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's objects are not this process's to finalise
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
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
        if not _has_ended(pid := pids.pop(), os.WNOHANG):
            os.kill(pid, signal.SIGKILL)
            _has_ended(pid, 0)


def _has_ended(pid: int, options: int) -> bool:
    try:
        return os.waitpid(pid, options)[0] != 0
    except ChildProcessError:  # it was waited for elsewhere, or this is a user's own fork
        return True


def _forget_commands() -> None:
    global _lifelines_lock
    _lifelines_lock = threading.Lock()
    while _lifelines:
        os.close(_lifelines.popitem()[0])


if CAN_FORK:
    os.register_at_fork(after_in_child=_forget_commands)
