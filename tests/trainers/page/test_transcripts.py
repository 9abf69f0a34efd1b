import json

import pytest

from tests.trainers.page.conftest import TRANSCRIPT_STEPS
from tests.trainers.page.helpers import episodes_of, index_of, unpack
from torchgrid import InputError, trainers

OPTIONS = {"env.max_steps": TRANSCRIPT_STEPS}


def test_the_episodes_have_the_evaluations_scores(transcript):
    path, report = transcript
    page = trainers.view(path, settings=OPTIONS)
    assert index_of(page)["policies"][0]["name"] == "answers.jsonl, walker"
    assert 0 < report.success_rate < 1
    for (summary, block), scores in zip(episodes_of(page), report.per_episode, strict=True):
        assert summary["level_id"] == str(scores["level_id"].item())
        assert summary["outcome"] == ("succeeded" if scores["success"] else "failed")
        assert summary["total_reward"] == pytest.approx(scores["return"].item(), abs=1e-5)
        assert len(unpack(block["exchanges"])) == scores["length"]


@pytest.mark.parametrize("settings", [{"env.size": 8}, {"env.view": "full"}, {"env.max_steps": 2}])
def test_a_board_that_the_model_did_not_see_is_not_shown(transcript, settings):
    page = trainers.view(transcript[0], settings=OPTIONS | settings)
    for summary, block in episodes_of(page):
        assert block["agents"][0]["boards"] is None and "no board" in block["note"]
        assert summary["outcome"] == "ended"


def test_an_interrupted_transcript_has_unfinished_episodes(transcript, tmp_path):
    lines = transcript[0].read_text().splitlines()
    second_step = next(i for i, line in enumerate(lines) if json.loads(line).get("step") == 1)
    path = tmp_path / "cut.jsonl"
    path.write_text("\n".join(lines[: second_step + 2])[:-9])
    summaries = [summary for summary, _ in episodes_of(trainers.view(path, settings=OPTIONS))]
    unfinished = [summary["length"] for summary in summaries if summary["outcome"] == "unfinished"]
    assert unfinished[:2] == [2, 1]


def test_another_kind_of_file_is_refused(runs):
    with pytest.raises(InputError, match="not a torchgrid transcript"):
        trainers.view(runs / "a" / "config.ini")
