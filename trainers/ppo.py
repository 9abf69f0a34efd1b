"""Proximal policy optimisation (Schulman et al., 2017).

Each iteration collects a rollout of `T` steps from `N` environments, estimates the advantages, and
takes a few epochs of minibatch gradient steps on the clipped objective. The collector, the
advantage function, the loss and the updater can each be used alone, or replaced through `Parts`.
The hyperparameters, which are the config's section `[ppo]`, are declared in `ppo_settings.py`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.compiler.scope import cpu_time_without_compiling
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.bonuses.value_heads import ValueHead, add_bonus_advantages
from torchgrid.trainers.config.bonuses import name_of
from torchgrid.trainers.config.recipe import ppo_defaults
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.ppo_settings import PpoSettings as Settings
from torchgrid.trainers.rollout.choice import gather_actions
from torchgrid.trainers.rollout.collector import Collector
from torchgrid.trainers.rollout.curriculum import Curriculum
from torchgrid.trainers.rollout.rollout import Rollout, advantages
from torchgrid.trainers.update import updater
from torchgrid.trainers.update.minibatch import Loss, Minibatch
from torchgrid.trainers.update.objective import ExtraLoss, Samples
from torchgrid.trainers.update.separable import separable

__all__ = [
    "PPO",
    "Collector",
    "Minibatch",
    "Parts",
    "Rollout",
    "Samples",
    "Settings",
    "Updater",
    "Weights",
    "advantages",
    "ppo_loss",
]

# An action whose log-probability is below this counts as masked out by the network.
_MASKED_LOG_PROB = -30.0


class Weights(NamedTuple):
    """The coefficients of PPO's loss after annealing. A loss gets each as a scalar tensor.

    Attributes:
        clip: How far the probability ratio may move from 1: the paper's ε.
        value: The weight of the value loss.
        entropy: The weight of the entropy bonus.
        barrier: The weight of the log barrier.
    """

    clip: Tensor | float
    value: Tensor | float
    entropy: Tensor | float
    barrier: Tensor | float


def annealed_weights(settings: Settings, lr_scale: float) -> Weights:
    """Return the loss's coefficients. `entropy` and `barrier` fall with the learning rate."""
    return Weights(
        clip=settings.clip,
        value=settings.value_weight,
        entropy=settings.entropy * lr_scale,
        barrier=settings.barrier * lr_scale,
    )


def normalise_advantages(batch: Minibatch) -> Minibatch:
    """Give a minibatch's advantages a mean of 0 and a standard deviation of 1."""
    centred = batch.advantage - batch.advantage.mean()
    return batch._replace(advantage=centred / (centred.square().mean().sqrt() + 1e-8))


