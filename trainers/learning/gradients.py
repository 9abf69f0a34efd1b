"""Three ways to compute the gradients of a loss. They differ in speed and give the same result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.compiler.job import Job
from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.game.tables import materialize
from torchgrid.trainers.learning.minibatch import Loss, Minibatch, Weights
from torchgrid.trainers.networks.fast import tracing
from torchgrid.trainers.networks.fast.bags import Bags, traced_bag
from torchgrid.trainers.networks.fast.first_layers import FirstLayer, Lookups, first_layer, rows_of
from torchgrid.trainers.networks.fast.repeats import distinct_in_each, first_alike
from torchgrid.trainers.networks.memory import Gru
from torchgrid.trainers.networks.network import Network, is_built_in, outputs_of

_MAX_UNROLLED = 64  # steps of a memory


class Chosen(NamedTuple):
    """The samples of a minibatch."""

    samples: Tensor
    """Their indices `[B]` in the rollout."""
    memory: Tensor
    starts: Tensor
    """For a recurrent network, the sequences' first memory and their starts `[T, N]`."""


class Gradients:
    """Runs any network on every sample, since it might have dropout or batch statistics."""

    def __init__(self, network: nn.Module, loss: Loss) -> None:
        self._network, self._loss = network, loss
        self.names: list[str] = []
        """The names of the numbers to log."""

    def prepare(self, observed: Fields, rollout: Minibatch, weights: Weights) -> None:
        """Take a whole rollout, each field `[T * N, ...]`."""
        self._observed, self._rollout, self._weights = observed, rollout, weights

    def each(self, minibatches: Sequence[Chosen]) -> Iterator[Tensor]:
        """For each minibatch, fill the cleared `grad`s and yield the numbers to log."""
        for samples, memory, starts in minibatches:
            observed = rows_of(self._observed, samples)
            yield self._backward(outputs_of(self._network, observed, memory, starts)[0], samples)

    def _backward(self, outputs: Tensor, samples: Tensor) -> Tensor:
        batch = Minibatch(*(field.index_select(0, samples) for field in self._rollout))
        loss, logged = self._of(outputs, batch, self._weights)
        loss.backward()
        return logged

    def _of(self, outputs: Tensor, batch: Minibatch, weights: Weights) -> tuple[Tensor, Tensor]:
        loss, logged = self._loss(outputs[:-1], outputs[-1], batch, weights)
        self.names = ["loss", *logged]
        return loss, torch.stack([loss, *logged.values()]).detach()


class SharedGradients(Gradients):
    """Runs the built-in network once for each distinct observation of a minibatch."""

    _network: Network

    def __init__(self, sim: Sim, network: Network, loss: Loss, first: FirstLayer) -> None:
        super().__init__(network, loss)
        self._first = first
        first.compile(gradients=True)
        widths = {network.width, network.gru.read_width} if network.gru else ()
        self._bags = {width: Bags(sim, 1, width) for width in widths}

    def prepare(self, observed: Fields, rollout: Minibatch, weights: Weights) -> None:
        super().prepare(observed, rollout, weights)
        firsts, self._group = first_alike(self._first.keys(observed))
        self._count, self._encode = len(firsts), self._first.over(rows_of(observed, firsts))

    def each(self, minibatches: Sequence[Chosen]) -> Iterator[Tensor]:
        found = distinct_in_each(self._group, self._count, [each.samples for each in minibatches])
        for chosen, (rows, spread) in zip(minibatches, found, strict=True):

            def by_step(values: Tensor, spread: Tensor = spread) -> Tensor:
                return self._bags[values.shape[1]](spread[:, None], values)

            network = self._network
            features, _ = network.hidden(self._encode(rows), chosen.memory, chosen.starts, by_step)
            outputs = network.outputs(features)
            each = outputs if network.memory_size else outputs.index_select(1, spread.long())
            yield self._backward(each, chosen.samples)


