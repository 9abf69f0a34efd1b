"""Plays one batch of an evaluation: an episode in each environment, with its scores and actions.

The `Evaluator` chooses the levels, splits them into batches, and joins the results.

A level is the layout that an episode starts from. `sim` is the simulator that steps the batch, and
`sim.world` holds the game's state tensors. A language policy asks a language model for its actions,
and an answer is *unreadable* if it chooses none.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchgrid.engine import trials
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.evaluation.episodes import play_episodes
from torchgrid.evaluation.output_recorder import OutputRecorder
from torchgrid.evaluation.policy_runner import PolicyRunner
from torchgrid.evaluation.report import name_agent_returns, name_trial_scores
from torchgrid.evaluation.simulator_policy import EpisodePlayer
from torchgrid.game import Fields, MultiAgentGame, State
from torchgrid.game.board import unsqueeze_like
from torchgrid.game.overrides import parts_of
from torchgrid.games.minigrid import cells
from torchgrid.games.minigrid.objects import object_table_of
from torchgrid.games.minigrid.task import front_of

Metric = Callable[[TensorDictBase], Tensor]
"""A user's function from a batch of transitions to a number for each environment."""

NO_ACTION = -1


class PlayedBatch(NamedTuple):
    """The results of one batch of episodes, on the CPU.

    N is the number of environments, of which only the first `episodes` are scored.

    Attributes:
        scores: `[episodes]`, with the keys of `Report.per_episode`.
        actions: `[N, steps]`, which is `NO_ACTION` once an environment's episode has ended. With
            A agents it is `[N, steps, A]`.
        answers: By env index, a language model's answer at each step. It is empty for any other
            policy.
        outputs: The policy's action probabilities and values, if the runner kept them.
    """

    scores: TensorDict
    actions: Tensor
    answers: dict[int, list[str]]
    outputs: OutputRecorder | None = None


def play_batch(
    runner: PolicyRunner,
    sim: Simulator,
    level_ids: Tensor,
    event_keys: Tensor,
    metrics: Mapping[str, Metric],
    has_transform: bool,
) -> PlayedBatch:
    """Play one episode on each level.

    Args:
        runner: Runs the policy in the environment of `sim`.
        sim: Has at least one environment for each level. Any spare ones are not scored.
        level_ids: `[episodes]`, the levels.
        event_keys: `[episodes]`, the seed of each episode's random events.
        metrics: The user's metrics by name. Each is summed over the episode.
        has_transform: Whether the runner has a user's transform, which may end episodes early.
    """
    policy_input = runner.reset(pad_to_batch(level_ids, sim), pad_to_batch(event_keys, sim))
    batch = _BatchInProgress(runner, sim, policy_input, len(level_ids), metrics, has_transform)
    play_episodes(batch.take_step)
    return batch.result()


def play_batch_directly(
    player: EpisodePlayer, sim: Simulator, level_ids: Tensor, event_keys: Tensor
) -> PlayedBatch:
    """Do what `play_batch` does, with a policy's own player and no TorchRL."""
    sim.reset(level_ids=pad_to_batch(level_ids, sim), event_keys=pad_to_batch(event_keys, sim))
    level_kinds = _level_kinds(sim)  # A kind is read from the level's first state.
    actions = player.play()
    lengths = sim.counters()["step_count"]  # `[N, 1]`
    is_after_end = torch.arange(actions.shape[1], device=sim.device) >= lengths
    is_after_end = unsqueeze_like(is_after_end, actions)
    return PlayedBatch(
        scores=_final_scores(sim, level_kinds, len(level_ids)),
        actions=actions.short().masked_fill(is_after_end, NO_ACTION).cpu(),
        answers={},
    )


def pad_to_batch(values: Tensor, sim: Simulator) -> Tensor:
    """Repeat the first of `values`, so that there is one for each environment."""
    return torch.cat([values, values[:1].expand(sim.num_envs - len(values))])


