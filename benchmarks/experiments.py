"""The tables of docs/experiments.md: the time of some commands, and the speed of a mixture."""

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
from typing import NamedTuple

import torch

import torchgrid
from benchmarks.harness import DOOR_KEY, IMAGES, Run, in_turns, one_core, table
from benchmarks.waiting import FIVE_SEEDS, QUESTION
from torchgrid.cli.bench import rate
from torchgrid.trainers.run_files import read_metrics

_GO_TO = "BabyAI-GoToLocal-v0"
_MIXED = ["MiniGrid-Unlock-v0", DOOR_KEY]
_FOR_A_PAPER = (
    f"{FIVE_SEEDS} --out q/plain --recipe plain",
    "report q --out paper --group Tuned=q/bonus --group No-bonus=q/no-bonus --group Plain=q/plain "
    "--axis steps,seconds",
)


class _Cost(NamedTuple):
    seconds: float  # by the wall clock
    peak_megabytes: float


def _run_command(folder: str, line: str) -> _Cost:
    """Run `torchgrid` with these arguments, in a new process in the folder."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "torchgrid", *line.split()], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"`torchgrid {line}` failed")
    return _Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def experiments() -> str:
    """Time a large report, demonstrations and cloning, and copy the page's figure."""
    with tempfile.TemporaryDirectory() as folder:
        _run_command(folder, f"demos {_GO_TO} --episodes 100000 --out warm-demos")
        for line in (*QUESTION, *_FOR_A_PAPER):
            _run_command(folder, line)
        shutil.copy(Path(folder, "paper", "curves.png"), IMAGES / "curves.png")

        _copy_into_many_runs(Path(folder, "q/bonus"), Path(folder, "many"))
        report = _run_command(folder, "report many --out report")

        demos = _run_command(folder, f"demos {_GO_TO} --episodes 100000 --out demos")
        cloning = f"train {_GO_TO} --algo bc --bc.data demos --out clone --train.threads 1"
        _run_command(folder, f"{cloning} --eval.episodes 1024")
        clone = read_metrics(Path(folder, "clone"))[-1]
    rows = [
        (
            "a report on 200 runs like those of the first example, in ten groups",
            f"{report.seconds:.1f} s",
        ),
        (
            "100,000 demonstrations of GoToLocal",
            f"{demos.seconds:.0f} s, with a peak memory of {demos.peak_megabytes:.0f} MB",
        ),
        (
            "cloning them: success on 1,024 evaluation levels",
            f"{clone['eval/success_rate']:.3f}, after {clone['cpu_seconds']:.0f} CPU-seconds",
        ),
    ]
    return table(("job", "result"), rows)


def _copy_into_many_runs(five_seeds: Path, out: Path) -> None:
    """Make 200 runs out of five, each with its own seed, in ten groups that differ in `clip`."""
    for index in range(200):
        original_seed = index % 5
        run = out / str(index)
        large_files = shutil.ignore_patterns("videos", "*.pt", "*.png")
        shutil.copytree(five_seeds / f"seed-{original_seed}", run, ignore=large_files)
        config = (run / "config.ini").read_text()
        config = config.replace(f"seed = {original_seed}", f"seed = {index}")
        config = config.replace("clip = 0.2", f"clip = 0.2{index // 20}")
        (run / "config.ini").write_text(config)


def _stepping(env_id: str | list[str], num_envs: int) -> Run:
    """Return a function that measures the environment steps a second, with random actions."""
    sim = torchgrid.make(env_id, num_envs, seed=0, compile=True).sim
    sim.reset()
    actions = itertools.cycle(torch.randint(7, (64, num_envs)))
    return lambda: num_envs * _calls_a_second(lambda: sim.step(next(actions)))


def _calls_a_second(call: Callable[[], object]) -> float:
    start = time.process_time()
    calls = 0
    spent = 0.0
    while spent < 0.4:
        call()
        calls += 1
        spent = time.process_time() - start
    return calls / spent


@one_core()
def mixtures() -> str:
    """Compare a mixture's speed with that of its tasks alone, at the same batch size."""
    rows = []
    for batch in (256, 4096, 16384):
        runs = {task: _stepping(task, batch) for task in _MIXED} | {
            "mixed": _stepping(_MIXED, batch)
        }
        *alone, mixed = in_turns(runs).values()
        rows.append((f"{batch:,}", rate(mixed), f"{mixed / statistics.harmonic_mean(alone):.0%}"))
    return table(
        ("environments", "steps a second", "as a fraction of each task's speed alone"), rows
    )
