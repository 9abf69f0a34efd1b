"""The engine's public face: a batch of episodes that steps and restarts itself."""

import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Protocol

import torch
from tensordict import TensorDict
from torch import Tensor

from torchgrid.engine import checks, memory, snapshot
from torchgrid.engine.close_up import CloseUp
from torchgrid.engine.inductor import Function
from torchgrid.engine.rows import as_words, like, true_rows, with_rows
from torchgrid.engine.source import Bank, Generator, Source
from torchgrid.engine.stages import Stages
from torchgrid.engine.supply import Supply, streams
from torchgrid.engine.transitions import EPISODE_FIELDS, PAUSED, RESULTS, STREAM_FIELDS, Rules
from torchgrid.errors import InputError, check_int
from torchgrid.game import Fields, State
from torchgrid.observe import Observer

MAX_SEED = 2**63 - 1
MAX_ENVS = 2**22
_CLOSE_UPS = 256
_THREADS_FROM = 1024  # rows; below that, starting threads costs more than they save


class Sampler(Protocol):
    """Chooses the level of each episode that starts."""

    def sample(self, rows: Tensor) -> Tensor:
        """An int64 level id for each of `rows` `[M]`."""


@dataclass(frozen=True)
class Setup:
    """Everything that a `Sim` is built from, already checked."""

    rules: Rules
    observer: Observer
    levels: Fields | None
    num_envs: int
    device: torch.device
    compile: bool
    strict: bool
    """Whether a failure to compile is an error."""


