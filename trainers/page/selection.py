"""What the page needs of a policy, and the choice of which of its episodes to show.

A policy is scored on more episodes than the page shows, so that rare failures are found. Policies
that played the same levels all show the same ones, so that any two can be put side by side.
"""

import itertools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from torchgrid.trainers.page.contents import EpisodeBlock, Outcome

if TYPE_CHECKING:
    from torchgrid.trainers.page.pictures import TileAtlas

# The rest of the shown episodes are taken in order, so that there are successes to compare with.
_MAX_PICKED_FRACTION = 0.75


class ScoredEpisode(NamedTuple):
    """The result of one episode."""

    task: str
    level_id: int
    level_hash: int | None  # of the level's contents, if they are known
    outcome: Outcome
    length: int
    total_reward: float


class RecordedEpisode(NamedTuple):
    """The steps of one episode, and the mission that it starts with."""

    block: EpisodeBlock
    mission: str


class ScoredPolicy(ABC):
    """A policy that has played some episodes, of which it can record any for the page.

    Attributes:
        name: What the page calls it.
        run_index: The index of its run in the table, if it has one.
        episodes: The episodes that it has played.
        protocol: A sentence on how they were played.
        agent_names: A name for each agent.
        action_label: The heading of the list of actions. It may be set as late as in `record`.
        notes: Sentences to show below each episode. `record` may add to them.
    """

    name: str
    run_index: int | None = None
    episodes: list[ScoredEpisode]
    protocol: str
    agent_names: list[str]
    action_label: str
    notes: list[str]

    @abstractmethod
    def record(self, indices: list[int], atlas: "TileAtlas") -> list[RecordedEpisode]:
        """Return the steps of these entries of `episodes`, and add their tiles to the atlas."""

    def level_keys(self) -> list[str]:
        """Identify each episode's level. A level that is played again gets another key."""
        keys = []
        play_counts: Counter[str] = Counter()
        for episode in self.episodes:
            level = f"{episode.task} {episode.level_id} {episode.level_hash}"
            play_counts[level] += 1
            keys.append(f"{level} {play_counts[level]}")
        return keys


class Selection(NamedTuple):
    """The episodes to show of a policy, and sentences that say how they were chosen."""

    indices: list[int]
    description: str


def select_episodes(policies: list[ScoredPolicy], count: int) -> list[Selection]:
    """Choose up to `count` episodes of each policy."""
    level_lists = [tuple(policy.level_keys()) for policy in policies]
    policies_by_levels = defaultdict(list)
    for policy, levels in zip(policies, level_lists, strict=True):
        policies_by_levels[levels].append(policy)
    picks = {levels: _pick(peers, count) for levels, peers in policies_by_levels.items()}

    selections = []
    for policy, levels in zip(policies, level_lists, strict=True):
        has_peers = len(policies_by_levels[levels]) > 1
        sentences = [
            _describe_scores(policy.episodes),
            _describe_choice(policy.episodes, picks[levels], has_peers),
            policy.protocol,
        ]
        selections.append(Selection(picks[levels], " ".join(sentences)))
    return selections


def _pick(peers: list[ScoredPolicy], count: int) -> list[int]:
    """Choose among the levels that some policies share. Each in turn adds its worst failure."""
    failures_by_policy = []
    for policy in peers:
        episodes = policy.episodes
        failures = [i for i in _tasks_in_turns(episodes) if episodes[i].outcome != "succeeded"]
        returns = [episode.total_reward for episode in episodes]
        failures_by_policy.append(sorted(failures, key=returns.__getitem__))
    all_failures = _in_turns(failures_by_policy)
    picked = all_failures[: max(1, int(count * _MAX_PICKED_FRACTION))]
    in_order = _tasks_in_turns(peers[0].episodes)
    return sorted(list(dict.fromkeys(picked + in_order))[:count])


def _tasks_in_turns(episodes: list[ScoredEpisode]) -> list[int]:
    """Return the episodes' indices: each task's first, then each task's second, and so on."""
    indices_by_task = defaultdict(list)
    for index, episode in enumerate(episodes):
        indices_by_task[episode.task].append(index)
    return _in_turns(indices_by_task.values())


def _in_turns(queues: Iterable[list[int]]) -> list[int]:
    """Take the first of each list, then the second of each, and so on, without repeating any."""
    taken = itertools.chain.from_iterable(itertools.zip_longest(*queues))
    return [index for index in dict.fromkeys(taken) if index is not None]


def _describe_scores(episodes: list[ScoredEpisode]) -> str:
    outcomes = Counter(episode.outcome for episode in episodes)
    mean_return = sum(episode.total_reward for episode in episodes) / len(episodes)
    counts = ", ".join(
        f"{count:,} {'did not finish' if outcome == 'unfinished' else outcome}"
        for outcome, count in outcomes.most_common()
    )
    return (
        f"Episodes played: {len(episodes):,} ({counts}), with a mean return of {mean_return:.4g}."
    )


def _describe_choice(episodes: list[ScoredEpisode], indices: list[int], has_peers: bool) -> str:
    if len(indices) == len(episodes):
        return "All are shown."
    if indices == sorted(_tasks_in_turns(episodes)[: len(indices)]):
        return f"The first {len(indices)} are shown."
    whose = "this or another policy's " if has_peers else ""
    return (
        f"The {len(indices)} that are shown are not a fair sample: they were picked to include "
        f"{whose}failures and lowest returns."
    )
