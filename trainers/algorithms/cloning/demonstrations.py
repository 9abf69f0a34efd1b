"""The demonstrations that a run may learn from: those of its task, its view and its levels."""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from tensordict import TensorDict
from torch import Tensor

from torchgrid.engine.level_source import Generator, Source
from torchgrid.engine.sim import Sim
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.game import State
from torchgrid.games import registry
from torchgrid.solver.demo_files import Demos, load_demos, options_of
from torchgrid.trainers.config.schema import Config

_CHECKED_EPISODES, _MOST_STORED = 256, 2**32


@dataclass(frozen=True)
class Chosen:
    data: TensorDict
    returns: Tensor
    """The discounted return from each row of `data` on."""
    steps: Tensor
    """The rows of `data` to learn from."""
    levels: Tensor | None
    """A hash of each of their levels, if those are known."""


def chosen_demos(sim: Sim, config: Config, folder: str | None) -> Chosen:
    """Load the demonstrations. A run with stored levels, a split or a `level_count` gets those of
    its own levels alone.
    """
    if folder is None:
        raise InputError("--algo bc needs --bc.data, a folder that `torchgrid demos` wrote")
    demos = load_demos(Path(folder))
    own = _task_of(demos, sim, config)
    levels = (
        _guessed_levels(demos, own, config, folder)
        if demos.level_hashes is None
        else demos.level_hashes
    )
    returns = returns_of(demos.steps["next", "reward"], demos.steps["is_init"], config.ppo.gamma)
    steps, env = torch.arange(len(demos.steps)), config.env
    if not (env.levels or env.split or env.level_count):
        return Chosen(demos.steps, returns, steps, levels)
    if levels is None:
        if env.split or env.level_count:
            raise InputError(
                f"{folder} does not say which levels it holds, so it can't be kept to "
                "[env] split or level_count: write it again"
            )
        return Chosen(demos.steps, returns, steps, None)
    allowed = own.source.hashes(torch.arange(own.source.count or 0, device=sim.device))
    kept = torch.isin(levels, allowed)
    if not kept.any():
        raise InputError(
            f"none of the demonstrations in {folder} is of a training level: give "
            "`torchgrid demos` the same --env.levels, --env.split and --env.level-count"
        )
    if not kept.all():
        print(
            f"torchgrid: {int(kept.sum()):,} of the {len(kept):,} demonstrations are of training "
            "levels, and the others are left out",
            file=sys.stderr,
        )
    return Chosen(demos.steps, returns, steps[kept[demos.steps["traj_ids"]]], levels[kept])


def _task_of(demos: Demos, sim: Sim, config: Config) -> Sim:
    """Return the `Sim` of the demonstrations' task, which in a mixture is one of its parts."""
    data, tasks = demos.steps, registry.tasks_of(config.env.id) or [config.env.id]
    for name, sample in sim.sample.items():
        found = [*data[name].shape[1:]] if name in data else "absent"
        if found != [*sample.shape[1:]]:
            raise InputError(
                f"the demonstrations don't fit {config.env.id}: {name!r} is {found} there, "
                f"and {[*sample.shape[1:]]} here"
            )
    if data["action"].max() >= len(sim.game.actions):
        raise InputError(f"the demonstrations have an 'action' that {config.env.id} lacks")
    parts = getattr(sim, "parts", [sim])
    own = dict(zip(tasks, parts, strict=True)).get(demos.id)
    if own is None:  # those of an instance of a `Game` go by its class, or by an id that equals it
        names = ((p, (type(p.game).__name__, registry.name_of(p.game))) for p in parts)
        own = next((part for part, known in names if demos.id in known), None)
    if own is None:
        raise InputError(
            f"the demonstrations are of {demos.id}, not of {config.env.id}: clone them on their "
            f"own task, and score the clone with `torchgrid eval DIR --env {config.env.id}`"
        )
    here = options_of(own)
    for name, value in (demos.options or {}).items():
        if here.get(name, value) != value:
            raise InputError(
                f"the demonstrations have {name} = {value}, and this run has {here[name]}: give "
                f"both commands the same --env.{name.replace('_', '-')}"
            )
    return own


def _guessed_levels(demos: Demos, sim: Sim, config: Config, folder: str) -> Tensor | None:
    """Find the levels of a folder that has only level ids, by their first observations."""
    firsts = demos.steps["is_init"].view(-1).nonzero().view(-1)
    ids = demos.steps["level_id"][firsts].view(-1).to(sim.device)
    few = firsts[:_CHECKED_EPISODES]
    for source in _sources(sim, config, int(ids.max())):
        state = State.of(source(ids[: len(few)]), sim.shape)
        seen = sim.setup.observer(state)
        if all(torch.equal(value.cpu(), demos.steps[name][few]) for name, value in seen.items()):
            return source.hashes(ids)
    if ids.max() >= _MOST_STORED:
        raise InputError(
            f"the demonstrations in {folder} have another view or other parameters than "
            "this run: give both commands the same --env flags"
        )
    warnings.warn(
        f"{folder} does not say which levels it holds, so they may be the scored ones",
        stacklevel=2,
    )
    return None


def _sources(sim: Sim, config: Config, last_id: int) -> Iterator[Source]:
    if last_id >= _MOST_STORED:
        if sim.shape == sim.game.shape:
            yield Generator(sim.game, sim.device, compile=False, threads=False)
        return
    options = config.game_options()
    options.update(levels=config.env.levels, compile=False, weights=None)
    for source in (sim.source, make(sim.game, **options).sim.source):
        if last_id < (source.count or 0):
            yield source


def returns_of(reward: Tensor, starts: Tensor, gamma: float) -> Tensor:
    """The discounted return from each step on. Each pass doubles how far ahead it has looked."""
    total, carried, reach = reward.view(-1).float(), gamma * ~starts.view(-1).roll(-1), 1
    while carried.any():
        total, carried = total + carried * total.roll(-reach), carried * carried.roll(-reach)
        reach *= 2
    return total
