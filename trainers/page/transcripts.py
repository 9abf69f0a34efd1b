"""Reading the episodes of a language model's transcript for the page.

A transcript has each step's prompt, answer, action and reward, but no state, and not the options
with which the game was made. So each episode is replayed, and its board is shown only if the replay
agrees with the transcript: every prompt must contain the replay's observation, in words or as a
map, and every reward must be the same.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchgrid.engine.sim import Sim
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.language.prompts import PromptWriter, action_names
from torchgrid.language.transcript import read_lines
from torchgrid.migrations.transcript import Line
from torchgrid.trainers.config import layers
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.page.contents import AgentSteps, EpisodeBlock, Exchange, Outcome, Series
from torchgrid.trainers.page.packing import pack_array, pack_indices, pack_json
from torchgrid.trainers.page.pictures import EpisodePictures, TileAtlas, draw_episodes
from torchgrid.trainers.page.replay import Replay, replay
from torchgrid.trainers.page.selection import RecordedEpisode, ScoredEpisode, ScoredPolicy

_MISMATCH = (
    "a replay of its actions does not give its prompts and rewards. If the game had options, give "
    "them again, as in --env.max-steps 50"
)


@dataclass
class _LoggedEpisode:
    """The lines of one episode. A later line for a step replaces an earlier one, as on a resume."""

    task: str
    level_id: int
    replies: dict[int, Line] = field(default_factory=dict)
    outcomes: dict[int, Line] = field(default_factory=dict)
    # These are set by the replay, if it agrees with the lines.
    level_hash: int | None = None
    is_success: bool = False
    why_no_board: str | None = _MISMATCH

    def steps(self) -> list[Line]:
        """Return each step's reply and outcome as one dict, up to the end or the first gap."""
        steps = []
        step = min(self.replies)
        while step in self.replies:
            steps.append(self.replies[step] | self.outcomes.get(step, {}))
            if steps[-1].get("done"):
                break
            step += 1
        return steps

    def score(self) -> ScoredEpisode:
        """Return the episode's result."""
        steps = self.steps()
        outcome: Outcome = "succeeded" if self.is_success else "failed"
        if not steps[-1].get("done"):
            outcome = "unfinished"
        elif self.why_no_board is not None:
            outcome = "ended"
        total_reward = sum(step.get("reward", 0) for step in steps)
        return ScoredEpisode(
            self.task, self.level_id, self.level_hash, outcome, len(steps), total_reward
        )


class TranscriptEvaluation(ScoredPolicy):
    """The episodes of one evaluation in a transcript. `read_evaluations` makes these."""

    def __init__(
        self, name: str, protocol: str, logged: list[_LoggedEpisode], settings: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.protocol = protocol
        self.agent_names = ["the language model"]
        self.action_label = "Action taken"
        self.notes = []
        self._logged = logged
        self._sims: dict[str, Sim] = {}
        for task, episodes in _group_by_task(logged).items():
            try:
                self._sims[task] = _make_sim(task, len(episodes), settings)
                _check_by_replay(self._sims[task], episodes)
            except InputError as error:
                for episode in episodes:
                    episode.why_no_board = str(error).rstrip(".")
        self.episodes = [episode.score() for episode in logged]

    def record(self, indices: list[int], atlas: TileAtlas) -> list[RecordedEpisode]:
        chosen = [self._logged[index] for index in indices]
        with_board = [episode for episode in chosen if episode.why_no_board is None]
        pictures: dict[int, EpisodePictures] = {}
        for task, episodes in _group_by_task(with_board).items():
            replayed = _replay(self._sims[task], episodes)
            pictures |= dict(zip(map(id, episodes), draw_episodes(replayed, atlas), strict=True))
        return [self._record_one(episode, pictures.get(id(episode))) for episode in chosen]

    def _record_one(
        self, episode: _LoggedEpisode, pictures: EpisodePictures | None
    ) -> RecordedEpisode:
        steps = episode.steps()
        taken_names = [str(step["action"]) for step in steps]
        names = sorted(set(taken_names))
        if pictures is not None:
            names = action_names(self._sims[episode.task].game)
        rewards = pack_array([step.get("reward", math.nan) for step in steps], "float32")
        agent = AgentSteps(
            boards=None,
            observations=None,
            actions=pack_indices([names.index(name) for name in taken_names]),
            probabilities=None,
            q_values=None,
            series=[Series(name="Reward", label="as the transcript has it", values=rewards)],
        )
        exchanges = [
            Exchange(
                prompt=step["prompt"], answer=step["answer"], readable=step.get("readable", True)
            )
            for step in steps
        ]
        block = EpisodeBlock(
            action_names=names,
            frame_of_step=None,
            missions=None,
            exchanges=pack_json(exchanges),
            agents=[agent],
            note="",
        )
        if pictures is None:
            block["note"] = f"There is no board: {episode.why_no_board}."
            return RecordedEpisode(block, mission="")
        agent["boards"] = pack_indices(pictures.boards[0])
        agent["observations"] = pack_indices(pictures.observations[0])
        block["frame_of_step"] = pack_indices(pictures.frame_of_step)
        block["missions"] = pack_json(pictures.missions)
        return RecordedEpisode(block, pictures.missions[0])


def read_evaluations(
    path: Path, name: str, level_ids: list[int] | None, settings: Mapping[str, Any]
) -> list[TranscriptEvaluation]:
    """Read each evaluation of a transcript.

    Args:
        path: The transcript.
        name: What the page calls the file.
        level_ids: If given, the episodes on other levels are left out.
        settings: The `[env]` settings with which to replay the episodes.

    Raises:
        InputError: The file is no transcript, is damaged, or has no episode to show.
    """
    lines_by_evaluation = defaultdict(list)
    for line in read_lines(path):
        lines_by_evaluation[line.get("evaluation")].append(line)

    evaluations = []
    for number, lines in lines_by_evaluation.items():
        episodes = _gather_episodes(lines)
        if level_ids is not None:
            episodes = [episode for episode in episodes if episode.level_id in level_ids]
        if not episodes:
            continue
        start = next((line for line in lines if line.get("status") == "started"), {})
        name_parts = [name]
        if number and len(lines_by_evaluation) > 1:
            name_parts.append(f"evaluation {number}")
        if start.get("model"):
            name_parts.append(str(start["model"]))
        protocol = "They are from a language model's transcript"
        protocol += f" ({start['name']})." if start.get("name") else "."
        evaluations.append(
            TranscriptEvaluation(", ".join(name_parts), protocol, episodes, settings)
        )
    if not evaluations:
        raise InputError("it has no episode" + (" on those levels" if level_ids else ""))
    return evaluations


def _gather_episodes(lines: list[Line]) -> list[_LoggedEpisode]:
    """Sort one evaluation's lines into episodes. Those of a batch are interleaved."""
    episodes = []
    latest: dict[tuple[str, int, int], _LoggedEpisode] = {}
    for line in lines:
        if "step" not in line:  # a status line
            continue
        key = (line["task"], line["row"], line["level_id"])  # "row" is the index in the batch.
        if "prompt" not in line:
            if key in latest:
                latest[key].outcomes[line["step"]] = line
            continue
        if key not in latest or _starts_again(latest[key], line):
            latest[key] = _LoggedEpisode(str(line["task"]), int(line["level_id"]))
            episodes.append(latest[key])
        latest[key].replies[line["step"]] = line
    return episodes


def _starts_again(episode: _LoggedEpisode, reply: Line) -> bool:
    """Return whether a reply starts a new episode on the same level, and is no repeated call."""
    first_answer = episode.replies.get(0, {}).get("answer") or ""
    return reply["step"] == 0 and bool(first_answer.strip())


def _group_by_task(episodes: list[_LoggedEpisode]) -> dict[str, list[_LoggedEpisode]]:
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.task].append(episode)
    return by_task


