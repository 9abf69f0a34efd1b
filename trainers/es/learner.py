"""Evolution strategies: perturb, play one episode each, and step toward the better members."""

import time
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.engine.sim import Sim
from torchgrid.engine.streams import drawn, level_of, streams
from torchgrid.game import Fields
from torchgrid.game.rng import mix
from torchgrid.trainers import ranks
from torchgrid.trainers.config.schema import Es
from torchgrid.trainers.es.players import Players, first_sights
from torchgrid.trainers.es.population import Generation, Population
from torchgrid.trainers.learner import Optimizer, derived_seed, require_finite
from torchgrid.trainers.networks.network import check_logits


def centred_ranks(fitness: Tensor) -> Tensor:
    """Ranks scaled to -0.5..0.5. Ties share their mean rank, as sparse rewards tie nearly all."""
    ordered = fitness.flatten().sort().values
    below, through = (torch.searchsorted(ordered, fitness, right=r) for r in (False, True))
    return (below + through - 1) / 2 / (fitness.numel() - 1) - 0.5


class EsLearner:
    """`sim` holds this rank's share of the population, one row for each member."""

    def __init__(self, sim: Sim, network: nn.Module, settings: Es, seed: int) -> None:
        self.network = network
        self._adam = torch.optim.AdamW(
            network.parameters(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self.optimizer: Optimizer = self._adam
        self._sim, self._settings, self._seed = sim, settings, seed
        self._pairs = settings.population // 2
        share = sim.num_envs // 2
        self._own = slice(ranks.rank() * share, (ranks.rank() + 1) * share)
        self._population = Population(
            network,
            self._pairs,
            settings.rank,
            settings.sigma,
            first_sights(sim, 256)["observation"],
        )
        self._players = Players(network, self._population, sim)
        self._generation = 0
        check_logits(network, len(sim.game.actions))

    @torch.no_grad()
    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        started = time.process_time()
        # Every rank draws the whole generation from one seed, so only scores cross the network.
        seed = derived_seed(self._seed, self._generation)
        random = torch.Generator(self._sim.device).manual_seed(seed)
        noise = self._population.draw(random, self._pairs)
        last = self._play(self._population.generation(noise).of(self._own), seed)
        played = time.process_time()

        keys = "episode_reward", "success", "step_count"
        scores = torch.stack([last[key].view(2, -1).float() for key in keys])
        fitness, success, length = torch.cat(ranks.gathered(scores), 2)
        plus, minus = centred_ranks(fitness)
        scale = -1 / (self._settings.population * self._settings.sigma)
        weights, gradients = (scale * (plus - minus)).to(torch.get_default_dtype()), []
        for parameter, each in noise.items():
            gradients.append(self._population.weighted_sum(parameter, each, weights))
            parameter.grad = gradients[-1]
        with self._population.scaled_step():
            self._adam.step()
        self._generation += 1
        means = [
            *(x.mean() for x in (fitness, success, length)),
            nn.utils.get_total_norm(gradients),
        ]
        logged = torch.stack([length.double().sum(), *map(Tensor.double, means)]).cpu()
        require_finite(logged, "the fitness")
        steps, *values = logged.tolist()
        names = "mean_return", "success_rate", "mean_length", "gradient_norm"
        return int(steps), {
            "episodes": fitness.numel(),
            **dict(zip(names, values, strict=True)),
            "acting_seconds": played - started,
            "learning_seconds": time.process_time() - played,
        }

    def _play(self, generation: Generation, seed: int) -> Fields:
        """One episode for each member. The two of a pair share their level and their dice."""
        sim = self._sim
        stream = streams(seed, self._pairs, sim.device)[self._own]
        keys = drawn(stream, 0).repeat(2)
        steps = self._settings.horizon or sim.setup.rules.max_steps
        sim.start_all(level_of(keys, sim.source.count), keys)
        return self._players.play(generation, mix(stream, -1), steps)

    def own_state(self) -> dict[str, Any]:
        return {"generation": self._generation}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self._generation = state["generation"]
