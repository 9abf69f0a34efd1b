"""Levels made ahead of time, a few for each row, so that a reset is only a copy."""

import torch

from torchgrid.engine.batch import Batch
from torchgrid.engine.rows import copy_rows, true_rows
from torchgrid.engine.source import Source
from torchgrid.engine.streams import drawn, level_of

MIN_DEPTH = 4
_BUDGET_BYTES = 2**23
_BUDGET_LEVELS = 2**16


class Supply:
    """A ring of `depth` levels for each row. Episode `e` of a row lies in slot `e % depth`.

    The contents follow from each row's stream and episode number, so snapshots leave them out.
    """

    def __init__(self, source: Source, batch: Batch) -> None:
        self._source, self._own = source, batch.own
        episode = batch.own["episode"]
        rows, level_bytes = len(episode), 8 + sum(v[0].nbytes for v in batch.world.values())
        affordable = min(_BUDGET_BYTES // level_bytes, _BUDGET_LEVELS) // rows
        self.depth = max(MIN_DEPTH, 2 ** (affordable.bit_length() - 1) if affordable else 0)
        self.ring = {
            name: value.new_empty((rows * self.depth, *value.shape[1:]))
            for name, value in batch.world.items()
        }
        self._ids = episode.new_empty(rows * self.depth)
        self._stocked = torch.zeros_like(episode)  # each row's first episode with no level ready
        self.arguments = source.extents | {
            "level_id": self._ids,
            "stocked": self._stocked,
            "depth": episode.new_tensor(self.depth),
            "extents": episode.new_tensor(len(source.extents["level_limit"])),
        }
        self.clear()

    def clear(self) -> None:
        self._stocked.zero_()
        # Start shallow, so that a short run does not pay for levels that it never plays.
        self._ahead = min(self.depth, max(2, 64 // len(self._stocked)))

    def refill(self) -> int:
        """Top up every row, and return how many levels each now has."""
        stream, episode, ahead = self._own["stream"], self._own["episode"], self._ahead
        self._ahead = min(self.depth, 2 * ahead)
        short = true_rows(self._stocked < episode + ahead)
        upcoming = episode[short, None] + torch.arange(ahead, device=episode.device)
        missing = true_rows((upcoming >= self._stocked[short, None]).view(-1))
        for part in missing.split(2**16):
            rows = short.index_select(0, part // ahead)
            episodes = upcoming.view(-1).index_select(0, part)
            ids = level_of(drawn(stream.index_select(0, rows), episodes), self._source.count)
            slots = rows * self.depth + (episodes & (self.depth - 1))
            copy_rows(self._ids, slots, ids)
            for name, value in self._source(ids).items():
                copy_rows(self.ring[name], slots, value)
        torch.add(episode, ahead, out=self._stocked)
        return ahead
