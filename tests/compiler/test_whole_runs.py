"""Real runs of `torchgrid train`, whatever the cache holds and whichever process is killed."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOM

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
SMALL = [ROOM, "--env.num-envs=16", "--env.max-steps=9", "--train.total-steps=20000"]
SMALL += ["--train.recurrent=no", "--eval.episodes=4", "--eval.curve-episodes=4"]


def start(*words):
    command = [sys.executable, "-m", "torchgrid", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    return printed


def processes_using(cache):
    """The names by id of the other processes that have this cache in their environment."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(cache.parent) in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "comm").read_text().strip()
    return found


def once_it_compiles(run, cache):
    while "cc1plus" not in (found := processes_using(cache)).values():
        assert run.poll() is None
        time.sleep(0.01)
    return found


def test_a_seed_gives_the_same_weights_whatever_the_cache_held(cache_with_header, tmp_path):
    cold = start("train", *SMALL, "--out", tmp_path / "cold")
    for pid in once_it_compiles(cold, cache_with_header).keys() - {cold.pid}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    printed = output_of(cold)
    assert printed.count("for the cache") == 1 and "eager" not in printed
    assert (tmp_path / "cold" / "curve.png").exists()  # though its helper was killed too

    for path in cache_with_header.glob("*.pt"):
        path.unlink()
    output_of(start("cache", "fill", *SMALL))
    printed = output_of(start("train", *SMALL, "--out", tmp_path / "warm"))
    assert "compiling" not in printed and "steps, of at most 20.0k" in printed
    assert (tmp_path / "warm" / "curve.png").read_bytes() == (
        tmp_path / "cold/curve.png"
    ).read_bytes()
    weights = (
        torch.load(tmp_path / name / "checkpoint.pt")["network"] for name in ("cold", "warm")
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_no_process_outlives_a_run_that_is_killed(empty_cache, tmp_path):
    run = start("train", *SMALL, "--out", tmp_path / "run")
    while len(
        [*filter(lambda x: "python" in x, once_it_compiles(run, empty_cache).values())]
    ) < min(3, len(os.sched_getaffinity(0)) + 1):
        time.sleep(0.01)  # until there is a worker, besides the run and its picture's helper
    run.kill()
    run.communicate()
    deadline = time.monotonic() + 5
    while left := processes_using(empty_cache):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)
    assert not [*empty_cache.glob("*.?ch")]  # the compiler did not go on to its end
