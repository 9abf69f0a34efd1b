"""The settings that a run starts from. They follow from the kind of observation, never the id."""

from typing import Any

from torchgrid.game.overrides import parts_of
from torchgrid.games import registry
from torchgrid.games.gridworlds.parts import LayerVision
from torchgrid.games.minigrid.task import MiniGridTask
from torchgrid.trainers.config import algorithms, ini
from torchgrid.trainers.config.level_choice import default_split
from torchgrid.trainers.config.schema import Config

_EVERYWHERE = {
    "train.recurrent": True,
    "train.grounding": True,
    "epochs": 1,
    "anneal_steps": 500_000,
    "gamma": 0.98,
    "scale_rewards": True,
    "explore": ("first_visit",),
    "replay_temperature": 1.0,
}
_ON_CELLS = {"explore": ("first_visit", "new_objects")}
_UNTIL_LEARNT = {
    "train.total_steps": 31_500_000,
    "train.stop_at": 0.98,
    "train.min_steps": 500_000,
}
_ON_A_BOARD = _UNTIL_LEARNT | {"train.total_steps": 7_500_000, "train.min_steps": 1_500_000}
_WITH_NO_GOAL = {"train.total_steps": 3_500_000}


def planned(given: ini.Layer) -> Config:
    """Return what was given, over the defaults that its algorithm has for the task."""
    config = ini.resolve(given)
    name = config.train.algo
    algorithm = algorithms.find(name)
    defaults = {k if "." in k else f"{name}.{k}": v for k, v in algorithm.defaults(config).items()}
    defaults = default_split(config) | defaults
    return ini.resolve(ini.read_flags(defaults, f"{algorithm.__name__}.defaults") | given)


def recipe(config: Config) -> dict[str, Any]:
    """Give the defaults that PPO and PQN share: the network, the bonuses and the run's length.

    Args:
        config: What `Algorithm.defaults` is given. The algorithm has `RolloutSettings`.

    Returns:
        Values by key, for `defaults` to return or add to.
    """
    game, env = registry.first_game(config.env.id), config.env
    minigrid = isinstance(game, MiniGridTask)
    vision = parts_of(game).vision
    own_vision = "observe" in vars(vision)
    usual_view = env.encoding == "symbolic" and env.view != "full" and not own_vision
    settings = _EVERYWHERE | (_ON_CELLS if minigrid and usual_view else {})
    layers = type(vision) is LayerVision and env.encoding != "rgb" and not own_vision
    board = layers and (env.view or vision.default_view) == "full"
    if board:
        settings["train.encoder"] = "centred"
    if env.num_envs < getattr(config.algorithm, "minibatches", 1):  # each needs a whole sequence
        settings["train.recurrent"] = False
    given = config.train.model_fields_set
    if "total_steps" in given:
        return settings
    length = _UNTIL_LEARNT if minigrid else _ON_A_BOARD if board else _WITH_NO_GOAL
    return length | settings | ({"train.min_steps": 0} if "stop_at" in given else {})


def when_late(config: Config) -> dict[str, Any]:
    """What PPO tries on a MiniGrid task that four rounds of annealing have not solved.

    With a sentence to follow, the bonuses pay for moving every object, and so hide which one is
    meant. Without one they are what leads through a maze of doors, and must stay.
    """
    game = registry.first_game(config.env.id)
    if not isinstance(game, MiniGridTask):
        return {}
    sentence = parts_of(game).missions.mission_vocabulary
    return {"late_steps": 7_500_000} | ({"late_share": 0.25} if sentence else {"late_gamma": 0.995})
