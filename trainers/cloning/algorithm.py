"""Behaviour cloning: supervised learning of an expert's actions.

The actions come from stored demonstrations, or with DAgger from an expert that labels the learner's
own play. The value head is fitted to the returns too, so that PPO can fine-tune the clone.

`[ppo]` is a section of the run's config, and "ppo.epochs" a key in it. The *maze network* is the
built-in network for BabyAI's tasks with many rooms. It builds a map from its own views.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.datasets.demo_files import demos_digest
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.games import registry
from torchgrid.games.minigrid.task import TOGGLE
from torchgrid.trainers import ranks
from torchgrid.trainers.algorithm import Algorithm, DataFile
from torchgrid.trainers.cloning.dagger import DaggerCollector
from torchgrid.trainers.cloning.demonstrations import load_training_demos
from torchgrid.trainers.cloning.settings import CloningSettings
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.networks.interface import make_logit_count_check
from torchgrid.trainers.networks.previous_step import previous_step_fields
from torchgrid.trainers.networks.traits import memory_size, network_traits, reads_previous
from torchgrid.trainers.rollout.choice import gather_actions
from torchgrid.trainers.seeding import algorithm_seed, derive_seed
from torchgrid.trainers.update.minibatch import Loss, Minibatch, TrainingBatch
from torchgrid.trainers.update.separable import separable
from torchgrid.trainers.update.updater import Updater

_DEFAULTS = {
    "train.recurrent": True,
    "train.grounding": True,  # The mission generates filters that are applied to the view.
    "train.total_steps": 1_000_000,
    "ppo.epochs": 1,
    "ppo.minibatches": 8,
    "ppo.gamma": 0.98,
}
_DAGGER_DEFAULTS = {
    "train.total_steps": 5_000_000,
    "ppo.minibatches": 16,
    "ppo.learning_rate": 3e-3,
}
_MAZE_NETWORK_DEFAULTS = {
    "train.encoder": "maze",
    "train.hidden": (128, 128, 128),
    "train.layer_norm": True,
}
_FILM_DEFAULTS = {
    "train.encoder": "film",
    "train.hidden": (128, 128, 128),
    "train.memory": "gru",
    "train.layer_norm": True,
    "train.previous": True,
}
_MAZE_NETWORK_VIEW_SIZE = 7
_SAMPLES_PER_THREAD = 256  # With the maze network or film, few samples keep a thread busy.


class CloningWeights(NamedTuple):
    """The coefficients of the cloning loss."""

    value: Tensor | float  # The weight of the value loss.


def cloning_loss(
    logits: Tensor, value: Tensor, batch: Minibatch, weights: CloningWeights
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the cross-entropy of the expert's actions plus a value loss, and both to log.

    `logits` is `[actions, B]`, and `value` is `[B]`.
    """
    policy_loss = -gather_actions(logits.log_softmax(0), batch.action).mean()
    value_loss = (value - batch.target).square().mean()
    loss = policy_loss + weights.value * value_loss
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss}


