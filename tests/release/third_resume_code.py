"""The user's code of the runs in `third/resume/`, which 1b93327 stopped after two updates.

To write them again, run this file with that commit's package and give it the folder.
"""

import collections
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torchrl.envs import CatFrames

from torchgrid.trainers import Algorithm, train
from torchgrid.trainers.run import checkpoint

SETTINGS = {"env.compile": False, "env.num_envs": 4, "env.max_steps": 6, "train.hidden": 4}
SETTINGS |= {"train.total_steps": 64, "eval.episodes": 0, "eval.curve_episodes": 0}
SETTINGS |= {"log.progress": False, "env.view_size": 3}
PPO = {"ppo.rollout_steps": 4, "ppo.minibatches": 1, "ppo.explore": "none"}


class Hoarding(Algorithm):
    def __init__(self, sim, network, seed):
        super().__init__(sim, network, seed)
        self.recent, self.array = collections.deque(maxlen=3), np.zeros(2)
        self.python = random.Random(seed)
        self.optimizer = torch.optim.Adam(network.parameters(), 0.1)

    def update(self, progress):
        seen = self.sim.step(torch.randint(3, (4,), generator=self.random))
        self.recent.append(self.python.random() + torch.rand(()).item())
        self.array += 1
        target = sum(self.recent) + self.array[0]
        self.optimizer.zero_grad()
        (self.network(seen)[1] - target).square().mean().backward()
        self.optimizer.step()
        return 16, {}


def frames():
    return CatFrames(N=2, dim=-1, in_keys=["observation"])


RUNS = {"algorithm": ({}, {"algo": Hoarding}), "transform": (PPO, {"transform": frames})}


def last_layer(run):
    return checkpoint.load(run)["network"]["head.weight"].flatten().tolist()


def write(folder):
    expected = {}
    for name, (settings, code) in RUNS.items():
        stop = [lambda row, policy: row["step"] == 32]
        options = {"settings": SETTINGS | settings, "callbacks": stop}
        run = train("MiniGrid-Empty-5x5-v0", folder / name, **options, **code)
        (run / "curve.png").unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(run, Path(scratch, name))
            expected[name] = last_layer(train(out=copy, resume=True, **code))
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
