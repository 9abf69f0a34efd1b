"""What a run needs from an algorithm, and the two helpers that both algorithms use."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchgrid.errors import InputError
from torchgrid.game.rng import mix


class Optimizer(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Learner(Protocol):
    network: nn.Module
    optimizer: Optimizer

    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        """Learn a little, with `progress` of the run done. Returns the steps taken and metrics."""

    def own_state(self) -> dict[str, Any]:
        """What this rank needs to resume, besides the network and the optimiser."""

    def load_own_state(self, state: dict[str, Any]) -> None: ...


def called(maker: Callable[..., Any], sim: object) -> Any:
    """Call a user's class or function, with `sim` if it needs an argument."""
    parameters = inspect.signature(maker).parameters.values()
    needs = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    return maker(sim) if needs else maker()


def derived_seed(seed: int, *purposes: int) -> int:
    key = mix(torch.tensor(seed), 1)
    for purpose in purposes:
        key = mix(key, purpose + 1)
    return int(key) % 2**63


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise InputError(
            f"{what} became NaN or infinite, so the run stopped and keeps its last good "
            "checkpoint: lower the learning rate"
        )
