"""The value of an episode's last observation where its time ran out, which a reset has replaced."""

import torch
from torch import Tensor

from torchgrid.engine.rows import true_rows
from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.trainers.acting.actors import Actor
from torchgrid.trainers.networks.fast.first_layers import rows_of


class AtLimit:
    """It keeps the few such observations of a rollout, and the network reads them at the end."""

    def __init__(self, sim: Sim, actor: Actor) -> None:
        self._sim, self._actor = sim, actor
        self._kept: list[Fields] = []

    def note(self, step: int, truncated: Tensor, memory: Tensor) -> None:
        """After each step in which a row restarted."""
        if len(cut := true_rows(truncated)):
            last = rows_of(self._sim.last_observation() | {"memory": memory}, cut)
            self._kept.append(last | {"place": cut + step * len(truncated)})

    def written_into(self, values: Tensor) -> Tensor:
        """`values` is `[T, N]`."""
        if self._kept:
            last = {name: torch.cat([each[name] for each in self._kept]) for name in self._kept[0]}
            places, memory = last.pop("place"), last.pop("memory")
            values.view(-1)[places] = self._value(last, memory)
        return values

    def _value(self, observed: Fields, memory: Tensor) -> Tensor:
        starts = memory.new_zeros(1, len(memory), dtype=torch.bool)
        return self._actor.values(observed, memory, starts)


class AtEveryStep(AtLimit):
    """For a GPU, which would have to wait to find those rows: the network reads all."""

    def note(self, step: int, truncated: Tensor, memory: Tensor) -> None:
        value = self._value(self._sim.last_observation(), memory)
        self._kept.append({"truncated": truncated, "value": value})

    def written_into(self, values: Tensor) -> Tensor:
        truncated, last = (torch.stack([each[k] for each in self._kept]) for k in self._kept[0])
        return torch.where(truncated, last, values)
