"""Behaviour cloning. It also fits the value to the demonstrations' returns, for PPO to go on."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.engine.sim import Sim
from torchgrid.trainers import ranks
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.demonstrations import chosen_demos
from torchgrid.trainers.learner import Optimizer, derived_seed
from torchgrid.trainers.networks.network import check_logits, memory_size
from torchgrid.trainers.ppo.loss import Minibatch, Weights
from torchgrid.trainers.ppo.rollout import Rollout
from torchgrid.trainers.ppo.updater import Updater


def cloning_loss(
    logits: Tensor, value: Tensor, batch: Minibatch, weights: Weights
) -> tuple[Tensor, dict[str, Tensor]]:
    policy_loss = functional.cross_entropy(logits[None], batch.action[None])
    value_loss = (value - batch.target).square().mean()
    logged = {"policy_loss": policy_loss, "value_loss": value_loss}
    return policy_loss + weights.value * value_loss, logged


class CloningLearner:
    """A batch is `num_envs` stretches of the data, each of `rollout_steps` steps in a row."""

    def __init__(self, sim: Sim, network: nn.Module, config: Config) -> None:
        self.network, self._sim, self._settings = network, sim, config.ppo
        self.demos = chosen_demos(sim, config)
        self._data = data = self.demos.data
        check_logits(network, len(sim.game.actions), taken=int(data["action"].max()) + 1)
        self._returns = _returns(data["next", "reward"], data["is_init"], config.ppo.gamma)
        self._random = torch.Generator(sim.device)
        self._seed, self._updates = derived_seed(config.train.seed, ranks.rank(), 1), 0
        self._updater = Updater(sim, network, config.ppo, self._random, cloning_loss)
        self.optimizer: Optimizer = self._updater.optimizer

    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        sim, data, settings = self._sim, self._data, self._settings
        self._random.manual_seed(derived_seed(self._seed, self._updates))
        self._updates += 1
        count = len(self.demos.steps)
        firsts = torch.randint(count, [sim.num_envs], generator=self._random, device=sim.device)
        places = (firsts.cpu() + torch.arange(settings.rollout_steps)[:, None]) % count
        steps = self.demos.steps[places]

        def taken(values: Tensor) -> Tensor:
            return values.index_select(0, steps.view(-1)).unflatten(0, steps.shape).to(sim.device)

        zero = torch.zeros(steps.shape, device=sim.device)
        memory = zero.new_zeros(sim.num_envs, memory_size(self.network))
        seen, starts = {name: taken(data[name]) for name in sim.sample}, taken(data["is_init"])
        unused = zero, zero, zero, zero, zero.bool(), zero.bool()
        rollout = Rollout(seen, memory, starts[..., 0], taken(data["action"]), *unused, {})
        left = 1 - progress if settings.anneal else 1.0
        logged = self._updater.update(rollout, taken(self._returns), left)
        del logged["explained_variance"]
        return steps.numel() * ranks.count(), logged

    def own_state(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self._updates = state["updates"]


def _returns(reward: Tensor, starts: Tensor, gamma: float) -> Tensor:
    """The discounted return from each step on. Each pass doubles how far ahead it has looked."""
    total, carried, reach = reward.view(-1).float(), gamma * ~starts.view(-1).roll(-1), 1
    while carried.any():
        total, carried = total + carried * total.roll(-reach), carried * carried.roll(-reach)
        reach *= 2
    return total
