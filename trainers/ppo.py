"""Proximal policy optimisation, in parts that can be used alone or replaced."""

from torchgrid.trainers.acting.collector import Collector
from torchgrid.trainers.acting.rollout import Rollout, advantages
from torchgrid.trainers.algorithms.ppo.algorithm import PPO, Parts
from torchgrid.trainers.algorithms.ppo.loss import Updater, ppo_loss
from torchgrid.trainers.algorithms.ppo.settings import PpoSettings as Settings
from torchgrid.trainers.learning.minibatch import Minibatch, Weights
from torchgrid.trainers.learning.objective import Samples

__all__ = [
    "PPO",
    "Collector",
    "Minibatch",
    "Parts",
    "Rollout",
    "Samples",
    "Settings",
    "Updater",
    "Weights",
    "advantages",
    "ppo_loss",
]
