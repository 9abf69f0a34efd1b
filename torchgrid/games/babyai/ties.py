"""`topk` with equal scores in the order that a CPU under Linux gives them.

A level's objects go to the cells with the highest random scores, and in about one level in 100,000
two of those are equal. Their order is then a by-product of GNU's `nth_element` and `sort`. Stored
level ids rely on it, so a GPU moves the scores as those functions do, before it sorts them.
"""

import torch
from torch import Tensor

_SELECTED_IN_PLACE, _SORTED_IN_PLACE = 3, 16  # spans that GNU sorts by insertion, which is stable
_BY_HEAP = 64  # scores for each that is wanted, from which torch uses a heap


def highest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest along the last dimension, in descending order, and their indices."""
    if scores.is_cpu or scores.is_meta:
        return scores.topk(count)
    order = order_on_linux(scores.flatten(0, -2), count).unflatten(0, scores.shape[:-1])
    return scores.gather(-1, order), order


def order_on_linux(scores: Tensor, count: int) -> Tensor:
    """The indices `[N, count]` of `scores.topk(count)`. Ties may still differ where GNU uses a
    heap for several, or where `count` is over 34. No id has such a room.
    """
    length = scores.shape[1]
    places = torch.arange(length, device=scores.device)
    order, first = places.expand_as(scores), torch.zeros_like(scores[:, :1], dtype=torch.int64)
    if count * _BY_HEAP > length:
        last = first + length
        for _ in range(2 * (length.bit_length() - 1)):
            order, cut = _partitioned(scores, order, first, last, _SELECTED_IN_PLACE)
            first, last = cut.where(cut < count, first), last.where(cut < count, cut)
        side = (places >= first).long() + (places >= last)
        key = side << 32 | (2**31 - 1 - scores.gather(1, order).long()) * (side == 1)
        order = order.gather(1, key.argsort(dim=1, stable=True))
        first, last = first * 0, first * 0 + count - 1
        for _ in range(count - 1 - _SORTED_IN_PLACE):
            order, cut = _partitioned(scores, order, first, last, _SORTED_IN_PLACE)
            later = last - cut > cut - first
            first, last = cut.where(later, first), last.where(later, cut)
    ranked = scores.gather(1, order).argsort(dim=1, descending=True, stable=True)
    return order.gather(1, ranked[:, :count])


def _partitioned(
    scores: Tensor, order: Tensor, first: Tensor, last: Tensor, shortest: int
) -> tuple[Tensor, Tensor]:
    """Hoare's partition of each row's span about the median of three. Returns the new order, and
    where the lower part starts. A span of `shortest` or fewer stays, and all of it counts as lower.
    """
    places, long = torch.arange(order.shape[1], device=order.device), last - first > shortest
    three = torch.cat([first + 1, (first + last) // 2, last - 1], 1).clamp(0, len(places) - 1)
    a, b, c = scores.gather(1, order.gather(1, three)).split(1, 1)
    outer = torch.where((a > b) == (a > c), 2, 0)
    middle = three.gather(1, torch.where((a > b) == (b > c), 1, outer)).where(long, first)
    order = order.gather(1, middle.where(places == first, first.where(places == middle, places)))

    values, inside = scores.gather(1, order), long & (places > first) & (places < last)
    pivot = values.gather(1, first)
    low, high = inside & (values <= pivot), inside & (values >= pivot)
    lows, highs = low.cumsum(1), high.cumsum(1)
    total = highs[:, -1:]
    # The nth low score from the left swaps with the nth high one from the right, until they meet.
    goes_right = low & (lows <= total - highs)
    goes_left = high & (total - highs < lows - low.long())
    partner = torch.searchsorted(highs, total - lows + 1).where(goes_right, places)
    partner = torch.searchsorted(lows, total - highs + 1).where(goes_left, partner)
    cut = places.where(goes_left | (low & ~goes_right), last).amin(1, keepdim=True)
    return order.gather(1, partner), cut.where(long, first)
