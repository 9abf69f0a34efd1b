"""`CompiledForward`, a network's forward pass without gradients as one compiled function.

It is for the CPU. The first layer of each `ObservationEncoder` becomes a *lookup*: a sum of a few
rows of an embedding table, which is computed once for each call. `Fields` is a dict of tensors by
name. A *dry run* is one uncompiled call, which checks that the code is safe to trace and finds the
tensors that it uses, such as the weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchgrid.compiler.modules import compile_with_modules
from torchgrid.compiler.safety.guard import DryRunner
from torchgrid.compiler.safety.user_code import Untraceable
from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.trainers.fast.deduplication import select_samples
from torchgrid.trainers.fast.tracing import NetworkTrace
from torchgrid.trainers.networks.interface import example_observations
from torchgrid.trainers.networks.observation import find_lookups

# A user's code is compiled for one batch size, so a batch is divided into chunks of this size.
_CHUNK_SIZE = 256


class _ForwardInputs(NamedTuple):
    observed: Fields
    embedding_tables: list[Tensor]  # One for each encoder that became a lookup.


class CompiledForward:
    """Runs a network that maps each observation to one row of a tensor.

    Args:
        sim: The environments, for example observations.
        network: It takes an observation's fields `[B, ...]`, and returns a tensor `[B, ...]`.
        make_dry_run: Runs the plain code once, to check that it is safe to trace.

    Raises:
        Untraceable: The network can't be compiled.
    """

    def __init__(self, sim: Simulator, network: nn.Module, make_dry_run: DryRunner) -> None:
        self._sim = sim
        self._network = network
        self._lookups = find_lookups(network)
        observed = example_observations(sim, network, _CHUNK_SIZE)
        dry_run = make_dry_run(lambda: network(dict(observed)), returns_loss=False)
        if dry_run.changed:
            raise Untraceable(f"it changes {dry_run.name_of(dry_run.changed[0])} as it runs")
        self._network_tensors = dry_run.tensors
        self._function = compile_with_modules(
            "a bonus's network",
            self._forward,
            self._example_inputs,
            dry_run,
            _CHUNK_SIZE,
            fixed_shape=["embedding_tables"],
            reference=self._reference_forward,
        )

    def __call__(self, observed: Fields, indices: Tensor) -> Tensor:
        """Return the outputs `[B, ...]` for the observations that `indices` `[B]` selects."""
        tables = [lookup.table() for lookup in self._lookups]
        weights = [tensor.detach() for tensor in self._network_tensors]
        padded_indices = functional.pad(indices, (0, -len(indices) % _CHUNK_SIZE))
        outputs: list[Tensor] = []
        for chunk in padded_indices.split(_CHUNK_SIZE):
            fields = select_samples(observed, chunk).values()
            outputs += self._function.run(*fields, *tables, *weights)
        return torch.cat(outputs)[: len(indices)]

    def _forward(self, inputs: _ForwardInputs, weights: Sequence[Tensor]) -> list[Tensor]:
        """Run the network with its lookups. This is the function that is compiled.

        `compile_with_modules` has put `weights` in the network, so they are not read here.
        """
        tables = zip(self._lookups, inputs.embedding_tables, strict=True)
        prepared = {lookup: [table] for lookup, table in tables}
        with torch.no_grad(), NetworkTrace(prepared=prepared) as trace:
            outputs = self._network(dict(trace.expand_observations(inputs.observed)))
        return [outputs.clone(memory_format=torch.contiguous_format)]

    def _reference_forward(self, inputs: _ForwardInputs, weights: Sequence[Tensor]) -> list[Tensor]:
        """Run the network with no optimisation, to check `_forward` against."""
        with torch.no_grad():
            return [self._network(dict(inputs.observed))]

    def _example_inputs(self, batch_size: int) -> _ForwardInputs:
        observed = example_observations(self._sim, self._network, batch_size)
        return _ForwardInputs(observed, [lookup.table() for lookup in self._lookups])
