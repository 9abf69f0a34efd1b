"""Write `third/splits/`, of the release 1b93327. It must import that release, not today's code:

git worktree add ../release 1b93327
PYTHONPATH=../release python -P tests/release/write_third_splits.py
"""

import os
import shutil
from pathlib import Path

from torchgrid.trainers import sweep, train

FOLDER = Path(__file__).absolute().parent / "third" / "splits"
TASK, OTHER_TASK = "XLand-MiniGrid-R1-9x9-v0", "XLand-MiniGrid-R2-9x9-v0"
SETTINGS = {
    "env.compile": False,
    "env.num_envs": 8,
    "env.max_steps": 20,
    "env.view_size": 3,
    "train.total_steps": 32,
    "train.hidden": 4,
    "train.recurrent": False,
    "ppo.rollout_steps": 4,
    "ppo.minibatches": 2,
    "ppo.explore": "none",
    "eval.episodes": 64,
    "eval.curve_episodes": 0,
    "eval.videos": 0,
}
RUNS = {
    "all/seed-0": {},
    "other-task": {"env.split": "train", "eval.tasks": OTHER_TASK},
    "test-alone": {"eval.split": "test"},
}


def write():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    os.chdir(FOLDER)
    for name, settings in RUNS.items():
        train(TASK, name, settings=SETTINGS | settings)
    Path("ranges.ini").write_text("[sweep]\nppo.gamma = 0.9, 0.99\n")
    sweep(TASK, "ranges.ini", 1, "sweep", confirm=0, jobs=1, settings=SETTINGS)
    for unneeded in (*FOLDER.rglob("*.png"), FOLDER / "sweep" / ".lock"):
        unneeded.unlink()


if __name__ == "__main__":
    write()
