"""Rulesets and grids in XLand's own arrays, and files of those."""

import functools
import hashlib
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchgrid.errors import InputError
from torchgrid.game import Fields, Shape
from torchgrid.game.tables import lookup
from torchgrid.games.xland import tiles
from torchgrid.games.xland.conditions import (
    AGENT_AT,
    NEVER,
    OF_GOAL,
    RULE_KINDS,
    TILE_AT,
    takes_two,
)
from torchgrid.games.xland.rulesets import RULE_FIELDS
from torchgrid.games.xland.tiles import COLOURS, GREY_WALL, GROUND, NOTHING, TYPES

MAX_RULES, MAX_FILE_BYTES = 64, 2**31
_KEYS = "goals", "rules", "init_tiles"


def checked(name: str, values: Any, *sizes: int | str) -> Tensor:
    """Whole numbers from 0 to 255 as uint8. A size that is a word may be any above 0."""
    try:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        array = np.asarray(None)
    pairs = zip(array.shape, sizes, strict=False)
    fits = array.ndim == len(sizes) and all(n == s or (type(s) is str and n) for n, s in pairs)
    if array.dtype.kind not in "iu" or not fits:
        wanted = ", ".join(map(str, sizes))
        raise InputError(
            f"{name} must be whole numbers [{wanted}], not {array.dtype} {[*array.shape]}"
        )
    if not 0 <= array.min() <= array.max() <= 255:
        raise InputError(f"{name} has a value outside 0 to 255")
    return torch.from_numpy(array.astype(np.uint8))


def packed(name: str, pairs: Tensor, used: Tensor | None = None) -> Tensor:
    """The tiles of (type, colour) `[N, ..., 2]`, or `GROUND` where they are not `used`."""
    kind, colour = pairs.unbind(-1)
    used = torch.ones_like(kind, dtype=torch.bool) if used is None else used
    known = (kind < len(TYPES)) & (colour < len(COLOURS)) & ((kind > 0) | (colour == 0))
    refuse(used & ~known, name, "has a (type, colour) that XLand does not")
    return torch.where(used, kind * 16 + colour, GROUND)


def refuse(faulty: Tensor, name: str, why: str) -> None:
    if faulty.any():
        raise InputError(f"{name}[{int(faulty.nonzero()[0, 0])}] {why}")


def from_arrays(goals: Tensor, rules: Tensor, shape: Shape) -> Fields:
    """A ruleset's fields, without `tiles`, from XLand's `[N, 5]` and `[N, rules, 7]`."""
    if rules.shape[1] > MAX_RULES:
        raise InputError(f"a ruleset may have {MAX_RULES} rules, not {rules.shape[1]}")
    refuse(goals[:, 0] >= len(OF_GOAL), "goals", "is of a kind that XLand does not have")
    refuse(rules[..., 0] >= RULE_KINDS, "rules", "has a kind that XLand does not have")
    goal, kind = torch.tensor(OF_GOAL)[goals[:, 0].long()], rules[..., 0]
    spot = torch.where((goal == AGENT_AT)[:, None], goals[:, 1:3], goals[:, 3:]).long()
    spot = spot * (goal >= TILE_AT)[:, None]
    refuse((spot >= torch.tensor(shape)).any(1), "goals", "has a position outside the grid")
    two = takes_two(kind)
    product = torch.where(two[..., None], rules[..., 5:], rules[..., 3:5])
    ruleset = {
        "goal_kind": goals[:, 0].clone(),
        "goal_first": packed("goals", goals[:, 1:3], (goal != NEVER) & (goal != AGENT_AT)),
        "goal_second": packed("goals", goals[:, 3:], takes_two(goal)),
        "goal_at": spot[:, 0] * shape[1] + spot[:, 1],
        "rule_kind": kind.clone(),
        "rule_first": packed("rules", rules[..., 1:3], kind > 0),
        "rule_second": packed("rules", rules[..., 3:5], two),
        "rule_product": packed("rules", product, kind > 0),
    }
    for why, faulty in faults(ruleset).items():
        refuse(faulty, "rulesets", f"can't be played: {why}")
    return ruleset


def faults(ruleset: Fields) -> dict[str, Tensor]:
    """What would reach past the outer wall, where XLand's indices wrap round."""
    inputs = torch.cat([ruleset["rule_first"], ruleset["rule_second"]], 1)
    named = torch.cat([inputs, ruleset["goal_first"][:, None], ruleset["goal_second"][:, None]], 1)
    return {
        "a rule may not use up a grey wall": (inputs == GREY_WALL).any(1),
        "a rule or a goal must name a tile, and not (0, 0)": (named == NOTHING).any(1),
    }


