"""docs/play_minigrid.py plays the real MiniGrid, in a process without torch or torchgrid."""

import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import gymnasium
import pytest

import torchgrid
from tests.trainers.exporting.helpers import read_description, train_briefly
from torchgrid.trainers import export, load_policy, train

SCRIPT = Path(__file__).parents[3] / "docs" / "play_minigrid.py"
FETCH = "MiniGrid-Fetch-5x5-N2-v0"

RUN_SCRIPT_AND_CHECK_IMPORTS = """
import runpy, sys

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
assert "minigrid" in sys.modules and "onnxruntime" in sys.modules
assert "torch" not in sys.modules and "torchgrid" not in sys.modules
"""


def test_a_recurrent_policy_follows_missions_as_well_as_in_torchgrid(tmp_path):
    settings = {
        "train.recurrent": True,
        "train.grounding": True,
        "train.algo": "bc",
        "bc.dagger": True,
        "train.total_steps": 60_000,
        "env.compile": False,
        "eval.episodes": 0,
        "eval.curve_episodes": 0,
        "log.progress": False,
    }
    run = train(FETCH, tmp_path / "run", seed=100, settings=settings)
    path = export(run, tmp_path / "policy.onnx")
    assert {"mission", "memory"} <= read_description(path)["inputs"].keys()

    command = [sys.executable, "-c", RUN_SCRIPT_AND_CHECK_IMPORTS, SCRIPT, path, "--episodes=300"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    percent, mean_return = map(float, re.search(r"(\S+)% and mean return (\S+)", printed).groups())
    report = torchgrid.Evaluator(FETCH, 1024, compile=False).score(load_policy(run))
    # A policy that can't read the mission picks the right one of two objects by chance.
    assert percent > 75
    assert percent / 100 == pytest.approx(report.mean("success"), abs=0.07)
    assert mean_return == pytest.approx(report.mean("return"), abs=0.07)


def test_the_vocabulary_encodes_real_sentences_as_torchgrid_does(tmp_path):
    env_id = "BabyAI-GoToSeqS5R2-v0"
    path = export(train_briefly(tmp_path, env_id), tmp_path / "policy.pt2")
    encode_mission = runpy.run_path(str(SCRIPT))["ExportedPolicy"].encode_mission
    policy = types.SimpleNamespace(description=read_description(path))

    envs = [gymnasium.make(env_id) for _ in range(12)]
    texts = [env.reset(seed=seed)[0]["mission"] for seed, env in enumerate(envs)]
    assert any(", then" in text for text in texts)
    missions = torchgrid.from_minigrid(envs, compile=False).reset()["mission"]
    assert [encode_mission(policy, text) for text in texts] == missions.tolist()
