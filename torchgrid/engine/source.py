"""Where levels come from: a game's generator, or a stored bank. Either maps ids to states."""

import time
from typing import Protocol

import torch
from torch import Tensor

from torchgrid.engine.inductor import Function
from torchgrid.engine.program import Program
from torchgrid.engine.rows import true_rows
from torchgrid.errors import InputError
from torchgrid.game import Fields, Game, Shape
from torchgrid.rng import Rng, mix

_LEVEL_KEY = 0x6C6576656C  # keeps a level's numbers apart from those of its steps
_CELLS_AT_ONCE = 2**19  # the generator's temporaries stay in cache
_MAX_TRIES = 20_000
_BUSY_S = 0.3
_COMPILING_S = 0.03  # for each operation, roughly
_MAX_OPERATIONS = 1_200  # a longer generator takes minutes to compile


class Source(Protocol):
    shape: Shape
    count: int | None
    """How many levels there are, or None if every id has one."""
    fields: list[str]
    """The names of the game's state."""

    def __call__(self, ids: Tensor) -> Fields:
        """The first state of each level, in new tensors."""

    def compile(self) -> None:
        """Compile now whatever would be compiled later."""


class Bank:
    """Stored levels, whose ids are their indices.

    Where a directed game's levels don't say which way the agent faces, as in a Sokoban file, each
    counts four times: id `index + direction * len(levels)`.
    """

    def __init__(self, game: Game, levels: Fields, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self._length = len(levels["board"])
        self._turns = "direction" in game.shown() and "direction" not in levels
        self.count: int | None = self._length * (4 if self._turns else 1)
        self.fields = sorted([*levels, "direction"] if self._turns else levels)
        self._levels = {name: value.to(device) for name, value in levels.items()}

    def __call__(self, ids: Tensor) -> Fields:
        index = ids % self._length if self._turns else ids
        levels = {name: value.index_select(0, index) for name, value in self._levels.items()}
        if self._turns:
            levels["direction"] = ids // self._length
        return {name: levels[name] for name in self.fields}

    def compile(self) -> None:
        """A bank only copies rows."""


class Generator:
    """A game's generator, with the retries that it asks for.

    Most games spend a thousandth of their time here, so it starts eager. It is compiled once it
    has cost about as long as compiling takes, or as soon as it is busy if a build is cached.
    """

    count: int | None = None

    def __init__(self, game: Game, device: torch.device, compile: bool, threads: bool) -> None:
        self.shape = game.shape
        self._game = game
        keys = torch.arange(3, device=device)
        self.fields = sorted(game.generate(Rng(keys)).fields())
        self._may_compile = compile
        self._eager_s = 0.0

        def program(role: str, function: Function) -> Program:
            name = f"the {role} of {type(game).__name__}"
            return Program(name, function, lambda: [keys.clone(), keys.clone()], threads)

        self._builder = program("generator", self._generate)
        self._prober = None if game.feasible(Rng(keys)) is None else program("retries", self._probe)

    def __call__(self, ids: Tensor) -> Fields:
        start = time.perf_counter()
        at_once = len(ids) if ids.is_cuda else _CELLS_AT_ONCE // (self.shape[0] * self.shape[1])
        parts = [self._valid_levels(part) for part in ids.split(max(at_once, 1024))]
        columns = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        self._eager_s += time.perf_counter() - start
        if self._may_compile and self._eager_s > _BUSY_S:
            wanted = sum(p.operations for p in self._compilable() if not p.cached())
            if self._eager_s > wanted * _COMPILING_S:
                self.compile()
        return dict(zip(self.fields, columns, strict=True))

    def compile(self) -> None:
        for program in self._compilable() if self._may_compile else ():
            program.compile(strict=False)
        self._may_compile = False

    def _compilable(self) -> list[Program]:
        return [p for p in (self._builder, self._prober) if p and p.operations <= _MAX_OPERATIONS]

    def _generate(self, keys: Tensor, level_keys: Tensor) -> list[Tensor]:
        level = self._game.generate(Rng(keys, level_keys))
        fields = level.fields()
        return [level.valid(), *(fields[name].clone().contiguous() for name in sorted(fields))]

    def _probe(self, keys: Tensor, level_keys: Tensor) -> list[Tensor]:
        feasible = self._game.feasible(Rng(keys, level_keys))
        assert feasible is not None
        return [feasible, keys.clone()]

    def _valid_levels(self, ids: Tensor) -> list[Tensor]:
        keys = level_keys = mix(ids ^ _LEVEL_KEY, 1)
        if self._prober is not None:
            (keys,) = self._first_valid(self._prober, keys, level_keys)
        return self._first_valid(self._builder, keys, level_keys)

    def _first_valid(self, program: Program, keys: Tensor, level_keys: Tensor) -> list[Tensor]:
        """For each key the result of its first valid try, which is exact rejection sampling."""
        valid, *levels = program.run(keys, level_keys)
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
            valid, *again = program.run(retries, level_keys[failed].repeat_interleave(tries))
            found, first = valid.view(-1, tries).max(1)
            chosen = (torch.arange(len(failed), device=keys.device) * tries + first)[found]
            for field, new in zip(levels, again, strict=True):
                field.index_copy_(0, failed[found], new.index_select(0, chosen))
            tried, failed = tried + tries, failed[~found]
        return levels
