"""Samplers that can draw on the device."""

import functools
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class DeviceSampler(ABC):
    """Each level follows from its row and from how many were drawn before it. So the same levels
    can be drawn for a list of rows, or at a fixed shape for the rows that a mask names.

    Its tensors are only ever changed in place, since a CUDA graph may be reading them.
    """

    @functools.cached_property
    def _drawn(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros((), dtype=torch.int64, device="cpu")

    @abstractmethod
    def ids_below(self, rows: int) -> int:
        """One more than the highest id that it gives, in a batch of so many rows."""

    @abstractmethod
    def _levels(self, rows: Tensor, turns: Tensor) -> Tensor:
        """For each row, the level that it gets after `turns` earlier draws."""

    def sample(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._drawn.device)
        ids = self._levels(rows, self._drawn + torch.arange(len(rows), device=rows.device))
        self._drawn += len(rows)
        return ids

    def sample_where(self, flags: Tensor) -> Tensor:
        """An id for every row, of which only those with their flag `[N]` set count as drawn."""
        earlier = flags.cumsum(0) - flags.long()
        ids = self._levels(torch.arange(len(flags), device=flags.device), self._drawn + earlier)
        self._drawn += flags.sum()
        return ids

    def move_to(self, device: torch.device) -> None:
        for name, value in ({"_drawn": self._drawn} | vars(self)).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(device))
