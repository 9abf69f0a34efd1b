"""The few lines that a run prints as it starts: all that a paper would have to say about it.

A *recipe* is a named set of default settings. A *bonus* is a reward that is added in training only,
such as one for exploring. A *prior* is knowledge of the task that the network starts with.
"""

import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config import ini, layers
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.agent_network import SeparateNetworks
from torchgrid.trainers.run.recipe_record import describe_recipe
from torchgrid.trainers.run.user_code import UserCode
from torchgrid.trainers.run_files import CONFIG_FILE

_LINE_WIDTH = 79
# The other lines state these keys, or they are no choice of the user's.
_UNLISTED_KEYS = (
    "env.id",
    "train.algo",
    "train.recipe",
    "train.seed",
    "train.threads",
    "train.own_network",
    "log.progress",
)


def announce_run(config: Config, algorithm: Algorithm, user_code: UserCode, folder: Path) -> None:
    """Print a run's task, algorithm, recipe, bonuses and priors, and what the user has changed."""
    recipe = describe_recipe(config, algorithm.network)
    train = config.train
    method = train.algo.upper()
    if recipe["name"] is not None:  # Some algorithms, such as evolution strategies, have none.
        method += f" with the {recipe['name']} recipe"
    threads = "1 thread" if train.threads == 1 else f"{train.threads} threads"

    bonuses = list(algorithm.describe_bonuses(config))
    if "reward" in user_code.components:
        bonuses.append("your own reward=")
    no_priors = "none" if user_code.network is None else "none that it declares"
    details = [
        f"{method}, seed {train.seed}, {threads}",
        f"bonuses: {', '.join(bonuses) or 'none'}",
        f"priors in the network: {', '.join(recipe['priors']) or no_priors}",
    ]
    user_roles = list(user_code.by_role())
    if user_code.network is not None:
        user_roles.insert(0, "network")
    if user_roles:
        details.append(f"your own code: {', '.join(user_roles)}")
    changes = _list_changes(config, recipe["values"])
    if changes:
        # With no recipe, some of these may be the algorithm's own defaults for the task.
        label = "settings" if recipe["name"] is None else "changed"
        details.append(f"{label}: {'; '.join(changes)}")
    if isinstance(algorithm.network, SeparateNetworks):
        count = len(algorithm.network.networks)
        details.append(
            f"with separate weights, the networks cost {count} times as much as with one"
        )
    if "transform" in user_code.components:
        details.append("with a transform, each step takes TorchRL's slower path")

    lines = [
        wrap(f"torchgrid: training on {config.env.id.replace(',', ', ')}"),
        *(wrap(detail, indent="  ") for detail in details),
        f"  all settings: {folder / CONFIG_FILE}",  # A path is not wrapped, so it can be copied.
    ]
    sys.stderr.write("\n".join(lines) + "\n")


def _list_changes(config: Config, recipe_values: Mapping[str, str]) -> list[str]:
    """Return a text such as `ppo.gamma=0.9` for each setting that is not at its default.

    Args:
        config: The run's settings.
        recipe_values: The defaults that the run's recipe sets, as text, by name.
    """
    # The defaults of a few keys, such as `view_size`, depend on the game.
    only_game = layers.resolve(layers.read_flags({"env.id": config.env.id}))
    default_layer = layers.default_layer(config) | layers.from_config(only_game)
    defaults = {
        f"{section}.{key}": ini.format_value(setting.value)
        for (section, key), setting in default_layer.items()
    }
    defaults |= recipe_values
    changes = []
    for (section, key), setting in layers.from_config(config).items():
        name = f"{section}.{key}"
        text = ini.format_value(setting.value)
        if name not in _UNLISTED_KEYS and text != defaults.get(name):
            changes.append(f"{name}={text}")
    return changes


def wrap(text: str, indent: str = "") -> str:
    """Break a text between its words into lines that fit a terminal of 80 columns."""
    return textwrap.fill(
        text,
        _LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
