"""Composes a frame from pictures, each of which is uint8 `[height, width, 3]`."""

import math

import numpy as np

_GRID_GAP = 4  # pixels
_WHITE = 255


def grid_columns(picture_count: int) -> int:
    """Return how many columns `side_by_side` gives to so many pictures."""
    return math.ceil(math.sqrt(picture_count))


def side_by_side(pictures: list[np.ndarray]) -> np.ndarray:
    """Arrange pictures of one width in a grid that is as square as it can be."""
    if len(pictures) == 1:
        return pictures[0]
    columns = grid_columns(len(pictures))
    rows = math.ceil(len(pictures) / columns)
    height = max(len(picture) for picture in pictures)
    width = pictures[0].shape[1]
    frame_height = rows * (height + _GRID_GAP) - _GRID_GAP
    frame_width = columns * (width + _GRID_GAP) - _GRID_GAP
    frame = np.full((frame_height, frame_width, 3), _WHITE, np.uint8)
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        top = row * (height + _GRID_GAP)
        left = column * (width + _GRID_GAP)
        frame[top : top + len(picture), left : left + width] = picture
    return frame


def widen(picture: np.ndarray, min_width: int) -> np.ndarray:
    """Add white on both sides of a picture, if it is narrower than `min_width`."""
    missing = min_width - picture.shape[1]
    if missing <= 0:
        return picture
    left = missing // 2
    return np.pad(picture, ((0, 0), (left, missing - left), (0, 0)), constant_values=_WHITE)
