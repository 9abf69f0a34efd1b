"""Write `second/`, of the release 2c56405. It must import that release, not today's code:

git worktree add ../release 2c56405
PYTHONPATH=../release python -P tests/release/write_second.py
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import torchgrid
from torchgrid.trainers import evaluate, load_policy, sweep, train, train_seeds

sys.path.append(str(Path(__file__).parent))
import cases

MADE_IN = Path(cases.MADE_IN)
shutil.rmtree(MADE_IN, ignore_errors=True)
MADE_IN.mkdir()
os.chdir(MADE_IN)

torchgrid.write_demos(cases.DOOR_KEY, 6, "demos", compile=False)
expected = {}
for name, (settings, own) in cases.SECOND_RUNS.items():
    train(None, name, settings=settings, callbacks=[lambda row, _: row["step"] >= 64], **own)
    whole = train(None, f"../{MADE_IN.name}-whole", settings=settings, **own)
    scores = evaluate(name)["eval"].per_episode
    expected[name] = {
        "lengths": scores["length"].tolist(),
        "stopped": cases.outputs(load_policy(name)),
        "finished": cases.outputs(load_policy(whole)),
    }
    shutil.rmtree(whole)
train_seeds(None, "0-1", "seeds", jobs=1, settings=cases.SECOND_RUNS["recipe"][0])
Path("sweep.ini").write_text("[sweep]\nppo.clip = 0.1 .. 0.3\n")
sweep(None, "sweep.ini", 1, "sweep", confirm=0, jobs=1, settings=cases.SECOND_RUNS["recipe"][0])

env = cases.environment(cases.OBSTACLES)
cases.played(env, 5)
torchgrid.save_snapshot(env.get_state(), "snapshot.pt")
expected["snapshot"] = cases.continuation(env, None)
scorer = torchgrid.Evaluator(cases.OBSTACLES, 1, compile=False)
expected["episode"] = scorer.run().mean_return
scorer.episode(0).save("episode.json")
Path("expected.json").write_text(json.dumps(expected))

root = Path(torchgrid.__file__).parents[1]
Path("examples").mkdir()
for page in [root / "README.md", *(root / "docs").glob("*.md")]:
    if code := re.findall(r"```(?:python|sh|ini)\n.*?```", page.read_text(), re.DOTALL):
        Path("examples", page.name).write_text("\n\n".join(code) + "\n")

shutil.rmtree(cases.SECOND, ignore_errors=True)
shutil.copytree(MADE_IN, cases.SECOND, ignore=shutil.ignore_patterns("*.png", "evals", ".lock"))
