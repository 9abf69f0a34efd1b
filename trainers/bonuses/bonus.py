"""`Bonus`, the base class of an exploration bonus, whether it is built in or a user's.

A `Collector` calls each bonus once for every rollout, of `T` steps in `N` environments.
docs/bonuses.md shows how to write one.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.config.settings import RolloutSettings, Settings
from torchgrid.trainers.networks.agent_network import AgentNetwork
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.network import Network
from torchgrid.trainers.rollout.rollout import Rollout

BonusOutput = Tensor | tuple[Tensor, Mapping[str, Tensor | float]]
"""Each step's bonus `[T, N]`, alone or with the numbers to log."""


class Bonus(nn.Module, ABC):
    """The base class of an exploration bonus. Give a subclass to `train` as `bonus=`.

    A subclass implements `forward`, and its constructor takes `sim` alone. Every attribute is saved
    in checkpoints and restored at a resume, including parameters, buffers and optimisers.

    Args:
        sim: The batch of environments, without any TorchRL transform.

    Attributes:
        name: The name of the bonus's config section, and of its metrics `bonus/NAME`. By default it
            is the class's name in lower case.
        Settings: The class that declares the bonus's config keys: a subclass of `Settings`, or a
            dataclass.
        settings: The run's values of `Settings`. They can be read before `super().__init__`.
        algorithm_settings: The algorithm's `RolloutSettings`, such as `gamma` and `rollout_steps`.
            They can be read before `super().__init__` too.
        prior: What the bonus knows about the task beforehand, if anything. A run prints this.
        reads_true_next: Whether `forward` reads `rollout.true_next_observed`. The collector fills
            that field only on request, since it costs a copy of the observations.
        discount: None adds the bonus to the game's rewards. A number from 0 to 1 keeps it apart: it
            gets a value head of its own with this discount, and its advantage is added to PPO's.
        episodic: Whether that value head's returns end with the episode. If not, they run on into
            the next episode, as in Random Network Distillation.
        advantage_weight: The factor on that value head's advantage. It is read at every update.
        not_saved: The names of attributes that need no saving. A resume leaves them as `__init__`
            made them.
    """

    name: ClassVar[str | None] = None
    Settings: ClassVar[type] = Settings
    prior: ClassVar[str | None] = None
    not_saved: ClassVar[tuple[str, ...]] = ("sim", "settings", "algorithm_settings")

    # A subclass sets these in its body, or from its settings in `__init__`.
    reads_true_next: bool = False
    discount: float | None = None
    episodic: bool = True
    advantage_weight: float = 1.0

    def __init__(self, sim: Simulator) -> None:
        super().__init__()
        self.sim = sim

    @abstractmethod
    def forward(self, rollout: Rollout) -> BonusOutput:
        """Compute the bonus of each step of a rollout, and learn from the rollout if need be.

        Gradients are enabled, so it may take gradient steps on its own parameters. Nothing anneals
        the result: multiply it by `rollout.lr_scale` to let it fade with the learning rate.

        Args:
            rollout: The steps that have just been played. Its observations are the game's own, from
                before any TorchRL transform, and its `reward` has no bonus yet. Don't change its
                tensors, and clone any that you keep, since the next rollout overwrites them.

        Returns:
            The bonus `[T, N]`, and a dict of numbers, which are logged as `bonus/NAME/KEY`. The
            tensor may also be returned alone.
        """

    def make_value_network(self, sim: Simulator) -> nn.Module:
        """Make the value head of a bonus that has a `discount`. By default it is a small `Network`.

        Args:
            sim: The environments as the policy sees them, after any TorchRL transform.

        Returns:
            A feed-forward network with the interface of `Network`. Its logits are not used.
        """
        if Inputs.of(sim).agents:
            return AgentNetwork(sim)
        return Network(sim)

    @classmethod
    def create(
        cls, sim: Simulator, settings: Any = None, algorithm_settings: RolloutSettings | None = None
    ) -> Self:
        """Make the bonus with these settings, on the environments' device, as a run does.

        Args:
            sim: The environments.
            settings: An instance of the bonus's `Settings`. None means the defaults.
            algorithm_settings: The algorithm's settings. None means the defaults.

        Returns:
            The bonus, for the argument `bonuses` of a `Collector`.

        Raises:
            InputError: The subclass's constructor did not call that of `Bonus`.
        """
        # The constructor may read the settings in its first line. So this takes Python's two steps
        # of construction apart, and sets them in between.
        bonus = cls.__new__(cls)
        if settings is not None:
            bonus.settings = settings
        if algorithm_settings is not None:
            bonus.algorithm_settings = algorithm_settings
        cls.__init__(bonus, sim.untransformed)
        if not {"sim", "training"} <= vars(bonus).keys():
            raise InputError(f"{cls.__name__}.__init__ must call super().__init__(sim)")
        return bonus.to(sim.device)

    @functools.cached_property
    def settings(self) -> Any:
        """The values of `Settings`. A bonus that was constructed directly has the defaults."""
        return algorithms.settings_model(self.Settings)()

    @functools.cached_property
    def algorithm_settings(self) -> RolloutSettings:
        """The algorithm's settings. A bonus that was constructed directly has the defaults."""
        return RolloutSettings()
