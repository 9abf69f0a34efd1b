"""Trainers for torchgrid's games, and tools for experiments. Each loads at its first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgrid.trainers.acting.bonuses import FirstVisit, NewObjects, RareVisit
    from torchgrid.trainers.acting.choice import Choice, EpsilonGreedy
    from torchgrid.trainers.acting.collector import Collector
    from torchgrid.trainers.acting.curriculum import Curriculum
    from torchgrid.trainers.acting.rollout import Rollout, advantages
    from torchgrid.trainers.algorithms.base import Algorithm
    from torchgrid.trainers.config.recipe import recipe
    from torchgrid.trainers.config.settings import RolloutSettings, Settings
    from torchgrid.trainers.experiments.reporting import report
    from torchgrid.trainers.experiments.seeds import train_seeds
    from torchgrid.trainers.experiments.sweeping import sweep
    from torchgrid.trainers.learning.minibatch import Minibatch
    from torchgrid.trainers.learning.updater import Updater
    from torchgrid.trainers.networks.grounding import Grounding
    from torchgrid.trainers.networks.maze.network import MazeNetwork
    from torchgrid.trainers.networks.memory import GRU, LSTM, Memory, MinGRU
    from torchgrid.trainers.networks.network import Network
    from torchgrid.trainers.networks.observation import ObservationEncoder
    from torchgrid.trainers.run.evaluating import evaluate, film_runs
    from torchgrid.trainers.run.policy import load_policy
    from torchgrid.trainers.run.training import train

_HOMES = {
    "Algorithm": "algorithms.base",
    "Choice": "acting.choice",
    "Collector": "acting.collector",
    "Curriculum": "acting.curriculum",
    "EpsilonGreedy": "acting.choice",
    "FirstVisit": "acting.bonuses",
    "Minibatch": "learning.minibatch",
    "NewObjects": "acting.bonuses",
    "RareVisit": "acting.bonuses",
    "Rollout": "acting.rollout",
    "RolloutSettings": "config.settings",
    "Settings": "config.settings",
    "Updater": "learning.updater",
    "advantages": "acting.rollout",
    "recipe": "config.recipe",
    "Network": "networks.network",
    "MazeNetwork": "networks.maze.network",
    "GRU": "networks.memory",
    "LSTM": "networks.memory",
    "Memory": "networks.memory",
    "MinGRU": "networks.memory",
    "Grounding": "networks.grounding",
    "ObservationEncoder": "networks.observation",
    "evaluate": "run.evaluating",
    "film_runs": "run.evaluating",
    "load_policy": "run.policy",
    "report": "experiments.reporting",
    "sweep": "experiments.sweeping",
    "train": "run.training",
    "train_seeds": "experiments.seeds",
}

__all__ = [
    "GRU",
    "LSTM",
    "Algorithm",
    "Choice",
    "Collector",
    "Curriculum",
    "EpsilonGreedy",
    "FirstVisit",
    "Grounding",
    "MazeNetwork",
    "Memory",
    "MinGRU",
    "Minibatch",
    "Network",
    "NewObjects",
    "ObservationEncoder",
    "RareVisit",
    "Rollout",
    "RolloutSettings",
    "Settings",
    "Updater",
    "advantages",
    "evaluate",
    "film_runs",
    "load_policy",
    "recipe",
    "report",
    "sweep",
    "train",
    "train_seeds",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
