"""From a question to a result: the commands as a user runs them, with a warm cache."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import torchgrid
from benchmarks.harness import DOOR_KEY, IMAGES, Run, in_turns, one_core, table
from benchmarks.waiting import QUESTION
from torchgrid.cli.bench import rate
from torchgrid.trainers.run_files import read_metrics

_GO_TO = "BabyAI-GoToLocal-v0"
_MIXED = ["MiniGrid-Unlock-v0", DOOR_KEY]


def _command(folder: str, line: str) -> tuple[float, float]:
    """Its seconds by the clock, and its peak memory in MB."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "torchgrid", *line.split()], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"`torchgrid {line}` failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def experiments() -> str:
    with tempfile.TemporaryDirectory() as folder:
        _command(folder, f"demos {_GO_TO} --episodes 100000 --out warm-demos")
        for line in QUESTION:
            _command(folder, line)
        shutil.copy(Path(folder, "report", "curves.png"), IMAGES / "curves.png")

        for index in range(200):
            source, run = Path(folder, f"q/bonus/seed-{index % 5}"), Path(folder, f"many/{index}")
            shutil.copytree(source, run, ignore=shutil.ignore_patterns("videos", "*.pt", "*.png"))
            text = (
                (run / "config.ini").read_text().replace(f"seed = {index % 5}", f"seed = {index}")
            )
            (run / "config.ini").write_text(text.replace("clip = 0.2", f"clip = 0.2{index // 20}"))
        many = _command(folder, "report many --out report")[0]

        seconds, memory = _command(folder, f"demos {_GO_TO} --episodes 100000 --out demos")
        _command(
            folder, f"train {_GO_TO} --algo bc --bc.data demos --out clone --eval.episodes 1024"
        )
        clone = read_metrics(Path(folder, "clone"))[-1]
    rows = [
        ("a report on 200 such runs, in ten groups", f"{many:.1f} s"),
        ("100,000 demonstrations of GoToLocal", f"{seconds:.0f} s, {memory:.0f} MB at most"),
        (
            "cloning them: success on 1,024 evaluation levels",
            f"{clone['eval/success_rate']:.3f}, after {clone['cpu_seconds']:.0f} CPU-seconds",
        ),
    ]
    return table(("job", "result"), rows)


def _stepping(env_id: str | list[str], rows: int) -> Run:
    sim = torchgrid.make(env_id, rows, seed=0, compile=True).sim
    sim.reset()
    actions = itertools.cycle(torch.randint(7, (64, rows)))
    return lambda: rows * _calls_a_second(lambda: sim.step(next(actions)))


def _calls_a_second(call: Callable[[], object]) -> float:
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < 0.4:
        call()
        calls += 1
    return calls / spent


@one_core()
def mixtures() -> str:
    rows = []
    for batch in (256, 4096, 16384):
        runs = {task: _stepping(task, batch) for task in _MIXED} | {"": _stepping(_MIXED, batch)}
        *own, mixed = in_turns(runs).values()
        rows.append((f"{batch:,}", rate(mixed), f"{mixed / statistics.harmonic_mean(own):.0%}"))
    return table(("environments", "steps a second", "of the tasks' own speed at that batch"), rows)
