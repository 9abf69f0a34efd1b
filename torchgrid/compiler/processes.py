"""The commands that build. None outlives the one that started it, even after `kill -9`."""

import contextvars
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

_MOST_CORES = 8  # a worker and its compiler take about 1 GB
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
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), _MOST_CORES)
    return min(os.cpu_count() or 1, _MOST_CORES)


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


def _forget_commands() -> None:
    global _lifelines_lock
    _lifelines_lock = threading.Lock()
    while _lifelines:
        os.close(_lifelines.popitem()[0])


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_commands)
