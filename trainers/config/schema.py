"""`Config`, which holds all settings of a training run, and the sections that every run has.

Each field of a section is a key of the .ini file and a flag: `total_steps` of `Train` is
`[train] total_steps` and `--train.total-steps`. docs/config.md is generated from the descriptions.
The section of an algorithm or a bonus is based on the classes in settings.py.

In a description, "none: ..." says what the value `none` means. The descriptions use these terms:

- A *level* is the starting state of an episode, and a level *bank* is a saved list of levels.
- A *mixture* is one batch whose environments are divided among several tasks.
- The *mission* is the goal that the agent is told as part of its observation.
- A *ruleset* is a goal with some rules, in the meta-RL tasks of XLand.
- The *evaluation curve* is the scores on fixed levels, measured many times during training.
- The *solver* is an exact search for a level's shortest solution.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from torchgrid.render.views import parse_view, wants_window
from torchgrid.trainers.config import algorithms, bonuses
from torchgrid.trainers.config.settings import RolloutSettings, Settings, UncheckedSettings
from torchgrid.trainers.config.values import (
    AbsolutePath,
    CaseInsensitive,
    Integer,
    PositiveInteger,
    Section,
    config_key,
    parse_integer,
    parse_list,
    parse_literal,
    parse_optional_list,
)
from torchgrid.trainers.migrations.config import FORMAT, upgrade

NETWORK_KEYS = (
    "hidden",
    "encoder",
    "recurrent",
    "memory",
    "memory_layers",
    "memory_steps",
    "grounding",
    "object_prior",
    "emphasise_rare",
    "layer_norm",
    "previous",
)
"""The keys of `[train]` that are arguments of the built-in network."""

_NOT_OPTIONS_OF_GAME = {
    "id",
    "num_envs",
    "render_mode",
    "levels",
    "split",
    "test_share",
    "validation_share",
    "level_count",
    "final_weights",
}
"""The keys of `[env]` that `Config.game_options` leaves out. Each is either no option of
`torchgrid.make`, or one that training and evaluation set for themselves."""


def _parse_training_split(split: Any) -> Any:
    """Read "all" as None, which also means every level."""
    return None if split == "all" else split


def _parse_view_name(view: Any) -> str:
    return parse_view(view).name.lower()


def _parse_render_mode(mode: Any) -> str:
    return "window" if wants_window(mode) else "headless"


# pydantic runs `BeforeValidator`s from right to left, so "ALL" is in lower case before it is read.
TrainingSplit = Annotated[
    Literal["train", "test"] | None, BeforeValidator(_parse_training_split), CaseInsensitive
]
ScoredSplit = Annotated[Literal["train", "validation", "test", "all"] | None, CaseInsensitive]
ViewName = Annotated[str, BeforeValidator(_parse_view_name)]
ModeName = Annotated[str, BeforeValidator(_parse_render_mode)]
TaskWeights = Annotated[tuple[float, ...], BeforeValidator(parse_list)]
BonusName = Annotated[str, BeforeValidator(bonuses.validate_name)]
LayerWidth = Annotated[PositiveInteger, Field(le=16384)]


class Env(Section):
    """`[env]`: the options of `torchgrid.make`. The game's parameters are accepted as keys too."""

    model_config = ConfigDict(extra="allow")

    id: str = config_key(
        "", "the task, or a mixture of tasks as ID,ID; the ID on the command line sets it"
    )
    weights: TaskWeights | None = config_key(
        None, "each task's relative number of environments in a mixture; none: equal"
    )
    final_weights: TaskWeights | None = config_key(
        None, "the `weights` at the end of the run, reached linearly; none: they stay constant"
    )
    num_envs: PositiveInteger = config_key(
        256, "environments in each process; evolution strategies use `[es] population` instead"
    )
    device: Annotated[str, CaseInsensitive] = config_key(
        "cpu", "a torch device; under torchrun, `cuda` is the local GPU"
    )
    compile: bool | None = config_key(
        None, "compile the game and the network to native code; none: yes, if a compiler is found"
    )
    max_steps: PositiveInteger | None = config_key(
        None, "an episode's time limit, in steps; none: the game's own"
    )
    view: Annotated[Literal["agent", "full"] | None, CaseInsensitive] = config_key(
        None,
        "what the policy observes; agent: the cells near the agent; full: the whole board; "
        "none: the game's default",
    )
    view_size: Annotated[int | tuple[int, int] | None, BeforeValidator(parse_literal)] = config_key(
        7,
        "the width and height of the agent's view, in cells; in XLand the default is 5, and "
        "a multi-agent game takes none",
    )
    encoding: Annotated[Literal["symbolic", "one_hot", "rgb"], CaseInsensitive] = config_key(
        "symbolic", "how cells are observed: symbolic (integer codes), one_hot, or rgb (pixels)"
    )
    tile_size: PositiveInteger = config_key(8, "a cell's width in pixels, in the rgb encoding")
    mission_length: PositiveInteger | None = config_key(
        None, "pad missions to this many tokens; none: to the longest that the tasks can have"
    )
    trials: PositiveInteger | None = config_key(
        None, "for meta-RL, the attempts in one episode at the same level or XLand ruleset; none: 1"
    )
    binary_reward: bool = config_key(False, "give a reward of 1 for success, and no other reward")
    levels: AbsolutePath | None = config_key(
        None, "a text file of levels, a folder of such files, or a level bank; none: generate them"
    )
    split: TrainingSplit = config_key(
        None,
        "the split of the levels to train on: train, test or all; none: all, but XLand defaults "
        "to train",
    )
    test_share: float = config_key(
        0.2, "the fraction of distinct levels or rulesets in the test split", gt=0, lt=1
    )
    validation_share: float = config_key(
        0.0,
        "the fraction of training levels held back as validation levels, for `stop_at` and sweeps",
        ge=0,
        lt=1,
    )
    level_count: PositiveInteger | None = config_key(
        None, "train on only the first so many training levels; none: on all of them"
    )
    render_mode: ModeName = config_key(
        "headless",
        "window (or 0): also show each video's episode on the screen; headless (or 1): do not",
    )


