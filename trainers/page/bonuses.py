"""Recomputing a run's exploration bonuses on replayed episodes.

New bonuses are made for a batch with one environment for each episode, and are given the state that
the checkpoint has of the run's own. Then the episodes are passed to them as if they were the run's
next rollout, but with no annealing. The bonuses may learn from that, and are discarded afterwards.

There are E episodes, the longest has T steps, and each has A agents. As in training, each agent is
one of a rollout's E * A environments.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torchgrid import global_generators
from torchgrid.engine.sim import Sim
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields, MultiAgentGame
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.config import bonuses as bonus_table
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.page.replay import Replay
from torchgrid.trainers.rollout.agent_batch import AgentBatch
from torchgrid.trainers.rollout.bonus_set import BonusSet
from torchgrid.trainers.rollout.reward_shaping import RewardShaper
from torchgrid.trainers.rollout.rollout import Rollout
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.saving.code import CodeIndex
from torchgrid.trainers.saving.graph import ObjectGraph, Roots
from torchgrid.trainers.saving.restoring import read_state_dicts
from torchgrid.trainers.saving.tables import SavedState

CollectorState = dict[str, Any]
"""What `Collector.state_dict` returns."""

_PER_AGENT_FIELDS = ("observation", "action_mask", "reward", "shaped_reward")


class RecomputedBonus(NamedTuple):
    """One bonus on some episodes."""

    rewards: Tensor  # [T, E, A]
    has_value_head: bool  # If so, it is no part of the reward that the network's value is of.


class _Unknown(Tensor):
    """Stands in a rollout for what the policy computed. Any use of it raises an error."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise InputError("one reads the rollout's values, log-probabilities or hidden state")


def read_collector_state(contents: Checkpoint) -> CollectorState:
    """Return the state of the run's collector, which holds that of its bonuses.

    Raises:
        InputError: The checkpoint does not have exactly one such state.
    """
    saved = contents["ranks"][0]["objects"]
    states = []
    if isinstance(saved, dict):  # Before version 4, a checkpoint had another form.
        for state in read_state_dicts(cast(SavedState, saved)):
            if isinstance(state, dict) and {"environments", "bonuses"} <= state.keys():
                states.append(state)
    if not states:
        raise InputError("the checkpoint is from an earlier torchgrid, or has no collector")
    if len(states) > 1:
        raise InputError("the algorithm has several collectors")
    return states[0]


def recompute_bonuses(
    config: Config, state: CollectorState, replay: Replay
) -> dict[str, RecomputedBonus]:
    """Return each exploration bonus of a run, by its name.

    Args:
        config: The run's config.
        state: What `read_collector_state` returned.
        replay: The episodes.

    Raises:
        InputError: The class of a user's bonus or algorithm is missing, or a bonus does not work
            on these episodes. A user's bonus may also raise any other error.
    """
    if not isinstance(config.algorithm, RolloutSettings):
        raise InputError("the algorithm is your own: give --algo module:Name, or algo= in Python")
    step_count, episode_count = replay.actions.shape[:2]
    settings = config.algorithm.model_copy(update={"rollout_steps": step_count})
    setup = replace(replay.sim.setup, num_envs=episode_count, compile=False, strict=False)
    game_sim = Sim(setup, seed=0)
    game_sim.reset()
    sim = AgentBatch(game_sim) if isinstance(game_sim.game, MultiAgentGame) else game_sim

    with global_generators.preserved(sim.device):
        global_generators.seed_all(config.train.seed, sim.device)
        bonuses = [
            bonus_table.find(name).create(sim, config.bonus_settings(name), settings)
            for name in config.bonus_class_names()
        ]
        bonus_set = BonusSet(sim, settings, bonuses, has_value_heads=True)
        shaper = RewardShaper(sim, settings, bonus_set)
        _restore(shaper, bonuses, state, sim.num_envs)
        # The bonus for new cells reads the simulator at each step, and any other sees its end.
        first_step = 0 if shaper.needs_each_step else step_count
        for step in range(first_step, step_count + 1):
            for name, live in game_sim.state.items():
                live.copy_(replay.states[name][step])
            shaper.record_step(step)
        with torch.no_grad():
            rewards = shaper.shape(_make_rollout(replay, sim)).bonuses
    return {
        name: RecomputedBonus(
            rewards[name].unflatten(1, (episode_count, -1)), name in bonus_set.with_value_head
        )
        for name in config.bonus_names()
    }


def _restore(
    shaper: RewardShaper, bonuses: list[Bonus], state: CollectorState, env_count: int
) -> None:
    """Give a shaper's bonuses what the run's had learnt, although the batches differ in size."""
    initial = {path: tensor.clone() for path, tensor in _find_tensors(bonuses).items()}
    shaper.load_state_dict(state | {"visited": shaper.state_dict()["visited"]})

    # A tensor with an entry for each environment now has the size of the run's batch. It describes
    # episodes that are not these, so it gets its initial values back.
    run_env_count = len(state["starts"])
    for path, tensor in _find_tensors(bonuses).items():
        had_one_per_env = path in initial and initial[path].shape[:1] == (env_count,)
        has_run_size = tensor.shape[:1] == (run_env_count,)
        if had_one_per_env and has_run_size and run_env_count != env_count:
            tensor.data = initial[path]


def _find_tensors(bonuses: list[Bonus]) -> dict[str, Tensor]:
    """Return every tensor that a checkpoint holds of the bonuses, by its path of attributes."""
    roots = Roots({f"bonus {index}": bonus for index, bonus in enumerate(bonuses)})
    graph = ObjectGraph(roots, CodeIndex(bonuses))
    return {node.path(): node.value for node in graph.nodes.values() if torch.is_tensor(node.value)}


def _make_rollout(replay: Replay, sim: Simulator) -> Rollout:
    """Return the episodes as a rollout. Each step after an episode's end is marked as `done`."""
    agent_count = sim.agents_per_env
    observed = replay.observe()
    results = replay.results
    if isinstance(sim, AgentBatch):
        observed = _by_agent(observed, agent_count)
        results = _by_agent(results, agent_count)
        agent_indices = torch.arange(sim.num_envs, device=sim.device) % agent_count
        observed["agent_index"] = agent_indices.repeat(len(observed["observation"]), 1)
    observed = {name: observed[name].to(example.dtype) for name, example in sim.sample.items()}
    results = {name: values.flatten(1) for name, values in results.items()}

    done = results["done"]
    next_observed = {name: values[1:] for name, values in observed.items()}
    unknown = torch.empty(0).as_subclass(_Unknown)
    return Rollout(
        observed={name: values[:-1] for name, values in observed.items()},
        memory=unknown,
        start=torch.cat([torch.ones_like(done[:1]), done[:-1]]),
        action=replay.actions.flatten(1),
        log_prob=unknown,
        value=unknown,
        next_value=unknown,
        reward=results["reward"],
        done=done,
        terminated=results["terminated"],
        results=results,
        next_observed=next_observed,
        agents_per_env=agent_count,
        all_observed=observed,
        true_next_observed=next_observed,
    )


def _by_agent(fields: Fields, agent_count: int) -> Fields:
    """Turn `[T, E, A, ...]` into `[T, E * A, ...]`, and give each agent a copy of the others."""
    by_agent = {}
    for name, values in fields.items():
        if name in _PER_AGENT_FIELDS:
            by_agent[name] = values.flatten(1, 2)
        else:
            by_agent[name] = values.repeat_interleave(agent_count, 1)
    return by_agent