class _BatchInProgress:
    """The running totals of a batch, whose first `episode_count` environments are scored."""

    def __init__(
        self,
        runner: PolicyRunner,
        sim: Simulator,
        policy_input: TensorDictBase,
        episode_count: int,
        metrics: Mapping[str, Metric],
        has_transform: bool,
    ) -> None:
        self._runner = runner
        self._sim = sim
        self._policy_input = policy_input
        self._episode_count = episode_count
        self._metrics = metrics
        self._has_transform = has_transform
        self._ended = torch.zeros(sim.num_envs, dtype=torch.bool, device=sim.device)
        self._actions: list[Tensor] = []
        self._answers: dict[int, list[str]] = {}
        self._outputs = None
        if runner.keeps_outputs:
            self._outputs = OutputRecorder(are_game_actions=runner.plays_policy_actions)
        self._extra_scores = {
            name: torch.zeros(sim.num_envs, device=sim.device) for name in metrics
        }
        self._extra_scores |= _level_kinds(sim)  # A kind is read from the level's first state.
        if runner.language_policy is not None:
            self._extra_scores["unreadable"] = torch.zeros(sim.num_envs, device=sim.device)
            # Each prompt may cost money, so the spare environments end before they start.
            self._ended[episode_count:] = True
            sim.truncate(self._ended)
            policy_input["done"] = self._ended[:, None].clone()

    def take_step(self) -> Tensor:
        """Act once in every environment, and return which of the scored episodes have ended."""
        runner = self._runner
        state_before = _state_for_metrics(self._sim) if self._metrics else None
        transition = runner.step(self._policy_input)
        actions = runner.played_actions(transition)
        actions = torch.where(unsqueeze_like(self._ended, actions), NO_ACTION, actions)
        self._actions.append(actions.short())
        if self._outputs is not None:
            self._outputs.add(runner.outputs)
        if runner.language_policy is not None:
            self._extra_scores["unreadable"] += transition["unreadable"]
            for env_index, answer in runner.language_policy.answers.items():
                self._answers.setdefault(env_index, []).append(answer)
        if state_before is not None:
            self._add_metrics(transition, state_before)

        self._policy_input = runner.next_input(transition)
        self._ended |= self._policy_input["done"].view(-1)
        if self._has_transform:  # The game must not go on with an episode that a transform ended.
            self._sim.truncate(self._ended)
        return self._ended[: self._episode_count]

    def result(self) -> PlayedBatch:
        """Collect the scores, once all episodes have ended."""
        return PlayedBatch(
            scores=_final_scores(self._sim, self._extra_scores, self._episode_count),
            actions=torch.stack(self._actions, 1).cpu(),
            answers=self._answers,
            outputs=self._outputs,
        )

    def _add_metrics(self, transition: TensorDictBase, state_before: TensorDict) -> None:
        # The states go in a copy, so that the policy can never see them.
        with_states = transition.copy()
        if isinstance(self._sim.game, MultiAgentGame) and self._sim.game.global_state:
            # The observed global state makes way for the game's state.
            with_states.rename_key_("state", "global_state")
            with_states.rename_key_(("next", "state"), ("next", "global_state"))
        with_states.update(
            {"state": state_before, ("next", "state"): _state_for_metrics(self._sim)}
        )
        for name, metric in self._metrics.items():
            values = torch.as_tensor(metric(with_states), device=self._sim.device)
            if values.numel() != self._sim.num_envs:
                raise InputError(f"the metric {name!r} must give one number for each environment")
            self._extra_scores[name] += torch.where(self._ended, 0, values.reshape(-1))


def _level_kinds(sim: Simulator) -> Fields:
    """Return each new level's `kind`, if the game has several kinds, such as types of mission."""
    if not sim.game.level_kinds:
        return {}
    return {"kind": sim.game.level_kind(State.of(sim.world, sim.shape))}


def _final_scores(sim: Simulator, extra_scores: Fields, episode_count: int) -> TensorDict:
    """Return the scores of the first `episode_count` environments, whose episodes have ended."""
    counters = sim.counters()  # each episode's totals, which stop changing at its end
    scores = {
        "level_id": counters["level_id"],
        "return": counters["episode_reward"].view(-1),
        "length": counters["step_count"].view(-1),
        "success": counters["success"].view(-1),
    }
    if sim.setup.rules.trials > 1:  # meta-RL, with several attempts at a level in one episode
        scores |= name_trial_scores(sim.world[trials.RETURNS], sim.world[trials.SUCCESSES])
    if isinstance(sim.game, MultiAgentGame):
        scores |= name_agent_returns(sim.world["agent_returns"])
    return TensorDict(scores | extra_scores, [sim.num_envs])[:episode_count].cpu()


def _state_for_metrics(sim: Simulator) -> TensorDict:
    """Copy the game's state, with added entries that make a metric easy to write.

    They are the agent's `row` and `column`, and in MiniGrid what it carries and faces. `board` is
    `[N, height, width]` here, and not flat. With A agents, `row` and `column` are `[N, A]`.
    """
    fields = {name: value.clone() for name, value in sim.world.items()}
    state = State.of(fields, sim.shape)
    if isinstance(sim.game, MultiAgentGame):
        agent_position = state.agent
    else:
        agent_position = parts_of(sim.game).vision.acting(state)  # of the agent whose turn it is
    width = sim.shape[1]
    derived = {"row": agent_position // width, "column": agent_position % width}
    if sim.game.has_object_table:  # The game has MiniGrid's objects.
        objects = object_table_of(sim.game)
        for name, cell in (("carrying", state.carrying), ("facing", state.board[front_of(state)])):
            object_type, colour, _ = objects.symbolic(cell).long().unbind(1)
            derived[f"{name}_type"] = object_type
            derived[f"{name}_colour"] = colour
        derived["is_carrying"] = state.carrying != cells.EMPTY
    board = fields["board"].unflatten(1, sim.shape)
    return TensorDict(derived | fields | {"board": board}, [sim.num_envs])
