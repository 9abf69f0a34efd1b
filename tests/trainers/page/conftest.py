import pytest

import torchgrid
from tests.trainers.page.helpers import TASK, train_small

TRANSCRIPT_STEPS = 6
MARKUP = "</script><img src=x onerror=alert(1)><!--{{ 1 }}&amp;"


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    """A folder with the runs `a`, which is recurrent and has kept checkpoints, and `b`."""
    folder = tmp_path_factory.mktemp("runs")
    settings = {"train.recurrent": True, "train.keep_checkpoints": 1, "train.total_steps": 1024}
    train_small(folder / "a", settings=settings, seed=3)
    train_small(folder / "b", settings={"ppo.explore": "none", "train.label": "<b>b</b>"}, seed=4)
    return folder


@pytest.fixture(scope="package")
def team_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team") / "run"
    settings = {"ppo.critic": "central"}
    return train_small(folder, "Foraging-2s-8x8-2p-2f-v3", settings)


@pytest.fixture(scope="package")
def transcript(tmp_path_factory):
    """A model that walks along walls, and whose third answers are markup with no action."""
    path = tmp_path_factory.mktemp("model") / "answers.jsonl"
    call_count = 0

    def ask(prompts):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            return [MARKUP] * len(prompts)
        latest = [prompt.rpartition("Observation:")[2] for prompt in prompts]
        return ["turn right" if "wall 1 step forward" in text else "go forward" for text in latest]

    policy = torchgrid.text_policy(ask, transcript=path, model="walker", default="turn left")
    evaluator = torchgrid.Evaluator(TASK, 8, compile=False, max_steps=TRANSCRIPT_STEPS)
    return path, evaluator.score(policy)
