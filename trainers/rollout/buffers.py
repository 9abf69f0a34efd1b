"""The tensors that a `Collector` writes its rollouts into. They are allocated once.

`T` is the number of steps in a rollout, and `N` the number of environments.

`Fields` is a dict of tensors, and `sim.sample` is one example observation, as `[1, ...]` fields.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.trainers.networks.previous_step import episode_start_fields, previous_step_fields
from torchgrid.trainers.rollout.choice import Decision


class StepViews(NamedTuple):
    """One step's slices of the buffers. They are made once, as slicing at each step is slow."""

    observed: Fields  # What the network reads.
    starts: Tensor  # `[1, N]`
    uniform: Tensor
    decision: Decision  # Where the policy writes the action, its log-probability and the value.
    results: Fields  # Where the simulator writes the step's results.
    next_observation: list[Tensor]  # Where the simulator writes the next observation's fields.


class RolloutBuffers:
    """The storage of one rollout.

    Attributes:
        observations: The simulator's observations, `[T + 1, N, ...]`. The extra one follows the
            last step.
        previous_step: The fields `previous_action` and `previous_reward`, `[T + 1, N]`, if the
            network reads them. Otherwise it is empty.
        observed: Both of those together, which is what the network reads.
        observed_at: The slices of `observed`, for each of the `T + 1` times.
        starts: Whether each observation is the first of an episode, `[T + 1, N]`.
        uniform: The random numbers that select the actions, `[T, N]`.
        decisions: The actions, their log-probabilities and the values, each `[T, N]`.
        results: The simulator's results, such as `reward` and `done`, each `[T, N]`.
        steps: The slices of all these, for each of the `T` steps.
        true_next: The observation that each step led to, before any reset, `[T, N, ...]`. It is
            empty until `keep_true_next` is called.
    """

    def __init__(self, sim: Simulator, network: nn.Module, num_steps: int) -> None:
        shape = (num_steps, sim.num_envs)
        device = sim.device
        self.observations = observation_buffers(sim, num_steps + 1)
        self.previous_step = {
            name: value.repeat(num_steps + 1, 1)
            for name, value in episode_start_fields(network, sim.num_envs, device).items()
        }
        self.observed = self.observations | self.previous_step
        self.observed_at = unbind_fields(self.observed)
        self.starts = torch.ones(num_steps + 1, sim.num_envs, dtype=torch.bool, device=device)
        self.uniform = torch.zeros(shape, device=device)
        self.decisions = Decision(
            action=torch.zeros(shape, dtype=torch.int64, device=device),
            log_prob=torch.zeros(shape, device=device),
            value=torch.zeros(shape, device=device),
        )
        # These tensors give each result's dtype. `counters` has one for all but the rewards.
        examples = sim.counters()
        self.results = {
            name: examples.get(name, examples["episode_reward"]).new_zeros(shape)
            for name in sim.setup.rules.result_keys
        }
        # A step ends an episode if, and only if, the next observation starts one. So `done` is a
        # view of `starts`, and the simulator fills both with one write.
        self.results["done"] = self.starts[1:]
        self.steps = [self._views_of(step) for step in range(num_steps)]
        self.true_next: Fields = {}

    def keep_true_next(self) -> None:
        """Allocate `true_next`, which asks the collector to fill it from now on."""
        if not self.true_next:
            self.true_next = {
                name: torch.zeros_like(value[1:]) for name, value in self.observed.items()
            }

    def write_previous_step(self, time: int, action: Tensor, reward: Tensor) -> None:
        """Store the action and the reward `[N]` that led to the observation at this time."""
        for name, value in previous_step_fields(action, reward, self.starts[time]).items():
            self.observed_at[time][name].copy_(value)

    def _views_of(self, step: int) -> StepViews:
        return StepViews(
            observed=self.observed_at[step],
            starts=self.starts[step, None],
            uniform=self.uniform[step],
            decision=Decision(*(buffer[step] for buffer in self.decisions)),
            results={name: buffer[step] for name, buffer in self.results.items()},
            next_observation=[buffer[step + 1] for buffer in self.observations.values()],
        )


def observation_buffers(sim: Simulator, length: int) -> Fields:
    """Return zeros `[length, N, ...]` for each field of the simulator's observation."""
    return {
        name: sample.new_zeros((length, sim.num_envs, *sample.shape[1:]))
        for name, sample in sim.sample.items()
    }


def unbind_fields(fields: Fields) -> list[Fields]:
    """Split fields `[T, ...]` into `T` dicts of views, one for each step."""
    by_step = zip(*fields.values(), strict=True)
    return [dict(zip(fields, views, strict=True)) for views in by_step]
