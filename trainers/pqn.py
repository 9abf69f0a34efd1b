"""PQN, the parallelised Q-network of Gallici et al. (2024): Q(λ) on many environments at once.

Layer normalisation keeps Q-learning stable, so there is no replay buffer and no target network.
The network's logits are read as Q-values, and its value output is not used.

This file uses only public names, so you can copy it to start an algorithm of your own.
"""

import time
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from torchgrid import Simulator
from torchgrid.trainers import (
    Algorithm,
    Collector,
    Curriculum,
    EpsilonGreedy,
    Minibatch,
    RolloutSettings,
    Updater,
    advantages,
    recipe,
    separable,
)


@separable()  # The loss is a mean over samples, so threads may divide a minibatch.
def q_loss(
    q_values: Tensor, value: Tensor, batch: Minibatch, coefficients: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the squared error of the taken actions' Q-values. `q_values` is `[actions, B]`."""
    all_actions = torch.arange(q_values.shape[0], device=q_values.device)
    is_taken = all_actions[:, None] == batch.action
    taken_q = torch.where(is_taken, q_values, 0).sum(0)
    loss = (taken_q - batch.target).square().mean()
    return loss, {"mean_q": taken_q.mean()}


class PQN(Algorithm):
    """Q-learning with λ-returns and ε-greedy exploration."""

    choice = EpsilonGreedy  # Evaluations and videos use ε = 0, which is the greedy policy.
    distributed = True  # `Updater` averages the gradients under torchrun.
    slices_batches = True  # `Collector` and `Updater` give each thread a slice of a batch.

    class Settings(RolloutSettings):
        """The hyperparameters, which form the section `[pqn]` of a run's config."""

        q_lambda: float = Field(
            0.9, ge=0, le=1, description="Q(λ)'s λ; 0: one-step Q-learning; 1: Monte Carlo returns"
        )
        epsilon_start: float = Field(
            1.0, ge=0, le=1, description="the chance of a random action at the start"
        )
        epsilon_end: float = Field(
            0.1, ge=0, le=1, description="the chance of a random action after `epsilon_steps`"
        )
        epsilon_steps: int = Field(
            200_000, ge=1, description="the steps over which the chance of a random action falls"
        )

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        # `recipe` returns the defaults shared with PPO, such as the network and the bonuses for
        # exploring. A key with no prefix is one of `Settings`.
        return recipe(config) | {
            "learning_rate": 1e-3,
            "gamma": 0.95,
            "minibatches": min(8, config.env.num_envs),
            "train.layer_norm": True,
        }

    def __init__(self, sim: Simulator, network: nn.Module, seed: int) -> None:
        settings = self.settings
        # `Curriculum` is Prioritized Level Replay, and does nothing unless `level_replay` is set.
        # It may replace the environments with ones whose levels (starting states) it chooses.
        self.curriculum = Curriculum(sim, settings, seed)
        super().__init__(self.curriculum.sim, network, seed)
        self.collector = Collector(
            self.sim, network, settings, self.random, self.choice, bonuses=self.make_bonuses()
        )
        self.updater = Updater(self.sim, network, settings, self.random, loss=q_loss)
        self.steps = 0

    def update(self, progress: float) -> tuple[int, dict[str, Any]]:
        """Collect one rollout, and regress the Q-values on its λ-returns.

        `progress` is the fraction of the run's steps that have been taken. This returns the number
        of environment steps in the rollout, and the metrics to log.
        """
        lr_scale = self.left(progress)  # The fraction of the learning rate that annealing leaves.
        epsilon = self.current_epsilon()
        start_time = time.process_time()

        # Late in a long run, the exploration bonus for new objects may be scaled down.
        self.collector.object_share = self.late_share(progress)
        rollout = self.collector.collect(lr_scale, exploration=epsilon)
        self.steps += rollout.steps
        collected_time = time.process_time()

        # The rollout's values are the highest Q-values. A value plus its generalised advantage is
        # then Peng's λ-return, which the updater passes to the loss as `batch.target`.
        gamma = self.discount(progress, rollout)
        td_error = advantages(rollout, gamma, self.settings.q_lambda)
        # Level replay scores the levels, and may keep only the replayed ones to learn from.
        training_rollout, training_error = self.curriculum.note(rollout, td_error)
        losses = self.updater.update(training_rollout, training_error, lr_scale)

        metrics = rollout.metrics() | losses
        metrics["acting_seconds"] = collected_time - start_time
        metrics["learning_seconds"] = time.process_time() - collected_time
        metrics["epsilon"] = epsilon
        return rollout.steps, metrics

    def current_epsilon(self) -> float:
        """Return the chance of a random action, which falls linearly and then stays."""
        settings = self.settings
        fraction = min(1, self.steps / settings.epsilon_steps)
        return settings.epsilon_start + fraction * (settings.epsilon_end - settings.epsilon_start)
