"""Levels made ahead of time, a few for each row, so that a reset is only a copy."""

import torch
from torch import Tensor

from torchgrid.engine.rows import copy_rows, true_rows
from torchgrid.engine.source import Source
from torchgrid.game import Fields
from torchgrid.rng import mix

MIN_DEPTH = 4
_BUDGET_BYTES = 2**23
_BUDGET_LEVELS = 2**16


def streams(seed: int, rows: int, device: torch.device) -> Tensor:
    """The key `[N]` of each row's own sequence of levels."""
    root = mix(torch.tensor(seed, device=device), 1)
    return mix(mix(root, 1), torch.arange(rows, device=device))


def level_ids(stream: Tensor, episode: Tensor, count: int | None) -> Tensor:
    """The level of a stream's episode. Ids have 53 bits, so they pass through JSON whole."""
    ids = (mix(stream, episode) >> 11) & (2**53 - 1)
    return ids if count is None else ids % count


class Supply:
    """A ring of `depth` levels for each row. Episode `e` of a row lies in slot `e % depth`.

    The contents follow from each row's stream and episode number, so snapshots leave them out.
    """

    def __init__(self, source: Source, sample: Fields, rows: int) -> None:
        self._source = source
        level_bytes = sum(value[0].nbytes for value in sample.values())
        affordable = min(_BUDGET_BYTES // level_bytes, _BUDGET_LEVELS) // rows
        self.depth = max(MIN_DEPTH, 2 ** (affordable.bit_length() - 1) if affordable else 0)
        self.levels = {
            name: value.new_empty((rows * self.depth, *value.shape[1:]))
            for name, value in sample.items()
        }
        self.stocked = sample["level_id"].new_zeros(rows)
        """The first episode of each row that has no level ready."""
        self.clear()

    def clear(self) -> None:
        self.stocked.zero_()
        # Start shallow, so that a short run does not pay for levels that it never plays.
        self._ahead = min(self.depth, max(2, 64 // len(self.stocked)))

    def refill(self, stream: Tensor, episode: Tensor) -> int:
        """Top up every row, and return how many levels each now has."""
        ahead = self._ahead
        self._ahead = min(self.depth, 2 * ahead)
        short = true_rows(self.stocked < episode + ahead)
        upcoming = episode[short, None] + torch.arange(ahead, device=episode.device)
        missing = true_rows((upcoming >= self.stocked[short, None]).view(-1))
        for part in missing.split(2**16):
            rows = short.index_select(0, part // ahead)
            episodes = upcoming.view(-1).index_select(0, part)
            ids = level_ids(stream.index_select(0, rows), episodes, self._source.count)
            slots = rows * self.depth + (episodes & (self.depth - 1))
            for name, value in {**self._source(ids), "level_id": ids}.items():
                copy_rows(self.levels[name], slots, value)
        torch.add(episode, ahead, out=self.stocked)
        return ahead
