"""The square patches that a sample is made of, and which of them may lie side by side."""

import collections
import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.games.minigrid.view import HEADINGS

WALL = "#"
MAX_SAMPLE_SIDE, MAX_PATCHES = 128, 256


class Patches(NamedTuple):
    weights: Tensor
    """Float `[P]`."""
    walls: Tensor
    """Bool `[P]`: whether a patch's first cell, which is what the board gets, is a wall."""
    fits: Tensor
    """Float `[P, 4 * P]`: for each heading, the patches that may lie one cell that way."""


def sample_of(text: object) -> np.ndarray:
    """A symbol for each cell. Blank lines, and the space around each row, are left out."""
    if not isinstance(text, str):
        raise InputError(f"pattern must be rows of text, with # for a wall, not {text!r:.60}")
    lines = text.removeprefix("\ufeff").replace("/", "\n").splitlines()
    rows = [row.strip() for row in lines if row.strip()]
    for number, row in enumerate(rows, 1):
        if len(row.split()) > 1 or len(row) != len(rows[0]):
            raise InputError(
                f"row {number} of the pattern, {row!r:.40}, must have as many cells as the first "
                "and no spaces: write # for a wall and . for floor, with no title or comment"
            )
    if len(rows) < 2 or max(len(rows), len(rows[0])) > MAX_SAMPLE_SIDE:
        raise InputError(
            f"pattern must be the text itself, of 2 to {MAX_SAMPLE_SIDE} rows of at most as many "
            'cells. On one line it is like "#../#../..."; read a file with Path(name).read_text()'
        )
    sample = np.array([[*map(ord, row)] for row in rows])
    if len(np.unique(sample == ord(WALL))) < 2:
        raise InputError("the pattern needs both walls and floor: write # for a wall, . for floor")
    return sample


@functools.lru_cache(64)
def patches_of(text: str, width: int) -> Patches:
    """As in MiniGrid, the sample wraps round, and a patch weighs as much as the number of the
    sample's turned forms that have it, however often each does.
    """
    sample = sample_of(text)
    # MiniGrid's eight rotations and reflections are these four, twice each.
    forms = sample, np.fliplr(sample), np.rot90(np.fliplr(sample), -1), np.rot90(sample)
    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    for form in forms:
        wrapped = np.pad(form, (0, width - 1), "wrap")
        windows = np.lib.stride_tricks.sliding_window_view(wrapped, (width, width))
        counts.update({*map(tuple, windows.reshape(-1, width**2).tolist())})
    if len(counts) > MAX_PATCHES:
        raise InputError(
            f"the pattern has {len(counts):,} different patches, and the limit is {MAX_PATCHES}: "
            "simplify it, or lower pattern_width"
        )
    ordered = sorted(counts)
    squares = torch.tensor(ordered, device="cpu").view(-1, width, width)

    def overlap(down: int, across: int) -> Tensor:
        rows, cols = (slice(max(n, 0), width + min(n, 0)) for n in (down, across))
        return squares[:, rows, cols].flatten(1)

    fits = [(overlap(r, c)[:, None] == overlap(-r, -c)).all(2) for r, c in HEADINGS]
    weights = squares.new_tensor([counts[patch] for patch in ordered], dtype=torch.float32)
    return Patches(weights, squares[:, 0, 0] == ord(WALL), torch.cat(fits, 1).float())
