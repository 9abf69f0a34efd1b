"""Playing a run's checkpoint on evaluation levels, and recording its episodes for the page.

The episodes are played by an `Evaluator`, which keeps the numbers that the policy acted on. The
network runs as plain PyTorch. The game runs as compiled code if the cache has that, and otherwise
starts eager, so nothing waits for the compiler.
"""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchgrid.engine.recording.episode import Episode
from torchgrid.engine.recording.policy_outputs import PolicyOutputs
from torchgrid.errors import InputError
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.report import Report
from torchgrid.game import Game, MultiAgentGame
from torchgrid.observe import sprites
from torchgrid.trainers.config import layers
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.page.bonuses import (
    CollectorState,
    RecomputedBonus,
    read_collector_state,
    recompute_bonuses,
)
from torchgrid.trainers.page.contents import AgentSteps, EpisodeBlock, Outcome, Series
from torchgrid.trainers.page.options import PlayOptions
from torchgrid.trainers.page.packing import pack_array, pack_indices, pack_json, pack_probabilities
from torchgrid.trainers.page.pictures import EpisodePictures, TileAtlas, draw_episodes
from torchgrid.trainers.page.replay import Replay, replay
from torchgrid.trainers.page.selection import RecordedEpisode, ScoredEpisode, ScoredPolicy
from torchgrid.trainers.run import checkpoint, record
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.evaluating import (
    make_evaluation_config,
    require_unchanged_level_files,
    select_user_code,
)
from torchgrid.trainers.run.held_out import read_training_levels, require_held_out
from torchgrid.trainers.run.loading import make_transformed_sim, policy_from_checkpoint
from torchgrid.trainers.run.policy_outputs import options_for_values

_ACTION_LABELS = {
    "probability": "Action probabilities",
    "Q-value": "Q-values",
    "score": "Scores that the algorithm selects by",
    None: "Actions",
}
_VALUE_LABEL = "of the training reward, with any scaling and bonuses"
_BONUS_LABEL = "recomputed, before annealing"
_SEPARATE_BONUS_LABEL = f"{_BONUS_LABEL}; it has a value head of its own, which is not plotted"
_REWARD_SERIES = {  # by the key of a step's results
    "reward": ("Reward", "the game's own, for this step's action"),
    "shaped_reward": ("Shaped reward", "the game's own, before any weight; no part of the return"),
}


