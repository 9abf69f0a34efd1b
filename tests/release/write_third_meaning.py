"""Write `third/meaning/`, of the release 1b93327. It must import that release, not today's code:

git worktree add ../release 1b93327
PYTHONPATH=../release python -P tests/release/write_third_meaning.py
"""

import os
import shutil
from pathlib import Path

import torchgrid
from torchgrid.trainers import Network, train

FOLDER = Path(__file__).absolute().parent / "third" / "meaning"
TASK = "MiniGrid-Empty-Random-5x5-v0"
REORDERED = "forward,turn left,turn right"
SETTINGS = {
    "env.actions": REORDERED,
    "env.compile": False,
    "env.num_envs": 8,
    "env.max_steps": 5,
    "env.view_size": 3,
    "train.total_steps": 32,
    "ppo.rollout_steps": 4,
    "ppo.minibatches": 2,
    "eval.episodes": 0,
    "eval.curve_episodes": 0,
}


def small_network(sim):
    return Network(sim, hidden=(4,))


def write():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    os.chdir(FOLDER)
    train(TASK, "built-in", settings=SETTINGS | {"train.hidden": 4})
    train(TASK, "own-network", settings=SETTINGS, network=small_network)
    for picture in FOLDER.rglob("*.png"):
        picture.unlink()
    torchgrid.write_demos(TASK, 2, "demos", compass=True, view_size=3, compile=False)
    torchgrid.generate_levels(TASK, 4, compass=True).save("bank.pt")
    env = torchgrid.make(TASK, 2, seed=0, compile=False, actions=REORDERED)
    torchgrid.solve(env).episode().save("episode.json")
    torchgrid.save_snapshot(env.get_state(), "snapshot.pt")


if __name__ == "__main__":
    write()
