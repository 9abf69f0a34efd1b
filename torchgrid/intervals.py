"""Confidence intervals of a mean that stay true for a few values, and for all-or-nothing ones."""

import math

import numpy as np

TAIL = 0.025  # on each side of a 95% interval


def rate_interval(rate: float, count: int) -> tuple[float, float]:
    """Wilson's interval of the share of `count` trials that succeeded."""
    spread = 1.959964**2 / count
    middle = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return max(0.0, middle - half), min(1.0, middle + half)


def mean_interval(values: np.ndarray, low: float = 0, high: float = 1) -> tuple[float, float]:
    """An interval that allows for outcomes that the sample has missed.

    Ten successes don't show that a policy never fails, however alike their returns are. So each
    end is worked out as if the next value were the worst for it, `low` or `high`. Where a value
    lies outside those, the true range is unknown, and Student's interval is taken if it is wider.
    Both ends are infinite for fewer than two values.
    """
    from scipy import special

    if len(values) < 2 or not np.isfinite(values).all():
        return -math.inf, math.inf
    least, most = min(low, values.min()), max(high, values.max())
    shares = (values - least) / (most - least)
    lower = least + (most - least) * _lower_bound(shares)
    upper = most - (most - least) * _lower_bound(1 - shares)
    if (least, most) != (low, high):
        error = values.std(ddof=1) / math.sqrt(len(values))
        half = error * special.stdtrit(len(values) - 1, 1 - TAIL)
        lower, upper = min(lower, values.mean() - half), max(upper, values.mean() + half)
    return float(lower), float(upper)


def _lower_bound(shares: np.ndarray) -> float:
    """Gaffke's bound for values from 0 to 1: the lower tail of their mean under random weights,
    with a 0 added. A beta distribution with the same mean and variance stands in for that mean.
    For zeros and ones it is exact, and gives the bound of Clopper and Pearson.
    """
    from scipy import special

    padded = np.append(shares, 0)
    mean, variance = padded.mean(), padded.var() / (len(padded) + 1)
    if not variance:
        return 0.0
    size = mean * (1 - mean) / variance - 1
    return float(special.betaincinv(mean * size, (1 - mean) * size, TAIL))
