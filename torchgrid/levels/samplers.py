"""Ways to choose the level of each new episode, for the `sampler` option of `make`.

A sampler is any object with `sample(rows)`, which gives an int64 level id for each of `rows`.
`count` is the number of levels, as in `len(levels)`.
"""

from typing import Any

import torch
from torch import Tensor

from torchgrid.errors import InputError, check_int


class InOrder:
    """Hands out levels 0, 1, 2, ... to rows as they start, and then begins again.

    Args:
        count: The number of levels.
    """

    def __init__(self, count: int) -> None:
        self._count = check_int("count", count, 1, 2**62)
        self._next = 0

    def sample(self, rows: Tensor) -> Tensor:
        first, self._next = self._next, (self._next + len(rows)) % self._count
        return (first + torch.arange(len(rows))) % self._count

    def state_dict(self) -> dict[str, Any]:
        return {"next": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next = state["next"]


class OwnRow:
    """Row `i` always plays level `i`."""

    def sample(self, rows: Tensor) -> Tensor:
        return rows


class Uniform:
    """Draws levels with equal chances, or by weight.

    Args:
        count: The number of levels.
        weights: A number `[count]` for each, in proportion to its chance, or None.
        seed: Fixes the draws.

    Raises:
        InputError: A weight is negative or not finite, or all are 0.
    """

    def __init__(self, count: int, weights: Any = None, seed: int = 0) -> None:
        self._count = check_int("count", count, 1, 2**62)
        self._random = torch.Generator().manual_seed(check_int("seed", seed, 0, 2**63 - 1))
        self._cumulative: Tensor | None = None
        if weights is not None:
            self.set_weights(weights)

    def set_weights(self, weights: Any) -> None:
        weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        if weights.shape != (self._count,):
            raise InputError(f"weights must have shape [{self._count}], not {list(weights.shape)}")
        for level in (~weights.isfinite() | (weights < 0)).nonzero().view(-1)[:1].tolist():
            raise InputError(
                f"the weight of level {level} is {weights[level]}: it must be finite and at least 0"
            )
        if not weights.any():
            raise InputError("every weight is 0: give some level a chance")
        self._cumulative = (weights / weights.max()).cumsum(0)

    def sample(self, rows: Tensor) -> Tensor:
        if self._cumulative is None:
            return torch.randint(self._count, rows.shape, generator=self._random)
        uniform = torch.rand(rows.shape, generator=self._random, dtype=torch.float64)
        return torch.searchsorted(self._cumulative, (1 - uniform) * self._cumulative[-1])

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.get_state(), "cumulative": self._cumulative}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.set_state(state["random"])
        self._cumulative = state["cumulative"]


class LevelReplay(Uniform):
    """Prioritized Level Replay (Jiang, Grefenstette and Rocktäschel, 2021).

    A level not scored yet is drawn as often as such levels are common. Among the others, a level's
    chance mixes `1 / rank ** (1 / temperature)` of its latest score with the time since that score.

    Args:
        count: The number of levels.
        temperature: Lower draws the levels of highest score more often.
        staleness: The share of the chance that goes by the time since a level's score.
        seed: Fixes the draws.

    Raises:
        InputError: An argument is out of range.
    """

    def __init__(
        self, count: int, temperature: float = 0.3, staleness: float = 0.3, seed: int = 0
    ) -> None:
        super().__init__(check_int("count", count, 1, 2**26), seed=seed)
        if not temperature > 0 or not 0 <= staleness <= 1:
            raise InputError("temperature must be above 0, and staleness from 0 to 1")
        self._temperature, self._staleness = temperature, staleness
        self.scores = torch.zeros(count, dtype=torch.float64)
        self._age = torch.zeros(count, dtype=torch.int64)  # updates since the score, or 0 for none

    def update(self, level_ids: Tensor, scores: Tensor) -> None:
        """Score levels, which changes the chances.

        Args:
            level_ids: Int64 of any shape.
            scores: One for each id, such as absolute advantages. A level gets the mean of its own.

        Raises:
            InputError: An id is out of range, or a score is not finite.
        """
        ids, scores = level_ids.reshape(-1).cpu(), scores.reshape(-1).double().cpu()
        if ids.shape != scores.shape or not scores.isfinite().all():
            raise InputError("update needs one finite score for each level id, and no NaN")
        if not len(ids):
            return
        if ids.min() < 0 or ids.max() >= self._count:
            raise InputError(f"level ids must be from 0 to {self._count - 1}")
        self.scores.scatter_reduce_(0, ids, scores, "mean", include_self=False)
        self._age += self._age > 0
        self._age[ids] = 1

        seen = self._age > 0
        ranks = self.scores[seen].argsort(descending=True, stable=True).argsort() + 1
        by_score, by_age = ranks.double() ** (-1 / self._temperature), self._age[seen].double()
        replay = torch.lerp(by_score / by_score.sum(), by_age / by_age.sum(), self._staleness)
        weights = torch.ones_like(self.scores)
        weights[seen] = replay * len(replay)
        self.set_weights(weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scores": self.scores.clone(), "age": self._age.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.scores, self._age = state["scores"].clone(), state["age"].clone()
