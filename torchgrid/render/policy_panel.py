"""Draws the strip of a video's overlay: a policy's number for each action, and its value.

Each action has a box with its name and its number. Only a probability also fills its box like a
bar, since a Q-value has no natural scale. The box of the action that the policy takes is outlined.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from torchgrid.engine.recording.policy_outputs import OutputKind, PolicyOutputs
from torchgrid.game.parts import Rgb
from torchgrid.observe import sprites
from torchgrid.render import text

BAR_COLOUR: Rgb = (150, 192, 245)
TAKEN_COLOUR: Rgb = (224, 104, 16)
_BOX_COLOUR: Rgb = (238, 240, 243)
_BOX_GAP = 4  # pixels
_PADDING = 4  # pixels, between a box's edge and its text
_WIDEST_NUMBER = " -00.00"

_TITLES: dict[OutputKind | None, str] = {
    "probability": "probabilities",
    "Q-value": "Q-values",
    "score": "scores",
    None: "no probabilities",
}


class PolicyStep(NamedTuple):
    """What one agent's policy computes in the state that a frame shows.

    Attributes:
        kind: What `numbers` holds.
        action_names: The name of each of the policy's actions.
        numbers: One for each action. It is None in an episode's last state.
        value: The state's value, if the policy gives one.
        taken: The index of the action that the policy takes, if that is known.
    """

    kind: OutputKind | None = None
    action_names: tuple[str, ...] = ()
    numbers: list[float] | None = None
    value: float | None = None
    taken: int | None = None


def select_step(
    outputs: PolicyOutputs, step: int, action: int | None, game_actions: Sequence[str]
) -> PolicyStep:
    """Return one row of an episode's outputs.

    Args:
        outputs: One agent's outputs.
        step: How many steps lead to the state.
        action: The action that reaches the game from that state, or None if it is the last state.
        game_actions: The names of the game's actions.
    """
    action_count = 0 if outputs.per_action is None else outputs.per_action.shape[1]
    are_game_actions = outputs.are_game_actions and action_count <= len(game_actions)
    if are_game_actions:
        names = tuple(game_actions[:action_count])
    else:
        names = tuple(f"action {index}" for index in range(action_count))
    if action is None:
        return PolicyStep(outputs.kind, names)

    numbers = None if outputs.per_action is None else outputs.per_action[step].tolist()
    value = None
    if outputs.values is not None and not outputs.values[step].isnan():
        value = float(outputs.values[step])
    return PolicyStep(outputs.kind, names, numbers, value, action if are_game_actions else None)


def draw_panel(step: PolicyStep, width: int, owner: str = "") -> list[np.ndarray]:
    """Return the strip's lines, whose number depends only on the names of the actions.

    Args:
        step: What to show.
        width: The picture's width in pixels.
        owner: In a multi-agent game, whose policy it is, such as "agent 1".
    """
    title = f"{owner} {_TITLES[step.kind]}".strip()
    value_text = "" if step.value is None else f"value {_format_number(step.value)}"
    lines = [text.draw_gap(width), _draw_title(title, value_text, width)]
    if not step.action_names:
        return lines

    columns = _count_columns(step.action_names, width)
    box_width = (width - 2 * text.MARGIN + _BOX_GAP) // columns - _BOX_GAP
    for first in range(0, len(step.action_names), columns):
        line = text.draw_line("", width).copy()
        for column, name in enumerate(step.action_names[first : first + columns]):
            action = first + column
            number_text, bar_width = _describe_action(step, action, box_width)
            box = _draw_box(name, number_text, bar_width, action == step.taken, box_width, width)
            left = text.MARGIN + column * (box_width + _BOX_GAP)
            line[:, left : left + box_width] = box
        lines += [line, text.draw_gap(width)]
    return lines


def _describe_action(step: PolicyStep, action: int, box_width: int) -> tuple[str, int]:
    """Return the text of an action's number, and the width of its bar in pixels."""
    if step.numbers is None:
        return "", 0
    number = step.numbers[action]
    if step.kind == "probability" and math.isfinite(number):
        return f"{number:.0%}", round(number * box_width)
    if number == -math.inf:  # An action mask forbids the action.
        return "-", 0
    return _format_number(number), 0


def _format_number(number: float) -> str:
    return f"{number:.3f}" if abs(number) < 10 else f"{number:.4g}"


@functools.lru_cache(maxsize=32)
def _count_columns(action_names: tuple[str, ...], width: int) -> int:
    """Return how many boxes fit in a line, if each has room for the longest name."""
    font = text.load_font(width)
    longest_text = max(font.getlength(name + _WIDEST_NUMBER) for name in action_names)
    box_width = math.ceil(longest_text) + 2 * _PADDING
    return max(1, (width - 2 * text.MARGIN + _BOX_GAP) // (box_width + _BOX_GAP))


def _draw_title(title: str, value_text: str, width: int) -> np.ndarray:
    image = Image.fromarray(text.draw_line(title, width, text.FAINT))
    font = text.load_font(width)
    ImageDraw.Draw(image).text((width - text.MARGIN, 0), value_text, sprites.INK, font, anchor="ra")
    return np.asarray(image)


@functools.lru_cache(maxsize=256)
def _draw_box(
    name: str, number_text: str, bar_width: int, is_taken: bool, box_width: int, picture_width: int
) -> np.ndarray:
    height = text.line_height(picture_width)
    image = Image.new("RGB", (box_width, height), _BOX_COLOUR)
    image.paste(BAR_COLOUR, (0, 0, bar_width, height))
    draw = ImageDraw.Draw(image)
    if is_taken:
        draw.rectangle((0, 0, box_width - 1, height - 1), outline=TAKEN_COLOUR, width=2)
    font = text.load_font(picture_width)
    draw.text((_PADDING, height / 2), name, sprites.INK, font, anchor="lm")
    draw.text((box_width - _PADDING, height / 2), number_text, sprites.INK, font, anchor="rm")
    return np.asarray(image)
