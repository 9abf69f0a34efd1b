"""Samplers that can draw on the device."""

import functools
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class DeviceSampler(ABC):
    """The base class of samplers whose draw is a function of the row and its number of earlier
    draws. So it gives the same levels for a list of rows as for a mask over all rows.

    Its tensors are only ever changed in place, since a CUDA graph may be reading them.
    """

    @functools.cached_property
    def _drawn(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros((), dtype=torch.int64, device="cpu")

    @abstractmethod
    def ids_below(self, rows: int) -> int:
        """Return one more than the highest id that it can give in a batch of `rows`."""

    @abstractmethod
    def _levels(self, rows: Tensor, turns: Tensor) -> Tensor:
        """Return the level that each row gets after `turns` earlier draws."""

    def sample(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._drawn.device)
        ids = self._levels(rows, self._drawn + torch.arange(len(rows), device=rows.device))
        self._drawn += len(rows)
        return ids

    def sample_where(self, flags: Tensor) -> Tensor:
        """Return an id for every row. Only rows whose flag `[N]` is set count as having drawn."""
        earlier = flags.cumsum(0) - flags.long()
        ids = self._levels(torch.arange(len(flags), device=flags.device), self._drawn + earlier)
        self._drawn += flags.sum()
        return ids

    def move_to(self, device: torch.device) -> None:
        for name, value in ({"_drawn": self._drawn} | vars(self)).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(device))
