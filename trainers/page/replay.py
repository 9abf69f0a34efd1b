"""Replaying several episodes of one task together, to get their states and rewards.

There are E episodes, and the longest has T steps. A shorter one's entries after its end have no
meaning.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchgrid.engine.sim import Sim
from torchgrid.engine.state import state_key
from torchgrid.evaluation.scoring import pad_to_batch
from torchgrid.game import Fields, State


@dataclass(frozen=True)
class Replay:
    """What happened in some episodes. The tensors are on the simulator's device.

    Attributes:
        sim: The simulator that replayed them.
        lengths: The number of steps of each episode.
        actions: `[T, E]`, or `[T, E, A]` for A agents.
        states: `[T + 1, E, ...]`, the fields of `sim.state` at the start and after each step.
        results: `[T, E, ...]`, what each step returned, such as `reward` and `done`.
    """

    sim: Sim
    lengths: list[int]
    actions: Tensor
    states: Fields
    results: Fields

    def observe(self) -> Fields:
        """Return the observation in each state, as fields `[T + 1, E, ...]`."""
        states = {name: value.flatten(0, 1) for name, value in self.states.items()}
        observed = self.sim.setup.observer(wrap_states(self.sim, states))
        episode_count = len(self.lengths)
        return {name: value.unflatten(0, (-1, episode_count)) for name, value in observed.items()}


def wrap_states(sim: Sim, states: Fields) -> State:
    """Turn any number of states, with the keys of `sim.state`, into what a game's code takes."""
    world = {name: states[state_key(name)] for name in sim.world}
    return sim.setup.rules.state(world, engine=states)


def replay(
    sim: Sim,
    level_ids: Sequence[int],
    event_keys: Sequence[int],
    actions: Sequence[Sequence[Any]],
) -> Replay:
    """Take each episode's actions on its level.

    Args:
        sim: A simulator with at least one environment for each episode. It is reset.
        level_ids: Each episode's level.
        event_keys: The seed of each episode's random events.
        actions: Each episode's actions, as `Episode.actions` has them.
    """
    episode_count = len(level_ids)

    def for_each_env(values: Any) -> Tensor:
        return pad_to_batch(torch.tensor(values, device=sim.device), sim)

    sim.reset(level_ids=for_each_env(level_ids), event_keys=for_each_env(event_keys))
    action_tensors = [torch.tensor(episode, device=sim.device) for episode in actions]
    spare_envs = [action_tensors[0]] * (sim.num_envs - episode_count)
    all_actions = pad_sequence(action_tensors + spare_envs)

    # These views of the state stay current, since a step changes it in place.
    live_state = {name: value[:episode_count] for name, value in sim.state.items()}
    states = [_copy(live_state)]
    results = []
    for step_actions in all_actions:
        results.append(sim.advance_without_observing(step_actions))
        states.append(_copy(live_state))
    return Replay(
        sim=sim,
        lengths=[len(episode) for episode in actions],
        actions=all_actions[:, :episode_count],
        states=_stack(states),
        results={name: value[:, :episode_count] for name, value in _stack(results).items()},
    )


def _copy(fields: Fields) -> Fields:
    return {name: value.clone() for name, value in fields.items()}


def _stack(steps: list[Fields]) -> Fields:
    return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
