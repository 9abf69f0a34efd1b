"""A pool of worker processes, one for each core, that run jobs in parallel.

Unlike those of `multiprocessing`, a worker never imports the user's script, one that crashes fails
only its own job, and all save and end when their parent does, however it ends.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from torchgrid.errors import InputError, check_int, plain_warnings
from torchgrid.games import registry

Job = Callable[[], object]


def run_all(jobs: Sequence[Job], processes: int | None) -> list[str | None]:
    """Run the jobs, and return why each failed, or None. With one process, they run in this one."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    processes = cores if processes is None else check_int("jobs", processes, 1, 4096)
    if min(processes, len(jobs)) <= 1:
        return [*map(_attempt, jobs)]
    workers = [_Worker() for _ in range(min(processes, len(jobs)))]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> str | None:
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            return [*pool.map(run, jobs)]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.stop()


def _attempt(job: Job) -> str | None:
    try:
        job()
    except Exception as error:
        return cause_of(error)
    return None


def cause_of(error: Exception) -> str:
    plain = isinstance(error, InputError | OSError) and str(error)
    return plain or f"{type(error).__name__}: {error}"


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job) -> str | None:
        if self._process is None or self._process.poll() is not None:
            self._pipe, theirs = Pipe()
            with theirs:
                code = f"from {__name__} import serve; serve({theirs.fileno()})"
                paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                self._process = subprocess.Popen(
                    [sys.executable, "-c", code],
                    env=os.environ | paths,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C reaches it once, through `stop`
                )
        try:
            self._pipe.send_bytes(cloudpickle.dumps((registry.own_games(), job)))
            return self._pipe.recv()
        except (EOFError, OSError):
            return f"its process ended with code {self._process.wait()}"

    def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.wait()


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                jobs.put(pipe.recv_bytes())
        except (EOFError, OSError):
            os.kill(os.getpid(), signal.SIGTERM)

    def run(message: bytes) -> Any:
        games, job = pickle.loads(message)
        for env_id, game in games.items():
            registry.register(env_id, game)
        return job()

    threading.Thread(target=listen, daemon=True).start()
    try:
        while message := jobs.get():
            with plain_warnings():
                pipe.send(_attempt(lambda: run(message)))
    except (KeyboardInterrupt, OSError):  # the run has saved, or the parent is gone
        return
