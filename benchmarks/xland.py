"""XLand: stepping beside the original, drawing rulesets, and RL². The run is kept in `runs/`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import torchgrid
from benchmarks.harness import IMAGES, RUNS, by_batch, one_core, our_run, peer_runs, table
from torchgrid.cli.bench import rate
from torchgrid.cli.measuring import Case
from torchgrid.trainers import load_policy
from torchgrid.trainers.run_files import read_metrics

ONE_ROOM, TRIALS = "XLand-MiniGrid-R1-9x9-v0", 5
FLAGS = (
    f"--env.trials {TRIALS} --env.split train --train.previous "
    "--train.memory gru --train.hidden 64,64,64 --train.layer-norm --train.total-steps 1.05e8 "
    "--ppo.rollout-steps 64 --ppo.minibatches 8 --ppo.learning-rate 2e-3 --ppo.anneal-steps none "
    "--ppo.barrier 0.002 --ppo.explore none --ppo.gae-lambda 0.9"
)
RUN = RUNS / "xland"


@one_core()
def xland_speed() -> str:
    rows = []
    for name in ("trivial", "high"):
        start = time.process_time()
        arrays = torchgrid.xland_rulesets(10**6, benchmark=name)
        seconds = time.process_time() - start
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := Path(folder, "rulesets.npz"), **arrays)  # type: ignore[arg-type]
            with peer_runs("peer.py", ("xland_rulesets", str(path)), (64, 512, 2048)) as peer:
                ours = {
                    source: {n: our_run(Case(ONE_ROOM, n), benchmark=source) for n in (1024, 4096)}
                    for source in (str(path), name)
                }
                rates = by_batch({"peer": peer, **ours}, rounds=5)
        theirs, *own = (max(each.values()) for each in rates.values())
        shown = (f"{rate(each)}, {each / theirs:.0f}×" for each in own)
        rows.append((name, rate(theirs), *shown, f"{seconds:.1f} s"))
    header = "XLand-MiniGrid", "`sim.step`, the same rulesets", "`sim.step`, drawing them"
    return table(("benchmark", *header, "a million rulesets"), rows)


def xland_rl2() -> str:
    """It also films an episode in which the first trial fails and the others succeed."""
    if not (RUN.exists() and (read_metrics(RUN) or [{}])[-1].get("finished")):
        flags = [*FLAGS.split(), "--eval.interval", "1e12", "--out", str(RUN)]
        command = [sys.executable, "-m", "torchgrid", "train", ONE_ROOM, *flags]
        subprocess.run([*command, *["--resume"] * RUN.exists()], check=True)
    last, evaluator = read_metrics(RUN)[-1], torchgrid.Evaluator(ONE_ROOM, 4096, **_HELD_OUT)
    chance, report = evaluator.score(), evaluator.score(load_policy(RUN))
    rows = [
        (n, *(f"{x:.3f}" for x in _scores(report, n)), f"{chance.mean(f'trial_{n}_success'):.3f}")
        for n in range(1, TRIALS + 1)
    ]
    header = "trial", "mean return", "20th percentile", "success", "random play's success"
    scores = report.per_episode
    shown = (scores["length"] > 60) & (scores["length"] < 130) & (scores["trial_gain"] > 0.1)
    episode = evaluator.episode(int(shown.byte().argmax()))
    torchgrid.film(episode, IMAGES / "xland.gif", frame_size=324)
    gain = "{:.3f}, with a 95% interval of {:.3f} to {:.3f}".format(
        report.mean("trial_gain"), *report.interval("trial_gain")
    )
    took = f"{last['step'] / 1e6:.0f} M steps took {last['cpu_seconds'] / 60:.1f} CPU-minutes"
    return f"{table(header, rows)}\n\n{took}. The last trial's return less the first's is {gain}."


_HELD_OUT: dict = {"trials": TRIALS, "split": "test"}


def _scores(report: torchgrid.Report, trial: int) -> tuple[float, float, float]:
    name = f"trial_{trial}_return"
    return report.mean(name), report.percentile(name), report.mean(f"trial_{trial}_success")
