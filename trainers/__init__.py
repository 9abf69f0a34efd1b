"""Trainers for torchgrid's games: PPO and evolution strategies. Each loads at its first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgrid.trainers.networks.network import Network
    from torchgrid.trainers.run.policy import load_policy
    from torchgrid.trainers.run.training import train

_HOMES = {"Network": "networks.network", "load_policy": "run.policy", "train": "run.training"}

__all__ = ["Network", "load_policy", "train"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