class Train(Section):
    """`[train]`: the algorithm, the length of the run and the built-in network."""

    format: Integer = config_key(
        FORMAT,
        "the version of the config format; an older version keeps its old behaviour",
        ge=1,
        le=FORMAT,
    )
    algo: Annotated[str, BeforeValidator(algorithms.validate_name)] = config_key(
        "ppo",
        "the algorithm: ppo, pqn (Q-learning), es (evolution strategies), bc (behaviour cloning), "
        "or the name of your own",
    )
    recipe: Annotated[Literal["tuned", "general", "plain"], CaseInsensitive] = config_key(
        "tuned",
        "where the defaults come from; tuned: the best for each family of games, with prior "
        "knowledge of it; general: the best with no knowledge of any game; plain: textbook PPO",
    )
    bonuses: Annotated[tuple[BonusName, ...], BeforeValidator(parse_optional_list)] = config_key(
        (),
        "the names of the exploration bonuses that are added to those of the algorithm's "
        "`explore`; --bonus sets it, and gives the class of a bonus of your own",
    )
    seed: Integer = config_key(
        0, "the seed of the initial weights, the levels and the sampled actions", ge=0, lt=2**62
    )
    label: str | None = config_key(
        None,
        "a name for the run's group in `torchgrid report`; runs with other labels are kept apart",
    )
    init: AbsolutePath | None = config_key(
        None, "the folder of another run, whose weights this run starts from"
    )
    total_steps: PositiveInteger = config_key(1_000_000, "environment steps, over all processes")
    stop_at: Annotated[float, Field(gt=0, le=1)] | None = config_key(
        None, "stop at this success rate on the validation levels; none: take all the steps"
    )
    min_steps: Integer = config_key(0, "steps to take before `stop_at` applies", ge=0)
    max_seconds: Annotated[float, Field(gt=0)] | None = config_key(
        None, "stop after this many seconds of CPU time in training updates; none: no limit"
    )
    threads: PositiveInteger = config_key(
        1, "the CPU threads that a run uses; a single run defaults to as many as pay", le=1024
    )
    encoder: Annotated[
        Literal["auto", "mlp", "conv", "centred", "film", "maze"], CaseInsensitive
    ] = config_key(
        "auto",
        "the network's first layer: mlp, conv, centred (an mlp on a crop around the agent), film "
        "(layers that the mission modulates) or maze (a whole network for BabyAI's mazes); auto: "
        "conv for pixels and for views of over 256 cells, and otherwise mlp",
    )
    hidden: Annotated[tuple[LayerWidth, ...], BeforeValidator(parse_list)] = config_key(
        (64, 64), "the width of each hidden layer", min_length=1, max_length=32
    )
    recurrent: bool = config_key(False, "put a recurrent cell after the first hidden layer")
    memory: Annotated[Literal["min_gru", "gru", "lstm", "attention"], CaseInsensitive] = config_key(
        "min_gru",
        "the recurrent cell: gru, lstm, min_gru (a faster GRU whose gate reads only the input) or "
        "attention (a gated Transformer-XL); with `format` 1 the default is gru",
    )
    memory_layers: PositiveInteger = config_key(1, "how many such cells are stacked", le=16)
    memory_steps: PositiveInteger = config_key(
        16, "how many earlier steps each layer of attention reads", le=4096
    )
    grounding: bool = config_key(
        False,
        "add a layer that uses the mission to pick out cells of the view; it is always added if "
        "the mission is a sentence, as in BabyAI",
    )
    object_prior: bool | None = config_key(
        None,
        "initialise the first layer with larger weights for objects, such as keys and doors, than "
        "for walls and floor; none: yes for a `recurrent` mlp on symbolic cells, as in `tuned`",
    )
    emphasise_rare: bool = config_key(
        False,
        "initialise the first layer with larger weights for the symbols that are rare in random "
        "play; it needs an mlp on symbolic cells",
    )
    layer_norm: bool = config_key(False, "normalise each hidden layer before its activation")
    previous: bool = config_key(False, "let the network read the last action and reward too")
    share_weights: bool = config_key(
        True, "whether the agents of a multi-agent game share one network, or each has its own"
    )
    own_network: bool = config_key(
        False, "not for you to set: a run records here that it was given a network of your own"
    )
    follow_progress: bool = config_key(
        False, "give more of a mixture's environments to tasks whose success rate is changing"
    )
    checkpoint_seconds: float = config_key(
        30.0, "seconds between checkpoints; 0: after every update", ge=0
    )
    keep_checkpoints: Integer = config_key(
        0, "how many earlier checkpoints to keep, spread over the run", ge=0, le=1000
    )

    @model_validator(mode="before")
    @classmethod
    def _upgrade_earlier_format(cls, values: dict[str, Any]) -> dict[str, Any]:
        return upgrade(values, parse_integer(values.get("format")))


