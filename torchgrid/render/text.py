"""Draws lines of text, for the strips below a picture.

A line is uint8 `[height, width, 3]`, as wide as the picture, and its font's size follows from that
width. Text is most of a frame's cost and few lines change between frames, so lines are cached. The
caller must not change one.
"""

import functools
import math
import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from torchgrid.game.parts import Rgb
from torchgrid.observe import sprites

MIN_WIDTH = 224
"""The narrowest picture, in pixels, below which a line of legible text holds enough."""
MARGIN = 6
"""The space to the left and to the right of a line, in pixels."""
FAINT: Rgb = (104, 110, 122)
"""The colour of text that matters less."""

_MIN_FONT_SIZE = 12  # pixels
_FONT_SIZES_PER_WIDTH = 28
_LETTERS_PER_EM = 1.9  # on average, in a width equal to the font size, in Pillow's default font
_ELLIPSIS = "..."


def font_size(width: int) -> int:
    """Return the size of the font, in pixels, for a picture of this width."""
    return max(_MIN_FONT_SIZE, width // _FONT_SIZES_PER_WIDTH)


def line_height(width: int) -> int:
    """Return the height of a line in pixels. It is even, as video codecs need."""
    return 2 * round(font_size(width) * 0.68)


def letters_per_line(width: int) -> int:
    """Return roughly how many letters of ordinary text fit in a line."""
    return int((width - 2 * MARGIN) / font_size(width) * _LETTERS_PER_EM)


def count_lines(letter_count: int, width: int) -> int:
    """Return how many lines to keep for a text of so many letters."""
    return math.ceil(letter_count / letters_per_line(width))


@functools.lru_cache(maxsize=32)
def load_font(width: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the font for a picture of this width."""
    return ImageFont.load_default(font_size(width))


@functools.lru_cache(maxsize=64)
def wrap(text: str, width: int) -> tuple[str, ...]:
    """Break a text into lines that fit, by the real widths of its letters. "" gives none."""
    font = load_font(width)
    most_letters = letters_per_line(width) * 6 // 5  # A line of narrow letters holds more.
    lines = []
    for letter_count in range(most_letters, 0, -1):
        lines = textwrap.wrap(text, letter_count)
        if all(font.getlength(line) <= width - 2 * MARGIN for line in lines):
            break
    return tuple(lines)


def shorten(lines: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Keep at most `count` lines. If any are dropped, the last one ends in an ellipsis."""
    if len(lines) <= count:
        return lines
    if count < 1:
        return ()
    last_line = lines[count - 1][: -len(_ELLIPSIS)] + _ELLIPSIS
    return (*lines[: count - 1], last_line)


@functools.lru_cache(maxsize=64)
def draw_line(text: str, width: int, colour: Rgb = sprites.INK) -> np.ndarray:
    """Draw one line of text on white."""
    image = Image.new("RGB", (width, line_height(width)), sprites.WHITE)
    ImageDraw.Draw(image).text((MARGIN, 0), text, colour, load_font(width))
    return np.asarray(image)


def draw_gap(width: int) -> np.ndarray:
    """Draw the white space that separates two strips."""
    return draw_line("", width)[:4]
