"""Faster ways to compute `Network.encode` from the network's own weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.trainers.networks.encoders import FILTERS, CellLinear
from torchgrid.trainers.networks.fast.bags import Bags, LookUp, bag
from torchgrid.trainers.networks.fast.codes import Codes, cell_values, one_hot_cells
from torchgrid.trainers.networks.fast.repeats import Keys, distinct, first_alike
from torchgrid.trainers.networks.network import Network

_MAX_WEIGHTS = 2**19  # their table is up to 32 times as large
_WORTH_A_SEARCH = 32  # rows


class FirstLayer:
    """Calls `Network.encode`. That is costly, so even acting skips repeated observations."""

    def __init__(self, sim: Sim, network: Network) -> None:
        self._sim, self._network, self.keys = sim, network, Keys(sim)

    def frozen(self) -> Callable[[Fields], Tensor]:
        """Return an encoder without gradients, which is valid until the weights next change."""
        return functools.partial(self._once_each, self._network.encode)

    def over(self, observed: Fields) -> Callable[[Tensor], Tensor]:
        """Return a function from indices into these observations to features with gradients."""
        return lambda rows: self._network.encode(rows_of(observed, rows))

    def compile(self, gradients: bool) -> None:
        """Compile the programs of `frozen`, and with `gradients` those of `over` too."""

    def _once_each(self, encode: Callable[[Fields], Tensor], observed: Fields) -> Tensor:
        if self._sim.setup.queued or len(observed["observation"]) < _WORTH_A_SEARCH:
            return encode(observed)
        firsts, group = first_alike(self.keys(observed))
        return encode(rows_of(observed, _rounded_up(firsts))).index_select(0, group)


class Lookups(FirstLayer):
    """A linear layer over zeros and ones. A table has the sum of each code's weights, and an
    observation is the sum of its codes' rows.
    """

    def __init__(self, sim: Sim, network: Network) -> None:
        super().__init__(sim, network)
        self.codes = Codes(sim, network.read_inputs, network.facts, network.read)
        self._bags: list[Bags] = []

    def frozen(self) -> Callable[[Fields], Tensor]:
        return functools.partial(self.look_up, self.table())

    def over(self, observed: Fields) -> Callable[[Tensor], Tensor]:
        members, codes = self.in_use(observed)
        of_members, of_codes = self._bags

        def encode(rows: Tensor) -> Tensor:
            features = of_codes(codes.index_select(0, rows), of_members(members, self.weights()))
            return self.grounded(features, [x.index_select(0, rows) for x in self.read(observed)])

        return encode

    def compile(self, gradients: bool) -> None:
        self.codes.program  # noqa: B018 - reading it compiles it
        sizes = (self.codes.members.shape[1], self.codes.groups) if gradients else ()
        self._bags = [Bags(self._sim, size, self._network.width) for size in sizes]

    def table(self) -> Tensor:
        """Return the summed weights `[codes, width]` of each code, without gradients."""
        return bag(self.codes.members, self.weights().detach())

    def look_up(self, table: Tensor, observed: Fields) -> Tensor:
        return self.grounded(bag(self.codes(observed), table), self.read(observed))

    def read(self, observed: Fields) -> list[Tensor]:
        """The fields that `grounded` needs."""
        return [observed["observation"], observed["mission"]] if self._network.grounding else []

    def grounded(self, features: Tensor, read: Sequence[Tensor], traced: bool = False) -> Tensor:
        if (grounding := self._network.grounding) is None:
            return features
        return features + (grounding.traced if traced else grounding)(*read)

    def in_use(self, observed: Fields) -> tuple[Tensor, Tensor]:
        """Return the members of the codes that occur, and the observations' codes renumbered as
        indices into that shorter list.
        """
        used, codes = distinct(self.codes(observed), len(self.codes.members))
        return self.codes.members.index_select(0, used), codes

    def weights(self) -> Tensor:
        """Return the weights with a row for each input, in the order that `Codes` uses."""
        encoder, context = self._network.encoder, self._network.context
        dense: list[Any] = [] if context is None else [context]
        if isinstance(encoder, nn.Sequential):
            dense.insert(0, encoder[-1])
        rows: list[Tensor] = [encoder.weight] if isinstance(encoder, CellLinear) else []
        rows += [layer.weight.T for layer in dense]
        zero = rows[0].new_zeros(1, rows[0].shape[1])
        return torch.cat([*rows, sum((layer.bias for layer in dense), zero), zero])


class CellConvolutions(FirstLayer):
    """The first convolution reads one cell at a time, so over MiniGrid's cells it is a look-up.
    The planes then stay with their channels last, which convolutions are faster on.
    """

    def __init__(self, sim: Sim, network: Network) -> None:
        super().__init__(sim, network)
        encoder: list[Any] = [*network.encoder.children()]
        _, self._first, _, *layers, _, self._dense = encoder
        self._convolutions = layers[::2]
        self._one_hot = one_hot_cells(sim.device, self._first.weight.dtype)

    def frozen(self) -> Callable[[Fields], Tensor]:
        return functools.partial(self._once_each, self._encoder(bag))

    def over(self, observed: Fields) -> Callable[[Tensor], Tensor]:
        return lambda rows: self._encoder(self._bags)(rows_of(observed, _rounded_up(rows)))[
            : len(rows)
        ]

    def compile(self, gradients: bool) -> None:
        if gradients:
            self._bags = Bags(self._sim, 1, FILTERS)

    def _encoder(self, look_up: LookUp) -> Callable[[Fields], Tensor]:
        first, dense, linear = self._first, self._dense, nn.functional.linear
        table = linear(self._one_hot, first.weight.flatten(1), first.bias).relu()
        weight = dense.weight.unflatten(1, (FILTERS, -1)).mT.flatten(1)

        def encode(observed: Fields) -> Tensor:
            observation = observed["observation"]
            cells = look_up(cell_values(observation).view(-1, 1), table)
            planes = cells.view(*observation.shape[:3], FILTERS).permute(0, 3, 1, 2)
            for convolution in self._convolutions:
                planes = convolution(planes).relu_()
            features = linear(planes.permute(0, 2, 3, 1).flatten(1), weight, dense.bias)
            return self._network.with_context(features, observed)

        return encode


def first_layer(sim: Sim, network: Network) -> FirstLayer:
    kind = network.inputs.kind
    if any(isinstance(layer, nn.Conv2d) for layer in network.encoder.modules()):
        return (CellConvolutions if kind == "cells" else FirstLayer)(sim, network)
    small = sum(weight.numel() for weight in network.encoder.parameters()) <= _MAX_WEIGHTS
    linear = kind == "cells" or (kind == "bits" and network.grounding is None)
    return (Lookups if small and linear else FirstLayer)(sim, network)


def rows_of(fields: Fields, rows: Tensor) -> Fields:
    return {name: value.index_select(0, rows) for name, value in fields.items()}


def _rounded_up(rows: Tensor) -> Tensor:
    """Pad the indices to one of a few lengths, since each new batch size slows a convolution."""
    step = 1 << max(0, len(rows).bit_length() - 5)
    return nn.functional.pad(rows, (0, -len(rows) % step))
