"""Studying single episodes: chosen levels, the state in metrics, captions, and regret."""

from dataclasses import dataclass

import pytest
import torch

import torchgrid
from tests.helpers import DOOR_KEY, SMALL_DOOR_KEY, decode, difference, drawn, eager
from torchgrid import InputError
from torchgrid.evaluation.videos import make_replay_env, replay_steps
from torchgrid.games.minigrid import DoorKey, Empty, cells
from torchgrid.render import text
from torchgrid.testing import check_game

EMPTY = "MiniGrid-Empty-5x5-v0"


def test_chosen_levels_are_played_recorded_and_generated_again(tmp_path):
    ids = [5, 2**52, 5]
    report = torchgrid.Evaluator(DOOR_KEY, level_ids=ids, max_steps=2, compile=False).run()
    assert report.per_episode["level_id"].tolist() == ids
    env = eager(DOOR_KEY, 3, frame_size=64)
    stored = eager(DOOR_KEY, 3, levels=torchgrid.generate_levels(DOOR_KEY, level_ids=ids))
    generated = env.reset(level_ids=ids)["observation"]
    assert torch.equal(generated, stored.reset(level_ids=[0, 1, 2])["observation"])
    path = torchgrid.record(
        DOOR_KEY, None, tmp_path / "a.gif", level_ids=ids, max_steps=1, frame_size=64
    )
    frames = decode(path)
    assert len(frames) == 6 and difference(frames[2], env.render(env_id=1)) < 2
    with pytest.raises(InputError, match="at least one"):
        torchgrid.Evaluator(DOOR_KEY, level_ids=[])


def test_a_metric_reads_the_state_before_and_after_the_step():
    metrics = {
        "faces_key": lambda step: step["state", "facing_type"] == 5,
        "has_key": lambda step: step["next", "state", "carrying_type"] == 5,
        "column": lambda step: step["state", "column"],
    }
    options = {"levels": torchgrid.parse_levels("######\n#.>KG#\n######"), "max_steps": 3}
    evaluator = torchgrid.Evaluator(DOOR_KEY, metrics=metrics, compile=False, **options)
    report = evaluator.run(lambda td: td.set("action", torch.full(td.shape, 3)))
    assert [report.mean(name) for name in metrics] == [1, 3, 6]


def test_the_expert_plays_on_its_own_board_and_captions_say_what_happens(tmp_path, monkeypatch):
    lines = []
    draw_line = text.draw_line

    def note_and_draw_line(line, *arguments):
        if line:
            lines.append(line)
        return draw_line(line, *arguments)

    monkeypatch.setattr(text, "draw_line", note_and_draw_line)
    evaluator = torchgrid.Evaluator(SMALL_DOOR_KEY, level_ids=[4], compile=False, max_steps=1)
    evaluator.run()
    env = eager(SMALL_DOOR_KEY)
    env.reset(level_ids=[4])
    expert = torchgrid.solve(env).episode()
    torchgrid.film(
        evaluator.episode(0), tmp_path / "a.gif", beside=expert, caption=True, frame_size=240
    )
    agents_caption, experts_caption = " | ".join(lines).split("use the key")[-2:]
    assert agents_caption.endswith("TIME UP | agent | level 4 | ")
    assert experts_caption.endswith("last action: forward    WON | expert | level 4")

    alone = make_replay_env(expert, frame_size=240)
    alone.viewer.as_ghost = True
    frames = [alone.render() for _ in replay_steps(alone, expert)]
    assert difference(decode(tmp_path / "a.gif")[-1][:240, 244:], frames[-1]) < 3


def test_no_wall_hides_the_goal_in_perspective():
    rows = ["#######", "#..{}..#", "#.###.#", "#.....#", "#..^.G#", "#######"]
    with_goal, without = (drawn(EMPTY, "\n".join(rows).format(cell)).render(2) for cell in "G.")
    green = [(f[..., 1].astype(int) - f[..., 0] > 40).sum() for f in (with_goal, without)]
    assert green[0] > green[1] + 500


def test_a_notice_says_when_no_failure_could_be_recorded(tmp_path, capsys):
    options = {"levels": torchgrid.parse_levels("####\n#>G#\n####"), "compile": False}
    evaluator = torchgrid.Evaluator(EMPTY, select="failed", video_dir=tmp_path, **options)
    assert not evaluator.run(lambda td: td.set("action", torch.full(td.shape, 2))).videos
    assert "no episode failed" in capsys.readouterr().err


@dataclass(frozen=True)
class Paying(Empty):
    size: int = 5
    each_step: float = 0
    in_the_corner: float = 0

    def step(self, state, action, rng):
        outcome = super().step(state, action, rng)
        more = self.each_step + self.in_the_corner * (state.agent == 16)
        return outcome._replace(reward=outcome.reward + more)


def test_regret_is_refused_where_a_longer_way_earns_more():
    report = torchgrid.Evaluator(Paying(each_step=-0.01), 32, regret=True, compile=False).run()
    assert report.per_episode["regret"].min() >= 0
    for game in (Paying(in_the_corner=0.1), Paying(each_step=0.1), Paying(in_the_corner=-0.1)):
        with pytest.raises(InputError, match="a longer way can earn more"):
            torchgrid.Evaluator(game, 2, regret=True, compile=False)


@dataclass(frozen=True)
class WrongKey(DoorKey):
    def generate(self, rng):
        level = super().generate(rng)
        level.board.fill(
            cells.cell(cells.KEY, cells.RED), cells.kind_of(level.board.cells) == cells.KEY
        )
        return level


@dataclass(frozen=True)
class EmptyRange(Empty):
    def generate(self, rng):
        level = super().generate(rng)
        level.direction = rng.integers(3, 3)
        return level


@pytest.mark.parametrize(
    ("game", "cause"), [(WrongKey(size=5), "no level can be won"), (EmptyRange(), "low < high")]
)
def test_check_game_finds_a_game_that_cannot_be_right(game, cause):
    with pytest.raises(AssertionError, match=cause):
        check_game(game, compiled=False)
