"""The entry `recipe` of a run's record: what its recipe would have set, and what priors it had.

A *recipe* is a named set of defaults, and a run may override any of them. Its config has only the
resolved values. Working out the recipe's own values takes the game, and so torch, and a later
release may change them. So the run records them, and a report can then show every override.
"""

import dataclasses
from typing import Any

from torch import nn

from torchgrid.errors import InputError
from torchgrid.game import MultiAgentGame
from torchgrid.games import registry
from torchgrid.trainers.config import algorithms, bonuses, ini, layers
from torchgrid.trainers.config.recipe import recipe, resolve_with_defaults
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.migrations.config import format_rules
from torchgrid.trainers.networks.traits import network_traits
from torchgrid.trainers.run.log import has_success_rate

# These keys of `[train]` say which defaults apply, or which run this is. No recipe chooses them.
_IDENTIFYING_KEYS = ("format", "algo", "recipe", "own_network", "seed", "label", "init")


def describe_recipe(config: Config, network: nn.Module) -> dict[str, Any]:
    """Return the entry, which holds only plain values.

    Returns:
        `name` is the recipe's name. It is None if the algorithm takes no defaults from a recipe,
        as with evolution strategies on most tasks. `values` has the text of each of the recipe's
        values, by a name such as `ppo.gamma`. `priors` has a phrase for each kind of prior
        knowledge in the network, and `bonuses_with_priors` names the bonuses that declare some.
        `has_shaped_reward` says whether the game offers such a reward, and `has_success` whether
        its episodes can succeed.
    """
    values = _recipe_values(config)
    game = registry.first_game(config.env.id)
    return {
        "name": config.train.recipe if values else None,
        "values": values,
        "priors": _list_priors(config, network),
        "bonuses_with_priors": [
            name for name in config.bonus_class_names() if bonuses.find(name).prior is not None
        ],
        "has_shaped_reward": isinstance(game, MultiAgentGame) and game.has_shaped_reward,
        "has_success": has_success_rate(config),
    }


def _recipe_values(config: Config) -> dict[str, str]:
    """Return the values that a run of this task would have if it only named its recipe."""
    task_settings = {
        (section, key): setting
        for (section, key), setting in layers.from_config(config).items()
        if not _is_chosen_by_recipe(config, section, key)
    }
    try:
        if not _follows_recipe(layers.resolve(task_settings)):
            return {}
        unchanged = resolve_with_defaults(task_settings)
    except InputError:  # A user's algorithm may have defaults that are invalid without overrides.
        return {}
    return {
        f"{section}.{key}": ini.format_value(setting.value)
        for (section, key), setting in layers.from_config(unchanged).items()
        if _is_chosen_by_recipe(config, section, key)
    }


def _is_chosen_by_recipe(config: Config, section: str, key: str) -> bool:
    if section == config.train.algo and key in config.algorithm.selects_variant:
        return False
    if section == "env":  # Its other keys define the task.
        return key == "num_envs"
    if section == "train":
        return key not in _IDENTIFYING_KEYS
    return section not in ("eval", "log")


def _follows_recipe(config: Config) -> bool:
    """Return whether the algorithm's defaults are a recipe's, or depend on which recipe it is."""
    algorithm = algorithms.find(config.train.algo)
    if isinstance(config.algorithm, RolloutSettings):
        return recipe(config).keys() <= algorithm.defaults(config).keys()
    if not format_rules(config.train.format).uses_recipe:
        return False
    tuned, general = (
        dataclasses.replace(config, train=config.train.model_copy(update={"recipe": name}))
        for name in ("tuned", "general")
    )
    return algorithm.defaults(tuned) != algorithm.defaults(general)


def _list_priors(config: Config, network: nn.Module) -> list[str]:
    traits = network_traits(network)
    priors = []
    if config.train.init is not None:
        priors.append("another run's weights")
    elif traits.object_prior:
        priors.append("object_prior")
    if config.train.encoder == "centred" and not config.train.own_network:
        priors.append("the centred encoder")
    if traits.prior_knowledge is not None:
        priors.append(traits.prior_knowledge)
    return priors
