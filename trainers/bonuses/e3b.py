"""E3B (Henaff et al., 2022): exploration via elliptical episodic bonuses.

This file uses only public names, so you can copy it to start a bonus of your own.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from torchgrid import Simulator
from torchgrid.trainers import Bonus, Learner, ObservationEncoder, Rollout, RunningStd
from torchgrid.trainers import Settings as BaseSettings


class InverseDynamicsLoss(nn.Module):
    """The cross-entropy of predicting each action from the features before and after it."""

    def __init__(self, features: int, width: int, num_actions: int) -> None:
        super().__init__()
        self.classifier = nn.Sequential(
            nn.Linear(2 * features, width), nn.ReLU(), nn.Linear(width, num_actions)
        )

    def forward(self, before: Tensor, after: Tensor, action: Tensor, done: Tensor) -> Tensor:
        log_probs = self.classifier(torch.cat([before, after], 1)).log_softmax(1)
        losses: Tensor = -log_probs.gather(1, action[:, None]).squeeze(1)
        # After an episode's last step comes a new level, which the action did not cause.
        return (losses * ~done).mean()


class E3B(Bonus):
    """Rewards an observation whose features are unlike those of the episode so far.

    A step to `s'` earns `φ(s')ᵀ C⁻¹ φ(s')`, where `C` is `ridge` times the identity, plus the sum
    of `φ(s) φ(s)ᵀ` over the episode's earlier observations. That reward is divided by its running
    standard deviation. The features `φ` are learnt by predicting the action between two
    observations, so they describe what the agent can control.

    Args:
        sim: The environments.
    """

    class Settings(BaseSettings):
        """The hyperparameters, which form the section `[e3b]` of a run's config."""

        weight: float = Field(0.005, ge=0, description="the factor on the normalised bonus")
        ridge: float = Field(0.1, gt=0, description="the covariance's regulariser: the paper's λ")
        width: int = Field(64, ge=1, description="the size of the networks' hidden layers")
        features: int = Field(32, ge=1, description="the number of features")
        learning_rate: float = Field(1e-4, gt=0, description="the features' learning rate")
        batch_size: int = Field(256, ge=1, description="the samples in each gradient step")
        steps: int = Field(1, ge=1, description="the gradient steps after each rollout")

    def __init__(self, sim: Simulator) -> None:
        super().__init__(sim)
        settings = self.settings
        width, features = settings.width, settings.features
        identity = torch.eye(features, device=sim.device)
        self.inverse_covariance = identity.repeat(sim.num_envs, 1, 1) / settings.ridge
        self.running_std = RunningStd()
        self.encoder = nn.Sequential(
            ObservationEncoder(sim, width), nn.ReLU(), nn.Linear(width, features)
        )
        self.loss = InverseDynamicsLoss(features, width, len(sim.game.actions))
        self.learner = Learner(
            sim,
            self.encoder,
            self.loss,
            learning_rate=settings.learning_rate,
            batch_size=settings.batch_size,
            steps=settings.steps,
        )

    def forward(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        features = self.learner.predict(rollout.all_observed)  # `[T + 1, N, features]`
        bonus = self.elliptical_bonuses(features, rollout.start)[1:] * ~rollout.done
        std = self.running_std(bonus)
        loss = self.learner.fit(
            rollout.observed, rollout.next_observed, action=rollout.action, done=rollout.done
        )
        return self.settings.weight * bonus / std, {"loss": loss, "std": std}

    def elliptical_bonuses(self, features: Tensor, starts: Tensor) -> Tensor:
        """Return each observation's `φᵀ C⁻¹ φ`, `[T + 1, N]`, and add the first `T` to `C`.

        The last observation is left out of `C`, since the next rollout begins with it.
        """
        inverse = self.inverse_covariance  # `[N, features, features]`, changed in place.
        initial = torch.eye(features.shape[2], device=features.device) / self.settings.ridge
        bonuses = []
        for row, start in zip(features[:-1, :, None], starts, strict=True):  # `row` is φᵀ.
            inverse.lerp_(initial, start[:, None, None].to(inverse.dtype))  # Reset new episodes.
            projected = row @ inverse  # `[N, 1, features]`
            bonus = (projected * row).sum(2, keepdim=True)  # `[N, 1, 1]`
            # The Sherman-Morrison formula adds φφᵀ to `C` without inverting a matrix.
            inverse.addcmul_(projected.mT, projected / (1 + bonus), value=-1)
            bonuses.append(bonus.flatten())
        last_row = features[-1, :, None]
        bonuses.append((last_row @ inverse @ last_row.mT).flatten())
        return torch.stack(bonuses)
