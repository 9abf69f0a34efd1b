"""The time of a whole run, and the speed of the `Evaluator`, each against an earlier release.

The release is unpacked from this repository's history. Each version runs in processes of its own,
and the two take turns, so that a slow spell of the machine falls on both.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT, one_core, table
from torchgrid.trainers.run_files import read_metrics

RELEASE = "1b93327"
RUN_TASK = "MiniGrid-KeyCorridorS4R3-v0"

_SCORE_POLICY = """
import sys, time, torch, torchgrid, torchgrid.trainers
torch.set_num_threads(1)
run, task = sys.argv[1:]
policy = torchgrid.trainers.load_policy(run)
evaluator = torchgrid.Evaluator(task, 256)
evaluator.env.sim.warm_up()
evaluator.score(policy)
rates = []
for _ in range(3):
    start = time.process_time()
    steps = evaluator.score(policy).per_episode["length"].sum().item()
    rates.append(steps / (time.process_time() - start))
print(sorted(rates)[1])
"""


class _TimedRun(NamedTuple):
    seconds: float
    mean_return: float
    stderr: str


def run_time(total_steps: float = 4e6, rounds: int = 5) -> str:
    """Return the table of a run's time in both versions, and a sentence on where it goes now."""
    with _scratch_with_release() as (scratch, release):
        versions = {RELEASE: release, "this version": ROOT}
        for checkout in versions.values():  # This warms both caches, and Python's own.
            _python(checkout, "-m", "torchgrid", "cache", "fill", RUN_TASK)
            _train(checkout, scratch, RUN_TASK, total_steps=1)
        runs: dict[str, list[_TimedRun]] = {name: [] for name in versions}
        for _ in range(rounds):
            for name, checkout in versions.items():
                runs[name].append(_train(checkout, scratch, RUN_TASK, total_steps))

    medians = {name: sorted(timed_runs)[rounds // 2] for name, timed_runs in runs.items()}
    rows = []
    for name, run in medians.items():
        speed_up = medians[RELEASE].seconds / run.seconds
        rows.append((name, f"{run.seconds:.1f} s", f"{speed_up:.2f}", f"{run.mean_return:.3f}"))
    header = ("version", "by the clock", "times as fast", "final mean return")
    return f"{table(header, rows)}\n\n{_describe_shares(medians['this version'])}"


def evaluator_speed() -> str:
    """Return the table of the steps per CPU-second of `Evaluator.score`, at 256 episodes."""
    rows = []
    with _scratch_with_release() as (scratch, release), one_core():
        # The release trains the policy, since only its checkpoints open in both versions.
        run = scratch / "run"
        train = f"train MiniGrid-DoorKey-8x8-v0 --train.total-steps 2e5 --out {run}"
        _python(release, "-m", "torchgrid", *train.split(), "--eval.episodes", "0")
        for task in ("MiniGrid-DoorKey-8x8-v0", "MiniGrid-DoorKey-16x16-v0"):
            before, now = (
                float(_python(checkout, "-c", _SCORE_POLICY, str(run), task).stdout)
                for checkout in (release, ROOT)
            )
            rows.append(
                (task, f"{before / 1e3:.0f} k", f"{now / 1e3:.0f} k", f"{now / before:.1f}")
            )
    header = ("a policy from DoorKey-8x8 plays", RELEASE, "this version", "times as fast")
    return f"Steps per CPU-second, with 256 episodes on one core:\n\n{table(header, rows)}"


@contextlib.contextmanager
def _scratch_with_release() -> Iterator[tuple[Path, Path]]:
    """Yield a temporary folder, and a checkout of the release inside it."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch, "release")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(release, filter="data")
        yield Path(scratch), release


def _python(checkout: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run Python with the torchgrid of a checkout."""
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=checkout, env=variables, capture_output=True, text=True, check=True
    )


def _train(checkout: Path, scratch: Path, task: str, total_steps: float) -> _TimedRun:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    flags = ["--train.total-steps", str(total_steps), "--out", str(folder)]
    start = time.perf_counter()
    process = _python(checkout, "-m", "torchgrid", "train", task, *flags)
    seconds = time.perf_counter() - start
    return _TimedRun(seconds, read_metrics(folder)[-1]["eval/mean_return"], process.stderr)


def _describe_shares(run: _TimedRun) -> str:
    """Put the times that a run has printed into a sentence, with the share of its evaluations."""
    activities = re.findall(r"by the clock:\s+(.*)", run.stderr)[-1]
    seconds = {name: float(value) for name, value in map(str.split, activities.split(", "))}
    share = (seconds["evaluation"] + seconds["videos"]) / run.seconds
    return f"Seconds now: {activities}. Evaluation and videos are {share:.0%} of the run."
