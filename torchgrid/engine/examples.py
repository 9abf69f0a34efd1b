"""States that compiled code is traced with and checked on."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchgrid.engine import batch
from torchgrid.engine.batch import EPISODE, PAUSED, SEQUENCE
from torchgrid.engine.source import Source
from torchgrid.engine.streams import drawn, level_of, streams
from torchgrid.engine.transitions import Rules
from torchgrid.game import Fields

_LEVELS, _STEPS = 31, 8


class Examples:
    """Random play, so every state is one that the game can reach."""

    def __init__(self, rules: Rules, source: Source, device: torch.device) -> None:
        self._rules, self._source, self._device = rules, source, device
        self._first: tuple[Fields, Tensor] | None = None

    def levels(self, rows: int, shift: int = 0) -> tuple[Fields, Tensor]:
        """The game's fields at the start of different levels, and their ids."""
        if self._first is None:
            ids = level_of(drawn(streams(0, _LEVELS, self._device), 0), self._source.count)
            self._first = self._source(ids), ids
        index = (torch.arange(rows, device=self._device) + shift) % _LEVELS
        return {name: value[index] for name, value in self._first[0].items()}, self._first[1][index]

    def start(self, rows: int) -> tuple[Fields, Fields]:
        """The game's fields and the engine's, at the start of different levels."""
        (world, ids), index = self.levels(rows), torch.arange(rows, device=self._device)
        level = {"level_id": ids, **self._source.extent(ids)}
        stream = streams(0, rows, self._device)
        own = {"stream": stream, "episode": index % 5, "event_key": drawn(stream, 0)}
        return world, batch.zeros(EPISODE | SEQUENCE, rows, self._device) | level | own

    def steps(self, rows: int) -> Iterator[tuple[Fields, Fields, Tensor]]:
        """States with actions. Every action is taken, rows end in each way and stay ended, some
        are paused, and the last step has an action out of range.
        """
        rules, (world, own) = self._rules, self.start(rows)
        index, count = torch.arange(rows, device=self._device), len(rules.game.actions)
        limit = rules.limit(world, own)
        own["step_count"] = (limit - 1 - index % (3 * _STEPS)).clamp(min=0)
        own["ending"] = ((index % 17 == 16) * PAUSED).byte()
        action = index % count
        for step in range(1, _STEPS + 1):
            yield world, own, action
            rules.advance(world, own, action)
            action = drawn(own["stream"], step) % count
        yield world, own, torch.where(index == rows // 2, count, action)
