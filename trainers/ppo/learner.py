"""Proximal policy optimisation: collect a rollout, estimate advantages, update."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.engine.later import Later
from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.levels.samplers import LevelReplay
from torchgrid.trainers import ranks
from torchgrid.trainers.config.schema import Ppo
from torchgrid.trainers.learner import Optimizer, called, derived_seed
from torchgrid.trainers.ppo.collector import Collector
from torchgrid.trainers.ppo.curriculum import Curriculum
from torchgrid.trainers.ppo.loss import Loss, ppo_loss
from torchgrid.trainers.ppo.rollout import Rollout, advantages
from torchgrid.trainers.ppo.updater import Updater
from torchgrid.trainers.saving import load_attributes, state_of_attributes


@dataclass(frozen=True)
class Parts:
    """The parts of PPO, of which `train` can be given others.

    Args:
        collector: `Collector`, or a subclass.
        advantages: `advantages`, or a function like it.
        loss: `ppo_loss`, or a function like it.
        updater: `Updater`, or a subclass.
    """

    collector: type[Collector] = Collector
    advantages: Callable[[Rollout, float, float], Tensor] = advantages
    loss: Loss = ppo_loss
    updater: type[Updater] = Updater


@dataclass(frozen=True)
class Additions:
    """The `reward=` and `loss=` of `train`."""

    reward: Any = None
    extra_loss: Any = None

    def built(self, sim: Sim) -> "Additions":
        """With an instance in place of each class."""
        each = self.reward, self.extra_loss
        return Additions(*(called(x, sim) if isinstance(x, type) else x for x in each))

    def stateful(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if hasattr(each, "state_dict")}


class PpoLearner:
    def __init__(
        self, sim: Sim, network: nn.Module, settings: Ppo, seed: int, parts: Parts, added: Additions
    ) -> None:
        self.added = added
        self.network, self._sim, self._settings = network, sim, settings
        # A GPU's generator is seeded from the host's, so that a checkpoint opens on either.
        self._host_random = torch.Generator().manual_seed(derived_seed(seed, ranks.rank(), 1))
        self._random = (
            self._host_random if sim.device.type == "cpu" else torch.Generator(sim.device)
        )
        self.collector = parts.collector(sim, network, settings, self._random)
        extra = {} if added.extra_loss is None else {"extra": added.extra_loss}
        self.updater = parts.updater(sim, network, settings, self._random, parts.loss, **extra)
        self.optimizer: Optimizer = self.updater.optimizer
        self._advantages = parts.advantages

    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        settings, sampler = self._settings, self._sim.sampler
        left = 1 - progress if settings.anneal else 1.0
        started = time.process_time()
        if self._random is not self._host_random:
            self._random.manual_seed(int(torch.randint(2**62, (), generator=self._host_random)))
        rollout = self.collector.collect(left)
        if self.added.reward is not None:
            reward = self.added.reward(rollout)
            if not isinstance(reward, Tensor) or reward.shape != rollout.done.shape:
                raise InputError(f"reward= must return a tensor {[*rollout.done.shape]}")
            rollout.reward = reward.detach().to(rollout.value)
        collected = time.process_time()

        advantage = self._advantages(rollout, settings.gamma, settings.gae_lambda)
        if isinstance(sampler, LevelReplay):
            ids, device = rollout.results["level_id"], sampler.scores.device
            sampler.rescore(ids.view(-1).to(device), advantage.abs().reshape(-1).to(device))
        sums = Later(_episode_sums(rollout.results))  # it arrives with the updater's one read
        steps = rollout.done.numel() * ranks.count()
        if isinstance(sampler, Curriculum):
            sampler.note(rollout, advantage)
            if settings.replay_robust:
                rollout = rollout.first_rows(sampler.replaying)
                advantage = advantage[:, : sampler.replaying]
        learnt = self.updater.update(rollout, advantage, left)
        metrics = _episode_means(*sums.read()) | learnt
        metrics["acting_seconds"] = collected - started
        metrics["learning_seconds"] = time.process_time() - collected
        return steps, metrics

    def own_state(self) -> dict[str, Any]:
        added = {name: each.state_dict() for name, each in self.added.stateful().items()}
        added["attributes"] = {k: state_of_attributes(v) for k, v in vars(self.added).items()}
        return self.collector.state_dict() | added | {"random": self._host_random.get_state()}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state)
        for name, each in self.added.stateful().items():
            each.load_state_dict(state[name])
        for name, each in vars(self.added).items():
            load_attributes(each, state.get("attributes", {}).get(name, {}))
        if state["random"].shape == self._host_random.get_state().shape:
            self._host_random.set_state(state["random"])
        else:  # version 1 of a checkpoint may have a GPU's own
            self._host_random.manual_seed(derived_seed(*state["random"].tolist()))


def _episode_sums(results: Fields) -> Tensor:
    """Over the episodes that ended in this rollout, on all ranks."""
    keys = "done", "episode_reward", "success", "step_count"
    return ranks.summed(torch.stack([(results[k] * results["done"]).sum().float() for k in keys]))


def _episode_means(episodes: float, *totals: float) -> dict[str, float]:
    names = ("mean_return", "success_rate", "mean_length")
    means = (
        {name: total / episodes for name, total in zip(names, totals, strict=True)}
        if episodes
        else {}
    )
    return {"episodes": int(episodes), **means}
