"""Drawing descriptions that fit some object of a level."""

import torch
from torch import Tensor

from torchgrid.game import Board, Rng
from torchgrid.game.tables import constant
from torchgrid.games.babyai.language import ANYWHERE, DOOR, LOCATIONS, Description
from torchgrid.games.babyai.marking import nouns_of
from torchgrid.games.minigrid.cells import BOX, COLOURS, colour_of

DOORS, ITEMS, EVERYTHING = (0, 1), (1, 4), (0, 4)
"""Ranges of the kinds, counted from `DOOR`."""
_KINDS, _HUES, _TRIES = BOX - DOOR + 1, len(COLOURS), 101
_COUNTER_BITS = 12


class Descriptions:
    """BabyAI draws a kind, a colour or none, and half the time a location, until they fit an
    object. This draws among those that fit at once, with the same chances.

    Only the objects in the region `among` count. With no `bearing` there are no locations.
    """

    def __init__(self, board: Board, among: Tensor, bearing: Tensor | None) -> None:
        device, nouns = board.cells.device, nouns_of(board.cells)
        self._places = len(LOCATIONS) if bearing is not None else 1
        shifts = _COUNTER_BITS * torch.arange(self._places, device=device)
        sorts = (nouns - DOOR) * _HUES + colour_of(board.cells)
        sorts = torch.where(among & (nouns >= DOOR) & (nouns <= BOX), sorts, _KINDS * _HUES).long()
        # One sum counts the objects of each sort at all locations, in a few bits for each.
        ones = torch.ones_like(sorts) if bearing is None else _counters(bearing)
        packed = ones.new_zeros(ones.shape[0], _KINDS * _HUES + 1).scatter_add(1, sorts, ones)
        fits = (packed[:, :-1, None] >> shifts) % 2**_COUNTER_BITS > 0
        fits = fits.view(-1, _KINDS, _HUES, self._places)
        fits = torch.cat([fits, fits.any(2, keepdim=True)], 2)  # the last is `ANY_COLOUR`

        chances = (len(LOCATIONS) - 1, *[1] * (self._places - 1))
        self._of_a_kind = (_HUES + 1) * sum(chances)
        self._sums = (fits * constant(device, chances)).flatten(1).cumsum(1)
        ends = self._sums.view(-1, _KINDS, (_HUES + 1) * self._places)[:, :, -1]
        self._before_kind = torch.nn.functional.pad(ends, (1, 0))

    def draw(self, rng: Rng, start: Tensor, stop: Tensor) -> tuple[Description, Tensor]:
        """One of the kinds from `start` up to `stop`, and whether BabyAI's tries would find it."""
        low, high = (self._before_kind.gather(1, end[:, None])[:, 0] for end in (start, stop))
        chosen = (self._sums[:, :-1] <= rng.integers(low, high)[:, None]).sum(1)
        missing = 1 - (high - low).double() / ((stop - start) * self._of_a_kind)
        found = rng.integers(0, 2**30) >= _power(missing, _TRIES) * 2**30
        sort, place = (
            chosen // self._places,
            chosen % self._places if self._places > 1 else ANYWHERE,
        )
        return Description(DOOR + sort // (_HUES + 1), sort % (_HUES + 1), place), found


def _power(base: Tensor, exponent: int) -> Tensor:
    """By multiplying, since compiled `pow` may round otherwise than eager."""
    if exponent == 1:
        return base
    half = _power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _counters(bearing: Tensor) -> Tensor:
    places = range(len(LOCATIONS))
    spread = (sum((bits >> n & 1) << _COUNTER_BITS * n for n in places) for bits in range(32))
    return constant(bearing.device, tuple(spread))[bearing.int()]
