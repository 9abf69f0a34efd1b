"""How a collector runs its network. Outputs are the logits and then the value, `[actions + 1, B]`:
with the batch last, each op runs along whole vectors instead of rows of a few actions.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.compiler.job import Job
from torchgrid.compiler.program import Filler
from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.trainers.acting.choice import Choice, choose
from torchgrid.trainers.networks.fast import tracing
from torchgrid.trainers.networks.fast.bags import bag
from torchgrid.trainers.networks.fast.first_layers import FirstLayer, Lookups, first_layer
from torchgrid.trainers.networks.network import Network, is_built_in, outputs_of


class Actor:
    """Runs any network eager, and chooses its actions.

    Attributes:
        exploration: One number for the `choice`. Change it in place, since a graph may read it.
    """

    def __init__(self, sim: Sim, network: nn.Module, choice: type[Choice]) -> None:
        self._sim, self._network, self._choice = sim, network, choice
        self.exploration = torch.zeros((), device=sim.device)

    def freeze(self) -> None:
        """Take the weights as they are now. They must not change until the next call."""

    def outputs(self, observed: Fields, memory: Tensor, starts: Tensor) -> tuple[Tensor, Any]:
        """Return the logits and the value `[actions + 1, B]`, and the next hidden state.

        `starts` `[1, B]` marks the rows whose episode begins here.
        """
        return outputs_of(self._network, observed, memory, starts)

    def values(self, observed: Fields, memory: Tensor, starts: Tensor) -> Tensor:
        """Return what the `choice` takes each observation to be worth, `[B]`."""
        outputs = self.outputs(observed, memory, starts)[0]
        return self._choice.values(outputs[:-1], outputs[-1])

    def act(
        self,
        observed: Fields,
        memory: Tensor,
        starts: Tensor,
        uniform: Tensor,
        chosen: Sequence[Tensor],
    ) -> Tensor:
        """Fill `chosen` with actions, log-probabilities and values. Returns the new memory."""
        outputs, memory = self.outputs(observed, memory, starts)
        if outputs.shape == (len(self._sim.game.actions) + 1, len(uniform)):
            self._choose(chosen, [outputs.view(-1), uniform, self.exploration])
        else:  # a network may offer only the first few actions
            self._store(chosen, outputs, uniform, self.exploration)
        return memory

    @functools.cached_property
    def _choose(self) -> Filler:
        job = Job("the choice of actions", self._from_flat, self._flat_examples, floats=True)
        return self._sim.compiled_job(job, rows := self._sim.num_envs).filler(job.example(rows))

    def _from_flat(self, outputs: Tensor, uniform: Tensor, exploration: Tensor) -> list[Tensor]:
        """The outputs come flattened, since only a program's first dimension may vary."""
        size = len(self._sim.game.actions) + 1, uniform.shape[0]
        return choose(self._choice, outputs.as_strided(size, (size[1], 1)), uniform, exploration)

    def _flat_examples(self, rows: int) -> Iterator[list[Tensor]]:
        random = torch.Generator().manual_seed(0)
        outputs = torch.randn(rows * (len(self._sim.game.actions) + 1), generator=random)
        own = outputs, torch.rand(rows, generator=random), torch.tensor(0.5)
        yield [value.to(self._sim.device) for value in own]

    def _store(self, chosen: Sequence[Tensor], *arguments: Tensor) -> None:
        for buffer, value in zip(chosen, choose(self._choice, *arguments), strict=True):
            buffer.copy_(value)


class BuiltInActor(Actor):
    """Runs the built-in network through a faster form of its first layer."""

    _network: Network

    def __init__(self, sim: Sim, network: Network, choice: type[Choice], first: FirstLayer) -> None:
        super().__init__(sim, network, choice)
        self._first = first

    def freeze(self) -> None:
        self._encode = self._first.frozen()

    def outputs(self, observed: Fields, memory: Any, starts: Tensor) -> tuple[Tensor, Any]:
        features, memory = self._network.hidden(self._encode(observed), memory, starts)
        return self._network.outputs(features), memory


class FusedActor(BuiltInActor):
    """Runs the built-in network, chooses the actions and stores them in one compiled program."""

    _first: Lookups

    def __init__(self, sim: Sim, network: Network, choice: type[Choice], first: Lookups) -> None:
        super().__init__(sim, network, choice, first)
        job = Job("the policy", self._act, self._examples, floats=True)
        self.program = sim.compiled_job(job, sim.num_envs)

    def freeze(self) -> None:
        table = self._first.table()
        self._encode = functools.partial(self._first.look_up, table)
        self._frozen = [
            self.exploration,
            table,
            *tracing.as_arguments([*self._network.parameters()]),
        ]

    def act(
        self,
        observed: Fields,
        memory: Tensor,
        starts: Tensor,
        uniform: Tensor,
        chosen: Sequence[Tensor],
    ) -> Tensor:
        seen = self._first.codes.arguments(observed)
        results = self.program.run(*chosen, uniform, memory, starts[0], *seen, *self._frozen)
        return results[0] if results else memory

    def _act(self, *flat: Tensor) -> list[Tensor]:
        network, first, fields = self._network, self._first, len(self._sim.sample)
        *chosen, uniform, memory, starts = flat[:6]
        seen = dict(zip(self._sim.sample, flat[6:], strict=False))
        exploration, table, *weights = flat[6 + fields :]

        def outputs() -> tuple[Tensor, Any]:
            (codes,) = first.codes.coded(*seen.values())
            features = first.grounded(bag(codes, table), first.read(seen), traced=True)
            features, after = network.hidden(features, memory, starts[None])
            return network.outputs(features), after

        result, after = tracing.with_weights(network, [w[0] for w in weights], outputs)
        self._store(chosen, result, uniform, exploration)
        return [after.clone()] if network.memory_size else []

    def _examples(self, rows: int) -> Iterator[list[Tensor]]:
        network, random = self._network, torch.Generator().manual_seed(0)
        table = torch.randn(len(self._first.codes.members), network.width, generator=random) / 8
        own = [
            torch.zeros(rows, dtype=torch.int64),
            *(torch.rand(rows, generator=random) for _ in range(3)),
            torch.randn(rows, network.memory_size, generator=random),
            torch.arange(rows) % 3 == 1,
            *next(self._first.codes.examples(rows)),
            torch.tensor(0.5),
            table,
        ]
        yield [x.to(self._sim.device) for x in own] + tracing.example_weights(network, random)


def actor_for(sim: Sim, network: nn.Module, choice: type[Choice]) -> Actor:
    """Return the fastest actor that fits the network, with its programs compiled."""
    if not is_built_in(network):
        actor = Actor(sim, network, choice)
    else:
        first = first_layer(sim, network)
        first.compile(gradients=False)
        if sim.setup.compile and tracing.is_fusable(first, network):
            fused = FusedActor(sim, network, choice, first)
            if fused.program.compiled:
                return fused
        actor = BuiltInActor(sim, network, choice, first)
    actor._choose  # noqa: B018 - reading it compiles it
    return actor