def _make_sim(task: str, num_envs: int, settings: Mapping[str, Any]) -> Sim:
    config = layers.resolve(layers.read_flags({**settings, "env.id": task}))
    options: dict[str, Any] = LevelChoice(config).evaluation()["eval"] | {"compile": False}
    (sim,) = make(task, num_envs, seed=0, **options).sim.parts
    return sim


def _replay(sim: Sim, episodes: list[_LoggedEpisode]) -> Replay:
    indices = {name: index for index, name in enumerate(action_names(sim.game))}
    actions = []
    for episode in episodes:
        taken_names = [step["action"] for step in episode.steps()]
        if not set(taken_names) <= indices.keys():
            raise InputError(_MISMATCH)
        actions.append([indices[name] for name in taken_names])
    # An `Evaluator` seeds a generated level's random events with the level's id.
    level_ids = [episode.level_id for episode in episodes]
    return replay(sim, level_ids, level_ids, actions)


def _check_by_replay(sim: Sim, episodes: list[_LoggedEpisode]) -> None:
    """Replay the episodes, and note the result of each one that agrees with its lines."""
    replayed = _replay(sim, episodes)
    observed = replayed.observe()
    level_hashes = sim.source.hashes(replayed.states["level_id"][0]).tolist()
    for column, episode in enumerate(episodes):
        steps = episode.steps()
        rewards = replayed.results["reward"][: len(steps), column].view(-1).tolist()
        has_same_rewards = all(
            math.isclose(step.get("reward", reward), reward, abs_tol=1e-5)
            for step, reward in zip(steps, rewards, strict=True)
        )
        # An episode that the replay ends too early would stand still from there on.
        ends_early = replayed.results["done"][: len(steps) - 1, column].any()
        if steps[0]["step"] != 0 or ends_early or not has_same_rewards:
            continue
        observations = {name: value[: len(steps), column] for name, value in observed.items()}
        if _prompts_describe(sim, observations, [step["prompt"] for step in steps]):
            episode.why_no_board = None
            episode.level_hash = level_hashes[column]
            episode.is_success = bool(replayed.results["success"][len(steps) - 1, column])


def _prompts_describe(sim: Sim, observed: Fields, prompts: list[str]) -> bool:
    """Return whether each prompt has all the sentences, or the whole map, of its observation."""
    observer = sim.setup.observer
    for form in ("sentences", "map"):
        writer = PromptWriter(template=None, history=0, form=form)
        with contextlib.suppress(InputError):  # Not every game has sentences.
            descriptions = writer.describe(
                observer, observed["observation"], observed.get("direction")
            )
            pairs = zip(prompts, descriptions, strict=True)
            are_contained = [line in prompt for prompt, lines in pairs for line in lines]
            if are_contained and all(are_contained):
                return True
    return False
