"""Measures the two tables of docs/xland.md: the speed beside the original library, and RL².

RL² trains in stages. Their runs are kept in `runs/`, and are resumed or reused if they are there.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

import torchgrid
from benchmarks.harness import IMAGES, RUNS, by_batch, one_core, our_run, peer_runs, table
from torchgrid.cli.bench import rate
from torchgrid.cli.measuring import Case
from torchgrid.games.xland import conditions
from torchgrid.trainers import load_policy
from torchgrid.trainers.run_files import read_metrics

ONE_ROOM = "XLand-MiniGrid-R1-9x9-v0"
TRIALS = 5
FLAGS = (
    f"--env.trials {TRIALS} --train.previous --train.threads 1 "
    "--train.memory gru --train.hidden 64,64,64 --train.layer-norm "
    "--ppo.rollout-steps 64 --ppo.minibatches 8 --ppo.anneal-steps none "
    "--ppo.explore none --ppo.gae-lambda 0.9 --ppo.optimizer muon"
)
"""The settings that all stages share."""


class Stage(NamedTuple):
    """One run of the curriculum, which starts from the weights of the run before it."""

    distractors: int
    steps: int
    num_envs: int
    learning_rate: float
    barrier: float

    @property
    def run(self) -> Path:
        """The run's folder."""
        return RUNS / f"xland-{self.distractors}"


# The last stage is the benchmark itself, which has three distractor objects.
STAGES = (
    Stage(distractors=0, steps=4_000_000, num_envs=256, learning_rate=4e-3, barrier=0.002),
    Stage(distractors=1, steps=16_000_000, num_envs=256, learning_rate=3e-3, barrier=0.01),
    Stage(distractors=2, steps=40_000_000, num_envs=512, learning_rate=2e-3, barrier=0.005),
    Stage(distractors=3, steps=80_000_000, num_envs=512, learning_rate=1.5e-3, barrier=0.004),
)


@one_core()
def xland_speed() -> str:
    """Return the table of steps per second in both libraries, each at its best batch size."""
    rows = []
    for name in ("trivial", "high"):
        start = time.process_time()
        arrays = torchgrid.xland_rulesets(10**6, benchmark=name)
        seconds = time.process_time() - start
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rulesets.npz")
            np.savez(path, **arrays)  # type: ignore[arg-type]
            with peer_runs("peer.py", ("xland_rulesets", str(path)), (64, 512, 2048)) as peer:
                ours = {
                    source: {n: our_run(Case(ONE_ROOM, n), benchmark=source) for n in (1024, 4096)}
                    for source in (str(path), name)
                }
                rates = by_batch({"peer": peer, **ours}, rounds=5)
        their_best, *our_best = (max(by_size.values()) for by_size in rates.values())
        our_columns = [f"{rate(speed)}, {speed / their_best:.0f}×" for speed in our_best]
        rows.append((name, rate(their_best), *our_columns, f"{seconds:.1f} s"))
    header = "XLand-MiniGrid", "torchgrid, the same rulesets", "torchgrid, generating them"
    return table(("benchmark", *header, "generating a million rulesets"), rows)


def xland_rl2() -> str:
    """Train RL², and return the table of its scores in each trial. Also save the page's video."""
    init = None
    for stage in STAGES:
        _train_unless_finished(stage, init)
        init = stage.run
    evaluator = torchgrid.Evaluator(ONE_ROOM, 4096, trials=TRIALS, split="test")
    random_report = evaluator.score()
    report = evaluator.score(load_policy(STAGES[-1].run))

    rows = []
    for trial in range(1, TRIALS + 1):
        scores = (
            report.mean(f"trial_{trial}_return"),
            report.percentile(f"trial_{trial}_return"),
            report.mean(f"trial_{trial}_success"),
            random_report.mean(f"trial_{trial}_success"),
        )
        rows.append((trial, *(f"{score:.3f}" for score in scores)))
    header = "trial", "mean return", "20th percentile", "success", "random play's success"

    # The video shows a short episode whose last trial goes better than its first.
    episodes = report.per_episode
    is_short = (episodes["length"] > 60) & (episodes["length"] < 130)
    is_suitable = is_short & (episodes["trial_gain"] > 0.1)
    episode = evaluator.episode(int(is_suitable.byte().argmax()))
    torchgrid.film(episode, IMAGES / "xland.gif", frame_size=324)

    last_rows = [read_metrics(stage.run)[-1] for stage in STAGES]
    steps = sum(row["step"] for row in last_rows)
    cpu_seconds = sum(row["cpu_seconds"] for row in last_rows)
    low, high = report.interval("trial_gain")
    return (
        f"{table(header, rows)}\n\n{_table_by_goal(evaluator, episodes)}\n\n"
        f"The {steps / 1e6:.0f} M steps of all stages took {cpu_seconds / 60:.1f} CPU-minutes. "
        f"The last trial's return exceeds the first's by {report.mean('trial_gain'):.3f}, "
        f"with a 95% interval of {low:.3f} to {high:.3f}."
    )


def _table_by_goal(evaluator: torchgrid.Evaluator, episodes: TensorDict) -> str:
    """Return the first and the last trial's success rate for each kind of goal.

    The evaluator must have played its episodes in one batch, whose state then holds their goals.
    """
    goal_kind = evaluator.env.sim.state["goal_kind"].long()
    condition = torch.tensor(conditions.CONDITION_OF_GOAL)[goal_kind]
    has_two_tiles = conditions.takes_two(condition)
    has_side = condition >= conditions.PAIRED_TOWARD
    groups = {
        "hold a tile, or go next to it": ~has_two_tiles & ~has_side,
        "have a tile on a given side": ~has_two_tiles & has_side,
        "put two tiles side by side": has_two_tiles & ~has_side,
        "put a tile on a given side of another": has_two_tiles & has_side,
    }
    rows = []
    for goal, is_in_group in groups.items():
        rates = (
            episodes[f"trial_{trial}_success"][is_in_group].float().mean() for trial in (1, TRIALS)
        )
        rows.append((goal, int(is_in_group.sum()), *(f"{success:.3f}" for success in rates)))
    return table(("goal", "episodes", "success in trial 1", f"success in trial {TRIALS}"), rows)


def _train_unless_finished(stage: Stage, init: Path | None) -> None:
    metrics = read_metrics(stage.run) if stage.run.exists() else []
    if metrics and metrics[-1].get("finished"):
        return
    command = [sys.executable, "-m", "torchgrid", "train", ONE_ROOM, "--out", str(stage.run)]
    command += FLAGS.split()
    command += ["--env.num-distractor-objects", str(stage.distractors)]
    command += ["--env.num-envs", str(stage.num_envs), "--train.total-steps", str(stage.steps)]
    command += ["--ppo.learning-rate", str(stage.learning_rate)]
    command += ["--ppo.barrier", str(stage.barrier)]
    # `xland_rl2` scores the policy itself, so the run needs no evaluations.
    command += ["--eval.episodes", "0", "--eval.curve-episodes", "0"]
    if init is not None:
        command += ["--init", str(init)]
    if stage.run.exists():
        command.append("--resume")
    subprocess.run(command, check=True)
