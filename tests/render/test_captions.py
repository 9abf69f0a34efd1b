"""The text below a frame: its order, its size, and that none of it is cut off."""

import pytest

from tests.helpers import DOOR_KEY, eager
from torchgrid.render import captions, text
from torchgrid.render.scene import Scene


@pytest.fixture
def lines(monkeypatch):
    """The lines of text that are drawn, without the blank ones."""
    drawn_lines = []
    draw_line = text.draw_line

    def note_and_draw(line, width, *arguments):
        assert text.load_font(width).getlength(line) <= width - text.MARGIN
        if line:
            drawn_lines.append(line)
        return draw_line(line, width, *arguments)

    monkeypatch.setattr(text, "draw_line", note_and_draw)
    return drawn_lines


@pytest.mark.parametrize("frame_size", [64, 256, 512])
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("MiniGrid-LockedRoom-v0", {}),
        ("BabyAI-SynthSeq-v0", {}),
        ("XLand-MiniGrid-R1-9x9-v0", {"benchmark": "high"}),
    ],
)
def test_a_caption_has_the_whole_mission_first_and_the_level_last(
    lines, env_id, options, frame_size
):
    env = eager(env_id, 32, frame_size=frame_size, **options)
    missions = [Scene(env.sim, index).caption()[1] for index in range(32)]
    longest = missions.index(max(missions, key=len))
    frame = env.render(env_id=longest, caption=True)
    assert " ".join(lines).startswith(f"{missions[longest]} step 0")
    assert lines[-1] == f"level {int(env.sim.counters()['level_id'][longest])}"
    assert frame.shape == env.render(env_id=0, caption=True).shape


def test_a_small_picture_is_widened_for_its_caption_and_not_otherwise():
    env = eager(DOOR_KEY, frame_size=96)
    assert env.render().shape[1] == 96
    assert env.render(caption=True).shape[1] == text.MIN_WIDTH


def test_a_mission_that_is_too_long_gives_way_to_the_step(lines):
    short = captions.draw_caption(256, "go", 0, "step 1", "WON")
    long = captions.draw_caption(256, "WWW " * 200, 0, "step 1", "WON")
    assert len(long) == len(short)
    assert lines[-3].endswith("...") and lines[-2:] == ["step 1", "WON"]
