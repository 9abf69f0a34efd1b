"""`RandomDistillation`, the measure of novelty that RND and NovelD share."""

from torch import Tensor, nn

from torchgrid import Simulator
from torchgrid.trainers import ObservationEncoder


class RandomDistillation(nn.Module):
    """A fixed random network, the *target*, and a *predictor* that learns to imitate it.

    It maps an observation's fields `[B, ...]` to the difference of their outputs, `[B, features]`.
    Training shrinks that difference on the observations that occur often, so its size measures how
    novel an observation is. The predictor has one more layer than the target.

    Args:
        sim: The environments whose observations it reads.
        width: The size of the hidden layers.
        features: The size of both networks' outputs.
    """

    def __init__(self, sim: Simulator, width: int = 64, features: int = 32) -> None:
        super().__init__()
        self.target = nn.Sequential(
            ObservationEncoder(sim, width), nn.ReLU(), nn.Linear(width, features)
        )
        self.target.requires_grad_(False)
        self.predictor = nn.Sequential(
            ObservationEncoder(sim, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, features),
        )

    def forward(self, observed: dict[str, Tensor]) -> Tensor:
        difference: Tensor = self.predictor(observed) - self.target(observed)
        return difference
