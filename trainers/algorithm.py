"""`Algorithm`, the interface between a training run and a learning algorithm.

A run is one call of `train`: it makes the environments and the network, calls the algorithm's
`update` until it is time to stop, and meanwhile logs, evaluates and writes checkpoints. All that a
run needs to know about an algorithm is declared here. PPO, PQN, evolution strategies and behaviour
cloning are subclasses like any that a user writes.

The *config* holds all of a run's settings. `[train] algo` means its key `algo` in the section
`[train]`. Under torchrun, `ranks.rank()` is the index of this process.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game.multi_agent import MultiAgentGame, agent_shape
from torchgrid.games import registry
from torchgrid.trainers import ranks, saving
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.config import algorithms, bonuses
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.config.settings import RolloutSettings, Settings
from torchgrid.trainers.migrations.checkpoint import version3
from torchgrid.trainers.rollout.choice import Choice
from torchgrid.trainers.rollout.new_cells import NewCells
from torchgrid.trainers.rollout.rollout import Rollout
from torchgrid.trainers.schedule import Schedule
from torchgrid.trainers.seeding import algorithm_seed

_ATTRIBUTES_KEY = "__attributes__"  # The entry of `state_dict` that holds the saved attributes.

# Each CPU thread computes one *slice* of a batch. With smaller slices than these, the fixed cost of
# each call and of waking a thread takes most of the gain.
_MIN_ENVS_PER_THREAD = 64
# Of one minibatch. With 1,024, a whole run is no faster: see docs/performance.md.
_MIN_SAMPLES_PER_THREAD = 4096


class DataFile(NamedTuple):
    """A file or folder that an algorithm learns from, with a hash of its contents."""

    path: str
    digest: str


class Algorithm(ABC):
    """The base class of a learning algorithm. Give a subclass to `train` as `algo=`.

    A subclass implements `update`. The run does the rest: its folder, checkpoints, evaluations and
    videos. Every attribute is saved in checkpoints and restored at a resume. An attribute that
    can't be saved, such as an iterator, gets a warning at the first checkpoint. A resume is then
    refused until that attribute has a `state_dict` or is listed in `not_saved`.

    Args:
        sim: The batch of environments. It is reset here, unless it has been reset before.
        network: The policy network. The run evaluates it, records videos of it and saves it.
        seed: The run's seed.

    Attributes:
        name: The algorithm's name in `[train] algo`, and the name of its config section. By
            default it is the class's name in lower case.
        Settings: The class that declares the algorithm's config keys: a subclass of `Settings`,
            or a dataclass.
        choice: The class that turns the network's outputs into actions. The default, `Choice`,
            samples from the logits.
        distributed: Whether the algorithm keeps the processes of torchrun synchronised, as
            `Updater` does by averaging their gradients. If it does not, torchrun is refused.
        not_saved: The names of attributes that need no saving. A resume leaves them as `__init__`
            made them. Any other class, object or function may declare `not_saved` too.
        settings: The run's values of `Settings`. They can be read before `super().__init__`.
        random: A torch generator on the CPU, seeded from the run's seed. The run also seeds the
            global generators of Python, NumPy and torch.
    """

    name: ClassVar[str | None] = None
    Settings: ClassVar[type] = Settings
    choice: ClassVar[type[Choice]] = Choice
    distributed: ClassVar[bool] = False
    not_saved: ClassVar[tuple[str, ...]] = ("_saver", "_has_made_bonuses")

    accepted_user_code: ClassVar[tuple[str, ...]] = ("sampler", "transform")
    """Which of these arguments of `train` the algorithm supports. The run refuses the others.

    `sampler` chooses each episode's level, `transform` is a TorchRL transform, `parts` replaces
    parts of PPO, `reward` rewrites a rollout's rewards, and `loss` is an auxiliary loss.
    """
    supports_task_curriculum: ClassVar[bool] = True
    """Whether a run on several tasks at once may change how many environments each task has."""
    slices_batches: ClassVar[bool] = False
    """Whether the algorithm collects rollouts with `Collector` and learns with `Updater`. Those
    give each of `[train] threads` a slice of the batch. Otherwise torch uses the threads itself.
    """
    supports_multi_agent: ClassVar[bool] = True
    """Whether it can train on a multi-agent game. Its `sim` is then an `AgentBatch`, in which each
    agent counts as one environment.
    """
    learns_values: ClassVar[bool] = False
    """Whether it trains the network's second output as the state's value. Only then do videos and
    pages show that value.
    """
    user_code: Mapping[str, Any] = {}
    """What `train` was given as `parts=`, `reward=` and `loss=`, by argument name."""
    _saver: saving.Saver | None = None
    _has_made_bonuses = False

    def __init__(self, sim: Simulator, network: nn.Module, seed: int) -> None:
        self.sim = sim
        self.network = network
        self.seed = seed
        self.random = torch.Generator().manual_seed(algorithm_seed(seed, ranks.rank()))
        if not sim.started:
            sim.reset()

    @abstractmethod
    def update(self, progress: float) -> tuple[int, dict[str, Any]]:
        """Do one iteration of training, such as one rollout and the gradient steps on it.

        Args:
            progress: The fraction of `[train] total_steps` that is done, from 0 to 1.

        Returns:
            The number of environment steps that were taken, and the metrics to log, by name.
        """

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        """Return the algorithm's default settings for a task. A config file or flag overrides them.

        Args:
            config: The run's config before these defaults apply. The task is `config.env.id`.

        Returns:
            Values by key, such as `train.recurrent`. A key with no section is a key of `Settings`.
        """
        return {}

    def check_update(self) -> None:  # noqa: B027 (most algorithms have nothing to check)
        """Raise `InputError` if an update has ignored a setting. A run calls it after each."""

    def make_bonuses(self) -> list[Bonus]:
        """Make the run's exploration bonuses, for the argument `bonuses` of a `Collector`.

        Call it in `__init__`, after `super().__init__`. A run that needs it is refused otherwise.

        Returns:
            The bonuses that were given as `bonus=`, and those of `explore` that have a config
            section. The collector makes the others by itself.
        """
        self._has_made_bonuses = True
        config = self.config
        algorithm_settings = self.rollout_settings(config)
        return [
            bonuses.find(name).create(self.sim, config.bonus_settings(name), algorithm_settings)
            for name in _configured_bonus_names(config)
        ]

    # Annealing.

    def left(self, progress: float) -> float:
        """Return the learning-rate scale: the fraction of the learning rate that annealing leaves.

        It follows the keys `anneal`, `anneal_steps` and `late_share` of `RolloutSettings`. With
        `anneal_steps`, annealing restarts in cycles that double in length (Loshchilov and Hutter,
        2017), and the last cycle ends with the run.

        Args:
            progress: The argument of `update`.

        Returns:
            A factor from 1 down to 0.
        """
        return self._annealing_schedule().lr_scale(progress)

    def late_share(self, progress: float) -> float:
        """Return the factor that applies late in a run. The result of `left` already includes it.

        It lowers the learning rate and the exploration bonuses of a run that has gone on for long.
        It follows the keys `late_steps` and `late_share` of `RolloutSettings`.

        Args:
            progress: The argument of `update`.

        Returns:
            `late_share` from step `late_steps` on, and 1 before. Assign it to a `Collector`'s
            `object_share`, to lower the bonus for new objects, which `left` does not affect.
        """
        return self._annealing_schedule().late_scale(progress)

    def discount(self, progress: float, rollout: Rollout) -> float:
        """Return the discount, by the keys `gamma`, `late_steps` and `late_gamma`.

        Args:
            progress: The argument of `update`.
            rollout: The rollout whose advantages are about to be estimated.

        Returns:
            `gamma`, except that from step `late_steps` on it is `late_gamma` whenever over a
            quarter of the rollout's episodes ended in failure before their time limit.
        """
        return self._annealing_schedule().discount(progress, rollout, self.settings.gamma)

    def _annealing_schedule(self) -> Schedule:
        return Schedule.from_settings(self.settings, self.config.train.total_steps)

    # What a run asks about an algorithm before it creates one.

    @classmethod
    def make_environments(cls, config: Config, make_sim: Callable[[int], Simulator]) -> Simulator:
        """Return the batch to train on. `make_sim(n)` makes a batch of `n` environments."""
        return make_sim(config.env.num_envs)

    @classmethod
    def uses_global_state(cls, config: Config) -> bool:
        """Return whether the agents of a multi-agent game observe `state` in training."""
        return bool(config.game_options().get("global_state"))

    @classmethod
    def data_files(cls, config: Config) -> dict[str, DataFile]:
        """Return the files that the algorithm learns from, by the config key that names each."""
        return {}

    @classmethod
    def describe_bonuses(cls, config: Config) -> list[str]:
        """Return a phrase for each exploration bonus in use, with any prior knowledge it has."""
        phrases = [_describe_bonus(name) for name in config.bonus_class_names()]
        if not isinstance(config.algorithm, RolloutSettings):
            return phrases
        if config.algorithm.bonus:  # The weight of a separate bonus, for entering new cells.
            phrases.append(NewCells.description)
        game = registry.first_game(config.env.id)
        has_shaped_reward = isinstance(game, MultiAgentGame) and game.has_shaped_reward
        if has_shaped_reward and config.algorithm.shaped_weight:
            phrases.append("shaped_reward (the game's own hints, which know its rules)")
        return phrases

    @classmethod
    def uses_level_replay(cls, config: Config) -> bool:
        """Return whether the algorithm chooses its levels by Prioritized Level Replay."""
        return isinstance(config.algorithm, RolloutSettings) and config.algorithm.level_replay

    @classmethod
    def first_annealing_steps(cls, config: Config) -> int:
        """Return the environment steps in the first annealing cycle, at most those of the run."""
        total_steps = config.train.total_steps
        schedule = Schedule.from_settings(config.algorithm, total_steps)
        return min(total_steps, schedule.anneal_steps or total_steps)

    # What a run asks about an algorithm that it has created.

    def demonstrated_levels(self) -> Tensor | None:
        """Return the hashes of levels that the algorithm learns from without playing them.

        A level is the first state of an episode. The run uses the hashes to tell whether its
        evaluation levels are really held out.
        """
        return None

    @classmethod
    def useful_threads(cls, config: Config) -> int:
        """Return the most threads that make a run with the built-in network faster."""
        settings = cls.rollout_settings(config)
        if not cls.slices_batches or settings is None:
            return 1
        num_envs = config.env.num_envs
        agent_count = math.prod(agent_shape(registry.first_game(config.env.id)))
        minibatch_size = num_envs * agent_count * settings.rollout_steps // settings.minibatches
        limit = min(num_envs // _MIN_ENVS_PER_THREAD, minibatch_size // _MIN_SAMPLES_PER_THREAD)
        return max(1, limit)

    @classmethod
    def rollout_settings(cls, config: Config) -> RolloutSettings | None:
        """Return the section of the config that sizes its rollouts and minibatches, if any."""
        return config.algorithm if isinstance(config.algorithm, RolloutSettings) else None

    def explores_beyond_policy(self) -> bool:
        """Return whether training may play worse than the evaluated policy, as ε-greedy does."""
        return self.choice is not Choice

    def compiled_parts(self) -> dict[str, bool]:
        """Return whether each stage, such as "policy" or "update", last ran as compiled code."""
        return {}

    # Creation and checkpoints.

    @classmethod
    def create_for_run(
        cls, sim: Simulator, network: nn.Module, config: Config, user_code: Mapping[str, Any]
    ) -> Self:
        """Create the algorithm of a run, with the run's config and the attribute `user_code`.

        Every subclass has the constructor `(sim, network, seed)`, and may read `self.settings` in
        its first line. So this takes Python's two steps of construction apart: it allocates the
        object, gives it the run's settings, and only then calls `__init__`.

        Raises:
            InputError: The subclass's constructor did not call that of `Algorithm`, or would leave
                one of the run's bonuses unused.
        """
        algorithm = cls.__new__(cls)
        algorithm.config = config
        algorithm.settings = config.algorithm
        algorithm.user_code = user_code
        cls.__init__(algorithm, sim, network, config.train.seed)
        if not {"sim", "network"} <= vars(algorithm).keys():
            raise InputError(
                f"{cls.__name__}.__init__ must call super().__init__(sim, network, seed)"
            )
        bonus_names = _configured_bonus_names(config)
        if bonus_names and not algorithm._has_made_bonuses:
            raise InputError(
                f"[train] algo = {config.train.algo} can't use the bonus {bonus_names[0]}: use ppo "
                "or pqn. In an algorithm of your own, give its Collector "
                "bonuses=self.make_bonuses()"
            )
        if cls.overrides_state_dict():
            # The override may call `Algorithm.state_dict`. The `Saver` behind that method must see
            # the attributes as `__init__` left them, so it is made now.
            algorithm._saver = algorithm._make_saver()
        return algorithm

    @functools.cached_property
    def settings(self) -> Any:
        """The values of `Settings`. An algorithm that no run created has the defaults."""
        return algorithms.settings_model(self.Settings)()

    @functools.cached_property
    def config(self) -> Config:
        """The run's whole config. An algorithm that no run created has the default config."""
        return Config.of({})

    def state_dict(self) -> dict[str, Any]:
        """Gather the attributes for a checkpoint. The run saves `sim` and `network` itself.

        Returns:
            Tensors and plain Python values.
        """
        saver = self._saver or self._make_saver()
        return {_ATTRIBUTES_KEY: saver.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the attributes, after `__init__` has run.

        Args:
            state: What `state_dict` returned.
        """
        if _ATTRIBUTES_KEY in state:
            saver = self._saver or self._make_saver()
            saver.restore(state[_ATTRIBUTES_KEY])
        # Checkpoints up to version 3 of the file format have one entry for each attribute instead.
        old_entries = {name: value for name, value in state.items() if name != _ATTRIBUTES_KEY}
        version3.load_attributes(self, old_entries, self.sim.device)

    @classmethod
    def overrides_state_dict(cls) -> bool:
        """Return whether a subclass saves itself. If not, the run saves its attributes directly."""
        return (
            cls.state_dict is not Algorithm.state_dict
            or cls.load_state_dict is not Algorithm.load_state_dict
        )

    def objects_not_restored(self) -> list[object]:
        """Return objects that attributes may refer to, but that a resume must leave as they are.

        The run restores the environments itself, and a resumed run may have new settings.
        """
        config_sections = vars(self.config).values()
        return [self.sim, self.settings, self.config, *config_sections]

    def _make_saver(self) -> saving.Saver:
        """Return a saver for the attributes, without the objects that the run saves itself."""
        left_alone = [*self.objects_not_restored(), self.network, self.sim.sampler]
        # The saver follows references from `self`, and stops at the objects in `fixed`. With
        # `by_attribute` it reads this object's attributes, and does not call `state_dict` again.
        roots = saving.Roots({type(self).__name__: self}, fixed=left_alone, by_attribute=self)
        return saving.Saver(roots, self.sim.device)


def _configured_bonus_names(config: Config) -> list[str]:
    """Return the bonuses that a `Collector` can't make from the algorithm's settings alone."""
    return [
        name
        for name in config.bonus_class_names()
        if name in config.train.bonuses or config.bonus_settings(name).model_dump()
    ]


def _describe_bonus(name: str) -> str:
    prior = bonuses.find(name).prior
    # What a user's bonus reads is not known: it may look at the game's state.
    source = "from observations" if name in bonuses.BUILT_IN else "your own"
    if prior is None:
        return f"{name} ({source})"
    return f"{name} ({source}, and a prior: {prior})"