class Eval(Section):
    """`[eval]`: how the policy is scored and recorded on video, during and after training."""

    episodes: Integer = config_key(
        256, "episodes in each evaluation, one on each level; 0: never evaluate", ge=0, le=2**20
    )
    interval: PositiveInteger | None = config_key(
        None, "training steps between evaluations; none: a third of the run"
    )
    curve_episodes: Integer = config_key(
        128, "episodes for each point of the evaluation curve; 0: no curve", ge=0, le=2**16
    )
    levels: AbsolutePath | None = config_key(
        None,
        "the levels to score on, in any form that `[env] levels` takes; none: those of `[env]`",
    )
    split: ScoredSplit = config_key(
        None,
        "the split to score on: train, validation, test or all; none: test if training uses the "
        "train split",
    )
    tasks: Annotated[tuple[str, ...], BeforeValidator(parse_optional_list)] = config_key(
        (), "the ids of other tasks to score at each evaluation, to measure transfer and forgetting"
    )
    greedy: bool = config_key(
        False, "take the likeliest action instead of sampling; the curve always samples"
    )
    regret: bool = config_key(
        False,
        "also run the solver on each level, report its return minus the policy's (the regret), "
        "and show its solution in the videos",
    )
    videos: Integer = config_key(1, "episodes to record on video at each evaluation", ge=0, le=1024)
    select: Annotated[
        Literal["first", "random", "best", "worst", "failed", "regret"], CaseInsensitive
    ] = config_key(
        "first",
        "which episodes to record: first, random, best, worst, failed, or regret (the highest)",
    )
    views: Annotated[tuple[ViewName, ...], BeforeValidator(parse_list)] = config_key(
        ("full_sim_state",),
        "the videos' cameras: any of full_sim_state (or 0; the whole board from above), "
        "bev_agent_obs (or 1; the observed cells from above) and agent_persp (or 2; from behind "
        "the agent)",
        min_length=1,
    )
    agent: Integer = config_key(
        0, "in a multi-agent game, the agent that bev_agent_obs and agent_persp follow", ge=0
    )
    frame_size: Integer = config_key(
        512, "the approximate longer side of a video, in pixels", ge=64, le=2048
    )
    fps: Integer = config_key(8, "a video's frames a second", ge=1, le=100)
    overlay: bool = config_key(
        False, "show the policy's action probabilities and its value in the videos"
    )
    maps: bool = config_key(
        False,
        "for each level with a video, also draw where the agent went, and the policy's value and "
        "likeliest action in each cell",
    )


