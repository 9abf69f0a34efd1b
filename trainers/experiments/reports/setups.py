"""A run's *setup*: all that was decided before it trained, such as its settings and its recipe.

A setup comes from the run's config and its *record*, the file `record.json`. The record has the
game's parameters, the data files, the Python objects that the user passed to `train`, and the
values that the run's recipe would have given it. An unfinished run has a setup too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchgrid.games import registry
from torchgrid.trainers.config import bonuses, ini, layers
from torchgrid.trainers.config.effects import without_effect
from torchgrid.trainers.config.schema import Config, Env, Train, section_model
from torchgrid.trainers.config.settings import RolloutSettings, UncheckedSettings
from torchgrid.trainers.config.values import Section, parse_literal
from torchgrid.trainers.migrations.config import format_rules
from torchgrid.trainers.run_files import CONFIG_FILE, Sources, is_file_role, is_game_role

NOT_RECORDED = "not recorded"
"""What a report says of the recipe and the priors of a run whose record is too old to have them."""

_SectionType = TypeVar("_SectionType", bound=Section)

_IGNORED_KEYS = {
    "env.id",
    "env.compile",
    "env.render_mode",
    "train.seed",
    "train.format",
    "train.recipe",  # It only chooses the defaults of other keys, and those are compared.
    "train.threads",
    "train.checkpoint_seconds",
    "train.keep_checkpoints",
    "eval.agent",
    "eval.curve_episodes",
    "eval.fps",
    "eval.frame_size",
    "eval.interval",
    "eval.maps",
    "eval.overlay",
    "eval.regret",
    "eval.select",
    "eval.tasks",
    "eval.videos",
    "eval.views",
}
"""Runs that differ only in these keys, or in the section `[log]`, belong to one group."""


class Recipe(NamedTuple):
    """A run's recipe, which is a named set of defaults, and how far the run followed it.

    Attributes:
        name: The recipe's name, such as `plain`.
        followed: The keys, such as `ppo.gamma`, for which the run had the recipe's value.
        overrides: The run's value of each key for which it had another. Keys that had no effect
            are left out.
    """

    name: str
    followed: frozenset[str]
    overrides: dict[str, str]


@dataclass(frozen=True)
class Setup:
    """How one run was set up for one task. A run on several tasks, a *mixture*, has one for each.

    Attributes:
        folder: The run's folder.
        task: The task's environment id.
        seed: The run's seed.
        settings: The config values in which runs must agree to be averaged as one *group*. They are
            text, by names such as `ppo.gamma`.
        parameters: The game's parameters, such as its size, as text. The names are in lower case,
            as all of a config's keys are.
        explicit_parameters: The names of those parameters that the config had set.
        sources: What the run recorded of its data files and its user code.
        recipe: The run's recipe. It is None if the run had none, or did not record it.
        may_have_had_recipe: Whether it may have had a recipe that it did not record.
        bonuses: A phrase for each reward that was added in training only.
        priors: A phrase for each kind of prior knowledge in the network or in a bonus.
        has_success: False if the game has declared that no episode can succeed, as RWARE does.
    """

    folder: Path
    task: str
    seed: int
    settings: dict[str, str]
    parameters: dict[str, str]
    explicit_parameters: set[str]
    sources: Sources
    recipe: Recipe | None
    may_have_had_recipe: bool
    bonuses: list[str]
    priors: list[str]
    has_success: bool


class Method(NamedTuple):
    """How a run learnt, in the words that a report puts beside its scores."""

    recipe: str
    """The recipe's name with every override, as in `plain, with ppo.gamma = 0.9`."""
    bonuses: str
    priors: str


def is_bonus_role(role: str) -> bool:
    """Return whether a key of a record's `sources`, such as `bonus mine`, stands for a bonus."""
    return role.startswith("bonus ")


def read_config(run: Path) -> Config:
    """Read a run's config without loading its game or its bonuses.

    A user's game may not be imported, and a bonus's class would import torch, which is slow.
    """
    texts: dict[str, dict[str, str]] = {}
    for (section, key), setting in ini.read_file(run / CONFIG_FILE).items():
        texts.setdefault(section, {})[key] = setting.value
    train = _validate(Train, texts.get("train", {}))

    sections: dict[str, Section] = {}
    for name, section_texts in texts.items():
        if name in bonuses.BUILT_IN and name != train.algo:
            model: type[Section] = UncheckedSettings
        else:
            model = section_model(name, train.algo, train.bonuses)
        sections[name] = _validate(model, section_texts)
    return Config.of(sections)


