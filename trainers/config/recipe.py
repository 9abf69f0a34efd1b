"""The recipes: the default settings that PPO and PQN use for a task. `[train] recipe` names one.

- `tuned` depends on the task's family, such as MiniGrid or GridWorlds, and uses prior knowledge of
  it. It is never tuned for a single task.
- `general` depends only on the form of the observation, such as integer codes or pixels.
- `plain` is textbook PPO, and the same for every task.

PQN is Q-learning without a replay buffer. docs/training.md explains the values, and
docs/baselines.md compares what they learn.

Except in `plain`, the learning rate falls to 0 over one *annealing cycle*. It then restarts, and
each cycle is twice as long as the last. `parts_of(game)` has the objects that define a game's
observations (`vision`) and the goals that it tells the agent (`missions`).
"""

import math
from typing import Any

from torchgrid.errors import InputError
from torchgrid.game import Game, MultiAgentGame
from torchgrid.game.overrides import parts_of
from torchgrid.games import registry
from torchgrid.trainers.config import algorithms, layers
from torchgrid.trainers.config.level_choice import default_split
from torchgrid.trainers.config.multi_agent_recipe import (
    multi_agent_ppo_defaults,
    multi_agent_recipe,
    multi_agent_run_length,
)
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.migrations.config import format_rules
from torchgrid.trainers.networks.encoders import MAX_MLP_CELLS
from torchgrid.trainers.ppo_settings import PpoSettings

# A key with no section is in the algorithm's own section, such as `[ppo]`.
_FOR_EVERY_TASK = {
    "train.recurrent": True,
    "train.grounding": True,  # The mission conditions how the view is read.
    "epochs": 1,
    "anneal_steps": 500_000,  # the length of the first annealing cycle
    "gamma": 0.98,
    "scale_rewards": True,
    "explore": ("first_visit",),  # a bonus for each observation that is new in its episode
    "replay_temperature": 1.0,  # It matters only if Prioritized Level Replay is switched on.
}
_PPO_FOR_EVERY_TASK = {"entropy": 0.0, "barrier": 0.04, "learning_rate": 4e-3}
_GENERAL_PPO_ON_CODES = {"optimizer": "muon", "barrier": 0.02, "gae_lambda": 0.9}

# The numbers are the defaults of rl-starter-files, a widely used PPO for MiniGrid, and were not
# tuned here. Keys that `Settings` switches off anyway are listed for the reader.
_PLAIN = {
    "train.recurrent": False,
    "train.grounding": False,
    "epochs": 4,
    "learning_rate": 1e-3,
    "anneal": False,
    "gamma": 0.99,
    "scale_rewards": False,
    "explore": (),
    "shaped_weight": 0.0,
}
_PLAIN_PPO = {"gae_lambda": 0.95, "clip": 0.2, "entropy": 0.01, "barrier": 0.0}

# Each `total_steps` is a whole number of annealing cycles: 0.5 M + 1 M + 2 M + ... steps.
# A run stops early at the success rate `stop_at`, but not before `min_steps`.
_UNTIL_SOLVED_LENGTH = {
    "train.total_steps": 31_500_000,
    "train.stop_at": 0.98,
    "train.min_steps": 500_000,
}
_FULL_BOARD_LENGTH = {
    "train.total_steps": 7_500_000,
    "train.stop_at": 0.98,
    "train.min_steps": 1_500_000,
}
_OTHER_LENGTH = {"train.total_steps": 3_500_000}
_FOUR_ANNEALING_CYCLES = 7_500_000


def resolve_with_defaults(user_settings: layers.Layer) -> Config:
    """Make a config from the user's settings, with the algorithm's defaults for the other keys.

    A `Layer` is a dict of unvalidated settings by (section, key).
    """
    config = layers.resolve(user_settings)
    algorithm = algorithms.find(config.train.algo)
    _require_recipe_applies(config)
    defaults = default_split(config)
    for key, value in algorithm.defaults(config).items():
        name = key if "." in key else f"{config.train.algo}.{key}"
        defaults[name] = value
    source = f"{algorithm.__name__}.defaults"
    default_layer = layers.read_flags(defaults, source)

    # How the first layer is initialised depends on the network that the other settings describe.
    config = layers.resolve(default_layer | user_settings)
    initialisation = layers.read_flags(_initialisation_defaults(config), source)
    return layers.resolve(initialisation | default_layer | user_settings)


def recipe(config: Config) -> dict[str, Any]:
    """Return the defaults that PPO and PQN share: the network, the bonuses and the run's length.

    Args:
        config: The user's settings, as `Algorithm.defaults` gets them. The algorithm's settings
            must be a subclass of `RolloutSettings`.

    Returns:
        Values by key, which `Algorithm.defaults` can return or add to.
    """
    game = registry.first_game(config.env.id)
    if config.train.recipe == "plain":
        return _run_length(game, config) | _PLAIN
    if isinstance(game, MultiAgentGame):
        return multi_agent_recipe(game, config.train.recipe)

    settings: dict[str, Any] = dict(_FOR_EVERY_TASK)
    if config.train.recipe == "tuned":
        settings |= _with_priors(game, config)
    elif _observes_view_of_codes(game, config):
        settings["explore"] = ("first_visit", "new_events", "irreversible")
    # A recurrent network needs at least one environment's whole sequence in each minibatch.
    minibatches = config.algorithm.model_dump().get("minibatches", 1)
    if config.env.num_envs < minibatches:
        settings["train.recurrent"] = False
    return _run_length(game, config) | settings


