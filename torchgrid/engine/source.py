"""Where levels come from: a game's generator, or a stored bank. Either maps ids to states."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchgrid.compiler.deferred import Deferred
from torchgrid.compiler.job import Job
from torchgrid.engine.batch import EXTENT
from torchgrid.engine.rows import true_rows
from torchgrid.engine.setup import Setup, Stored
from torchgrid.errors import InputError
from torchgrid.game import Fields, Game, Rng
from torchgrid.game.rng import mix
from torchgrid.game.schema import schema_of

_LEVEL_KEY = 0x6C6576656C  # keeps a level's numbers apart from those of its steps
_CELLS_AT_ONCE = 2**19  # the generator's temporaries stay in cache
_MAX_TRIES = 20_000


class Source(ABC):
    count: int | None = None
    """How many levels there are, or None if every id has one."""
    fields: list[str]
    """The names of the game's state."""
    extents: Fields
    """The fields of `EXTENT`. Those of a level are at its id, modulo their length."""

    @abstractmethod
    def __call__(self, ids: Tensor) -> Fields:
        """The first state of each level, in new tensors."""

    def extent(self, ids: Tensor) -> Fields:
        index = ids % len(self.extents["level_limit"])
        return {name: self.extents[name][index] for name in EXTENT}

    def compile(self) -> None:  # noqa: B027 - a bank only copies rows
        """Compile now whatever might be compiled later."""


def source_of(setup: Setup) -> Source:
    if setup.levels is None:
        return Generator(setup.rules.game, setup.device, setup.compile, setup.threads)
    return Bank(setup.rules.game, setup.levels, setup.device)


class Bank(Source):
    """Stored levels, whose ids are their indices.

    Where a directed game's levels don't say which way the agent faces, as in a Sokoban file, each
    counts four times: id `index + direction * len(levels)`.
    """

    def __init__(self, game: Game, stored: Stored, device: torch.device) -> None:
        levels = stored.states
        self.extents = {name: value.to(device) for name, value in stored.extents.items()}
        self._length = len(levels["board"])
        self._turns = "direction" in schema_of(game).shown and "direction" not in levels
        self.count = self._length * (4 if self._turns else 1)
        self.fields = sorted([*levels, "direction"] if self._turns else levels)
        self._levels = {name: value.to(device) for name, value in levels.items()}

    def __call__(self, ids: Tensor) -> Fields:
        index = ids % self._length if self._turns else ids
        levels = {name: value.index_select(0, index) for name, value in self._levels.items()}
        if self._turns:
            levels["direction"] = ids // self._length
        return {name: levels[name] for name in self.fields}


class Generator(Source):
    """A game's generator, with the retries that it asks for.

    Most games spend a thousandth of their time here, so compiling it is deferred.
    """

    def __init__(self, game: Game, device: torch.device, compile: bool, threads: bool) -> None:
        self._game = game
        self.fields = schema_of(game).generated
        extent = torch.tensor([*game.shape, game.time_limit(game.shape)], device=device)
        self.extents = {
            name: value.clone() for name, value in zip(EXTENT, extent.split(1), strict=True)
        }

        def deferred(role: str, function: Callable[..., list[Tensor]]) -> Deferred:
            name = f"the {role} of {type(game).__name__}"
            job = Job(name, functools.partial(function, game), _keys, threads, checked_rows=61)
            return Deferred(job, device, compile)

        self._builder = deferred("generator", _generate)
        probes = game.feasible(Rng(torch.arange(2, device=device))) is not None
        self._prober = deferred("retries", _probe) if probes else None

    def __call__(self, ids: Tensor) -> Fields:
        height, width = self._game.shape
        at_once = len(ids) if ids.is_cuda else _CELLS_AT_ONCE // (height * width)
        parts = [self._valid_levels(part) for part in ids.split(max(at_once, 1024))]
        columns = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return dict(zip(self.fields, columns, strict=True))

    def compile(self) -> None:
        for program in filter(None, (self._builder, self._prober)):
            program.compile()

    def _valid_levels(self, ids: Tensor) -> list[Tensor]:
        keys = level_keys = mix(ids ^ _LEVEL_KEY, 1)
        if self._prober is not None:
            (keys,) = self._first_valid(self._prober, keys, level_keys)
        return self._first_valid(self._builder, keys, level_keys)

    def _first_valid(self, program: Deferred, keys: Tensor, level_keys: Tensor) -> list[Tensor]:
        """For each key the result of its first valid try, which is exact rejection sampling."""
        valid, *levels = program(keys, level_keys)
        if keys.is_meta:
            return levels
        tried, failed = 1, true_rows(~valid)
        while len(failed):
            if tried > _MAX_TRIES:
                raise InputError(
                    f"{self._game} found no valid level in {_MAX_TRIES:,} tries: "
                    "give it a larger board or fewer things to fit"
                )
            # A call costs much the same for few rows, so stragglers make many tries at once.
            tries = max(1, min(tried, 2048 // len(failed)))
            counter = torch.arange(tried, tried + tries, device=keys.device)
            # Rng counts its own draws up from the key, so the tries count from another.
            retries = mix(mix(keys[failed, None], 0) ^ _LEVEL_KEY, counter).view(-1)
            valid, *again = program(retries, level_keys[failed].repeat_interleave(tries))
            found, first = valid.view(-1, tries).max(1)
            chosen = (torch.arange(len(failed), device=keys.device) * tries + first)[found]
            for field, new in zip(levels, again, strict=True):
                field.index_copy_(0, failed[found], new.index_select(0, chosen))
            tried, failed = tried + tries, failed[~found]
        return levels


def _generate(game: Game, keys: Tensor, level_keys: Tensor) -> list[Tensor]:
    level = game.generate(Rng(keys, level_keys))
    fields = level.fields()
    return [level.valid(), *(fields[name].clone().contiguous() for name in sorted(fields))]


def _probe(game: Game, keys: Tensor, level_keys: Tensor) -> list[Tensor]:
    feasible = game.feasible(Rng(keys, level_keys))
    assert feasible is not None
    return [feasible, keys.clone()]


def _keys(rows: int) -> Iterator[list[Tensor]]:
    yield [mix(torch.arange(rows), salt) for salt in (1, 2)]