def make_setups(run: Path, config: Config, record: dict[str, Any]) -> list[Setup]:
    """Return a run's setup for each of its tasks."""
    sources = record["sources"]
    has_user_network = "network" in sources
    settings = _effective_settings(config, has_user_network)
    recipe_entry = record.get("recipe") or {}  # `run/recipe_record.py` describes it.
    recipe = _compare_with_recipe(settings, recipe_entry)

    # Earlier releases left `object_prior`, a weight initialisation, unset. That means the same as
    # the value of `recurrent`, and as the value that the recipe `tuned` now gives it.
    tuned_value = recipe_entry.get("values", {}).get("train.object_prior")
    is_off_in_tuned = config.train.recipe == "tuned" and tuned_value == "false"
    is_unset = config.train.object_prior == config.train.recurrent or (
        is_off_in_tuned and not config.train.object_prior
    )
    if is_unset and not has_user_network:
        settings["train.object_prior"] = "none"
    settings["mixture"] = config.env.id if registry.is_mixture(config.env.id) else "none"

    explicit_parameters = {  # The game's parameters are the extra keys of the section `[env]`.
        name: parse_literal(value) for name, value in (config.env.model_extra or {}).items()
    }
    setups = []
    for task in registry.task_ids(config.env.id):
        parameters = record["parameters"].get(task, {}) | explicit_parameters
        setup = Setup(
            folder=run,
            task=task,
            seed=config.train.seed,
            settings=settings,
            parameters={
                name.lower(): ini.format_value(value) for name, value in parameters.items()
            },
            explicit_parameters=set(explicit_parameters),
            sources=sources,
            recipe=recipe,
            may_have_had_recipe=not recipe_entry and format_rules(config.train.format).uses_recipe,
            bonuses=_list_bonuses(config, sources, recipe_entry.get("has_shaped_reward", False)),
            priors=_list_priors(recipe_entry),
            has_success=recipe_entry.get("has_success", True),
        )
        setups.append(setup)
    return setups


def describe_method(setup: Setup) -> Method:
    """Name a run's recipe, bonuses and priors. The recipe's name never lacks its overrides."""
    recipe = NOT_RECORDED if setup.may_have_had_recipe else "none"
    if setup.recipe is not None:
        changes = [f"{key} = {value}" for key, value in setup.recipe.overrides.items()]
        for role, source in setup.sources.items():
            if _changes_learning(role):
                changes.append(f"{role} = {source['name']}")
        recipe = setup.recipe.name
        if changes:
            recipe += f", with {'; '.join(changes)}"
    return Method(recipe, ", ".join(setup.bonuses) or "none", ", ".join(setup.priors) or "none")


def _changes_learning(role: str) -> bool:
    """Return whether a source is code that changes how a recipe learns, and that no key names."""
    if is_file_role(role) or is_game_role(role) or is_bonus_role(role):
        return False
    return role not in ("callbacks", "algo")


def _validate(model: type[_SectionType], texts: dict[str, str]) -> _SectionType:
    values: dict[str, str | None] = {}
    for key, text in texts.items():
        field = model.model_fields.get(key)
        is_unset = field is not None and field.default is None and text == "none"
        values[key] = None if is_unset else text
    return model.model_validate(values)


def _effective_settings(config: Config, has_user_network: bool) -> dict[str, str]:
    """Return, as text, the settings that could have changed what the run learnt or scored."""
    unused = without_effect(config, has_user_network)
    unused_bonuses = bonuses.BUILT_IN.keys() - {config.train.algo, *config.bonus_names()}
    settings = {}
    for (section, key), setting in layers.from_config(config).items():
        name = f"{section}.{key}"
        is_game_parameter = section == "env" and key not in Env.model_fields
        if is_game_parameter or section == "log" or name in _IGNORED_KEYS:
            continue
        if (section, key) in unused or section in unused_bonuses:
            continue
        value = setting.value
        if section in config.algorithm_sections:  # A user's algorithm leaves its values as text.
            value = parse_literal(value)
        settings[name] = ini.format_value(value)
    return settings


def _compare_with_recipe(settings: dict[str, str], recipe_entry: dict[str, Any]) -> Recipe | None:
    if not recipe_entry.get("name"):
        return None
    recipe_values = recipe_entry["values"]
    overrides = {
        key: value
        for key, value in settings.items()
        if key in recipe_values and value != recipe_values[key]
    }
    return Recipe(recipe_entry["name"], frozenset(recipe_values.keys() - overrides), overrides)


def _list_priors(recipe_entry: dict[str, Any]) -> list[str]:
    if not recipe_entry:
        return [NOT_RECORDED]
    in_bonuses = [f"the bonus {name}" for name in recipe_entry.get("bonuses_with_priors", ())]
    return [*recipe_entry["priors"], *in_bonuses]


def _list_bonuses(config: Config, sources: Sources, has_shaped_reward: bool) -> list[str]:
    names = config.bonus_class_names()
    settings = config.algorithm
    if isinstance(settings, RolloutSettings):
        if settings.bonus:
            names.append(f"new_cells ({config.train.algo}.bonus = {settings.bonus})")
        if has_shaped_reward and settings.shaped_weight:
            names.append("the game's shaped reward")
    if "reward" in sources:
        names.append(f"any that reward = {sources['reward']['name']} adds")
    return names
