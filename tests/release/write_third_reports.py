"""Write `third/reports/`, of the release 1b93327. It must import that release, not today's code:

git worktree add ../release 1b93327
PYTHONPATH=../release python -P tests/release/write_third_reports.py
"""

import os
import shutil
from pathlib import Path

from torchgrid.trainers import sweep, train_seeds

FOLDER = Path(__file__).parent / "third" / "reports"
ROOM = "MiniGrid-Empty-5x5-v0"
XLAND = "XLand-MiniGrid-R1-9x9-v0"
SETTINGS = {
    "env.compile": False,
    "env.num_envs": 4,
    "env.max_steps": 5,
    "env.view_size": 3,
    "ppo.rollout_steps": 4,
    "ppo.minibatches": 1,
    "ppo.explore": "none",
    "train.hidden": 2,
    "train.recurrent": False,
    "train.grounding": False,
    "train.total_steps": 16,
    "eval.episodes": 2,
    "eval.videos": 0,
    "eval.curve_episodes": 2,
    "log.progress": False,
}


class Bonus:
    """The release did not record its weight, as that is inside a dict."""

    def __init__(self, weight):
        self.config = {"weight": weight}

    def __call__(self, rollout):
        return rollout.reward + self.config["weight"]


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    os.chdir(FOLDER)
    train_seeds(ROOM, "0-1", "arms/off", jobs=1, settings=SETTINGS, reward=Bonus(0))
    train_seeds(ROOM, "2-3", "arms/on", jobs=1, settings=SETTINGS, reward=Bonus(5))
    train_seeds(XLAND, "0", "xland", jobs=1, settings=SETTINGS)
    Path("sweep.ini").write_text("[sweep]\nppo.epochs = 1, 2, 3\n")
    sweep(XLAND, "sweep.ini", 1, "sweep", confirm=0, jobs=1, settings=SETTINGS)
    for path in [*Path().rglob("*.png"), *Path().rglob(".lock")]:
        path.unlink()


if __name__ == "__main__":
    main()
