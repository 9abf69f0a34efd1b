"""Evolution strategies (Salimans et al., 2017).

Each generation adds noise to the network's weights to make a population, lets every member play one
episode, and moves the weights towards the members with higher returns. Members come in antithetic
pairs, which have the same noise with opposite signs.

Under torchrun, each process plays its share of the pairs. All draw the whole generation's noise
from the same seed, so on CPUs they need to exchange only the members' scores.

"Rank" has three meanings here. The module `ranks` communicates between torchrun's processes, and
`ranks.rank()` is this one's index. `centred_ranks` orders the members by their fitness. The setting
`rank` is the matrix rank of the noise on a weight matrix.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.compiler.scope import cpu_time_without_compiling
from torchgrid.engine.mixture import Mixture
from torchgrid.engine.simulator import Simulator
from torchgrid.engine.state import draw_event_key, level_id_from_key, make_streams
from torchgrid.errors import InputError
from torchgrid.game.rng import fold_in
from torchgrid.games import registry
from torchgrid.trainers import ranks
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.es.players import Players, first_observations
from torchgrid.trainers.es.population import Generation, Noise, Population
from torchgrid.trainers.es.settings import EsSettings
from torchgrid.trainers.seeding import derive_seed
from torchgrid.trainers.update.minibatch import require_finite

PRESETS = Path(__file__).with_name("presets")
"""The folder of tuned settings for some tasks, each in a file `<id>.es.ini`."""

_NUM_EXAMPLE_OBSERVATIONS = 256
_ACTION_STREAM = -1  # Hashed into a pair's seed, so that its actions and its level are unrelated.


class _Scores(NamedTuple):
    """How each member's episode went, over all processes. Each is a float tensor `[2, pairs]`."""

    fitness: Tensor  # The episode's return.
    success: Tensor
    length: Tensor


def centred_ranks(fitness: Tensor) -> Tensor:
    """Replace each fitness by its rank among all, scaled to run from -0.5 to 0.5.

    Equal values share their mean rank. With sparse rewards, nearly all are equal.
    """
    ordered = fitness.flatten().sort().values
    num_lower = torch.searchsorted(ordered, fitness)
    num_lower_or_equal = torch.searchsorted(ordered, fitness, right=True)
    mean_rank = (num_lower + num_lower_or_equal - 1) / 2
    return mean_rank / (fitness.numel() - 1) - 0.5


