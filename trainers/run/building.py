"""From a config to a learner, with its network and environments."""

from typing import Any, cast

from torch import nn

from torchgrid.engine.mixture import Mixture
from torchgrid.engine.sim import Sim
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.games import registry
from torchgrid.levels.samplers import LevelReplay
from torchgrid.trainers import ranks
from torchgrid.trainers.cloning import CloningLearner
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config, Ppo
from torchgrid.trainers.es.learner import EsLearner
from torchgrid.trainers.learner import Learner, derived_seed
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.ppo.curriculum import Curriculum
from torchgrid.trainers.ppo.learner import Additions, Parts, PpoLearner
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.policy import OwnNetwork, built, new_network, require_fit


def new_learner(
    config: Config,
    network: OwnNetwork | None = None,
    levels: LevelChoice | None = None,
    parts: Parts | None = None,
    added: Additions | None = None,
    earlier: dict[str, Any] | None = None,
) -> tuple[Learner, Sim]:
    """This rank's learner, and the environments that it plays, which are not yet reset.

    `earlier` is the checkpoint whose weights to start from.
    """
    train, added = config.train, added or Additions()
    sim = _environments(config, levels or LevelChoice(config))
    module = new_network(config, Inputs.of(sim)) if network is None else built(network, sim)
    added = added.built(sim)
    if earlier is not None:
        require_fit(earlier, Inputs.of(sim), config.env.id)
        checkpoint.load_weights(module, earlier)
    for own in (module, added.extra_loss, added.reward) if ranks.count() > 1 else ():
        if isinstance(own, nn.Module):
            own.load_state_dict(ranks.from_first(own.state_dict()))
    for each in (module, added.extra_loss, added.reward):
        if isinstance(each, nn.Module):
            each.to(sim.device)
    if train.algo == "es":
        return EsLearner(sim, module, config.es, train.seed), sim
    if train.algo == "bc":
        return CloningLearner(sim, module, config), sim
    return PpoLearner(sim, module, config.ppo, train.seed, parts or Parts(), added), sim


def _environments(config: Config, levels: LevelChoice) -> Sim:
    train, rows, mixed = config.train, config.env.num_envs, registry.tasks_of(config.env.id)
    if train.algo == "es":
        rows, spare = divmod(config.es.population, ranks.count())
        if spare or rows % 2:
            raise InputError(f"[es] population must be a multiple of {2 * ranks.count()} here")
    if train.algo == "es" and mixed:  # the two of a pair lie half a batch apart, and share a task
        halves = (make(config.env.id, rows // 2, **levels.training).sim for _ in range(2))
        parts = [part for half in halves for part in cast(Mixture, half).parts]
        return cast(Sim, Mixture(parts, [*range(len(mixed))] * 2))
    sim = make(
        config.env.id, rows, seed=derived_seed(train.seed, ranks.rank()), **levels.training
    ).sim
    if train.algo != "ppo":
        return sim
    if mixed and (config.ppo.level_replay or config.ppo.bonus):
        raise InputError("[ppo] level_replay and bonus take one task, not a mixture")
    if config.ppo.level_replay:
        return _replaying(sim, config.ppo, derived_seed(train.seed, ranks.rank(), 2))
    return sim


def _replaying(sim: Sim, ppo: Ppo, seed: int) -> Sim:
    """Plain replay of stored levels scores them all, and so needs no buffer of the best."""
    plain = ppo.replay_score == "advantage" and not (ppo.replay_robust or ppo.replay_edits)
    if sim.source.count is None or not plain:
        return Curriculum(sim, ppo, seed).sim
    sim.sampler = LevelReplay(sim.source.count, ppo.replay_temperature, ppo.replay_staleness, seed)
    return sim
