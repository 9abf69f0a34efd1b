"""The engine's functions as `Program`s, which take and return flat lists of tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchgrid.engine.program import Program
from torchgrid.engine.rows import as_words
from torchgrid.engine.transitions import EPISODE_FIELDS, STREAM_FIELDS, Rules, restart
from torchgrid.game import Fields, State
from torchgrid.observe import Observer

# Lengths of example arguments. They differ, so that each becomes a size of its own.
_ROWS, _ENDED, _DEPTH = 3, 2, 4


class Stages:
    """Step, restart and observe are separate, so that each is compiled only for what it depends
    on, and a step in which nothing ends pays nothing for resets.
    """

    def __init__(self, rules: Rules, observer: Observer, level: Fields, threads: bool) -> None:
        self._rules = rules
        self._observer = observer
        self._level = level
        self._device = level["board"].device
        name = type(rules.game).__name__
        self.advance = Program(f"the step of {name}", self._advance, self._step_example, threads)
        self.observe = Program(f"the view of {name}", self._observe, self._world_example, threads)
        self.sight = Program(
            f"the field of view of {name}", self._sight, self._sight_example, False
        )
        self.restart = Program(f"the reset of {name}", self._restart, self._reset_example, False)
        self.restart_chosen = Program(
            f"the masked reset of {name}",
            lambda *flat: self._restart(*flat[:-1], chosen=flat[-1]),
            lambda: [*self._reset_example(), self._zeros((_ENDED,), torch.bool)],
            False,
        )

    def compile(self, strict: bool, masked: bool) -> None:
        for program in (
            self.advance,
            self.observe,
            self.restart_chosen if masked else self.restart,
        ):
            program.compile(strict)

    def _advance(self, *flat: Tensor) -> list[Tensor]:
        world, episode, (action,) = _split(flat, self._level, EPISODE_FIELDS)
        return self._rules.advance(world, episode, action)

    def _observe(self, *flat: Tensor) -> list[Tensor]:
        world = dict(zip(self._level, flat, strict=True))
        return list(self._observer(State.of(world, self._rules.shape)).values())

    def _sight(self, position: Tensor, *flat: Tensor) -> list[Tensor]:
        state = State.of(dict(zip(self._level, flat, strict=True)), self._rules.shape)
        cells, positions, seen = self._rules.game.sight(state, self._observer.window, position)
        return [torch.where(seen, part.long(), -1).contiguous() for part in (cells, positions)]

    def _restart(self, *flat: Tensor, chosen: Tensor | None = None) -> list[Tensor]:
        names = [*self._level, *EPISODE_FIELDS, *STREAM_FIELDS]
        state, supply, (stocked, depth, rows) = _split(flat, names, [*self._level, "level_id"])
        ran_out, before = restart(state, supply, stocked, depth, rows, chosen)
        return [ran_out, *(before[name] for name in self._level)]

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def _world_example(self, rows: int = _ROWS) -> list[Tensor]:
        return [torch.cat([value] * rows) for value in self._level.values()]

    def _step_example(self) -> list[Tensor]:
        episode = [self._zeros((_ROWS,), dtype) for dtype in EPISODE_FIELDS.values()]
        return [*self._world_example(), *episode, self._zeros((_ROWS,))]

    def _sight_example(self) -> list[Tensor]:
        return [self._zeros((_ROWS,)), *self._world_example()]

    def _reset_example(self) -> list[Tensor]:
        dtypes = (EPISODE_FIELDS | STREAM_FIELDS).values()
        state = [*self._world_example(), *(self._zeros((_ROWS,), dtype) for dtype in dtypes)]
        supply = [*self._world_example(_ROWS * _DEPTH), self._zeros((_ROWS * _DEPTH,))]
        rows = torch.arange(_ENDED, device=self._device)
        words = map(as_words, [*state, *supply])
        return [*words, self._zeros((_ROWS,)), self._zeros(()) + _DEPTH, rows]


def _split(
    flat: tuple[Tensor, ...], first: Iterable[str], second: Iterable[str]
) -> tuple[Fields, Fields, list[Tensor]]:
    """Name two leading runs of the arguments, and return the rest as they are."""
    rest = iter(flat)
    return {name: next(rest) for name in first}, {name: next(rest) for name in second}, list(rest)