def to_arrays(ruleset: Fields) -> Fields:
    """Drawn rulesets as a benchmark's file has them, with the padding last."""
    placed = ruleset["tiles"] * (ruleset["tiles"] != GROUND)
    return {
        "goals": goal_encoding(ruleset, width=1).to(torch.uint8),  # No drawn goal has a position.
        "rules": rule_encoding(ruleset),
        "init_tiles": _padding_last(tiles.codes(placed)),
        "num_rules": (ruleset["rule_kind"] > 0).sum(1, dtype=torch.uint8),
    }


def goal_encoding(ruleset: Fields, width: int) -> Tensor:
    """Return XLand's int64 `[N, 5]` for each goal, on a board of this width.

    That is the goal's kind, the (type, colour) of each tile that it names, any (row, column) that
    it names, and then zeros.
    """
    kind = ruleset["goal_kind"].long()
    condition = lookup(OF_GOAL, kind)[:, None]
    first_tile = tiles.codes(ruleset["goal_first"]).long()
    second_tile = tiles.codes(ruleset["goal_second"]).long()
    position = torch.stack([ruleset["goal_at"] // width, ruleset["goal_at"] % width], 1)

    first_pair = torch.where(condition == NEVER, 0, first_tile)
    first_pair = torch.where(condition == AGENT_AT, position, first_pair)
    second_pair = torch.where(takes_two(condition), second_tile, 0)
    second_pair = torch.where(condition == TILE_AT, position, second_pair)
    return torch.cat([kind[:, None], first_pair, second_pair], 1)


def rule_encoding(ruleset: Fields) -> Tensor:
    """Return XLand's uint8 `[N, rules, 7]`, with the unused rules last, as zeros.

    A rule is its kind, the (type, colour) of its one or two inputs, and those of its product.
    """
    kind, first, second, product = (ruleset[name] for name in RULE_FIELDS)
    has_two_inputs = takes_two(kind)
    second_operand = torch.where(has_two_inputs, second, product)
    third_operand = torch.where(has_two_inputs, product, 0)
    operands = tiles.codes(torch.stack([first, second_operand, third_operand], 2))
    return _padding_last(torch.cat([kind[..., None], operands.flatten(2)], 2))


def _padding_last(rows: Tensor) -> Tensor:
    """Move the rows of `[N, k, size]` that start with 0 to the end, and make them all zeros."""
    used = rows[..., 0] > 0
    rows = torch.where(used[..., None], rows, 0)
    places = torch.where(used, used.cumsum(1), 0)[..., None].expand_as(rows)
    return functional.pad(torch.zeros_like(rows), (0, 0, 1, 0)).scatter_(1, places, rows)[:, 1:]


@dataclass(frozen=True)
class RulesetFile:
    """The rulesets of a file. Two are equal if their contents are, so caches need no path."""

    digest: str
    shape: Shape
    """The size of the grid, on which a goal's position depends."""
    fields: Fields = field(compare=False, repr=False)


def load(path: str, shape: Shape) -> RulesetFile:
    """Read a file of rulesets, unless it is unchanged since it was last read."""
    status = os.stat(path)
    # A copy can keep the size and the time of the last write, but not the time of the last change.
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _load(path, stamp, shape)


@functools.lru_cache(maxsize=2)
def _load(path: str, stamp: tuple[int, ...], shape: Shape) -> RulesetFile:
    try:
        with np.load(path, allow_pickle=False) as file:
            if sum(each.file_size for each in file.zip.infolist()) > MAX_FILE_BYTES:
                raise InputError(f"it holds over {MAX_FILE_BYTES >> 30} GiB: export fewer rulesets")
            return _from_file(file, shape)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not an .npz of plain arrays. A pickle is never opened: export its "
            f"{', '.join(_KEYS)} with numpy.savez"
        ) from None


def _from_file(file: Mapping[str, Any], shape: Shape) -> RulesetFile:
    if missing := [key for key in _KEYS if key not in file]:
        raise InputError(f"it has no array named {' or '.join(missing)}")
    goals = checked("goals", file["goals"], "N", 5)
    rules = checked("rules", file["rules"], len(goals), "rules", 7)
    placed = checked("init_tiles", file["init_tiles"], len(goals), "tiles", 2)
    digest = hashlib.blake2b(digest_size=8)
    for array in (goals, rules, placed):
        digest.update(repr(tuple(array.shape)).encode())
        digest.update(array.contiguous().numpy().data)
    placed = packed("init_tiles", placed, (placed > 0).any(2))
    fields = from_arrays(goals, rules, shape) | {"tiles": placed}
    return RulesetFile(digest.hexdigest(), shape, fields)