class Log(Section):
    """`[log]`: where the metrics go, besides the run's own files."""

    progress: bool = config_key(True, "show a progress bar")
    tensorboard: bool = config_key(False, "write TensorBoard's event files into the run's folder")
    wandb: bool = config_key(False, "send metrics and videos to Weights & Biases")
    wandb_project: str = config_key("torchgrid", "the project in Weights & Biases")
    wandb_mode: Annotated[Literal["online", "offline"] | None, CaseInsensitive] = config_key(
        None, "online or offline; none: wandb's own setting"
    )


CORE_SECTIONS: dict[str, type[Section]] = {"env": Env, "train": Train, "eval": Eval, "log": Log}
"""The sections that every run has, whatever its algorithm."""


@dataclass(frozen=True)
class Config:
    """All settings of a run. Each section is an attribute, as in `config.env` or `config.ppo`."""

    env: Env
    train: Train
    eval: Eval
    log: Log
    algorithm_sections: dict[str, Settings] = field(default_factory=dict)
    """The sections that the run's algorithm and its bonuses read, and others that the user set."""

    @classmethod
    def from_values(cls, values: dict[str, dict[str, Any]]) -> "Config":
        """Validate plain values by section and key, as the method `values` returns them."""
        train = Train.model_validate(values.get("train", {}))
        sections = {
            name: section_model(name, train.algo, train.bonuses).model_validate(values[name])
            for name in values
        }
        return cls.of(sections)

    @classmethod
    def of(cls, sections: dict[str, Any]) -> "Config":
        """Make a config from validated sections. A section that is left out has its defaults."""
        train = sections.get("train") or Train()

        def section(name: str) -> Any:
            if name in sections:
                return sections[name]
            return section_model(name, train.algo, train.bonuses)()

        names = [train.algo]
        # An algorithm may read keys of another's section, as `bc` reads `ppo.epochs`.
        for key in algorithms.settings_of(train.algo).also_reads:
            names.append(key.partition(".")[0])
        for name in _bonus_class_names(train, section(train.algo)):
            if name not in bonuses.BUILT_IN or bonuses.BUILT_IN[name].has_keys:
                names.append(name)
        names += [name for name in sections if name not in CORE_SECTIONS]
        algorithm_sections = {name: section(name) for name in dict.fromkeys(names)}
        return cls(section("env"), train, section("eval"), section("log"), algorithm_sections)

    def sections(self) -> dict[str, Section]:
        """Return every section by name, in the order of the .ini file."""
        first: dict[str, Section] = {"env": self.env, "train": self.train}
        return {**first, **self.algorithm_sections, "eval": self.eval, "log": self.log}

    def values(self) -> dict[str, dict[str, Any]]:
        """Return plain values by section and key, in the order of the .ini file.

        A run with a user's network leaves out the keys of the built-in network, since they would
        not describe it. Any other run leaves out `own_network`.
        """
        values = {name: section.model_dump() for name, section in self.sections().items()}
        for name in self.bonus_class_names():
            if name != self.train.algo and not values.get(name):  # The bonus has no keys.
                values.pop(name, None)
        omitted_keys = NETWORK_KEYS if self.train.own_network else ("own_network",)
        for key in omitted_keys:
            del values["train"][key]
        return values

    @property
    def algorithm(self) -> Settings:
        """The section of the run's algorithm."""
        return self.algorithm_sections[self.train.algo]

    def bonus_names(self) -> list[str]:
        """Return the names of all the run's exploration bonuses, as in its metrics `bonus/NAME`.

        It needs neither torch nor the class of a user's bonus or algorithm.
        """
        names = self.bonus_class_names()
        if isinstance(self.algorithm, RolloutSettings) and self.algorithm.bonus:
            names.append("new_cells")
        return names

    def bonus_class_names(self) -> list[str]:
        """Return the names of those that are a `Bonus`: from `explore`, then `[train] bonuses`."""
        return _bonus_class_names(self.train, self.algorithm)

    def bonus_settings(self, name: str) -> Settings:
        """Return the section of one of the run's bonuses. It is empty if the bonus has no keys."""
        return self.algorithm_sections.get(name) or Settings()

    def game_options(self) -> dict[str, Any]:
        """Return the options of `make` that training and evaluation share."""
        return self.env.model_dump(exclude=_NOT_OPTIONS_OF_GAME)

    def __getattr__(self, section: str) -> Any:
        # Going through `vars` avoids endless recursion on a copy that has no attributes yet.
        algorithm_sections = vars(self).get("algorithm_sections", {})
        if section not in algorithm_sections:
            raise AttributeError(f"the config has no section [{section}]")
        return algorithm_sections[section]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle plain values, since a user's settings class may not be importable."""
        return Config.from_values, (self.values(),)


def section_model(
    section: str, algo: str | None = None, added_bonuses: Collection[str] = ()
) -> type[Section]:
    """Return the pydantic model that validates the section of this name.

    A user's algorithm may have the name of a bonus that another run uses. The run's own
    `[train] algo` and `[train] bonuses`, which are the last two arguments, tell them apart.
    """
    if section in CORE_SECTIONS:
        return CORE_SECTIONS[section]
    if section == algo or (algo is None and section in algorithms.names()):
        return algorithms.settings_of(section)
    if section in added_bonuses or section in bonuses.section_names():
        return bonuses.settings_of(section)
    return algorithms.settings_of(section)


def _bonus_class_names(train: Train, algorithm: Settings) -> list[str]:
    named_by_explore: list[str] = []
    if isinstance(algorithm, RolloutSettings):
        named_by_explore = list(algorithm.explore)
    elif isinstance(algorithm, UncheckedSettings):  # A user's algorithm, whose class is not loaded.
        listed = parse_optional_list(algorithm.model_dump().get("explore", ()))
        named_by_explore = [name for name in listed if name in bonuses.BUILT_IN]
    return list(dict.fromkeys([*named_by_explore, *train.bonuses]))
