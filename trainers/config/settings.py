"""The base classes of an algorithm's settings, and the keys that its public parts read."""

import types
import typing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, model_validator

from torchgrid.trainers.config.values import (
    Count,
    Section,
    Share,
    Whole,
    Word,
    as_list,
    as_whole,
    key,
    listed_or_none,
)

if TYPE_CHECKING:
    from torchgrid.trainers.config.schema import Config

Rule = tuple[object, str, str]
"""If the first is true, the keys in the second have no effect, for the reason in the third. A key
with no section is one of the algorithm's own.
"""
_Bonus = Annotated[Literal["first_visit", "rare_visit", "new_objects"], Word]


class Settings(Section):
    """The base class of an algorithm's settings, which is a pydantic model.

    Each field is a key of the algorithm's section, a flag, and a range for a sweep. It needs a
    default, and holds a number, text, a truth value, None or a tuple of those.
    """

    also_reads: ClassVar[tuple[str, ...]] = ()
    memory_advice: ClassVar[str] = "lower [env] num_envs"

    @model_validator(mode="before")
    @classmethod
    def _as_people_type_them(cls, values: dict[str, Any]) -> dict[str, Any]:
        def read(text: str, kinds: set[Any]) -> Any:
            if text.lower() == "none" and kinds & {types.NoneType, tuple, list}:
                return None if types.NoneType in kinds else ()
            return (
                as_list(text) if kinds & {tuple, list} else as_whole(text) if int in kinds else text
            )

        typed = {k: v for k, v in values.items() if isinstance(v, str) and k in cls.model_fields}
        return values | {
            k: read(v, kinds_of(cls.model_fields[k].annotation)) for k, v in typed.items()
        }

    def without_effect(self, config: "Config") -> Iterator[Rule]:
        # The keys that these settings leave without effect.
        return iter(())

    def bonuses_used(self) -> list[str]:
        # For the lines that a run prints first.
        return []

    def ideas_to_try(self, section: str) -> list[str]:
        # For a run that has learnt nothing.
        return []


class Unchecked(Settings):
    """The section of an algorithm whose class is not loaded, as in a report."""

    model_config = ConfigDict(extra="allow")


class RolloutSettings(Settings):
    """The keys that `Collector`, `Curriculum` and `Updater` read. Subclass it to add your own."""

    memory_advice = "lower [env] num_envs or rollout_steps, or raise minibatches"

    rollout_steps: Count = key(32, "steps of each environment between updates", le=2**16)
    epochs: Count = key(2, "passes over each rollout", le=1000)
    minibatches: Count = key(4, "gradient steps in each pass")
    learning_rate: float = key(5e-3, "of Adam", gt=0)
    max_grad_norm: float = key(0.5, "gradients are clipped to this norm", gt=0)
    anneal: bool = key(
        True,
        "lower `learning_rate`, `bonus` and PPO's `entropy` and `barrier` linearly to 0, and "
        "`first_visit` and `rare_visit` by the cube of that; `new_objects` never falls",
    )
    anneal_steps: Count | None = key(
        None, "anneal over so many steps, then anew over twice as many, and so on; none: once"
    )
    gamma: Share = key(0.97, "the discount")
    late_steps: Count | None = key(None, "the steps from which the next two apply; none: never")
    late_share: Share = key(1.0, "what is then left of `object_weight` and of all that is annealed")
    late_gamma: Share | None = key(
        None, "the discount then, while over a quarter of the episodes are lost; none: `gamma`"
    )
    scale_rewards: bool = key(
        False, "divide the game's rewards by the largest in size so far, if that is over 1"
    )
    explore: Annotated[tuple[_Bonus, ...], BeforeValidator(listed_or_none)] = key(
        (), "bonuses from observations: any of first_visit, rare_visit, new_objects; or none"
    )
    explore_weight: float = key(0.01, "the most that a first or rare visit pays", ge=0)
    object_weight: float = key(0.05, "what each new kind of object pays", ge=0)
    bonus: float = key(0.0, "paid for each cell that the agent first enters in an episode", ge=0)
    level_replay: bool = key(False, "choose the levels by Prioritized Level Replay")
    replay_temperature: float = key(0.3, "lower: more often the levels of highest score", gt=0)
    replay_staleness: Share = key(0.3, "the share of draws that go by time since a level's score")
    replay_score: Annotated[Literal["advantage", "regret"], Word] = key(
        "advantage", "advantage: its mean size; regret: the solver's return less the agent's"
    )
    replay_robust: bool = key(False, "learn only from replayed levels, not from new ones")
    replay_edits: Whole = key(0, "walls to add or remove in a copy of a kept level", ge=0, le=999)
    replay_levels: Count = key(4000, "how many of the new levels are kept", le=2**20)
    replay_share: float = key(0.5, "the share of rows that replay those", gt=0, lt=1)

    def without_effect(self, config: "Config") -> Iterator[Rule]:
        own, env = f"[{config.train.algo}]", config.env
        yield not self.anneal, "anneal_steps", f"{own} anneal is off"
        yield self.late_steps is None, "late_share late_gamma", f"{own} late_steps is none"
        never = (self.late_steps or 0) >= config.train.total_steps
        yield never, "late_steps late_share late_gamma", "the run ends before late_steps"
        visits = {"first_visit", "rare_visit"} & {*self.explore}
        yield not visits, "explore_weight", f"{own} explore has no first_visit or rare_visit"
        yield (
            "new_objects" not in self.explore,
            "object_weight",
            f"{own} explore has no new_objects",
        )
        replay = (name for name in RolloutSettings.model_fields if name.startswith("replay_"))
        yield not self.level_replay, " ".join(replay), f"{own} level_replay is off"
        stored = (env.levels or env.split or env.level_count) and self.plain_replay
        yield stored, "replay_levels replay_share", "all stored levels are replayed"

    def bonuses_used(self) -> list[str]:
        prior = {"new_objects": ", and a prior: which of MiniGrid's cells are objects"}
        used = [f"{name} (from observations{prior.get(name, '')})" for name in self.explore]
        return used + ["new cells (from the agent's position in the state)"] * bool(self.bonus)

    def ideas_to_try(self, section: str) -> list[str]:
        if self.explore:
            return [f"another --{section}.explore-weight"]
        return [f"--{section}.explore first_visit if rewards are rare"]

    @property
    def plain_replay(self) -> bool:
        return self.replay_score == "advantage" and not (self.replay_robust or self.replay_edits)


def kinds_of(annotation: Any) -> set[Any]:
    """The types that a field may hold, such as `{int, NoneType}`."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, Annotated):
        return set().union(*map(kinds_of, parts[:1] if origin is Annotated else parts))
    return {origin or annotation}
