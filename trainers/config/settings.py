"""The base classes for the config section of an algorithm or a bonus, such as `[ppo]`.

`[env] num_envs` means the key `num_envs` in the section `[env]`. Each key's description is shown by
`--help` and in docs/config.md. In it, "none: ..." says what the value `none` means. A *level* is
the starting state of an episode, and the *solver* is an exact search for its shortest solution.
"""

import types
import typing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, model_validator

from torchgrid.trainers.config.values import (
    CaseInsensitive,
    Fraction,
    Integer,
    PositiveInteger,
    Section,
    config_key,
    parse_integer,
    parse_list,
    parse_optional_list,
)

if TYPE_CHECKING:
    from torchgrid.trainers.config.schema import Config

_BonusName = Annotated[
    Literal[
        "first_visit",
        "rare_visit",
        "new_objects",
        "new_events",
        "irreversible",
        "rnd",
        "noveld",
        "e3b",
    ],
    CaseInsensitive,
]

_READERS_OF_BONUS_WEIGHTS = {
    "explore_weight": ("first_visit", "rare_visit"),
    "object_weight": ("new_objects", "new_events"),
}


class UnusedKeys(NamedTuple):
    """Keys that have no effect under the other settings."""

    names: tuple[str, ...]
    """Names such as `eval.maps`. One with no section is in the section that yields it."""
    reason: str
    """Why, in words that end the warning "KEY has no effect, as ..."."""


class Settings(Section):
    """The base class of an algorithm's or a bonus's settings, which is a pydantic model.

    Each field becomes a key in the config's section of that name, and a flag. A sweep can search it
    too. It needs a default, and holds a number, a string, a bool, None or a tuple of those.
    """

    also_reads: ClassVar[tuple[str, ...]] = ()
    """The keys that an algorithm reads from other algorithms' sections, such as `ppo.epochs`. A
    bonus lists `explore_weight` or `object_weight` here if it reads that key of the algorithm.
    """
    selects_variant: ClassVar[tuple[str, ...]] = ()
    """The keys that choose a variant of the algorithm, with defaults of its own, such as `dagger`.
    A report does not count them as changes to the recipe.
    """
    memory_advice: ClassVar[str] = "lower [env] num_envs"
    """What the error advises when a run does not fit in memory."""

    @model_validator(mode="before")
    @classmethod
    def _parse_text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Accept spellings such as "1e6" and "none" in every field, a user's included."""
        parsed = dict(values)
        for name, value in values.items():
            if isinstance(value, str) and name in cls.model_fields:
                parsed[name] = _parse_text(value, field_types(cls.model_fields[name].annotation))
        return parsed

    def without_effect(self, config: "Config") -> Iterator[UnusedKeys]:
        """Yield the keys that these settings leave without effect, so that users get a warning."""
        return iter(())

    def ideas_to_try(self, section: str) -> list[str]:
        """Suggest flags of the algorithm's `section`, for a run that has learnt nothing."""
        return []


class UncheckedSettings(Settings):
    """The section of a user's algorithm or bonus whose class is not loaded, as for a report."""

    model_config = ConfigDict(extra="allow")