class ScoredCheckpoint(ScoredPolicy):
    """A checkpoint's policy. Making one plays its episodes.

    Args:
        contents: The checkpoint.
        name: What the page calls it.
        run_index: Its run's index in the table.
        options: How to play. Its `seed` must be set.

    Raises:
        InputError: The user's code is missing, or the weights don't fit the task.
    """

    def __init__(
        self, contents: Checkpoint, name: str, run_index: int, options: PlayOptions
    ) -> None:
        assert options.seed is not None
        self.name = name
        self.run_index = run_index
        self.notes = []
        self.action_label = _ACTION_LABELS[None]

        trained_config = _without_other_tasks(checkpoint.read_config(contents))
        config = _make_config(trained_config, options)
        with self._noting_warnings():
            levels = _choose_levels(contents, trained_config, config, options)
        transformed_sim = None
        if "transform" in contents["own_parts"]:
            if options.transform is None:
                raise InputError("it trained behind a transform: pass transform=, from Python")
            transformed_sim = make_transformed_sim(contents, options.transform, config)
            self.notes.append("The observation is drawn as it was before the run's transform.")
        game_options: dict[str, Any] = levels.evaluation()["eval"] | options_for_values(
            trained_config
        )
        self._evaluator = Evaluator(
            config.env.id,
            options.pick_from,
            seed=options.seed,
            greedy=config.eval.greedy,
            keep_outputs=True,
            level_ids=options.level_ids,
            transform=None if transformed_sim is None else transformed_sim.transform,
            **game_options,
        )
        sim = self._evaluator.env.sim
        user_code = select_user_code(contents, options.network, options.algo)
        with self._noting_warnings():
            policy = policy_from_checkpoint(contents, user_code, transformed_sim or sim)
        report = self._evaluator.score(policy.to(config.env.device))

        self.episodes = _list_episodes(self._evaluator, report)
        self.agent_names = _name_agents(sim.game)
        self.protocol = _describe_protocol(config, levels, options)
        if isinstance(sim.game, MultiAgentGame):
            self.notes.append("The return is the team's. The plots are the chosen agent's.")

        self._trained_config = trained_config
        self._collector_state: CollectorState | None = None
        if trained_config.bonus_names():
            with self._noting_missing_bonuses():
                self._collector_state = read_collector_state(contents)
        if "reward" in contents["own_parts"]:
            self.notes.append("What the run's own `reward` function added is not plotted.")

    def record(self, indices: list[int], atlas: TileAtlas) -> list[RecordedEpisode]:
        indices_by_task = defaultdict(list)
        for index in indices:
            task_evaluator, _ = self._evaluator.locate(index)
            indices_by_task[task_evaluator].append(index)

        recorded = {}
        for task_evaluator, task_indices in indices_by_task.items():
            episodes = [self._evaluator.episode(index) for index in task_indices]
            (sim,) = task_evaluator.env.sim.parts
            replayed = replay(
                sim,
                [episode.level_id for episode in episodes],
                [_event_key(episode) for episode in episodes],
                [episode.actions for episode in episodes],
            )
            bonuses = {}
            if self._collector_state is not None:
                with self._noting_missing_bonuses():
                    state = self._collector_state
                    bonuses = recompute_bonuses(self._trained_config, state, replayed)
            for column, pictures in enumerate(draw_episodes(replayed, atlas)):
                index = task_indices[column]
                _require_same_return(replayed, column, self.episodes[index])
                block = self._make_block(episodes[column], replayed, bonuses, column, pictures)
                recorded[index] = RecordedEpisode(block, pictures.missions[0])
        return [recorded[index] for index in indices]

    @contextlib.contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        """Repeat on the page any warning, such as that a test split is not held out."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
        for warning in caught:
            warnings.warn(warning.message, stacklevel=1)
            if warning.category is UserWarning:
                self.notes.append(f"Warning: {warning.message}.")

    @contextlib.contextmanager
    def _noting_missing_bonuses(self) -> Iterator[None]:
        """Turn any error, which may come from a user's bonus, into a note below each episode."""
        try:
            yield
        except Exception as error:
            names = ", ".join(self._trained_config.bonus_names())
            reason = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            self.notes.append(f"The run's bonuses ({names}) are not plotted: {reason}.")

    def _make_block(
        self,
        episode: Episode,
        replayed: Replay,
        bonuses: dict[str, RecomputedBonus],
        column: int,
        pictures: EpisodePictures,
    ) -> EpisodeBlock:
        """Pack an episode, whose index in the tensors of the replay and the bonuses is `column`."""
        assert episode.policy_outputs is not None
        action_names = list(replayed.sim.game.actions)

        def of_agent(values: Tensor, agent: int) -> Tensor:
            """Take an agent's `[T]` from `[steps, episodes]` or `[steps, episodes, agents]`."""
            length = len(episode.actions)
            return values[:length, column].reshape(length, -1)[:, agent].cpu()

        agents = []
        notes = set()
        for agent, outputs in enumerate(episode.policy_outputs):
            series = []
            if outputs.values is None:
                notes.add("There is no value, as the run is not known to have learnt one.")
            else:
                series.append(_make_series("Value", _VALUE_LABEL, outputs.values))
            for key, (name, label) in _REWARD_SERIES.items():
                if key in replayed.results:
                    series.append(_make_series(name, label, of_agent(replayed.results[key], agent)))
            for name, bonus in bonuses.items():
                label = _SEPARATE_BONUS_LABEL if bonus.has_value_head else _BONUS_LABEL
                series.append(_make_series(f"Bonus {name}", label, of_agent(bonus.rewards, agent)))
            steps = AgentSteps(
                boards=pack_indices(pictures.boards[agent]),
                observations=pack_indices(pictures.observations[agent]),
                actions=pack_indices(of_agent(replayed.actions, agent)),
                probabilities=None,
                q_values=None,
                series=series,
            )
            if outputs.are_game_actions:
                self.action_label = _ACTION_LABELS[outputs.kind]
                _add_action_numbers(steps, outputs, len(action_names))
            else:
                notes.add("There are no probabilities, as the transform rewrites the actions.")
            agents.append(steps)
        return EpisodeBlock(
            action_names=action_names,
            frame_of_step=pack_indices(pictures.frame_of_step),
            missions=pack_json(pictures.missions),
            exchanges=None,
            agents=agents,
            note=" ".join(sorted(notes)),
        )


