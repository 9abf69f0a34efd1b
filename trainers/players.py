"""One move of every member of an ES population, from observations to actions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchgrid.engine.program import Program
from torchgrid.engine.sim import Sim
from torchgrid.game import Fields
from torchgrid.rng import Rng, mix
from torchgrid.trainers.networks import Network, act, memory_size, sample
from torchgrid.trainers.population import Generation, Noise, Population

_EXAMPLE_PAIRS = 3
_DICE = 2**24  # sides; a float32 holds each exactly


class Players:
    """The move is one compiled program for the built-in network, as its few dozen small ops would
    otherwise be most of a step. Other networks may keep state, so they stay eager.
    """

    def __init__(self, network: nn.Module, population: Population, sim: Sim) -> None:
        self._network, self._population, self._sample = network, population, sim.sample
        random = torch.Generator(sim.device).manual_seed(0)
        self._layout = population.generation(population.draw(random, _EXAMPLE_PAIRS))
        self._program = Program("the population's move", self._move, self._example, threads=False)
        if sim.setup.compile and type(network) is Network and population.all_linear:
            self._program.compile(strict=False)

    def start(self, generation: Generation, keys: Tensor) -> Callable[[Fields], Tensor]:
        """The policy for one episode. The two of a pair share the dice of its key in `keys`."""
        fixed = [keys, *_flat(generation)]
        memory = keys.new_zeros((len(keys), 2, memory_size(self._network)), dtype=torch.float32)
        turn = keys.new_zeros(())

        def policy(observed: Fields) -> Tensor:
            nonlocal memory
            seen = [_in_twos(observed[name]) for name in self._sample]
            logits, dice, memory = self._program.run(turn.add_(1), memory, *seen, *fixed)
            return sample(logits.T, dice)  # torch's own softmax is several times the faster

        return policy

    def _move(self, turn: Tensor, memory: Tensor, *flat: Tensor) -> list[Tensor]:
        rest = iter(flat)
        observed = {name: next(rest).flatten(0, 1) for name in self._sample}
        keys, sigma = next(rest), next(rest)[0]
        centre = {parameter: next(rest)[0] for parameter in self._layout.centre}
        noise = {
            parameter: Noise(next(rest), None if right is None else next(rest))
            for parameter, (_, right) in self._layout.noise.items()
        }
        starts = keys.new_zeros((1, 2 * keys.shape[0]), dtype=torch.bool)
        with self._population.perturbed(Generation(sigma, centre, noise)):
            logits, _, after = act(self._network, observed, memory.flatten(0, 1), starts)
        dice = Rng(mix(keys, turn)).integers(0, _DICE) / _DICE
        return [
            logits.T.contiguous(),
            torch.cat([dice, dice]),
            after.reshape(memory.shape).contiguous(),
        ]

    def _example(self) -> list[Tensor]:
        sigma = self._layout.sigma
        keys = torch.arange(_EXAMPLE_PAIRS, device=sigma.device)
        memory = sigma.new_zeros(_EXAMPLE_PAIRS, 2, memory_size(self._network))
        seen = [_in_twos(torch.cat([row] * 2 * _EXAMPLE_PAIRS)) for row in self._sample.values()]
        return [keys.new_ones(()), memory, *seen, keys, *_flat(self._layout)]


def _in_twos(rows: Tensor) -> Tensor:
    """The same memory, with a length that tells a `Program` the number of pairs."""
    return rows.view(-1, 2, *rows.shape[1:])


def _flat(generation: Generation) -> list[Tensor]:
    """A `Program` leaves each first dimension free, so tensors of fixed shape gain one."""
    fixed = [value[None] for value in (generation.sigma, *generation.centre.values())]
    return [*fixed, *(t for parts in generation.noise.values() for t in parts if t is not None)]
