"""The kinds of field that a state can have."""

from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True)
class Position:
    """A cell of the board `[N]`, or several `[N, k]`. A drawn level gives it as (row, column)."""


@dataclass(frozen=True)
class Flag:
    """A bool `[N]`. A drawn level gives it as yes or no, and it starts as no."""


@dataclass(frozen=True)
class Count:
    """Whole numbers from 0, of any integer dtype. In a drawn level they start at 0.

    Args:
        below: The number of values, or a tuple with one for each entry of a field `[N, k]`. None
            sets no upper limit.
        shown: Whether the agent observes it beside the picture, which needs `below`.
        per_cell: Whether it has an entry for each cell, `[N, H*W]`.
    """

    below: int | tuple[int, ...] | None = None
    shown: bool = field(default=False, kw_only=True)
    per_cell: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A uint8 `[N]` that holds what a cell can, such as a carried key. It starts empty.

    Args:
        per_cell: Whether it has an entry for each cell, `[N, H*W]`.
        optional: Whether a stored level may bring it even if the generator makes none.
    """

    per_cell: bool = False
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class Value:
    """Numbers of any dtype and range, which nothing checks.

    Args:
        blank: What it starts as in a drawn level.
        per_cell: Whether it has an entry for each cell, `[N, H*W]`.
    """

    blank: float = 0
    per_cell: bool = False


Kind: TypeAlias = Position | Flag | Count | Cell | Value
Declared: TypeAlias = dict[str, Kind]
"""The kind of each field, by name."""
