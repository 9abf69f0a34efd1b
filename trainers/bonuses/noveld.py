"""NovelD (Zhang et al., 2021): a reward for stepping from familiar observations to novel ones.

This file uses only public names, so you can copy it to start a bonus of your own.
"""

from pydantic import Field
from torch import Tensor

from torchgrid import Simulator
from torchgrid.trainers import Bonus, FirstVisit, Learner, RandomDistillation, Rollout
from torchgrid.trainers import Settings as BaseSettings


def mean_distance(difference: Tensor) -> Tensor:
    """Return the predictor's loss, from its errors `[B, features]`."""
    return difference.norm(dim=1).mean()


class NovelD(Bonus):
    """Rewards a rise in novelty, at the first visit to an observation in each episode.

    A step from `s` to `s'` earns `weight * max(novelty(s') - alpha * novelty(s), 0)` if `s'` is new
    in its episode. The novelty is the Euclidean norm of a `RandomDistillation`'s error. Visits are
    told apart by the observation alone, whereas the paper's code uses the game's full state.

    Args:
        sim: The environments.
    """

    class Settings(BaseSettings):
        """The hyperparameters, which form the section `[noveld]` of a run's config."""

        weight: float = Field(0.05, ge=0, description="the factor on the bonus")
        alpha: float = Field(
            1.0,
            ge=0,
            description="the fraction of the previous novelty that is subtracted; the authors' "
            "code has 0.5",
        )
        width: int = Field(64, ge=1, description="the size of the networks' hidden layers")
        features: int = Field(32, ge=1, description="the size of the networks' outputs")
        learning_rate: float = Field(2e-3, gt=0, description="the predictor's learning rate")
        batch_size: int = Field(256, ge=1, description="the samples in each gradient step")
        steps: int = Field(4, ge=1, description="the gradient steps after each rollout")

    def __init__(self, sim: Simulator) -> None:
        super().__init__(sim)
        settings = self.settings
        self.visits = FirstVisit(sim)
        self.distillation = RandomDistillation(sim, settings.width, settings.features)
        self.learner = Learner(
            sim,
            self.distillation,
            mean_distance,
            learning_rate=settings.learning_rate,
            batch_size=settings.batch_size,
            steps=settings.steps,
        )

    def forward(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        novelty = self.learner.predict(rollout.all_observed).norm(dim=2)  # `[T + 1, N]`
        rise = (novelty[1:] - self.settings.alpha * novelty[:-1]).clamp(min=0)
        is_new = self.visits.is_new(rollout)
        loss = self.learner.fit(rollout.next_observed)
        metrics = {"loss": loss, "new_fraction": is_new.float().mean()}
        return self.settings.weight * rise * is_new, metrics
