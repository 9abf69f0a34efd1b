"""Combining settings from several sources into one validated `Config`.

A *layer* holds the settings of one source: an algorithm's defaults, an .ini file, the command's
flags, or a stored run. Layers are dicts, so `file_layer | flag_layer` lets the flags win. Each
setting remembers its source, so that an error can name the file or the flag to correct.

`[train] algo` means the key `algo` in the section `[train]`. Its flag is `--train.algo`.
"""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pydantic

from torchgrid.errors import InputError, warn_no_effect
from torchgrid.games import registry
from torchgrid.trainers.config import algorithms, bonuses
from torchgrid.trainers.config.schema import CORE_SECTIONS, Config, Train, section_model
from torchgrid.trainers.config.settings import UncheckedSettings
from torchgrid.trainers.config.values import Section, parse_literal, parse_optional_list
from torchgrid.validation import suggestion

if TYPE_CHECKING:
    from torchgrid.game import Game

SWEEP_SECTION = "sweep"
"""The section that lists a hyperparameter sweep's ranges. No single run's config has it."""

STORED = "the run"
"""The origin of a setting that the user did not give to this command, such as a stored run's."""

OWN_NETWORK = ("train", "own_network")
"""The key that records whether the run has a user's network in place of the built-in one."""

_NAMES_IN_OTHER_LIBRARIES = {
    "learning_rate": ("lr", "alpha", "step_size"),
    "rollout_steps": ("n_steps", "num_steps", "nsteps", "frames_per_proc"),
    "epochs": ("n_epochs", "num_epochs", "update_epochs"),
    "minibatches": ("num_minibatches", "n_minibatches", "nminibatches"),
    "gamma": ("discount",),
    "gae_lambda": ("lam", "lambda", "lmbda"),
    "clip": ("clip_range", "clip_coef", "clip_eps", "clip_epsilon"),
    "entropy": ("ent_coef", "entropy_coef", "entropy_coeff"),
    "value_weight": ("vf_coef", "value_loss_coef", "critic_coeff"),
    "anneal": ("anneal_lr",),
    "total_steps": ("total_timesteps", "total_frames", "frames", "timesteps"),
    "num_envs": ("n_envs", "procs"),
    "population": ("popsize", "pop_size"),
}
"""Other libraries' names for our keys. They are refused, with an error that suggests our key."""


class Setting(NamedTuple):
    """One value that has not been validated, and the file or flag that gave it."""

    value: Any
    origin: str


Layer = dict[tuple[str, str], Setting]
"""Settings by (section, key)."""


def read_flags(settings: Mapping[str, Any], source: str | None = None) -> Layer:
    """Make a layer from values by names such as `train.total_steps`.

    Args:
        settings: The values.
        source: What messages call their origin. By default it is the flag, `--train.total_steps`.
    """
    layer: Layer = {}
    for name, value in settings.items():
        section_as_typed, _, key = name.partition(".")
        section = normalise_name(section_as_typed)
        origin = source or f"--{name}"
        require_run_section(section, origin)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        layer[section, normalise_name(key)] = Setting(value, origin)
    return layer


def from_config(config: Config) -> Layer:
    """Make a layer with every key of a config, marked as stored."""
    layer: Layer = {}
    for section, values in config.values().items():
        for key, value in values.items():
            layer[section, key] = Setting(value, STORED)
    return layer


def default_layer(config: Config) -> Layer:
    """Make a layer with the default of every key in the sections that `config` has."""
    default_sections = {name: type(section)() for name, section in config.sections().items()}
    return from_config(Config.of(default_sections))


def non_default_values(config: Config) -> dict[str, Any]:
    """Return the values that differ from the defaults, by names such as `ppo.gamma`."""
    defaults = default_layer(config)
    return {
        f"{section}.{key}": setting.value
        for (section, key), setting in from_config(config).items()
        if setting != defaults.get((section, key))
    }


def mark_as_stored(layer: Layer) -> Layer:
    """Return the same values with the origin `STORED`, so that no warning about them repeats."""
    return {name: Setting(setting.value, STORED) for name, setting in layer.items()}


def with_own_network(layer: Layer, own_network: bool) -> Layer:
    """Return the layer with `[train] own_network` set to `own_network`.

    That key only records whether the user passed a network, so a file or flag can't set it.
    """
    if own_network:
        return layer | {OWN_NETWORK: Setting(True, STORED)}
    setting = layer.get(OWN_NETWORK)
    if setting is not None and setting.origin != STORED and parse_literal(setting.value):
        warn_no_effect(
            f"{setting.origin}: [train] own_network", "no network= or --network is given"
        )
    return {name: setting for name, setting in layer.items() if name != OWN_NETWORK}


