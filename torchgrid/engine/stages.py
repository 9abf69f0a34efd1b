"""The engine's functions as `Program`s, which take and return flat lists of tensors."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from torchgrid.compiler.job import Function, Job
from torchgrid.compiler.program import Program
from torchgrid.engine.batch import COUNTERS, EPISODE, EXTENT, SEQUENCE
from torchgrid.engine.examples import Examples
from torchgrid.engine.rows import as_words
from torchgrid.engine.setup import Setup
from torchgrid.engine.source import Source
from torchgrid.engine.transitions import progress, restart
from torchgrid.game import Fields

_CHECKED_BYTES = 2**23
_COUNTED = (*COUNTERS, "level_id")


class Stages:
    """Step, restart and observe are separate, so that each is compiled only for what it depends
    on, and a step in which nothing ends pays nothing for resets.
    """

    def __init__(self, setup: Setup, source: Source, names: list[str], row_bytes: int) -> None:
        self._setup, self._rules, self._source = setup, setup.rules, source
        self._names, self.actions = names, len(setup.rules.game.actions)
        self._sizes = EXTENT[:2] if setup.rules.padded else ()
        self._supply = ["level_id", "stocked", "depth", *(*EXTENT, "extents") * setup.rules.padded]
        self._examples = Examples(setup.rules, source, setup.device)
        self._checked_rows = max(self.actions, min(251, _CHECKED_BYTES // row_bytes))
        self._title = type(setup.rules.game).__name__
        self.advance = self._program("step", self._advance, self._step_examples)
        self.observe = self._program("view", self._observe, self._view_examples)
        job = Job("the counters", _counters, self._counter_examples)
        self.counters = Program(job, setup.device, setup.num_envs)

    def step_arguments(self, world: Fields, own: Fields) -> list[Tensor]:
        """All but the actions."""
        return [*(world[name] for name in self._names), *(own[name] for name in EPISODE)]

    def view_arguments(self, world: Fields, own: Fields) -> list[Tensor]:
        return [*(world[name] for name in self._names), *(own[name] for name in self._sizes)]

    def counter_arguments(self, own: Fields) -> list[Tensor]:
        return [own[name] for name in _COUNTED]

    def restart_arguments(
        self, world: Fields, own: Fields, ring: Fields, supply: Fields
    ) -> list[Tensor]:
        """All but the rows. The program returns a flag, and then their old `view_arguments`."""
        words = [as_words(fields[name]) for fields in (world, ring) for name in self._names]
        return [*words, *(own[k] for k in EPISODE | SEQUENCE), *(supply[k] for k in self._supply)]

    def restart(self, masked: bool, depth: int) -> Program:
        """It takes the indices of the rows to restart, or if `masked` a flag for each row."""
        setup, name = self._setup, f"the {'masked ' * masked}reset of {self._title}"
        examples = functools.partial(self._restart_examples, masked, depth)
        job = Job(name, self._restart, examples, checked_rows=self._checked_rows, any_width=True)
        return Program(job, setup.device, setup.num_envs if masked else None)

    def _program(
        self, role: str, function: Function, examples: Callable[[int], Iterable[list[Tensor]]]
    ) -> Program:
        setup = self._setup
        job = Job(
            f"the {role} of {self._title}", function, examples, setup.threads, self._checked_rows
        )
        return Program(job, setup.device, setup.num_envs)

    def _advance(self, *flat: Tensor) -> list[Tensor]:
        world, episode = named(flat, self._names, EPISODE)
        return self._rules.advance(world, episode, flat[-1])

    def _observe(self, *flat: Tensor) -> list[Tensor]:
        world, sizes = named(flat, self._names, self._sizes)
        return list(self._setup.observer(self._rules.state(world, sizes)).values())

    def _restart(self, *flat: Tensor) -> list[Tensor]:
        world, ring, own, supply = named(
            flat, self._names, self._names, EPISODE | SEQUENCE, self._supply
        )
        rows, chosen = flat[-1], None
        if rows.dtype == torch.bool:
            rows, chosen = torch.arange(rows.shape[0], device=rows.device), rows
        sizes = [own[name][rows] for name in self._sizes]
        ran_out, before = restart(world, own, ring, supply, rows, chosen)
        return [ran_out, *before.values(), *sizes]

    def _step_examples(self, rows: int) -> Iterator[list[Tensor]]:
        for world, own, action in self._examples.steps(rows):
            yield [*self.step_arguments(world, own), action]

    def _view_examples(self, rows: int) -> Iterator[list[Tensor]]:
        for world, own, _ in itertools.islice(self._examples.steps(rows), 0, None, 8):
            yield self.view_arguments(world, own)

    def _counter_examples(self, rows: int) -> Iterator[list[Tensor]]:
        _, own = self._examples.start(rows)
        index = torch.arange(rows, device=self._setup.device)
        own |= {
            "ending": index.byte() % 8,
            "step_count": index % 3,
            "episode_reward": index.float() / 2,
        }
        yield self.counter_arguments(own)

    def _restart_examples(self, masked: bool, depth: int, rows: int) -> Iterator[list[Tensor]]:
        device, extents = self._setup.device, self._source.extents
        if not masked or rows != self._setup.num_envs:  # torch.compile alone needs the real sizes
            depth, extents = (
                4,
                {name: torch.arange(3, device=device) + len(name) for name in EXTENT},
            )
        index = torch.arange(rows, device=device)
        for spare in (1, 2):  # levels left in each row
            world, own = self._examples.start(rows)
            own |= {
                "ending": index.byte() % 8,
                "step_count": index + 1,
                "episode_reward": index.float() / 2,
            }
            ring, coming = self._examples.start(rows * depth, shift=spare)
            supply = extents | {
                "level_id": coming["level_id"],
                "stocked": own["episode"] + spare,
                "depth": torch.tensor(depth, device=device),
                "extents": torch.tensor(len(extents["level_limit"]), device=device),
            }
            ended = index % 3 != spare
            which = ended if masked else index[ended]
            yield [*self.restart_arguments(world, own, ring, supply), which]


def _counters(*flat: Tensor) -> list[Tensor]:
    """`PROGRESS`, and `is_init` now and right after a step."""
    (episode,) = named(flat, _COUNTED)
    is_init = episode["step_count"][:, None] == 0
    return [*progress(episode), is_init, torch.zeros_like(is_init)]


def named(flat: Iterable[Tensor], *groups: Iterable[str]) -> list[Fields]:
    """Name leading runs of the arguments."""
    rest = iter(flat)
    return [{name: next(rest) for name in group} for group in groups]
