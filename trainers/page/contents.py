"""The data that a page holds, as the scripts in `web/` read it.

The `Index` is parsed when the page opens. Each episode's steps are in an `EpisodeBlock` of their
own, which is parsed and decompressed only when that episode is opened.

An episode has T actions, and T + 1 states. A *frame* is one of its F distinct states. A *policy* is
one checkpoint of a run, or one evaluation in a language model's transcript.
"""

from typing import Literal, NamedTuple, TypedDict

from torchgrid.trainers.page.packing import Packed

VERSION = 1

Outcome = Literal["failed", "succeeded", "ended", "unfinished"]
"""An episode has "ended" if its game has no success, or if it is not known whether it succeeded."""


class Curve(TypedDict):
    """One metric of one run. A number that is not finite is None."""

    steps: list[float | None]
    seconds: list[float | None]
    values: list[float | None]
    averaged: int  # The most logged values that one point is the mean of.


class RunRow(TypedDict):
    """One line of the table of runs. Whatever could not be read is None."""

    name: str
    status: Literal["finished", "unfinished", "pruned", "damaged"]
    task: str | None
    recipe: str | None
    bonuses: str | None
    priors: str | None
    seed: str | None  # Text, since JavaScript would round an integer above 2⁵³.
    settings: dict[str, str]  # Those that differ between the runs.
    group: int  # Runs with the same task and settings have the same number.
    steps: int | None
    success_rate: float | None
    mean_return: float | None
    scored_on: str | None  # Which episodes the two scores are of.
    curves: dict[str, Curve]


class EpisodeSummary(TypedDict):
    """What the list of episodes shows of one."""

    block: int  # The index of its `EpisodeBlock`.
    level: str  # It is equal in the episodes that may be shown side by side.
    level_id: str
    task: str
    mission: str
    outcome: Outcome
    length: int
    total_reward: float | None


class PolicyEntry(TypedDict):
    """One policy, with the episodes that are shown of it."""

    name: str
    run: int | None  # An index into `Index.runs`, or None for a language model.
    selection: str  # Sentences on how the episodes were played and chosen.
    action_label: str  # The heading of the list of actions.
    agent_names: list[str]
    notes: list[str]  # Sentences to show below each episode.
    episodes: list[EpisodeSummary]


class AtlasShape(TypedDict):
    """How the tiles lie in the page's one image, row by row."""

    tile_size: int
    columns: int


class Index(TypedDict):
    """Everything but the episodes' steps."""

    version: int
    notes: list[str]
    differing_settings: list[str]
    runs: list[RunRow]
    policies: list[PolicyEntry]
    atlas: AtlasShape | None


class Series(TypedDict):
    """A number to plot over an episode."""

    name: str
    label: str  # What the number is.
    values: Packed  # [T]


class AgentSteps(TypedDict):
    """What one agent saw, computed and did. Whatever the page lacks is None."""

    boards: Packed | None  # [F, rows, columns], indices into the atlas
    observations: Packed | None  # the same, of what it observes
    actions: Packed  # [T]
    probabilities: Packed | None  # [T, actions], as `pack_probabilities` stores them
    q_values: Packed | None  # [T, actions], Q-values or any other scores
    series: list[Series]


class Exchange(TypedDict):
    """What a language model was asked at one step, and what it said."""

    prompt: str
    answer: str | None  # None if the call failed
    readable: bool  # Whether an action could be read from the answer.


class EpisodeBlock(TypedDict):
    """The steps of one episode. With no pictures, `frame_of_step` and `missions` are None."""

    action_names: list[str]
    frame_of_step: Packed | None  # [T + 1]
    missions: Packed | None  # a text for each frame
    exchanges: Packed | None  # an `Exchange` for each of the T steps
    agents: list[AgentSteps]
    note: str


class EpisodeData(NamedTuple):
    """All that a page has of episodes."""

    policies: list[PolicyEntry]
    blocks: list[EpisodeBlock]
    atlas: AtlasShape | None
    atlas_png: bytes