def resolve(layer: Layer) -> Config:
    """Validate a layer, and fill in the default from schema.py for each key that it lacks.

    Raises:
        InputError: No game is named, a section or key is unknown, or a value is invalid.
    """
    if ("env", "id") not in layer:
        raise InputError("name a game: give its ID, or put id under [env] in the config")
    # The id may list several tasks to train on together. The first stands for them all here.
    game = registry.first_game(str(layer["env", "id"].value))
    # A game's parameters are keys of [env] too. Their real names may have capitals.
    game_parameters = {normalise_name(name): name for name in registry.parameter_names(game)}
    algo = _algorithm_name(layer)
    added_bonuses = added_bonus_names(layer)
    # The user's classes that these name need not be imported, as when a stored run is scored.
    named_sections = [algo, *added_bonuses]

    values: dict[str, dict[str, Any]] = {section: {} for section in CORE_SECTIONS}
    # This key's default depends on the game. The loop below replaces it if the layer has the key.
    values["env"]["view_size"] = _default_view_size(game)
    for (section, key_as_typed), (value, origin) in layer.items():
        # A stored run may have the section of a user's algorithm that this process hasn't imported.
        if section not in named_sections and origin != STORED:
            _require_known_section(section, origin)
        key = normalise_name(key_as_typed)
        model = section_model(section, algo, added_bonuses)
        section_values = values.setdefault(section, {})
        if key in model.model_fields:
            is_optional = model.model_fields[key].default is None
            if is_optional and str(value).lower() in ("none", ""):
                value = None
            section_values[key] = value
        elif section == "env" and key in game_parameters:
            section_values[game_parameters[key]] = parse_literal(value)
        elif model is UncheckedSettings:  # a user's algorithm or bonus that is not imported
            section_values[key] = parse_literal(value)
        else:
            known_keys = list(model.model_fields)
            if section == "env":
                known_keys += game_parameters
            advice = _advice_for_unknown_key(key, known_keys, named_sections)
            raise InputError(f"{origin}: [{section}] has no key {key!r}.{advice}")

    sections = {}
    for name, section_values in values.items():
        model = section_model(name, algo, added_bonuses)
        sections[name] = _validate_section(name, model, section_values, layer)
    config = Config.of(sections)
    if algo in config.bonus_class_names():
        raise InputError(f"the algorithm and a bonus are both called {algo}: change one's `name`")
    return config


def added_bonus_names(layer: Layer) -> list[str]:
    """Return the names that a layer has in `[train] bonuses`, without validating them."""
    setting = layer.get(("train", "bonuses"))
    if setting is None:
        return []
    return [normalise_name(str(name)) for name in parse_optional_list(setting.value)]


def normalise_name(name: str) -> str:
    """Return a section's or key's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def require_run_section(section: str, origin: str) -> None:
    """Refuse the `[sweep]` section in the settings of a single run."""
    if section == SWEEP_SECTION:
        raise InputError(
            f"{origin}: [sweep] is for `torchgrid sweep`. To train with the settings that a sweep "
            "has found, use the best.ini in its folder"
        )


def _algorithm_name(layer: Layer) -> str:
    setting = layer.get(("train", "algo"))
    if setting is None:
        return Train().algo
    return normalise_name(str(setting.value))


def _require_known_section(section: str, origin: str) -> None:
    known_sections = [*CORE_SECTIONS, *algorithms.names(), *bonuses.section_names()]
    if section not in known_sections:
        raise InputError(
            f"{origin}: there is no section [{section}].{suggestion(section, known_sections)} "
            f"The sections are {', '.join(known_sections)}, and those of your own code that "
            "--algo or --bonus gives."
        )


def _validate_section(
    section: str, model: type[Section], values: dict[str, Any], layer: Layer
) -> Section:
    """Run pydantic on one section, and report its first complaint with the value's origin."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        key = str(problem["loc"][0]) if problem["loc"] else ""
        if (section, key) not in layer:  # A user's validator may check several keys together.
            raise InputError(f"[{section}]: {reason}") from None
        value, origin = layer[section, key]
        raise InputError(f"{origin}: [{section}] {key} = {value}: {reason}") from None


def _advice_for_unknown_key(key: str, known_keys: list[str], named_sections: list[str]) -> str:
    """Return a sentence that names the key that was probably meant, or else the known keys."""
    intended_key = key
    for our_key, other_names in _NAMES_IN_OTHER_LIBRARIES.items():
        if key in other_names:
            intended_key = our_key
    if intended_key in known_keys:
        return f" Did you mean {intended_key}?"

    for section in (*CORE_SECTIONS, *named_sections, *algorithms.names()):
        if intended_key not in section_model(section).model_fields:
            continue
        if intended_key == key:
            return f" It belongs under [{section}]."
        return f" Did you mean {intended_key}? That belongs under [{section}]."
    return suggestion(key, known_keys) or f" Its keys are {', '.join(known_keys)}."


def _default_view_size(game: "Game") -> int | None:
    from torchgrid.game.multi_agent import MultiAgentGame  # It loads torch.
    from torchgrid.game.overrides import parts_of

    if isinstance(game, MultiAgentGame):  # Its own parameters decide what its agents observe.
        return None
    return parts_of(game).vision.default_view_size
