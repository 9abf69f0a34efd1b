"""Trying each combination of a sweep's choices and integers once, before any is tried again."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchgrid.trainers.experiments.ranges import Range

Settings = Mapping[str, Any]
Combination = tuple[Any, ...]
_MOST_LISTED = 10


def untried_near(
    proposal: Settings, ranges: dict[str, Range], tried: Sequence[Settings], seed: int
) -> dict[str, Any]:
    """Return the untried combination that is nearest to a proposal, or nothing if none is left.

    The choices come first, so that a wide range of integers can't leave one of them untried.
    """
    for names in (_names(ranges, "choice"), _names(ranges, "choice", "int")):
        taken = _combinations(tried, names)
        if names and len(taken) < _count(ranges, names):
            start = tuple(proposal[name] for name in names)
            nearby = _by_distance(start, [ranges[name] for name in names], random.Random(seed))
            untried = next(combination for combination in nearby if combination not in taken)
            return dict(zip(names, untried, strict=True))
    return {}


def not_tried(ranges: dict[str, Range], tried: Sequence[Settings]) -> str | None:
    """Return a sentence that names the combinations which no trial had, if there are any."""
    names = _names(ranges, "choice", "int")
    if len(names) < len(ranges):  # a range of floats has no end of values, so list only choices
        names = _names(ranges, "choice")
    taken = _combinations(tried, names)
    total = _count(ranges, names)
    if not names or len(taken) == total:
        return None

    # So many values of each range are enough for the first few, however wide it is.
    values = [_values(ranges[name])[: len(taken) + _MOST_LISTED] for name in names]
    untried = (each for each in itertools.product(*values) if each not in taken)
    listed = [
        ", ".join(f"{name} = {value}" for name, value in zip(names, combination, strict=True))
        for combination in itertools.islice(untried, _MOST_LISTED)
    ]
    missing = total - len(taken)
    if missing > len(listed):
        listed.append(f"and {missing - len(listed):,} more")
    return (
        f"{missing:,} of the {total:,} combinations were not tried: {'; '.join(listed)}. "
        "A larger --trials goes on with them."
    )


def _names(ranges: dict[str, Range], *kinds: str) -> list[str]:
    return [name for name in ranges if ranges[name].kind in kinds]


def _combinations(tried: Sequence[Settings], names: list[str]) -> set[Combination]:
    return {tuple(settings[name] for name in names) for settings in tried}


def _values(span: Range) -> Sequence[Any]:
    if span.kind == "choice":
        return span.values
    low, high = span.values
    return range(low, high + 1)


def _count(ranges: dict[str, Range], names: list[str]) -> int:
    return math.prod(len(_values(ranges[name])) for name in names)


def _by_distance(
    start: Combination, spans: list[Range], generator: random.Random
) -> Iterator[Combination]:
    """Yield the combinations by breadth-first search. Equally near ones come in random order."""
    waiting = deque([start])
    reached = {start}
    while waiting:
        combination = waiting.popleft()
        yield combination
        neighbours = [each for each in _neighbours(combination, spans) if each not in reached]
        generator.shuffle(neighbours)
        reached.update(neighbours)
        waiting.extend(neighbours)


def _neighbours(combination: Combination, spans: list[Range]) -> Iterator[Combination]:
    """Yield the combinations with another choice, or the next integer, in one place."""
    for index, (value, span) in enumerate(zip(combination, spans, strict=True)):
        others = span.values if span.kind == "choice" else (value - 1, value + 1)
        for other in others:
            if other in _values(span):
                yield (*combination[:index], other, *combination[index + 1 :])