# `separable` declares that the loss is a mean over samples, so that threads may divide a minibatch.
# It calls `prepare` on the whole minibatch first.
@separable(prepare=normalise_advantages)
def ppo_loss(
    logits: Tensor, value: Tensor, batch: Minibatch, weights: Weights
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute the clipped objective, with a value loss, an entropy bonus and a log barrier.

    The log barrier is the mean over all actions of their negative log-probability. It keeps the
    policy exploring, as the entropy bonus does, but its gradient does not vanish as an action
    becomes unlikely.

    Args:
        logits: The network's logits, `[actions, B]`.
        value: The network's values, `[B]`.
        batch: The `B` samples that those outputs are for. Its advantages are normalised first.
        weights: The coefficients of the terms.

    Returns:
        The loss, and the metrics to log, by name.
    """
    log_probs = logits.log_softmax(0)
    log_ratio = gather_actions(log_probs, batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - weights.clip, 1 + weights.clip)  # type: ignore[arg-type]

    advantage = batch.advantage
    policy_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()
    value_loss = (value - batch.target).square().mean()
    finite_log_probs = log_probs.clamp(min=_MASKED_LOG_PROB)  # A masked action may have -inf.
    entropy = -(log_probs.exp() * finite_log_probs).sum(0).mean()
    barrier = -finite_log_probs.mean()
    loss = (
        policy_loss
        + weights.value * value_loss
        - weights.entropy * entropy
        + weights.barrier * barrier
    )
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (clipped_ratio != ratio).to(ratio.dtype).mean(),
    }


class Updater(updater.Updater):
    """`torchgrid.trainers.Updater`, given PPO's loss and that loss's annealed `Weights`.

    Args:
        sim: The `env.sim` that the rollouts come from.
        network: A `Network`, or your own module with the same interface. It is trained in place.
        settings: The `[ppo]` keys.
        random: The generator that shuffles the minibatches. None is torch's global generator.
        loss: `ppo_loss`, or a function with the same signature.
        extra: An auxiliary loss: a function from a minibatch, as `Samples`, to a scalar. If it is a
            module, it is trained too.
    """

    def __init__(
        self,
        sim: Simulator,
        network: nn.Module,
        settings: Settings,
        random: torch.Generator | None = None,
        loss: Loss = ppo_loss,
        extra: ExtraLoss | None = None,
    ) -> None:
        weights = functools.partial(annealed_weights, settings)
        super().__init__(
            sim, network, settings, random, loss=loss, coefficients=weights, extra=extra
        )


@dataclass(frozen=True)
class Parts:
    """The four replaceable parts of PPO, for `train(parts=...)`.

    Args:
        collector: `Collector`, or a subclass.
        advantages: `advantages`, or a function with the same signature.
        loss: `ppo_loss`, or a function with the same signature.
        updater: `Updater`, or a subclass.
    """

    collector: type[Collector] = Collector
    advantages: Callable[[Rollout, float, float], Tensor] = advantages
    loss: Loss = ppo_loss
    updater: type[Updater] = Updater


class PPO(Algorithm):
    """PPO as an `Algorithm`. A subclass has the same keys, in a config section of its own name."""

    Settings = Settings
    learns_values = True
    distributed = True  # `Updater` averages the gradients under torchrun.
    slices_batches = True  # `Collector` and `Updater` give each thread a slice of a batch.
    # The arguments of `train` that PPO supports. `self.user_code` holds the last three.
    accepted_user_code = (*Algorithm.accepted_user_code, "parts", "reward", "loss")

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return ppo_defaults(config)

    @classmethod
    def uses_global_state(cls, config: Config) -> bool:
        assert isinstance(config.algorithm, Settings)
        return config.algorithm.critic == "central"

    def __init__(self, sim: Simulator, network: nn.Module, seed: int) -> None:
        settings = self.settings
        # `Curriculum` is Prioritized Level Replay, and does nothing unless `level_replay` is set.
        # It may replace the environments with ones whose levels (starting states) it chooses.
        self.curriculum = Curriculum(sim, settings, seed)
        super().__init__(self.curriculum.sim, network, seed)

        parts: Parts = self.user_code.get("parts", Parts())
        self.reward = self.user_code.get("reward")
        self.extra_loss = self.user_code.get("loss")
        bonuses = self.make_bonuses()
        # A user's subclass of `Collector` or `Updater` need take only the options that are in use.
        options: dict[str, Any] = {"bonuses": bonuses, "has_value_heads": True} if bonuses else {}
        _require_collector_takes(parts.collector, options)
        self.collector = parts.collector(self.sim, network, settings, self.random, **options)
        options = {} if self.extra_loss is None else {"extra": self.extra_loss}
        self.updater = parts.updater(
            self.sim, network, settings, self.random, parts.loss, **options
        )
        self.advantages = parts.advantages
        # A bonus with a discount of its own stays out of the rewards, and has its own value.
        self.value_heads = {
            name_of(type(bonus)): ValueHead(self.sim, bonus, settings, self.random)
            for bonus in bonuses
            if bonus.discount is not None
        }

    def update(self, progress: float) -> tuple[int, dict[str, Any]]:
        """Collect one rollout, and take PPO's gradient steps on it.

        Args:
            progress: The fraction of the run's steps that have been taken.

        Returns:
            The number of environment steps taken, and the metrics to log.
        """
        lr_scale = self.left(progress)  # The fraction of the learning rate that annealing leaves.
        start_time = cpu_time_without_compiling()

        # One exploration bonus pays for seeing a kind of object that is new in the episode. Late in
        # a long run it is multiplied by `late_share`. The other bonuses fade with `lr_scale`.
        self.collector.object_share = self.late_share(progress)
        rollout = self.collector.collect(lr_scale)
        if self.reward is not None:
            rollout.reward = _call_user_reward(self.reward, rollout)
        collected_time = cpu_time_without_compiling()

        gamma = self.discount(progress, rollout)  # Late in a long run, this may be `late_gamma`.
        advantage = self.advantages(rollout, gamma, self.settings.gae_lambda)
        # Level replay scores the levels, and may keep only the replayed ones to learn from.
        training_rollout, training_advantage = self.curriculum.note(rollout, advantage)
        value_head_metrics: dict[str, float] = {}
        if self.value_heads:
            training_rollout, training_advantage, value_head_metrics = add_bonus_advantages(
                self.value_heads, training_rollout, training_advantage, self.settings.gae_lambda
            )
        losses = self.updater.update(training_rollout, training_advantage, lr_scale)

        metrics = rollout.metrics() | losses | value_head_metrics
        metrics["acting_seconds"] = collected_time - start_time
        metrics["learning_seconds"] = cpu_time_without_compiling() - collected_time
        return rollout.steps, metrics

    def check_update(self) -> None:
        for name, head in self.value_heads.items():
            if not head.has_been_used:
                raise InputError(
                    f"{type(self).__name__}.update ignores the bonus {name}, which has a discount "
                    "of its own: call PPO.update, or use a bonus without a discount"
                )

    def compiled_parts(self) -> dict[str, bool]:
        return {"policy": self.collector.ran_compiled(), "update": self.updater.ran_compiled()}


def _call_user_reward(reward_function: Callable[[Rollout], Tensor], rollout: Rollout) -> Tensor:
    """Return the rewards `[T, N]` from the function that was passed to `train` as `reward=`."""
    reward = reward_function(rollout)
    if not isinstance(reward, Tensor) or reward.shape != rollout.done.shape:
        raise InputError(f"reward= must return a tensor {list(rollout.done.shape)}")
    return reward.detach().to(rollout.value)


def _require_collector_takes(collector: Callable[..., Collector], options: dict[str, Any]) -> None:
    """Refuse a user's collector whose constructor can't be given the run's bonuses."""
    try:
        inspect.signature(collector).bind_partial(**options)
    except TypeError:
        raise InputError(
            "the run has a bonus, which the collector of parts= can't be given: add **options to "
            "its __init__, and pass them on to Collector"
        ) from None
