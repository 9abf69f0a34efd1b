"""Write `files/` and `examples/`. It must import the release, not today's code:

git worktree add ../release 03dd429
PYTHONPATH=../release python -P tests/release/write.py
"""

import json
import re
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torchgrid.trainers.log import Log

import torchgrid
from torchgrid.trainers import load_policy, train

sys.path.append(str(Path(__file__).parent))
import cases
import own_games

FILES = cases.FILES


def snapshots():
    expected = {}
    for name, (env_id, text) in cases.SNAPSHOTS.items():
        env = cases.environment(env_id, text)
        cases.played(env, 5)
        torch.save(env.get_state().to_dict(), FILES / f"snapshot-{name}.pt")
        expected[name] = cases.continuation(env, text)
    return expected


def episodes():
    expected = {}
    for name, actions in {"obstacles": [0, 1] * 4, "padded": [3, 3, 1, 1]}.items():
        env_id, text = cases.SNAPSHOTS[name]
        levels = text and torchgrid.parse_levels(text)
        scorer = torchgrid.Evaluator(env_id, 1, levels=levels, compile=False)
        scorer.run()
        episode = replace(scorer.episode(0), actions=actions)
        episode.save(FILES / f"episode-{name}.json")
        scorer.env.reset(level_ids=scorer.level_ids)
        for action in actions:
            scorer.env.sim.advance([action])
        state = scorer.env.get_state()[0]
        expected[name] = {k: state[k].tolist() for k in ("board", "episode_reward", "step_count")}
    return expected


def banks():
    drawn = "######\n#>RQG#\n######\nR = red key\nQ = blue box holding green ball"
    both = {
        "generated": torchgrid.generate_levels(cases.DOOR_KEY, 3),
        "drawn": torchgrid.parse_levels(drawn + "\n\n####\n#vG#\n####\ncarrying = red key"),
    }
    for name, levels in both.items():
        levels.save(FILES / f"bank-{name}.pt")
    return {name: cases.bank_texts(levels) for name, levels in both.items()}


def runs():
    """Each is stopped after its second update."""
    write, expected = Log.write, {}

    def stopping(log, row, videos):
        write(log, row, videos)
        if row["step"] == 64:
            signal.raise_signal(signal.SIGINT)

    for name, settings in cases.RUNS.items():
        with tempfile.TemporaryDirectory() as run, mock.patch.object(Log, "write", stopping):
            try:
                train(cases.DOOR_KEY, run, settings=settings)
            except KeyboardInterrupt:
                skipped = shutil.ignore_patterns("*.png")
                shutil.copytree(run, FILES / f"run-{name}", ignore=skipped, dirs_exist_ok=True)
        expected[name] = cases.outputs(load_policy(FILES / f"run-{name}"))
    return expected


def examples():
    root = Path(torchgrid.__file__).parents[1]
    for page in [root / "README.md", *(root / "docs").glob("*.md")]:
        if code := re.findall(r"```(?:python|sh|ini)\n.*?```", page.read_text(), re.DOTALL):
            (FILES.with_name("examples") / page.name).write_text("\n\n".join(code) + "\n")


examples()
games = {env_id: env_id for env_id in torchgrid.list_envs()} | own_games.GAMES
pinned = {part.__name__: part() for part in (snapshots, episodes, banks, runs)}
pinned["trajectories"] = {name: cases.trajectory(game) for name, game in games.items()}
pinned["texts"] = {k: cases.environment(g).state_text() for k, g in own_games.GAMES.items()}
entries = (
    f'"{part}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in values.items()) + "\n}"
    for part, values in pinned.items()
)
(FILES / "expected.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
