"""How a game that divides its own levels puts each in the train or the test split.

A level's key, from `Game.split_key`, gives it a position from 0 to 1. The test split is the levels
below `test_share`, so a smaller test split lies within a larger one.
"""

from torch import Tensor

_POSITIONS = 2**24


def is_test_key(keys: Tensor, test_share: float) -> Tensor:
    """Whether each of the int64 `keys` is in the test split. Their high bits decide."""
    return (keys >> 40) & (_POSITIONS - 1) < round(test_share * _POSITIONS)


def split_range(split: str | None, test_share: float) -> tuple[float, float]:
    """Return where the positions of a split start and end. None is all levels."""
    if split is None:
        return 0.0, 1.0
    return (0.0, test_share) if split == "test" else (test_share, 1.0)
