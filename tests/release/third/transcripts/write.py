"""Write the transcripts of version 1. It must import the release 1b93327, not today's code:

git worktree add ../release 1b93327
PYTHONPATH=../release python -P tests/release/third/transcripts/write.py
"""

import contextlib
from pathlib import Path

import torchgrid

evaluator = torchgrid.Evaluator("BabyAI-GoToLocalS5N2-v0", 2, max_steps=3, compile=False)
scripts = {
    "finished.jsonl": [["drop", "drop"]] * 3,
    "unfinished.jsonl": [["drop", "drop"], ["drop", None]],  # the third call raises
}
for name, calls in scripts.items():
    path = Path(__file__).with_name(name)
    path.unlink(missing_ok=True)
    answers = iter(calls)
    policy = torchgrid.text_policy(lambda prompts, answers=answers: next(answers), transcript=path)
    with contextlib.suppress(StopIteration):
        evaluator.score(policy)
