"""Value heads for the exploration bonuses that have a `discount` of their own.

Such a bonus stays out of the rewards. As in Burda et al. (2019), a second value function predicts
its return, and the policy follows the sum of the two advantages. Here that function is a small
network apart from the policy's, so it works with any policy network and costs nothing during a
rollout. It reads the observation that the policy reads, and has no hidden state.

A rollout has `T` steps of `N` environments.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.networks.interface import run_network
from torchgrid.trainers.networks.traits import memory_size, reads_previous
from torchgrid.trainers.rollout.rollout import Rollout, advantages
from torchgrid.trainers.update.minibatch import Minibatch
from torchgrid.trainers.update.separable import separable
from torchgrid.trainers.update.updater import Updater


@separable()  # The loss is a mean over samples, so threads may divide a minibatch.
def _value_loss(
    logits: Tensor, value: Tensor, batch: Minibatch, coefficients: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    loss = (value - batch.target).square().mean()
    return loss, {"value_loss": loss}


class ValueHead:
    """Learns the value of one bonus, and estimates that bonus's advantages.

    Args:
        sim: The environments that the policy plays.
        bonus: A bonus with a `discount`.
        settings: The algorithm's settings. The head takes the same gradient steps as the policy.
        random: The generator that shuffles the minibatches.

    Raises:
        InputError: The bonus's value network can't be made, or is not a feed-forward one.
    """

    # The collector saves the bonus.
    not_saved = ("_bonus", "has_been_used")

    def __init__(
        self, sim: Simulator, bonus: Bonus, settings: RolloutSettings, random: torch.Generator
    ) -> None:
        method = f"{type(bonus).__name__}.make_value_network"
        try:
            self.network = bonus.make_value_network(sim).to(sim.device)
        except InputError as error:
            raise InputError(f"the bonus's value head needs another {method}: {error}") from None
        if memory_size(self.network) or reads_previous(self.network):
            raise InputError(f"{method} must make a network that reads the observation alone")
        self.updater = Updater(sim, self.network, settings, random, loss=_value_loss)
        self.has_been_used = False
        self._bonus = bonus
        self._field_names = list(sim.sample)
        self._num_minibatches = settings.minibatches

    def update(
        self, rollout: Rollout, rewards: Tensor, gae_lambda: float
    ) -> tuple[Tensor, dict[str, float]]:
        """Return the weighted advantages `[T, N]` of the bonus's `rewards`, and learn from them.

        The second result has the metrics to log.
        """
        bonus = self._bonus
        assert bonus.discount is not None
        self.has_been_used = True
        bonus_rollout = self._with_own_values(rollout, rewards)
        advantage = advantages(bonus_rollout, bonus.discount, gae_lambda)
        losses = self.updater.update(bonus_rollout, advantage, rollout.lr_scale)
        metrics = {name: losses[name] for name in ("value_loss", "explained_variance")}
        return bonus.advantage_weight * advantage, metrics

    @torch.no_grad()
    def _with_own_values(self, rollout: Rollout, rewards: Tensor) -> Rollout:
        """Return the rollout with the bonus's rewards, values and ends of episodes."""
        all_observed = self._select_fields(rollout.all_observed)
        samples = {name: field.flatten(0, 1) for name, field in all_observed.items()}
        values = self._evaluate(samples).view(-1, rewards.shape[1])
        next_value = values[1:].clone()

        done = rollout.done
        terminated = rollout.terminated
        if not self._bonus.episodic:  # The return goes on into the next episode.
            done = terminated = torch.zeros_like(done)
        is_truncated = done & ~terminated
        if is_truncated.any():
            true_next = self._select_fields(rollout.true_next_observed)
            last_observed = {name: field[is_truncated] for name, field in true_next.items()}
            next_value[is_truncated] = self._evaluate(last_observed)

        return dataclasses.replace(
            rollout,
            observed=self._select_fields(rollout.observed),
            next_observed=self._select_fields(rollout.next_observed),
            memory=rollout.memory[:, :0],
            value=values[:-1],
            next_value=next_value,
            reward=rewards,
            done=done,
            terminated=terminated,
        )

    def _evaluate(self, observed: Fields) -> Tensor:
        """Return the values `[B]`. It works in pieces, to need no more memory than an update."""
        num_pieces = min(self._num_minibatches, len(observed["observation"]))
        split_fields = [field.tensor_split(num_pieces) for field in observed.values()]
        unused = torch.empty(0)  # A feed-forward network reads no hidden state and no starts.
        values = []
        for fields in zip(*split_fields, strict=True):
            piece = dict(zip(observed, fields, strict=True))
            _, value, _ = run_network(self.network, piece, unused, unused)
            values.append(value)
        return torch.cat(values)

    def _select_fields(self, observed: Fields) -> Fields:
        """Leave out the previous action and reward, which a policy network may have asked for."""
        return {name: observed[name] for name in self._field_names}


class CombinedAdvantages(NamedTuple):
    """The arguments for the policy's `Updater`, and the value heads' metrics."""

    rollout: Rollout
    advantage: Tensor  # `[T, N]`
    metrics: dict[str, float]


def add_bonus_advantages(
    heads: Mapping[str, ValueHead], rollout: Rollout, advantage: Tensor, gae_lambda: float
) -> CombinedAdvantages:
    """Train each bonus's value head, and add its advantages to the policy's own `advantage`."""
    bonus_advantage = torch.zeros_like(advantage)
    metrics: dict[str, float] = {}
    for name, head in heads.items():
        head_advantage, losses = head.update(rollout, rollout.bonuses[name], gae_lambda)
        bonus_advantage += head_advantage
        metrics |= {f"bonus/{name}/{key}": value for key, value in losses.items()}

    # An updater takes the advantage plus the rollout's value as the value's target. Subtracting
    # here what is added to the advantage keeps the bonuses out of the policy's value function.
    shifted_rollout = dataclasses.replace(rollout, value=rollout.value - bonus_advantage)
    # The updater would count the bonuses' advantages as errors of that function.
    target_variance = (advantage + rollout.value).var(correction=0).clamp(min=1e-12)
    metrics["explained_variance"] = float(1 - advantage.var(correction=0) / target_variance)
    return CombinedAdvantages(shifted_rollout, advantage + bonus_advantage, metrics)
