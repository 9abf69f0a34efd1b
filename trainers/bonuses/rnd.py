"""Random network distillation (RND; Burda et al., 2018): a reward for novel observations.

This file uses only public names, so you can copy it to start a bonus of your own.
"""

import torch
from pydantic import Field
from torch import Tensor

from torchgrid import Simulator
from torchgrid.trainers import Bonus, Learner, RandomDistillation, Rollout, RunningStd
from torchgrid.trainers import Settings as BaseSettings


def mean_squared_error(difference: Tensor) -> Tensor:
    """Return the predictor's loss, from its errors `[B, features]`."""
    return difference.square().mean()


class RND(Bonus):
    """Rewards each step with the squared error of a `RandomDistillation` on the next observation.

    The reward is divided by the running standard deviation of its discounted sums. It has a value
    head and a discount of its own, and its returns run on past the end of an episode.

    Args:
        sim: The environments.
    """

    class Settings(BaseSettings):
        """The hyperparameters, which form the section `[rnd]` of a run's config."""

        weight: float = Field(
            0.1, ge=0, description="the factor on the bonus's advantage; the game's has 1"
        )
        gamma: float | None = Field(
            0.99,
            ge=0,
            lt=1,
            description="the discount factor of the bonus's value head; none: no such head, and "
            "`weight` times the bonus is added to the game's rewards",
        )
        width: int = Field(64, ge=1, description="the size of the networks' hidden layers")
        features: int = Field(32, ge=1, description="the size of the networks' outputs")
        learning_rate: float = Field(2e-3, gt=0, description="the predictor's learning rate")
        batch_size: int = Field(256, ge=1, description="the samples in each gradient step")
        steps: int = Field(4, ge=1, description="the gradient steps after each rollout")

    episodic = False
    not_saved = ("discount", "advantage_weight")  # They come from the settings.

    def __init__(self, sim: Simulator) -> None:
        super().__init__(sim)
        settings = self.settings
        self.discount = settings.gamma
        self.advantage_weight = settings.weight
        self.discounted_sum = torch.zeros(sim.num_envs, device=sim.device)
        self.running_std = RunningStd()
        self.distillation = RandomDistillation(sim, settings.width, settings.features)
        self.learner = Learner(
            sim,
            self.distillation,
            mean_squared_error,
            learning_rate=settings.learning_rate,
            batch_size=settings.batch_size,
            steps=settings.steps,
        )

    def forward(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        errors = self.learner.predict(rollout.next_observed).square().mean(2)  # `[T, N]`

        # The sums look back in time, as the future is unknown. They serve only to set the scale.
        gamma = self.algorithm_settings.gamma if self.discount is None else self.discount
        discounted_sums = []
        for error in errors:
            self.discounted_sum = gamma * self.discounted_sum + error
            discounted_sums.append(self.discounted_sum)
        std = self.running_std(torch.stack(discounted_sums))
        bonus = errors / std
        if self.discount is None:  # Without a value head, there is no advantage to weight.
            bonus = self.settings.weight * bonus

        loss = self.learner.fit(rollout.next_observed)
        return bonus, {"loss": loss, "std": std}