class ES(Algorithm):
    """Evolution strategies. `sim` has one environment for each member that this process plays.

    Attributes:
        optimizer: AdamW, which steps along the estimated gradient.
        generation: The number of generations so far.
    """

    Settings = EsSettings
    distributed = True  # It can run under torchrun.
    accepted_user_code = ()  # It takes none of `train`'s sampler, transform, parts, reward or loss.
    supports_multi_agent = False
    supports_task_curriculum = False  # With several tasks, each keeps its number of environments.
    not_saved = ("_population", "_players")  # Checkpoints skip these, which hold no lasting state.

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        preset = PRESETS / f"{config.env.id}.es.ini"
        if config.train.recipe != "tuned" or not preset.exists():
            return {}
        defaults = {}
        for (section, key), setting in ini.read_file(preset).items():
            # A key with no prefix goes to the algorithm's own config section, whose name is not
            # "es" in a subclass.
            name = key if section == "es" else f"{section}.{key}"
            defaults[name] = setting.value
        return defaults

    @classmethod
    def make_environments(cls, config: Config, make_sim: Callable[[int], Simulator]) -> Simulator:
        assert isinstance(config.algorithm, EsSettings)
        if config.train.encoder == "film":
            raise InputError(
                "ES can't perturb the layers of the film encoder: choose another [train] encoder"
            )
        population = config.algorithm.population
        if population % (2 * ranks.size()) != 0:
            raise InputError(
                f"[{config.train.algo}] population must be a multiple of {2 * ranks.size()} here"
            )
        num_members = population // ranks.size()
        if not registry.is_mixture(config.env.id):
            return make_sim(num_members)
        # A mixture is a batch of several tasks, with a simulator for each in `parts`. The two
        # members of a pair lie half a batch apart and must play the same task. So the batch is
        # made of two equal halves, each a mixture of its own.
        first_half = make_sim(num_members // 2)
        second_half = make_sim(num_members // 2)
        task_indices = list(range(len(first_half.parts)))
        return Mixture([*first_half.parts, *second_half.parts], task_indices + task_indices)

    def __init__(self, sim: Simulator, network: nn.Module, seed: int) -> None:
        super().__init__(sim, network, seed)
        self.optimizer = torch.optim.AdamW(
            network.parameters(),
            self.settings.learning_rate,
            weight_decay=self.settings.weight_decay,
            fused=True,
        )
        self.generation = 0
        self._pairs = self.settings.population // 2  # Their number, over all processes.
        pairs_per_process = sim.num_envs // 2
        first_pair = ranks.rank() * pairs_per_process
        self._local_pairs = slice(first_pair, first_pair + pairs_per_process)
        self._make_population()

    @torch.no_grad()
    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        """Play one generation, and take one step along the gradient that it estimates."""
        start_time = cpu_time_without_compiling()
        if not self._population.matches(self.network):
            self._adapt_to_changed_layers()
        seed = derive_seed(self.seed, self.generation)
        random = torch.Generator(self.sim.device).manual_seed(seed)
        noise = self._population.draw(random, self._pairs)
        scores = self._play(self._population.generation(noise), seed)
        played_time = cpu_time_without_compiling()

        gradients = self._estimate_gradients(noise, scores.fitness)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        with self._population.scaled_step():  # Weights with smaller noise take smaller steps.
            self.optimizer.step()
        self.generation += 1

        num_steps, metrics = _summarise(scores, list(gradients.values()))
        metrics["acting_seconds"] = played_time - start_time
        metrics["learning_seconds"] = cpu_time_without_compiling() - played_time
        return num_steps, metrics

    def compiled_parts(self) -> dict[str, bool]:
        return {"policy": self._players.ran_compiled}

    def _play(self, generation: Generation, seed: int) -> _Scores:
        """Play one episode for each member. A pair shares its level and its random numbers."""
        sim = self.sim
        # A *stream* is a 64-bit seed, here one for each pair. An *event key* is drawn from it, and
        # decides one episode's level (its first state) and its random events. `repeat(2)` gives
        # both members the same key. `sim.source.count` is None unless the levels are a fixed list.
        pair_streams = make_streams(seed, self._pairs, sim.device)[self._local_pairs]
        episode_keys = draw_event_key(pair_streams, episode=0).repeat(2)
        level_ids = level_id_from_key(episode_keys, level_count=sim.source.count)
        sim.reset_all_unchecked(level_ids, episode_keys)
        results = self._players.play(
            generation.select_pairs(self._local_pairs),
            pair_keys=fold_in(pair_streams, _ACTION_STREAM),
            max_steps=self.settings.horizon or sim.setup.rules.longest_episode,
        )
        names = ("episode_reward", "success", "step_count")
        local_scores = torch.stack([results[name].view(2, -1).float() for name in names])
        return _Scores(*torch.cat(ranks.all_gather(local_scores), dim=2))

    def _estimate_gradients(
        self, noise: dict[nn.Parameter, Noise], fitness: Tensor
    ) -> dict[nn.Parameter, Tensor]:
        """Return each parameter's gradient of minus the fitness, which the optimiser minimises."""
        rank_with_plus, rank_with_minus = centred_ranks(fitness)
        scale = -1 / (self.settings.population * self.settings.sigma)
        pair_weights = (scale * (rank_with_plus - rank_with_minus)).to(torch.get_default_dtype())

        # Different GPUs may draw different noise from one seed. Each then knows only the noise of
        # its own pairs, so it sums over those, and the processes add up their sums.
        sums_locally = ranks.size() > 1 and not pair_weights.is_cpu
        if sums_locally:
            pair_weights[: self._local_pairs.start] = 0
            pair_weights[self._local_pairs.stop :] = 0
        gradients = {}
        for parameter, parameter_noise in noise.items():
            gradient = self._population.weighted_sum(parameter, parameter_noise, pair_weights)
            if sums_locally:
                gradient = ranks.all_reduce_sum(gradient.contiguous())
            gradients[parameter] = gradient
        return gradients

    def _make_population(self) -> None:
        examples = first_observations(self.sim, _NUM_EXAMPLE_OBSERVATIONS)["observation"]
        self._population = Population(
            self.network,
            num_pairs=self._pairs,
            rank=self.settings.rank,
            sigma=self.settings.sigma,
            example_observations=examples,
        )
        self._players = Players(self.network, self._population, self.sim)

    def _adapt_to_changed_layers(self) -> None:
        """Perturb and train the parameters that the network has now."""
        self._make_population()
        self.optimizer.zero_grad()  # A newly frozen parameter must not keep its old gradient.
        parameters = list(self.network.parameters())
        self.optimizer.param_groups[0]["params"] = parameters
        for removed in self.optimizer.state.keys() - set(parameters):
            del self.optimizer.state[removed]


def _summarise(scores: _Scores, gradients: list[Tensor]) -> tuple[int, dict[str, float]]:
    """Return a generation's number of environment steps, and its metrics."""
    metrics = {
        "mean_return": scores.fitness.mean(),
        "success_rate": scores.success.mean(),
        "mean_length": scores.length.mean(),
        "gradient_norm": nn.utils.get_total_norm(gradients),
    }
    total_steps = scores.length.double().sum()
    # As one tensor, they make a GPU synchronise with the host only once.
    on_host = torch.stack([total_steps, *(value.double() for value in metrics.values())]).cpu()
    episode_values, gradient_norm = on_host[:-1], on_host[-1]
    require_finite(episode_values, "the fitness", advice="check the game's rewards")
    # The gradient is a bounded sum divided by sigma, so only a tiny sigma makes it overflow.
    require_finite(gradient_norm, "the gradient", advice="raise sigma")
    num_steps, *values = on_host.tolist()
    named_values = dict(zip(metrics, values, strict=True))
    return int(num_steps), {"episodes": scores.fitness.numel(), **named_values}