class Cloning(Algorithm):
    """Behaviour cloning. Each update learns from `num_envs` sequences of `rollout_steps` steps.

    `num_envs` is a key of `[env]`. `rollout_steps` and the optimiser's keys are those of `[ppo]`.

    Attributes:
        demos: The stored demonstrations, unless `dagger` is on.
        lessons: The `DaggerCollector` that supplies labelled rollouts, if `dagger` is on.
        updates: How many batches have been drawn from `demos`.
    """

    Settings = CloningSettings
    distributed = True  # `Updater` averages the gradients under torchrun.
    slices_batches = True  # `Collector` and `Updater` give each thread a slice of a batch.
    accepted_user_code = ()  # It takes none of `train`'s sampler, transform, parts, reward or loss.
    supports_multi_agent = False
    learns_values = True
    not_saved = ("demos",)  # Checkpoints skip them, and a resume reads their folders again.

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        if not _settings_in(config).dagger:
            return _DEFAULTS
        if _uses_film(config):
            return _DEFAULTS | _DAGGER_DEFAULTS | _FILM_DEFAULTS
        if _suits_maze_network(config):
            return _DEFAULTS | _DAGGER_DEFAULTS | _MAZE_NETWORK_DEFAULTS
        return _DEFAULTS | _DAGGER_DEFAULTS

    @classmethod
    def rollout_settings(cls, config: Config) -> RolloutSettings:
        return config.ppo

    @classmethod
    def useful_threads(cls, config: Config) -> int:
        if config.train.encoder not in ("maze", "film"):
            return super().useful_threads(config)
        minibatch_size = config.env.num_envs * config.ppo.rollout_steps // config.ppo.minibatches
        return max(1, minibatch_size // _SAMPLES_PER_THREAD)

    @classmethod
    def data_files(cls, config: Config) -> dict[str, DataFile]:
        settings = _settings_in(config)
        if settings.dagger:
            return {}
        files = {}
        for index, folder in enumerate(settings.folders):
            suffix = f".{index}" if index else ""
            key = f"{config.train.algo}.data{suffix}"
            files[key] = DataFile(folder, demos_digest(Path(folder)))
        return files

    def __init__(self, sim: Simulator, network: nn.Module, seed: int) -> None:
        super().__init__(sim, network, seed)
        num_actions = len(sim.game.actions)
        if self.settings.dagger:
            self.lessons = DaggerCollector(
                sim,
                network,
                self.config.ppo,
                max_episode_steps=self.settings.patience,
                random=self.random,
            )
            min_logits = min(num_actions, TOGGLE + 1)  # The expert uses no action after `toggle`.
        else:
            if network_traits(network).needs_whole_episodes:
                raise InputError(
                    "the maze network builds its map over whole episodes, and cloning reads "
                    f"parts of them: use --{self.config.train.algo}.dagger"
                )
            self.demos = load_training_demos(sim, self.config, self.settings.folders)
            min_logits = int(self.demos.steps["action"].max()) + 1

        weights = CloningWeights(value=self.config.ppo.value_weight)
        self.updater = Updater(
            sim,
            network,
            self.config.ppo,
            self.random,
            loss=_loss_with_logit_check(num_actions, min_logits),
            coefficients=lambda lr_scale: weights,
        )
        self.updates = 0

    def update(self, progress: float) -> tuple[int, dict[str, Any]]:
        """Take gradient steps on one batch of the expert's actions."""
        lr_scale = 1 - progress if self.config.ppo.anneal else 1.0
        if self.settings.dagger:
            rollout, advantage, metrics = self.lessons.collect()
            metrics |= self.updater.update(rollout, advantage, lr_scale)
        else:
            metrics = self.updater.train_on(self._draw_batch(), lr_scale)
        # This metric judges a rollout's value estimates, and stored demonstrations have none.
        # It is left out with DAgger too.
        del metrics["explained_variance"]
        num_steps = self.config.ppo.rollout_steps * self.sim.num_envs * ranks.size()
        return num_steps, metrics

    def demonstrated_levels(self) -> Tensor | None:
        return None if self.settings.dagger else self.demos.level_hashes

    def _draw_batch(self) -> TrainingBatch:
        """Return random sequences of the demonstrations, which may run across episodes."""
        sim = self.sim
        steps = self.demos.steps
        indices = self._draw_step_indices()

        def gather(values: Tensor, at: Tensor = indices) -> Tensor:
            return values.index_select(0, at.view(-1)).unflatten(0, at.shape).to(sim.device)

        # `sim.sample` is an example observation, so its keys are the observed fields.
        observed = {name: gather(steps[name]) for name in sim.sample}
        episode_starts = gather(steps["is_init"])[..., 0]
        if reads_previous(self.network):  # It also takes the previous action and reward.
            previous_indices = (indices - 1).clamp(min=0)
            action = gather(steps["action"], previous_indices).long()
            reward = gather(steps["next", "reward"], previous_indices)
            observed |= previous_step_fields(action, reward, episode_starts)

        returns = gather(self.demos.returns).to(torch.get_default_dtype())
        labels = Minibatch(
            action=gather(steps["action"]).long(),
            log_prob=torch.zeros_like(returns),  # The expert takes its action with probability 1.
            advantage=returns,  # The expert has no value function to subtract.
            target=returns,
        )
        # Every sequence starts from a zero hidden state, even in the middle of an episode.
        hidden_state = torch.zeros(sim.num_envs, memory_size(self.network), device=sim.device)
        return TrainingBatch(observed, hidden_state, episode_starts, labels)

    def _draw_step_indices(self) -> Tensor:
        """Return `[T, N]` indices into the demonstrations: `N` runs of `T` consecutive steps."""
        # Reseeding makes the batch depend only on the seed, the process and the update's number.
        self.random.manual_seed(derive_seed(algorithm_seed(self.seed, ranks.rank()), self.updates))
        self.updates += 1
        usable = self.demos.training_indices
        first = torch.randint(len(usable), [self.sim.num_envs], generator=self.random)
        offsets = torch.arange(self.config.ppo.rollout_steps)[:, None]
        return usable[(first + offsets) % len(usable)]


def _settings_in(config: Config) -> CloningSettings:
    assert isinstance(config.algorithm, CloningSettings)
    return config.algorithm


def _uses_film(config: Config) -> bool:
    """Return whether the user has chosen the encoder "film", or the recipe "general" chooses it."""
    if "encoder" in config.train.model_fields_set:
        return config.train.encoder == "film"
    if config.train.recipe != "general" or config.env.encoding != "symbolic":
        return False
    return _all_follow_instructions(config)


def _all_follow_instructions(config: Config) -> bool:
    tasks = registry.task_ids(config.env.id)
    return all(registry.find(str(task)).follows_instructions for task in tasks)


def _suits_maze_network(config: Config) -> bool:
    """Return whether every task is BabyAI's, with its usual view and moves.

    The maze network builds a map from its views, so it relies on those rules. The result is also
    False if the user has chosen another encoder.
    """
    if "encoder" in config.train.model_fields_set and config.train.encoder != "maze":
        return False
    env = config.env
    if env.encoding != "symbolic" or env.view == "full" or env.view_size != _MAZE_NETWORK_VIEW_SIZE:
        return False
    game_options = env.model_extra or {}
    # These options select other actions, move by compass directions, or make actions random.
    if "actions" in game_options or "compass" in game_options or game_options.get("slip"):
        return False
    return _all_follow_instructions(config)


def _loss_with_logit_check(num_actions: int, min_logits: int) -> Loss:
    """Return `cloning_loss`, refusing a network that lacks a logit for an expert's action."""
    check_logit_count = make_logit_count_check(num_actions, min_logits)

    @separable()  # The loss is a mean over samples, so threads may each compute a part of it.
    def loss(
        logits: Tensor, value: Tensor, batch: Minibatch, weights: CloningWeights
    ) -> tuple[Tensor, dict[str, Tensor]]:
        check_logit_count(logits.shape[0])
        return cloning_loss(logits, value, batch, weights)

    return loss