def _without_other_tasks(config: Config) -> Config:
    """Drop `[eval] tasks`. A page does not play them, and a user's game may not be imported."""
    return replace(config, eval=config.eval.model_copy(update={"tasks": ()}))


def _make_config(trained_config: Config, options: PlayOptions) -> Config:
    settings = dict(options.settings)
    if trained_config.env.compile and ("env", "compile") not in layers.read_flags(settings):
        settings["env.compile"] = None  # True would wait for the compiler.
    return make_evaluation_config(trained_config, options.env_id, settings, command="eval")


def _choose_levels(
    contents: Checkpoint, trained_config: Config, config: Config, options: PlayOptions
) -> LevelChoice:
    """Return the config's levels, after the checks that `evaluate` makes of them."""
    levels = LevelChoice(config)
    level_sources = record.fingerprint_level_files(levels)
    given_layer = layers.read_flags(options.settings)
    require_unchanged_level_files(contents["sources"], level_sources, given_layer)
    training_levels = read_training_levels(contents, levels)
    require_held_out(config, levels, training_levels, contents["learnt_levels"], trained_config)
    return levels


def _list_episodes(evaluator: Evaluator, report: Report) -> list[ScoredEpisode]:
    scores = {name: values.tolist() for name, values in report.per_episode.items()}
    episodes = []
    for index, level_hash in enumerate(evaluator.level_hashes().tolist()):
        task_evaluator, _ = evaluator.locate(index)
        episode = ScoredEpisode(
            task=task_evaluator.env.id,
            level_id=scores["level_id"][index],
            level_hash=level_hash,
            outcome=_name_outcome(task_evaluator.env.sim.game, scores["success"][index]),
            length=scores["length"][index],
            total_reward=scores["return"][index],
        )
        episodes.append(episode)
    return episodes


def _name_outcome(game: Game, is_success: bool) -> Outcome:
    if isinstance(game, MultiAgentGame) and not game.has_success:
        return "ended"
    return "succeeded" if is_success else "failed"


def _name_agents(game: Game) -> list[str]:
    agent_count = game.agent_count if isinstance(game, MultiAgentGame) else 1
    return [f"{agent} ({sprites.agent_colour_in_frames(agent)})" for agent in range(agent_count)]


def _describe_protocol(config: Config, levels: LevelChoice, options: PlayOptions) -> str:
    which_levels = f"the evaluation levels of seed {options.seed}"
    if options.level_ids is not None:
        which_levels = "the levels that were asked for"
    if levels.scored_split is not None:
        which_levels += f", from the {levels.scored_split} split"
    sentence = f"They were played for this page on {which_levels}"
    if config.eval.greedy:
        sentence += ", with greedy actions"
    if options.settings:
        changes = ", ".join(f"{name} = {value}" for name, value in options.settings.items())
        sentence += f" ({changes})"
    return f"{sentence}."


def _event_key(episode: Episode) -> int:
    return episode.level_id if episode.event_key is None else episode.event_key


def _require_same_return(replayed: Replay, column: int, scored: ScoredEpisode) -> None:
    """Refuse an episode that went another way when it was replayed."""
    total_reward = replayed.states["episode_reward"][scored.length, column].item()
    if not math.isclose(total_reward, scored.total_reward, rel_tol=1e-5, abs_tol=1e-6):
        raise InputError(
            f"the same actions gave another return on level {scored.level_id}: let the game take "
            "all its random numbers from its `rng`"
        )


def _make_series(name: str, label: str, values: Tensor) -> Series:
    return Series(name=name, label=label, values=pack_array(values, "float32"))


def _add_action_numbers(steps: AgentSteps, outputs: PolicyOutputs, action_count: int) -> None:
    """Add the probabilities or the Q-values. A network may have only the game's first actions."""
    if outputs.per_action is None:
        return
    padding = (0, action_count - outputs.per_action.shape[1])
    if outputs.kind != "probability":
        q_values = functional.pad(outputs.per_action, padding, value=-math.inf)
        steps["q_values"] = pack_array(q_values, "float32")
    elif torch.isfinite(outputs.per_action).all():
        steps["probabilities"] = pack_probabilities(functional.pad(outputs.per_action, padding))
    else:
        raise InputError("its action probabilities are not finite, so the run has diverged")