class Sim:
    """Steps a batch of games with none of TorchRL's bookkeeping. Get one from `env.sim`.

    Results are plain dicts of new tensors, which the engine never changes afterwards.
    """

    @torch.inference_mode(False)
    def __init__(self, setup: Setup, seed: int | None, sampler: Sampler | None = None) -> None:
        self.setup = setup
        self.game = setup.rules.game
        self.shape = setup.rules.shape
        self.num_envs = rows = setup.num_envs
        self.device = device = setup.device
        self.sampler = sampler

        memory.keep_freed_memory()
        threads = rows >= _THREADS_FROM and torch.get_num_threads() > 1
        self.source: Source = (
            Generator(self.game, device, setup.compile, threads)
            if setup.levels is None
            else Bank(self.game, setup.levels, self.shape, device)
        )
        first = torch.zeros(1, dtype=torch.int64, device=device)
        level = self.source(first)
        self.sample = setup.observer(State.of(level, self.shape))
        """One row's observation, for its shapes and types."""
        checks.check_size(rows, level, self.sample)
        self._world = {name: v.new_zeros((rows, *v.shape[1:])) for name, v in level.items()}
        self._state = self._world | {
            name: torch.zeros(rows, dtype=dtype, device=device)
            for name, dtype in (EPISODE_FIELDS | STREAM_FIELDS).items()
        }
        self.state = TensorDict(self._state, [rows], device=device)
        """The live state, with each board flat. Read it; change it through `set_state`."""

        self._supply = Supply(self.source, level | {"level_id": first}, rows)
        self._stages = Stages(setup.rules, setup.observer, level, threads)
        self._world_arguments = list(self._world.values())
        self._step_arguments = [*self._world_arguments, *(self._state[k] for k in EPISODE_FIELDS)]
        self._observed = ("observation", *self.game.shown())
        self._returned = (*RESULTS, *self._observed)
        self._action_shape = torch.Size([rows])
        self._host_is_near = device.type == "cpu"  # whether reading a value costs no wait
        at_once = memory.REUSED_BYTES // self.sample["observation"].nbytes
        self._piece = max(1, at_once // 8) if self._host_is_near and rows > at_once else 0
        self._worst_status = first[0]
        self._choose_calls()
        self._close_ups: dict[int, CloseUp] = {}
        self.started = False
        self._last: tuple[Sequence[Tensor], Tensor | None, Sequence[Tensor] | None] | None
        self._last = None
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Start every row's sequence of levels anew, from the next reset on."""
        seed = secrets.randbits(63) if seed is None else check_int("seed", seed, 0, MAX_SEED)
        self._state["stream"].copy_(streams(seed, self.num_envs, self.device))
        self._state["episode"].zero_()
        self._empty_supply()

    def reset(self, mask: Tensor | None = None, level_ids: Any = None) -> Fields:
        """Start a new episode in every row, or in those of `mask` `[N]`, and observe all.

        With `level_ids` `[N]`, the rows play those levels and keep their place in their sequence.
        """
        ids = None if level_ids is None else self._checked_ids(level_ids, self.num_envs)
        rows = torch.arange(self.num_envs, device=self.device)
        if mask is not None and self.started:
            mask = torch.as_tensor(mask, device=self.device)
            if mask.dtype != torch.bool or mask.numel() != self.num_envs:
                raise InputError(f"the reset mask must be bool [{self.num_envs}]")
            rows = true_rows(mask.reshape(-1))
        self._start()
        if len(rows) and ids is not None:
            self._load(rows, ids[rows])
        elif len(rows):
            self._restart(rows)
        self._last = None
        return self.observe()

    def step(self, actions: Tensor) -> Fields:
        """Act, and start a new episode in each row that ends.

        The observation is then the new episode's first; `last_observation` has the old one's
        last. The other results, `level_id` among them, belong to the step just taken.
        """
        status, *results = self._advance(*self._step_arguments, self._checked(actions))
        rows = before = None
        if not self._host_is_near and self.sampler is None:
            self._worst_status = torch.minimum(self._worst_status, status)
            before = self._restart(
                torch.arange(self.num_envs, device=self.device), results[1].view(-1)
            )
        elif ended := status.item():
            if ended < 0:
                raise checks.out_of_range(self._checked(actions), len(self.game.actions))
            rows = true_rows(results[1].view(-1))
            before = self._restart(rows)
        observed = self._observe_all(*self._world_arguments)
        self._last = observed, rows, before
        results += observed
        return dict(zip(self._returned, results))  # noqa: B905 - `strict` costs 2% of a small step

    def advance(self, actions: Tensor | Sequence[int], mask: Tensor | None = None) -> Fields:
        """Act, and never reset. A row that has ended, or is outside `mask` `[N]`, stays as it is
        with reward 0.
        """
        actions, ending = self._checked(actions), self._state["ending"]
        if mask is not None:
            ending |= ~mask.reshape(-1) * torch.full_like(ending, PAUSED)
        status, *results = self._advance(*self._step_arguments, actions)
        if mask is not None:
            ending &= PAUSED - 1
        if not status.is_meta and status.item() < 0:
            raise checks.out_of_range(actions, len(self.game.actions))
        self._last = None
        results += self._observe_all(*self._world_arguments)
        return dict(zip(self._returned, results, strict=True))

    def observe(self) -> Fields:
        return dict(zip(self._observed, self._observe_all(*self._world_arguments), strict=True))

    def close_up(self, row: int) -> CloseUp:
        if row not in self._close_ups:
            if len(self._close_ups) >= _CLOSE_UPS:
                self._close_ups.clear()
            compile = self.compiled and self._host_is_near
            sight = self._stages.sight
            self._close_ups[row] = CloseUp(self._state, [*self._world], row, sight, compile)
        return self._close_ups[row]

    def last_observation(self) -> Fields:
        """What each row observed after the latest step, before any reset."""
        if self._last is None:
            return self.observe()
        observed, rows, before = self._last
        if before is not None:
            ended = self._observe_some(*map(like, before, self._world_arguments))
            observed = ended if rows is None else [*map(with_rows, observed, repeat(rows), ended)]
        return dict(zip(self._observed, observed, strict=True))

    def step_states(self, states: Fields, actions: Tensor) -> None:
        """Step any number of other states in place, under this batch's rules."""
        self._stages.advance.run(*(states[k] for k in (*self._world, *EPISODE_FIELDS)), actions)

    def refill(self) -> int:
        """Make the coming levels now, as `step` does when it must. Returns how many a row has."""
        self._raise_late_errors()
        self._restarts_left = self._supply.refill(self._state["stream"], self._state["episode"])
        return self._restarts_left

    def get_state(self) -> TensorDict:
        """A copy of all that the future depends on, apart from a sampler's own state."""
        self.require_reset()
        return snapshot.take(self.state, self.game, self.shape)

    def set_state(self, state: TensorDict) -> None:
        fields = snapshot.checked(state, self.state, self.game, self.shape)
        self._start()
        for name, value in fields.items():
            self._state[name].copy_(value)
        self._last = None
        self._empty_supply()

    def to(self, device: torch.device) -> "Sim":
        """The same episodes on another device."""
        return _rebuild(replace(self.setup, device=device), *self.__reduce__()[1][1:])

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _rebuild, (self.setup, self.sampler, self._state, self.started)

    @property
    def restarted(self) -> bool:
        """Whether the latest step may have started new episodes."""
        return self._last is not None and self._last[2] is not None

    @property
    def compiled(self) -> bool:
        return self._stages.advance.compiled

    def require_reset(self) -> None:
        if not self.started:
            raise InputError("no episode has started: call reset() first")

    def _start(self) -> None:
        if not self.started and self.setup.compile:
            self._stages.compile(self.setup.strict, not self._host_is_near)
            self._choose_calls()
        self.started = True

    def _choose_calls(self) -> None:
        """The cheapest way to run each stage at this batch size."""
        advance, observe = self._stages.advance, self._stages.observe
        action = self._state["step_count"]  # any int64 `[N]` does for a plan
        self._advance = advance.sized([*self._step_arguments, action], reused=1)  # the status
        self._observe_all: Function
        self._observe_some: Function
        if self._piece:
            self._observe_all, self._observe_some = (
                memory.InPieces(observe, self._piece, [*self.sample.values()]) for _ in range(2)
            )
        else:
            self._observe_all = observe.sized(self._world_arguments)
            self._observe_some = observe.run

    def _empty_supply(self) -> None:
        self._supply.clear()
        self._restarts_left = 0

    @functools.cached_property
    def _restart_arguments(self) -> list[Tensor]:
        supply = self._supply
        depth = torch.full((), supply.depth, device=self.device)
        words = map(as_words, [*self._state.values(), *supply.levels.values()])
        return [*words, supply.stocked, depth]

    def _restart(self, rows: Tensor, chosen: Tensor | None = None) -> Sequence[Tensor]:
        """Give `rows`, or the `chosen` among them, their next level. Returns their old state."""
        if self.sampler is not None:
            before = [value[rows] for value in self._world_arguments]
            self._load(rows, self._checked_ids(self.sampler.sample(rows), len(rows)))
            return before
        if not self._restarts_left:
            self.refill()
        if chosen is None:
            ran_out, *old = self._stages.restart.run(*self._restart_arguments, rows)
        else:
            _, *old = self._stages.restart_chosen.run(*self._restart_arguments, rows, chosen)
        if not self._host_is_near:
            self._restarts_left -= 1  # at worst, some row has ended at every step
        elif ran_out.item():
            self._restarts_left = 0
        return old

    def _load(self, rows: Tensor, ids: Tensor) -> None:
        for name, value in self.source(ids).items():
            self._state[name][rows] = value
        for name in EPISODE_FIELDS:
            self._state[name][rows] = ids if name == "level_id" else 0

    def _checked(self, actions: Any) -> Tensor:
        if (
            self.started
            and type(actions) is Tensor
            and actions.dtype is torch.int64
            and actions.shape == self._action_shape
            and actions.device == self.device
        ):
            return actions.contiguous()
        self.require_reset()
        return checks.whole_numbers("actions", actions, self.num_envs, self.device)

    def _checked_ids(self, level_ids: Any, length: int) -> Tensor:
        return checks.checked_ids(level_ids, length, self.device, self.source.count)

    def _raise_late_errors(self) -> None:
        """Where `step` does not wait for the device, this reports what it could not."""
        if not self._host_is_near and not self._worst_status.is_meta and self._worst_status < 0:
            self._worst_status = torch.zeros_like(self._worst_status)
            raise InputError(
                "a recent step was skipped, as an action was out of range: "
                f"use 0 to {len(self.game.actions) - 1}"
            )


def _rebuild(setup: Setup, sampler: Sampler | None, state: Fields, started: bool) -> Sim:
    sim = Sim(setup, 0, sampler)
    for name, value in state.items():
        sim.state[name].copy_(value)
    if started:
        sim._start()
    return sim