def ppo_defaults(config: Config) -> dict[str, Any]:
    """Return all of PPO's defaults: those of `recipe`, and its own."""
    if not format_rules(config.train.format).uses_recipe:
        return {}  # A config file that is older than the recipe keeps its meaning.
    if config.train.recipe == "plain":
        return recipe(config) | _PLAIN_PPO
    game = registry.first_game(config.env.id)
    if isinstance(game, MultiAgentGame):
        return recipe(config) | multi_agent_ppo_defaults(game, config.train.recipe)
    settings = recipe(config) | _PPO_FOR_EVERY_TASK | late_training_defaults(config)
    if config.train.recipe == "general" and _observes_view_of_codes(game, config):
        settings |= _GENERAL_PPO_ON_CODES
    return settings


def _require_recipe_applies(config: Config) -> None:
    """Refuse a recipe that the config's format or algorithm would not follow."""
    name = config.train.recipe
    if name != "tuned" and not format_rules(config.train.format).uses_recipe:
        raise InputError(f"recipe = {name} needs a later [train] format: leave `format` out")
    if name == "plain" and not isinstance(config.algorithm, PpoSettings):
        raise InputError(
            f"recipe = plain is textbook PPO, and [train] algo is {config.train.algo}: use "
            "recipe = general"
        )


def _initialisation_defaults(config: Config) -> dict[str, Any]:
    """Return whether the first layer favours MiniGrid's objects, or symbols that are rare."""
    train = config.train
    if not format_rules(train.format).uses_recipe:
        return {}
    has_mlp_on_codes = _has_mlp_on_codes(config)
    if train.recipe == "tuned":
        return {"train.object_prior": train.recurrent and has_mlp_on_codes}
    return {
        "train.object_prior": False,
        "train.emphasise_rare": train.recipe == "general" and bool(has_mlp_on_codes),
    }


def _has_mlp_on_codes(config: Config) -> bool | None:
    """Return whether the built-in network's first layer is an mlp on cells that hold codes.

    The result is None if that depends on the size of the levels, which are not loaded yet.
    """
    game = registry.first_game(config.env.id)
    if isinstance(game, MultiAgentGame) or not _observes_codes(game, config):
        return False
    if config.train.encoder != "auto":
        return config.train.encoder == "mlp"
    size = config.env.view_size
    if size is None or _view_of(game, config) == "full":
        return None
    num_cells = size**2 if isinstance(size, int) else math.prod(size)
    return num_cells <= MAX_MLP_CELLS


def _with_priors(game: Game, config: Config) -> dict[str, Any]:
    """Return the settings of `tuned` that rest on knowledge of the game's family."""
    if _observes_minigrid_cells(game, config):
        return {"explore": ("first_visit", "new_objects")}  # also a bonus for new object types
    if _observes_full_board(game, config):
        return {"train.encoder": "centred"}  # It crops the board around the agent.
    return {}


def late_training_defaults(config: Config) -> dict[str, Any]:
    """Return what PPO changes on a MiniGrid task that four annealing cycles have not solved.

    If the agent's goal is a sentence, the bonuses are lowered: they pay for moving every
    object, and so hide which object the sentence means. Otherwise the bonuses must stay, since
    they lead the agent through a maze of doors, and the discount factor is raised instead.

    The changes begin at `late_steps`. `late_share` is a factor on the bonuses and the learning
    rate, and `late_gamma` is the higher discount factor.
    """
    game = registry.first_game(config.env.id)
    if not game.trains_until_solved:  # Tasks with one sparse reward, as in MiniGrid, set this.
        return {}
    if parts_of(game).missions.mission_vocabulary:
        return {"late_steps": _FOUR_ANNEALING_CYCLES, "late_share": 0.25}
    return {"late_steps": _FOUR_ANNEALING_CYCLES, "late_gamma": 0.995}


def _run_length(game: Game, config: Config) -> dict[str, Any]:
    """Return the defaults that decide when the run ends, unless the user has set its length."""
    user_keys = config.train.model_fields_set
    if "total_steps" in user_keys:
        return {}
    length: dict[str, Any]
    if isinstance(game, MultiAgentGame):
        length = {"train.total_steps": multi_agent_run_length(game)}
    elif game.trains_until_solved:
        length = dict(_UNTIL_SOLVED_LENGTH)
    elif _observes_full_board(game, config):
        length = dict(_FULL_BOARD_LENGTH)
    else:
        length = dict(_OTHER_LENGTH)
    if "stop_at" in user_keys:  # The user's own threshold applies from the first step.
        length["train.min_steps"] = 0
    return length


def _observes_minigrid_cells(game: Game, config: Config) -> bool:
    """Return whether the observation is MiniGrid's usual one: cell codes in the agent's view."""
    if parts_of(game).vision.symbolic_layout != "objects":
        return False
    return config.env.encoding == "symbolic" and config.env.view != "full"


def _observes_codes(game: Game, config: Config) -> bool:
    """Return whether the observation's cells hold integer codes, and not planes or pixels."""
    return bool(parts_of(game).vision.cell_classes) and config.env.encoding == "symbolic"


def _observes_view_of_codes(game: Game, config: Config) -> bool:
    """Return whether the cells hold integer codes, and show only a part of the level."""
    return _observes_codes(game, config) and _view_of(game, config) != "full"


def _view_of(game: Game, config: Config) -> str:
    return config.env.view or parts_of(game).vision.default_view


def _observes_full_board(game: Game, config: Config) -> bool:
    """Return whether the observation is the whole board, with one plane for each type of object."""
    if parts_of(game).vision.symbolic_layout != "layers":
        return False
    return config.env.encoding != "rgb" and _view_of(game, config) == "full"
