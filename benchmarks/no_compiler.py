"""One Gymnasium environment on a machine that has no C++ compiler."""

import itertools
import os
import warnings
from unittest import mock

import gymnasium
import numpy as np

from benchmarks.harness import Run, in_turns, one_core, peer_runs, table
from benchmarks.peer import steps_per_cpu_second
from torchgrid.cli.bench import rate


def _stepping(env_id: str, compile: bool | None) -> Run:
    with mock.patch.dict(os.environ, CXX="none"), warnings.catch_warnings(action="ignore"):
        env = gymnasium.make(f"torchgrid:torchgrid/{env_id}", compile=compile).unwrapped
    env.reset(seed=0)
    actions = itertools.cycle(np.random.default_rng(0).integers(7, size=4096).tolist())

    def work() -> int:
        for action in itertools.islice(actions, 64):
            if any(env.step(action)[2:4]):
                env.reset()
        return 64

    work(), work()
    return lambda: steps_per_cpu_second(work)


@one_core()
def no_compiler() -> str:
    rows = []
    for env_id in ("MiniGrid-DoorKey-8x8-v0", "BabyAI-GoToLocal-v0", "BabyAI-BossLevel-v0"):
        with peer_runs("peer.py", ("minigrid", env_id), (1,)) as peer:
            runs = {"peer": peer[1], "eager": _stepping(env_id, False)}
            theirs, eager, ours = in_turns(runs | {"ours": _stepping(env_id, None)}, 11).values()
        rows.append((env_id, rate(theirs), rate(eager), rate(ours), f"{ours / theirs:.2f}"))
    return table(("task", "MiniGrid", "`compile=False`", "no compiler", "of MiniGrid's"), rows)
