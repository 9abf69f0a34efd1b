"""Turning a game's rewards into those that an agent learns from: scaling, and exploration bonuses.

A `Collector`, which gathers the rollouts, owns one `RewardShaper`. The scores that a run reports
use the game's own rewards, with no scaling and no bonus.

A `BonusSet` holds each `Bonus`. The setting `bonus` is the weight of a separate one, for entering
new cells, which reads the game's state. A rollout has `T` steps of `N` environments.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.game.multi_agent import require_one_agent
from torchgrid.trainers import ranks
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.rollout.bonus_set import BonusSet
from torchgrid.trainers.rollout.buffers import observation_buffers
from torchgrid.trainers.rollout.new_cells import NewCells
from torchgrid.trainers.rollout.rollout import Rollout
from torchgrid.trainers.rollout.transformed import TransformedSim


class RewardShaper:
    """Scales a rollout's rewards, and adds the exploration bonuses.

    Attributes:
        needs_each_step: Whether `record_step` has to be called during a rollout.

    Raises:
        InputError: A bonus can't be used with these environments.
    """

    def __init__(self, sim: Simulator, settings: RolloutSettings, bonuses: BonusSet) -> None:
        if settings.bonus and sim.is_mixture:  # A mixture is a batch of several tasks.
            raise InputError("the bonus for new cells takes one task, not a mixture")
        if settings.bonus:
            require_one_agent(sim.game, "the bonus for new cells")
        self._sim = sim
        self._agent_count = sim.agents_per_env
        self._team_spirit = settings.team_spirit
        has_shaped_reward = "shaped_reward" in sim.setup.rules.result_keys
        self._shaped_weight = settings.shaped_weight if has_shaped_reward else 0.0
        self._new_cell_reward = settings.bonus
        self._new_cells = NewCells(sim, settings.rollout_steps) if settings.bonus else None

        # Bonuses read the observations from before any TorchRL transform. One that adds noise or
        # stacks frames could make every observation look new.
        self._game_sim = sim.untransformed
        self._bonuses = bonuses
        self._game_observations: Fields = {}
        self._game_true_next: Fields = {}
        if bonuses.by_name and isinstance(sim, TransformedSim):
            num_steps = settings.rollout_steps
            self._game_observations = observation_buffers(self._game_sim, num_steps + 1)
            if any(bonus.reads_true_next for bonus in bonuses.by_name.values()):
                self._game_true_next = observation_buffers(self._game_sim, num_steps)
                sim.keep_last_game_observations()
        self.needs_each_step = self._new_cells is not None or bool(self._game_observations)

        # Rewards are divided by this: the largest absolute reward so far, but at least 1.
        self._reward_scale = torch.ones((), device=sim.device) if settings.scale_rewards else None

    def record_step(self, step: int) -> None:
        """Record what the rollout's buffers lack. Call it before each step, and after the last."""
        if self._new_cells is not None:
            self._new_cells.record_positions(step)
        if self._game_observations:
            for name, value in self._game_sim.observe().items():
                self._game_observations[name][step] = value
        if self._game_true_next and step > 0:
            assert isinstance(self._sim, TransformedSim)
            for name, value in self._sim.last_game_observation().items():
                self._game_true_next[name][step - 1] = value

    def shape(self, rollout: Rollout) -> Rollout:
        """Return a rollout that has just been played, with its rewards to learn from."""
        reward = self._scale(self._share_with_team(rollout.results["reward"]))
        bonuses = {}
        if self._shaped_weight:
            shaped_reward = self._scale(self._share_with_team(rollout.results["shaped_reward"]))
            bonuses["shaped_reward"] = self._shaped_weight * rollout.lr_scale * shaped_reward
        if self._new_cells is not None:
            first_visits = self._new_cells.find_first_visits(rollout.all_starts)
            bonuses["new_cells"] = self._new_cell_reward * rollout.lr_scale * first_visits
        metrics: dict[str, Tensor | float] = {}
        if self._bonuses.by_name:
            bonus_rewards, metrics = self._bonuses.compute(self._for_bonuses(rollout, reward))
            bonuses |= bonus_rewards

        for name, bonus in bonuses.items():
            if name not in self._bonuses.with_value_head:
                reward = reward + bonus
        return dataclasses.replace(rollout, reward=reward, bonuses=bonuses, bonus_metrics=metrics)

    def state_dict(self) -> dict[str, Any]:
        """Return its entries of `Collector.state_dict`."""
        return {
            "visited": None if self._new_cells is None else self._new_cells.visited.clone(),
            "scale": None if self._reward_scale is None else self._reward_scale.clone(),
            **self._bonuses.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore its entries of what `Collector.state_dict` returned."""
        if self._new_cells is not None:
            self._new_cells.visited.copy_(state["visited"])
        if self._reward_scale is not None:
            self._reward_scale.copy_(state["scale"])
        self._bonuses.load_state_dict(state)

    def _for_bonuses(self, rollout: Rollout, scaled_reward: Tensor) -> Rollout:
        """Return the rollout with the scaled rewards, and with the game's own observations."""
        observations = self._game_observations
        true_next = self._game_true_next
        if not observations:
            # With no transform, the network's inputs differ only by the previous action and reward.
            observations = {name: rollout.all_observed[name] for name in self._game_sim.sample}
            true_next = {
                name: value
                for name, value in rollout.true_next_observed.items()
                if name in observations
            }
        return dataclasses.replace(
            rollout,
            reward=scaled_reward,
            observed={name: value[:-1] for name, value in observations.items()},
            next_observed={name: value[1:] for name, value in observations.items()},
            all_observed=dict(observations),
            true_next_observed=dict(true_next),
        )

    def _share_with_team(self, reward: Tensor) -> Tensor:
        """Move each agent's reward towards the mean of its team, by the fraction `team_spirit`."""
        if self._agent_count == 1 or not self._team_spirit:
            return reward
        by_agent = reward.unflatten(1, (-1, self._agent_count))
        return by_agent.lerp(by_agent.mean(2, keepdim=True), self._team_spirit).flatten(1)

    def _scale(self, reward: Tensor) -> Tensor:
        if self._reward_scale is None:
            return reward
        # All of torchrun's processes must use the same scale.
        largest_by_rank = ranks.all_gather(reward.abs().max()[None])
        self._reward_scale.clamp_(min=torch.stack(largest_by_rank).max())
        return reward / self._reward_scale
