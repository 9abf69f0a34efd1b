"""Draws the strips of a caption, which go below a picture.

Each function takes the picture's width in pixels, and returns lines as `text.py` draws them.
All frames of a video must have one size, so the number of lines never depends on the text in them.
A *mission* is the agent's instruction, and a *level* is an episode's first state.
"""

import functools

import numpy as np
from PIL import Image, ImageDraw

from torchgrid.game import Game
from torchgrid.game.overrides import parts_of
from torchgrid.game.parts import Look, Rgb, Thing
from torchgrid.observe import sprites
from torchgrid.render import text

_STATUS_LETTERS = 48  # as in "step 1000    return 0.333    carrying purple ball"
_EVENT_LETTERS = 36  # as in "last action: move forward    TIME UP"
_TEAM_STATUS_LETTERS = 36  # as in "step 400    return 0.333    TIME UP"
_MIN_MISSION_LINES = 2
_ANSWER_LINES = 3
_LEGEND_ENTRY_LETTERS = 19  # An entry's dot and "18: return 0.333, ", without the action's name.
_LETTERS_PER_WORD = 5  # with its space


@functools.lru_cache(maxsize=256)
def count_mission_letters(game: Game, token_count: int) -> int:
    """Return roughly the length of a game's longest goal. Its `mission` has so many tokens."""
    missions = parts_of(game).missions
    letter_count = missions.caption_words * _LETTERS_PER_WORD  # for a goal that is not a mission
    if missions.mission_vocabulary:  # The mission is a sentence, with one token for each word.
        return letter_count + token_count * _LETTERS_PER_WORD

    # The mission fills the blanks of a template. Choose the longest filling of each in turn.
    sizes = missions.mission_sizes()
    longest = [0] * len(sizes)
    for blank, size in enumerate(sizes):
        candidates = [[*longest[:blank], value, *longest[blank + 1 :]] for value in range(size)]
        longest = max(candidates, key=lambda mission: len(missions.mission_text(mission)))
    return letter_count + len(missions.mission_text(longest))


def draw_caption(
    width: int, mission: str, max_mission_letters: int, status: str, events: str
) -> list[np.ndarray]:
    """Draw the mission, then a status with the step and the return, and then the latest events."""
    line_count = max(_MIN_MISSION_LINES, text.count_lines(max_mission_letters, width))
    line_count += text.count_lines(_STATUS_LETTERS, width) + text.count_lines(_EVENT_LETTERS, width)
    return _draw_mission_and_progress(width, mission, [status, events], line_count)


def draw_team_caption(
    width: int, goal: str, max_goal_letters: int, status: str
) -> list[np.ndarray]:
    """Draw the shorter caption of a multi-agent game, whose actions `draw_legend` shows."""
    line_count = text.count_lines(max_goal_letters, width)
    line_count += text.count_lines(_TEAM_STATUS_LETTERS, width)
    return _draw_mission_and_progress(width, goal, [status], line_count)


def draw_legend(
    width: int, entries: list[tuple[Rgb, str]], max_action_letters: int
) -> list[np.ndarray]:
    """Draw a table with a coloured dot and a text for each agent.

    Args:
        width: The picture's width.
        entries: Each agent's colour and text.
        max_action_letters: The length of the longest name of an action, for which each entry keeps
            room.
    """
    columns = max(1, text.letters_per_line(width) // (_LEGEND_ENTRY_LETTERS + max_action_letters))
    entry_width = width // columns
    lines = []
    for start in range(0, len(entries), columns):
        line = text.draw_line("", width).copy()
        for column, (colour, entry_text) in enumerate(entries[start : start + columns]):
            left = column * entry_width
            entry = _draw_legend_entry(colour, entry_text, entry_width, width)
            line[:, left : left + entry_width] = entry
        lines.append(line)
    return lines


def draw_answer(width: int, answer: str) -> list[np.ndarray]:
    """Draw the end of a language model's answer, where the action usually is."""
    lines: tuple[str, ...] = ()
    if answer:
        ending = answer[-_ANSWER_LINES * text.letters_per_line(width) :]
        printable = "".join(letter if letter.isprintable() else " " for letter in ending)
        lines = text.wrap(f"answer: {printable}", width)[-_ANSWER_LINES:]
    padded = lines + ("",) * (_ANSWER_LINES - len(lines))
    return [text.draw_line(line, width) for line in padded]


def draw_footer(width: int, player_name: str, level_id: int) -> list[np.ndarray]:
    """Draw who is playing, if that has a name, and then the level's id in a faint colour."""
    lines = []
    if player_name:
        room = text.letters_per_line(width)
        if len(player_name) > room:  # The names of runs are paths, which differ at their ends.
            player_name = "..." + player_name[3 - room :]
        lines.append(text.draw_line(player_name, width))
    return [*lines, text.draw_line(f"level {level_id}", width, text.FAINT)]


def _draw_mission_and_progress(
    width: int, mission: str, progress: list[str], line_count: int
) -> list[np.ndarray]:
    """Draw exactly `line_count` lines. A mission that is too long for them is cut short."""
    progress_lines = tuple(line for entry in progress for line in text.wrap(entry, width))
    mission_lines = text.shorten(text.wrap(mission, width), line_count - len(progress_lines))
    lines = text.shorten(mission_lines + progress_lines, line_count)
    padded = lines + ("",) * (line_count - len(lines))
    return [text.draw_line(line, width) for line in padded]


@functools.lru_cache(maxsize=256)
def _draw_legend_entry(colour: Rgb, entry_text: str, width: int, picture_width: int) -> np.ndarray:
    image = Image.new("RGB", (width, text.line_height(picture_width)), sprites.WHITE)
    dot = sprites.draw_sprite(Thing("dot", look=Look(colour, ("circle",))), image.height)
    image.paste(dot, (text.MARGIN // 2, 0), dot)
    text_left = text.MARGIN // 2 + image.height
    font = text.load_font(picture_width)
    ImageDraw.Draw(image).text((text_left, 0), entry_text, sprites.INK, font)
    return np.asarray(image)
