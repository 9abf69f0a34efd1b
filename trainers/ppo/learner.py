"""Proximal policy optimisation: collect a rollout, estimate advantages, update."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.levels.samplers import LevelReplay
from torchgrid.trainers import ranks
from torchgrid.trainers.config.schema import Ppo
from torchgrid.trainers.learner import Optimizer, derived_seed
from torchgrid.trainers.ppo.collector import Collector
from torchgrid.trainers.ppo.loss import Loss, ppo_loss
from torchgrid.trainers.ppo.rollout import Rollout, advantages
from torchgrid.trainers.ppo.updater import Updater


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


class PpoLearner:
    def __init__(
        self, sim: Sim, network: nn.Module, settings: Ppo, seed: int, parts: Parts
    ) -> None:
        self.network, self._sim, self._settings = network, sim, settings
        self._random = torch.Generator(sim.device).manual_seed(derived_seed(seed, ranks.rank(), 1))
        self.collector = parts.collector(sim, network, settings, self._random)
        self.updater = parts.updater(sim, network, settings, self._random, parts.loss)
        self.optimizer: Optimizer = self.updater.optimizer
        self._advantages = parts.advantages

    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        settings, sampler = self._settings, self._sim.sampler
        left = 1 - progress if settings.anneal else 1.0
        started = time.process_time()
        rollout = self.collector.collect(left)
        collected = time.process_time()

        advantage = self._advantages(rollout, settings.gamma, settings.gae_lambda)
        if isinstance(sampler, LevelReplay):
            sampler.update(rollout.results["level_id"], advantage.abs())
        metrics = _episode_means(rollout.results) | self.updater.update(rollout, advantage, left)
        metrics["acting_seconds"] = collected - started
        metrics["learning_seconds"] = time.process_time() - collected
        return rollout.done.numel() * ranks.count(), metrics

    def own_state(self) -> dict[str, Any]:
        return self.collector.state_dict() | {"random": self._random.get_state()}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state)
        self._random.set_state(state["random"])


def _episode_means(results: Fields) -> dict[str, float]:
    """Over the episodes that ended in this rollout, on all ranks."""
    sums = [
        (results[key] * results["done"]).sum().float()
        for key in ("done", "episode_reward", "success", "step_count")
    ]
    episodes, *totals = ranks.summed(torch.stack(sums)).tolist()
    names = ("mean_return", "success_rate", "mean_length")
    means = (
        {name: total / episodes for name, total in zip(names, totals, strict=True)}
        if episodes
        else {}
    )
    return {"episodes": int(episodes), **means}
