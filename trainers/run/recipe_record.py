"""The entry `recipe` of a run's record: what its recipe would have set, and what priors it had.

A *recipe* is a named set of defaults, and a run may override any of them. Its config has only the
resolved values. Working out the recipe's own values takes the game, and so torch, and a later
release may change them. So the run records them, and a report can then show every override.
"""

from typing import Any, get_args

from torch import nn

from torchgrid.errors import InputError
from torchgrid.game import MultiAgentGame
from torchgrid.games import registry
from torchgrid.trainers.config import bonuses, ini, layers
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.config.schema import Config, Train
from torchgrid.trainers.networks.traits import network_traits

_RECIPE_NAMES = get_args(Train.model_fields["recipe"].annotation)
# These keys of `[train]` say which defaults apply, or which run this is. No recipe chooses them.
_IDENTIFYING_KEYS = ("format", "algo", "own_network", "seed", "label", "init")


def describe_recipe(config: Config, network: nn.Module) -> dict[str, Any]:
    """Return the entry, which holds only plain values.

    Returns:
        `name` is the recipe's name. It is None if the algorithm's defaults are the same under
        every recipe, as for evolution strategies. `values` has the text of each of the recipe's
        values, by a name such as `ppo.gamma`. `priors` has a phrase for each kind of prior
        knowledge in the network, and `bonuses_with_priors` names the bonuses that declare some.
        `has_shaped_reward` says whether the game offers such a reward.
    """
    values_by_recipe = {name: _recipe_values(config, name) for name in _RECIPE_NAMES}
    values = values_by_recipe[config.train.recipe]
    has_recipe = bool(values) and any(
        _differ_in_section(values, other, config.train.algo) for other in values_by_recipe.values()
    )
    game = registry.first_game(config.env.id)
    return {
        "name": config.train.recipe if has_recipe else None,
        "values": values if has_recipe else {},
        "priors": _list_priors(config, network),
        "bonuses_with_priors": [
            name for name in config.bonus_class_names() if bonuses.find(name).prior is not None
        ],
        "has_shaped_reward": isinstance(game, MultiAgentGame) and game.has_shaped_reward,
    }


def _recipe_values(config: Config, recipe_name: str) -> dict[str, str]:
    """Return the values that a run of this task would have if it only named the recipe.

    There are none if the algorithm refuses that recipe.
    """
    task_settings = {
        (section, key): setting
        for (section, key), setting in layers.from_config(config).items()
        if not _is_chosen_by_recipe(section, key)
    }
    task_settings["train", "recipe"] = layers.Setting(recipe_name, layers.STORED)
    try:
        unchanged = resolve_with_defaults(task_settings)
    except InputError:
        return {}
    return {
        f"{section}.{key}": ini.format_value(setting.value)
        for (section, key), setting in layers.from_config(unchanged).items()
        if _is_chosen_by_recipe(section, key)
    }


def _is_chosen_by_recipe(section: str, key: str) -> bool:
    if section == "env":  # Its other keys define the task.
        return key == "num_envs"
    if section == "train":
        return key not in _IDENTIFYING_KEYS
    return section not in ("eval", "log")


def _differ_in_section(first: dict[str, str], second: dict[str, str], section: str) -> bool:
    return any(first[name] != second.get(name) for name in first if name.startswith(f"{section}."))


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
