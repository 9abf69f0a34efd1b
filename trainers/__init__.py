"""Trainers for torchgrid's games: PPO and evolution strategies."""

from torchgrid.trainers.networks import Network
from torchgrid.trainers.policy import load_policy
from torchgrid.trainers.run import train

__all__ = ["Network", "load_policy", "train"]
