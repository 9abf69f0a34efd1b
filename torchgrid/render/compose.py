"""Frames made of several pictures, and captions."""

import functools
import math
import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from torchgrid.observe import sprites

_GAP = 4
_HEADINGS, _CAPTION_LINES, _ANSWER_LINES = 2, 3, 3
_LETTERS_A_WORD = 5  # with its space


def grid_columns(count: int) -> int:
    return math.ceil(math.sqrt(count))


def side_by_side(pictures: list[np.ndarray]) -> np.ndarray:
    """Pictures of one size in a grid that is as square as it can be."""
    if len(pictures) == 1:
        return pictures[0]
    columns = grid_columns(len(pictures))
    height, width = (side + _GAP for side in pictures[0].shape[:2])
    rows = math.ceil(len(pictures) / columns)
    frame = np.full((rows * height - _GAP, columns * width - _GAP, 3), 255, np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        frame[top : top + height - _GAP, left : left + width - _GAP] = picture
    return frame


def captioned(picture: np.ndarray, lines: list[str], most_words: int = 0) -> np.ndarray:
    """The picture above a strip of text, whose height depends on the width and on the most words
    that a mission can have, so that all frames of a video are alike.
    """
    width = picture.shape[1]
    size, letters = _type_for(width)
    count = _HEADINGS + max(_CAPTION_LINES, 1 + math.ceil(most_words * _LETTERS_A_WORD / letters))
    wrapped = [part for line in lines for part in textwrap.wrap(line, letters) or [""]]
    margin = _line("", width, size)[:4]
    strip = [_line(text, width, size) for text in (wrapped + [""] * count)[:count]]
    return np.concatenate([picture, margin, *strip, margin])


def with_answer(picture: np.ndarray, answer: str) -> np.ndarray:
    """The picture above the end of a model's answer, which is where it names its action."""
    width = picture.shape[1]
    size, letters = _type_for(width)
    text = "".join(c if c.isprintable() else " " for c in answer[-_ANSWER_LINES * letters :])
    lines = textwrap.wrap(f"answer: {text}" if answer else "", letters)[-_ANSWER_LINES:]
    strip = (_line(line, width, size) for line in [*lines, *[""] * (_ANSWER_LINES - len(lines))])
    return np.concatenate([picture, *strip])


def _type_for(width: int) -> tuple[int, int]:
    """The size of the letters, and how many make a line."""
    size = max(8, min(20, width // 32))
    return size, max(1, int(width / size * 1.9))


@functools.lru_cache(maxsize=64)
def _line(text: str, width: int, size: int) -> np.ndarray:
    """Drawing text is most of a frame's cost, and few lines change between frames."""
    image = Image.new("RGB", (width, 2 * round(size * 0.68)), sprites.WHITE)
    ImageDraw.Draw(image).text((size // 2, 0), text, sprites.UNSEEN, _font(size))
    return np.asarray(image)


_font = functools.cache(ImageFont.load_default)