class RolloutSettings(Settings):
    """The settings of an algorithm that collects rollouts and takes gradient steps on them.

    Three shared classes read these keys: `Collector` gathers the rollouts, `Curriculum` chooses the
    levels to replay, and `Updater` takes the gradient steps. Subclass this to add your own keys.
    """

    memory_advice = "lower [env] num_envs or rollout_steps, or raise minibatches"

    # Rollouts and gradient steps.
    rollout_steps: PositiveInteger = config_key(
        32, "steps of each environment between updates", le=2**16
    )
    epochs: PositiveInteger = config_key(2, "passes over each rollout", le=1000)
    minibatches: PositiveInteger = config_key(4, "gradient steps in each pass")
    optimizer: Annotated[Literal["adam", "muon"], CaseInsensitive] = config_key(
        "adam",
        "adam: Adam for every weight; muon: Muon for each nn.Linear with at least 16 inputs and 16 "
        "outputs, and Adam for the rest",
    )
    learning_rate: float = config_key(5e-3, "the optimiser's learning rate", gt=0)
    weight_decay: float = config_key(
        0.0,
        "at each gradient step, every weight shrinks by this times the learning rate (AdamW)",
        ge=0,
    )
    warmup_updates: Integer = config_key(
        0, "the gradient steps over which the learning rate first rises from 0", ge=0
    )
    max_grad_norm: float = config_key(0.5, "gradients are clipped to this norm", gt=0)

    # The schedule.
    anneal: bool = config_key(
        True,
        "multiply `learning_rate`, `bonus` and PPO's loss weights `entropy` and `barrier` by a "
        "factor that falls linearly from 1 to 0; `explore_weight` is multiplied by the cube of "
        "that factor, and `object_weight` is not annealed",
    )
    anneal_steps: PositiveInteger | None = config_key(
        None,
        "the steps in which the annealing factor first reaches 0; it then restarts at 1, and each "
        "such cycle is twice as long as the last; none: one cycle for the whole run",
    )
    gamma: Fraction = config_key(0.97, "the discount factor")
    late_steps: PositiveInteger | None = config_key(
        None, "the step from which `late_share` and `late_gamma` apply; none: never"
    )
    late_share: Fraction = config_key(
        1.0,
        "after `late_steps`, a factor on `object_weight`, on the bonus `irreversible`, and on "
        "everything that is annealed",
    )
    late_gamma: Fraction | None = config_key(
        None,
        "after `late_steps`, the discount factor for any rollout in which over a quarter of the "
        "finished episodes end in failure before their time limit; none: `gamma`",
    )

    # Rewards and exploration bonuses.
    scale_rewards: bool = config_key(
        False, "divide the game's rewards by the largest absolute reward so far, if that is over 1"
    )
    explore: Annotated[tuple[_BonusName, ...], BeforeValidator(parse_optional_list)] = config_key(
        (),
        "the exploration bonuses: any of first_visit (for an observation that is new in its "
        "episode), rare_visit (the same, but less if many episodes have seen it), new_objects "
        "(for a kind of object that is new in its episode), new_events (the same for any cell or "
        "local change), irreversible (for a change that no action is known to undo), and rnd, "
        "noveld and e3b; the last four each have a section of keys; none: no bonus",
    )
    explore_weight: float = config_key(
        0.01, "the largest bonus that `first_visit` or `rare_visit` pays for one step", ge=0
    )
    object_weight: float = config_key(
        0.05,
        "what `new_objects` pays for a new kind of object, and `new_events` for a new event",
        ge=0,
    )
    bonus: float = config_key(
        0.0,
        "a further bonus for each cell that the agent enters for the first time in an episode; "
        "unlike those of `explore`, it reads the agent's true position",
        ge=0,
    )

    # Multi-agent games.
    team_spirit: Fraction = config_key(
        1.0,
        "what each agent of a multi-agent game learns from; 0: its own reward; 1: the mean reward "
        "of its team; a value between mixes the two",
    )
    shaped_weight: float = config_key(
        1.0,
        "the weight of a multi-agent game's shaped reward, such as Overcooked's, which is annealed "
        "like the learning rate and is no part of any reported return",
        ge=0,
    )

    # Prioritized Level Replay (Jiang et al., 2021) and its variants.
    level_replay: bool = config_key(
        False,
        "choose the levels by Prioritized Level Replay (PLR), which keeps a buffer of levels and "
        "replays those with a high `replay_score`",
    )
    replay_temperature: float = config_key(
        0.3,
        "the temperature of PLR's sampling; a lower one replays the top-scoring levels more often",
        gt=0,
    )
    replay_staleness: Fraction = config_key(
        0.3,
        "the fraction of PLR's sampling probability that goes to levels by how long ago they were "
        "played, and not by their score",
    )
    replay_score: Annotated[Literal["advantage", "regret"], CaseInsensitive] = config_key(
        "advantage",
        "how PLR scores a level; advantage: the mean absolute advantage; regret: the solver's "
        "return minus the agent's",
    )
    replay_robust: bool = config_key(
        False, "learn only from replayed levels, and play new ones only to score them (robust PLR)"
    )
    replay_edits: Integer = config_key(
        0,
        "make half of the new levels by adding or removing this many walls in a level from PLR's "
        "buffer, as the method ACCEL does; 0: no such edits",
        ge=0,
        le=999,
    )
    replay_levels: PositiveInteger = config_key(
        4000, "how many levels PLR's buffer holds", le=2**20
    )
    replay_share: float = config_key(
        0.5, "the fraction of environments that replay levels from PLR's buffer", gt=0, lt=1
    )

    @property
    def plain_replay(self) -> bool:
        """Whether PLR scores by the advantage, and has `replay_robust` and `replay_edits` off."""
        return self.replay_score == "advantage" and not (self.replay_robust or self.replay_edits)

    def without_effect(self, config: "Config") -> Iterator[UnusedKeys]:
        """Yield the keys of any schedule, bonus or level replay that is switched off."""
        section = f"[{config.train.algo}]"
        if not self.anneal:
            yield UnusedKeys(("anneal_steps",), f"{section} anneal is off")
        if self.late_steps is None:
            yield UnusedKeys(("late_share", "late_gamma"), f"{section} late_steps is none")
        elif self.late_steps >= config.train.total_steps:
            late_keys = ("late_steps", "late_share", "late_gamma")
            yield UnusedKeys(late_keys, "the run ends before late_steps")

        for key, readers in _READERS_OF_BONUS_WEIGHTS.items():
            is_read = any(name in readers for name in config.bonus_names())
            if not is_read and not self._is_read_by_added_bonus(key, config):
                yield UnusedKeys((key,), f"{section} explore has no {' or '.join(readers)}")

        if not self.level_replay:
            keys = tuple(key for key in RolloutSettings.model_fields if key.startswith("replay_"))
            yield UnusedKeys(keys, f"{section} level_replay is off")
        # With a fixed list of training levels, plain PLR samples from the whole list, and so it
        # needs neither a buffer nor environments that try new levels.
        has_fixed_levels = config.env.levels or config.env.split or config.env.level_count
        if has_fixed_levels and self.plain_replay:
            yield UnusedKeys(("replay_levels", "replay_share"), "all stored levels are replayed")

    def ideas_to_try(self, section: str) -> list[str]:
        """Suggest switching a bonus on, or changing its weight."""
        if "first_visit" in self.explore or "rare_visit" in self.explore:
            return [f"another --{section}.explore-weight"]
        if self.explore:
            return [f"other settings of the bonus {self.explore[0]}"]
        return [f"--{section}.explore first_visit if rewards are rare"]

    def _is_read_by_added_bonus(self, key: str, config: "Config") -> bool:
        """Return whether a bonus of `[train] bonuses` may read one of these settings."""
        for name in config.train.bonuses:
            bonus_settings = config.bonus_settings(name)
            if key in bonus_settings.also_reads:
                return True
            # A class that is not loaded can't say. Runs that changed the key are then kept apart.
            is_changed = getattr(self, key) != type(self).model_fields[key].default
            if isinstance(bonus_settings, UncheckedSettings) and is_changed:
                return True
        return False


def field_types(annotation: Any) -> set[Any]:
    """Return the types that a field may hold: `{int, NoneType}` for `int | None`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return field_types(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return {member for option in arguments for member in field_types(option)}
    return {origin or annotation}


def _parse_text(text: str, allowed_types: set[Any]) -> Any:
    """Convert the text of a file or a flag for a field that may hold `allowed_types`."""
    is_none = text.lower() == "none"
    if is_none and types.NoneType in allowed_types:
        return None
    if tuple in allowed_types or list in allowed_types:
        return () if is_none else parse_list(text)
    if int in allowed_types:
        return parse_integer(text)
    return text