class FusedGradients(Gradients):
    """Does the work of `SharedGradients` in one compiled program, the backward pass included."""

    _network: Network

    def __init__(self, sim: Sim, network: Network, loss: Loss, first: Lookups, steps: int) -> None:
        super().__init__(network, loss)
        self._first, self._device, self._sample = first, sim.device, sim.sample
        self._steps = steps if network.memory_size else 1
        first.compile(gradients=False)
        job = Job("the gradient", self._gradient, self._examples, checked_rows=19, floats=True)
        self.program = sim.compiled_job(job)

    def prepare(self, observed: Fields, rollout: Minibatch, weights: Weights) -> None:
        firsts, self._group = first_alike(self._first.keys(observed))
        self._count, parameters = len(firsts), list[Tensor](self._network.parameters())
        own = tracing.as_arguments(parameters + [p.grad for p in parameters if p.grad is not None])
        seen, first = rows_of(observed, firsts), self._first
        self._fixed = [*first.in_use(seen), *first.read(seen), *rollout, *weights, *own]

    def each(self, minibatches: Sequence[Chosen]) -> Iterator[Tensor]:
        found = distinct_in_each(self._group, self._count, [each.samples for each in minibatches])
        for (samples, memory, starts), (rows, spread) in zip(minibatches, found, strict=True):
            sequences = [x.view(self._steps, -1).T.contiguous() for x in (samples, spread)]
            if self._network.memory_size:
                sequences += memory, starts.T.contiguous()
            yield self.program.run(*sequences, rows, *self._fixed)[0]

    def _gradient(self, samples: Tensor, spread: Tensor, *flat: Tensor) -> list[Tensor]:
        """Fill the gradients' buffers, and return the numbers to log. Sequences come as `[N, T]`,
        since only a program's first dimension may vary.
        """
        network, rest = self._network, iter(flat)
        samples, spread = (materialize(x.T).view(-1) for x in (samples, spread))
        memory, starts = (next(rest), next(rest).T) if network.memory_size else (None, None)
        rows, members, codes = next(rest), next(rest), next(rest)
        read = [materialize(next(rest)[rows]) for _ in self._first.read(self._sample)]
        batch = Minibatch(*(materialize(next(rest)[samples]) for _ in Minibatch._fields))
        weights = Weights(*(next(rest) for _ in Weights._fields))
        parameters = [next(rest)[0].detach().requires_grad_() for _ in network.parameters()]

        def outputs() -> Tensor:
            table = traced_bag(members, materialize(self._first.weights()))
            features = traced_bag(materialize(codes[rows]), table)
            features = self._first.grounded(features, read, traced=True)
            features, _ = network.hidden(features, memory, starts, lambda x: x[spread])
            result = network.outputs(features)
            return result if network.memory_size else materialize(result[:, spread])

        with torch.enable_grad():
            loss, logged = self._of(
                tracing.with_weights(network, parameters, outputs), batch, weights
            )
            gradients = torch.autograd.grad(loss, parameters)
        for buffer, gradient in zip(rest, gradients, strict=True):
            buffer.copy_(gradient)
        return [logged]

    def _examples(self, count: int) -> Iterator[list[Tensor]]:
        """Yield arguments to trace and check with. Sizes that are independent in real use differ
        here, so that the compiler does not take them to be equal.
        """
        network, random = self._network, torch.Generator().manual_seed(0)
        shape, codes = (count, self._steps), self._first.codes
        total, actions = (count + 4) * self._steps, network.inputs.actions

        def below(high: int, *sizes: int) -> Tensor:
            return torch.randint(high, sizes, generator=random)

        own = [below(total, *shape), below(count + 1, *shape).int()]
        if network.memory_size:
            own += torch.randn(count, network.width, generator=random), below(9, *shape) == 0
        members = codes.members.cpu()[below(len(codes.members), count + 3)]
        own += below(count + 2, count + 1), members, below(count + 3, count + 2, codes.groups).int()
        own += (below(4, count + 2, *x.shape[1:]).to(x) for x in self._first.read(self._sample))
        moved, advantage, target = (torch.randn(total, generator=random) for _ in range(3))
        own += below(actions, total), 0.2 * moved - torch.tensor(actions).log(), advantage, target
        own += map(torch.tensor, (0.2, 0.5, 0.1, 0.05))
        weights = tracing.example_weights(network, random)
        yield [*(x.to(self._device) for x in own), *weights, *map(torch.zeros_like, weights)]


def gradients_for(sim: Sim, network: nn.Module, loss: Loss, steps: int, pure: bool) -> Gradients:
    """Choose the fastest way that fits. A loss that is not `pure` may read values or keep state, so
    it is never compiled. On a GPU, finding repeated observations would make the host wait.
    """
    if not is_built_in(network) or sim.setup.queued:
        return Gradients(network, loss)
    first = first_layer(sim, network)
    unrolls = not network.gru or (type(network.gru) is not Gru and steps <= _MAX_UNROLLED)
    plain = pure and all(weight.requires_grad for weight in network.parameters())
    if sim.setup.compile and plain and unrolls and tracing.is_fusable(first, network):
        fused = FusedGradients(sim, network, loss, first, steps)
        if fused.program.compiled:
            return fused
    return SharedGradients(sim, network, loss, first)
