"""`ObservationBonus`, the base class of the bonuses that need only observations and their order.

A rollout has `T` steps of `N` environments. `Fields` is a dict of tensors.
"""

from abc import abstractmethod

from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.rollout.rollout import Rollout


class ObservationBonus(Bonus):
    """A bonus that follows from the observations and the episodes' starts alone.

    So it can also be called without a `Rollout`, in a loop that has no `Collector`.

    Attributes:
        state: What it remembers between rollouts, as tensors by name. They change in place.
    """

    state: Fields

    def forward(
        self, observed: Rollout | Fields, starts: Tensor | None = None, left: float = 1.0
    ) -> Tensor:
        """Return the bonus of each step, `[T, N]`.

        Args:
            observed: A `Rollout`, which has all that is needed. Or the observation's fields,
                `[T + 1, N, ...]`, of which the last follows the last step.
            starts: With fields, whether each observation is an episode's first, `[T + 1, N]`.
            left: With fields, the fraction of the learning rate that annealing has left.
        """
        if isinstance(observed, Rollout):
            rollout = observed
            return self.compute(
                rollout.all_observed, rollout.all_starts, rollout.lr_scale, rollout.late_share
            )
        if starts is None:
            raise InputError("give a Rollout, or the observations together with `starts`")
        return self.compute(observed, starts, left, late_share=1.0)

    @abstractmethod
    def compute(
        self, observed: Fields, starts: Tensor, lr_scale: float, late_share: float
    ) -> Tensor:
        """Return the bonus `[T, N]` for observations `[T + 1, N, ...]` and starts `[T + 1, N]`.

        The two factors are those of a `Rollout`.
        """
