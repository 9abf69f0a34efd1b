"""`Rollout`, the experience that a `Collector` gathers, and generalised advantage estimation."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchgrid.engine.gpu.async_read import AsyncRead
from torchgrid.game import Fields
from torchgrid.trainers import ranks

# Each metric is the mean of one of the step's results, over the steps that end an episode.
_EPISODE_METRICS = {
    "mean_return": "episode_reward",
    "success_rate": "success",
    "mean_length": "step_count",
}


@dataclass
class Rollout:
    """`T` consecutive steps of `N` environments. The next rollout overwrites its tensors.

    Every tensor is `[T, N]`, unless another shape is given.

    Attributes:
        observed: The observation that each step acted on, as fields `[T, N, ...]` by name.
        memory: The network's hidden state before the first step, as one flat tensor `[N, H]`.
        start: Whether a step is the first of its episode.
        action: The action that was taken.
        log_prob: The action's log-probability under the softmax of the logits.
        value: The observation's value: the network's value output, or in Q-learning its highest
            Q-value.
        next_value: The value of the observation that the step led to. Where the time limit cut the
            episode short, that is the episode's last observation, and not the next one's first.
        reward: The reward to learn from, after any scaling and with any bonus. The game's own
            reward is in `results`.
        done: Whether the episode ended.
        terminated: Whether the game's rules ended the episode. It is False where only the time
            limit did.
        results: What the environments returned besides observations, such as `success` and
            `episode_reward`.
        next_observed: The observation after each step, `[T, N, ...]`. Where `done`, it is the first
            of the next episode.
        bonuses: Each exploration bonus, by name. `reward` includes all but those that have a value
            head of their own.
        agents_per_env: In a multi-agent game each agent counts as one of the `N`, and this many
            consecutive ones share an environment. Otherwise it is 1.
        all_observed: `observed`, and the observation after the last step: `[T + 1, N, ...]`.
            `observed` and `next_observed` are views of it.
        true_next_observed: Like `next_observed`, but where `done` it is the last observation of the
            episode that ended. It may be empty unless a bonus sets `reads_true_next`.
        lr_scale: The fraction of the learning rate that annealing has left, from 1 to 0.
        late_share: The factor that applies late in a run, which `lr_scale` includes already.
        bonus_metrics: The numbers that the bonuses have returned to log, as `NAME/KEY`.
    """

    observed: Fields
    memory: Tensor
    start: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    next_value: Tensor
    reward: Tensor
    done: Tensor
    terminated: Tensor
    results: Fields
    next_observed: Fields = field(default_factory=dict)
    bonuses: Fields = field(default_factory=dict)
    agents_per_env: int = 1
    all_observed: Fields = field(default_factory=dict)
    true_next_observed: Fields = field(default_factory=dict)
    lr_scale: float = 1.0
    late_share: float = 1.0
    bonus_metrics: dict[str, Tensor | float] = field(default_factory=dict)

    not_saved = ("_totals",)  # A checkpoint leaves this cache out, if an algorithm keeps a rollout.

    @property
    def steps(self) -> int:
        """The number of environment steps. Under torchrun it counts those of every process.

        One step of a multi-agent game counts once, however many agents act in it.
        """
        return self.done.numel() // self.agents_per_env * ranks.size()

    @property
    def all_starts(self) -> Tensor:
        """Whether each of `all_observed` is the first observation of an episode, `[T + 1, N]`."""
        return torch.cat([self.start[:1], self.done])

    def metrics(self) -> dict[str, float]:
        """Summarise the rollout for a run's log.

        Returns:
            The number of `episodes` that ended, and their `mean_return`, `success_rate` and
            `mean_length` if any did. With exploration bonuses, `bonus/NAME` is each one's mean per
            step, `bonus` is the sum of those, and `bonus/NAME/KEY` is a number that it returned.
        """
        num_episodes, *totals = self._totals.read()
        episode_totals = totals[: len(_EPISODE_METRICS)]
        bonus_totals = totals[len(_EPISODE_METRICS) :]

        metrics: dict[str, float] = {"episodes": int(num_episodes) // self.agents_per_env}
        if num_episodes:
            for name, total in zip(_EPISODE_METRICS, episode_totals, strict=True):
                metrics[name] = total / num_episodes
        if self.bonuses:
            bonus_means = [total / (self.steps * self.agents_per_env) for total in bonus_totals]
            metrics["bonus"] = sum(bonus_means)
            for name, mean in zip(self.bonuses, bonus_means, strict=True):
                metrics[f"bonus/{name}"] = mean
        for name, number in self.bonus_metrics.items():
            metrics[f"bonus/{name}"] = float(number)
        return metrics

    def prefetch_metrics(self) -> AsyncRead:
        """Start to copy what `metrics` needs from a GPU, so that it arrives during the update."""
        return self._totals  # The first read of this cached property starts the copy.

    @functools.cached_property
    def _totals(self) -> AsyncRead:
        """The number of episodes, then the sums for `_EPISODE_METRICS`, then each bonus's sum."""
        done = self.results["done"]
        summands = [done]
        summands += [self.results[name] * done for name in _EPISODE_METRICS.values()]
        summands += self.bonuses.values()
        totals = torch.stack([summand.sum().float() for summand in summands])
        return AsyncRead(ranks.all_reduce_sum(totals))

    def first_envs(self, count: int) -> "Rollout":
        """Return a view of the same steps in only the first `count` environments."""
        sliced: dict[str, Any] = {}
        for declared in dataclasses.fields(self):
            value = getattr(self, declared.name)
            if declared.name == "memory":
                sliced[declared.name] = value[:count]
            elif isinstance(value, dict) and declared.name != "bonus_metrics":
                sliced[declared.name] = {name: item[:, :count] for name, item in value.items()}
            elif isinstance(value, Tensor):
                sliced[declared.name] = value[:, :count]
        return dataclasses.replace(self, **sliced)


def advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> Tensor:
    """Compute generalised advantage estimates (Schulman et al., 2016).

    An episode that the time limit cut short bootstraps from the value of its last observation.

    Args:
        rollout: The steps, with their rewards and values.
        gamma: The discount.
        gae_lambda: From 0, which gives one-step TD errors, to 1, which gives Monte Carlo returns
            minus the values.

    Returns:
        The advantages `[T, N]`.
    """
    discounted_next_value = gamma * rollout.next_value * ~rollout.terminated
    estimates = rollout.reward + discounted_next_value - rollout.value
    decay = gamma * gae_lambda * ~rollout.done
    # The estimates start as TD errors. Going backwards, each adds the decayed one that follows it.
    estimate_at = estimates.unbind()
    decay_at = decay.unbind()
    for t in reversed(range(len(estimate_at) - 1)):
        estimate_at[t].addcmul_(decay_at[t], estimate_at[t + 1])
    return estimates
