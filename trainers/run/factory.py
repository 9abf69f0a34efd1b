"""Making a run's environments, network and algorithm, from its config and the user's code.

Under torchrun a run has several processes, called ranks. Each makes its own environments, with its
own seed, and starts from the weights of rank 0.

Here `sim` is the simulator, which steps a batch of environments. The user's *components* are these
arguments of `train`: `reward`, `loss` (an extra loss), `parts` (replacements for pieces of PPO),
`sampler` (which chooses each episode's level) and `transform` (a TorchRL transform).
"""

from typing import Any

import torch
from torch import nn

from torchgrid.engine.simulator import Simulator
from torchgrid.env.factory import make
from torchgrid.errors import InputError
from torchgrid.game.multi_agent import MultiAgentGame, require_one_agent
from torchgrid.games import registry
from torchgrid.trainers import ranks
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import NETWORK_KEYS, Config
from torchgrid.trainers.networks.agent_network import SeparateNetworks
from torchgrid.trainers.networks.agent_transfer import check_initial_weights
from torchgrid.trainers.networks.built_in import make_built_in_network
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.rare_symbols import emphasise_rare_symbols
from torchgrid.trainers.networks.traits import reads_previous
from torchgrid.trainers.rollout.agent_batch import AgentBatch
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.lazy_layers import size_lazy_layers
from torchgrid.trainers.run.user_code import (
    UserCode,
    UserNetwork,
    call_factory,
    is_sampler,
    make_transform,
)
from torchgrid.trainers.seeding import derive_seed

# The user's components that the algorithm is given. The others belong to the environments.
_ALGORITHM_COMPONENTS = ("parts", "reward", "loss")
# Each is hashed with the run's seed to seed some weights. No other use has these numbers.
_LAZY_LAYER_STREAM = 17
_RARE_SYMBOL_STREAM = 41


def make_algorithm(
    config: Config,
    user_code: UserCode | None = None,
    levels: LevelChoice | None = None,
    init_checkpoint: Checkpoint | None = None,
) -> Algorithm:
    """Make this process's algorithm, together with its environments and its network.

    Args:
        config: The run's config.
        user_code: The user's network, reward and so on, if there are any.
        levels: The config's training and evaluation levels, if the caller has loaded them already.
        init_checkpoint: A checkpoint whose weights the network starts from.

    Raises:
        InputError: The algorithm does not support the user's code or torchrun, or the weights of
            `init_checkpoint` don't fit.
    """
    user_code = user_code or UserCode()
    algorithm_class: type[Algorithm] = algorithms.find(config.train.algo)
    _require_supported(algorithm_class, config, user_code)

    sim = _make_environments(algorithm_class, config, levels or LevelChoice(config), user_code)
    if user_code.network is None:
        network = make_builtin_network(config, Inputs.of(sim))
        if config.train.emphasise_rare:
            rare_symbol_seed = derive_seed(config.train.seed, 0, _RARE_SYMBOL_STREAM)
            emphasise_rare_symbols(network, sim, rare_symbol_seed)
    else:
        network = make_user_network(user_code.network, sim, config)
    if config.train.previous or reads_previous(network):
        require_one_agent(sim.game, "a network that reads the previous action and reward")
    components = {
        name: _instantiate(component, sim)
        for name, component in user_code.components.items()
        if name in _ALGORITHM_COMPONENTS
    }

    if init_checkpoint is not None:
        checkpoint.require_compatible_inputs(init_checkpoint, Inputs.of(sim), config.env.id)
        trained_inputs = checkpoint.read_inputs(init_checkpoint)
        if trained_inputs is not None:
            check_initial_weights(network, trained_inputs, Inputs.of(sim), config.env.id)
    # The 0 stands in for the rank, so that all ranks get the same weights.
    lazy_layer_seed = derive_seed(config.train.seed, 0, _LAZY_LAYER_STREAM)
    size_lazy_layers(network, components.get("loss"), sim, lazy_layer_seed)
    if init_checkpoint is not None:
        checkpoint.load_weights(network, init_checkpoint)

    for module in (network, *components.values()):
        if not isinstance(module, nn.Module):
            continue
        if ranks.size() > 1:
            module.load_state_dict(ranks.broadcast(module.state_dict()))
        module.to(sim.device)
    return algorithm_class.create_for_run(sim, network, config, components)


def make_builtin_network(config: Config, inputs: Inputs) -> nn.Module:
    """Make the network that a config describes. Its weights depend on the config's seed alone."""
    options = {key: getattr(config.train, key) for key in NETWORK_KEYS}
    del options["emphasise_rare"]  # That needs environments to play in.
    # This restores the CPU's global generator afterwards, and involves no GPU's.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        if inputs.agents and not config.train.share_weights:
            networks = [make_built_in_network(inputs, **options) for _ in range(inputs.agents)]
            return SeparateNetworks(networks)
        return make_built_in_network(inputs, **options)


def make_user_network(network: UserNetwork, sim: Simulator, config: Config) -> nn.Module:
    """Return the user's network, or without `share_weights` one such network for each agent."""
    if not isinstance(sim, AgentBatch) or config.train.share_weights:
        return make_one_user_network(network, sim)
    networks = [make_one_user_network(network, sim) for _ in range(sim.agents_per_env)]
    if len({id(module) for module in networks}) < len(networks):
        raise InputError(
            "without share_weights, each agent needs a network of its own: give network= a class, "
            "or a function that makes a new network at each call"
        )
    return SeparateNetworks(networks)


def make_one_user_network(network: UserNetwork, sim: Simulator) -> nn.Module:
    """Return a module as it is. A class or function is called, with `sim` if it requires it."""
    if isinstance(network, nn.Module):
        return network
    if not callable(network):
        raise InputError(f"network= must be a torch module or make one, not {network!r}")
    module = call_factory(network, sim)
    if not isinstance(module, nn.Module):
        raise InputError(f"network= must make a torch module, not {type(module).__name__}")
    return module


def _require_supported(
    algorithm_class: type[Algorithm], config: Config, user_code: UserCode
) -> None:
    for name in user_code.components:
        if name not in algorithm_class.accepted_user_code:
            raise InputError(f"{name}= can't be used with [train] algo = {config.train.algo}")
    game = registry.first_game(config.env.id)
    if not algorithm_class.supports_multi_agent:
        require_one_agent(game, f"[train] algo = {config.train.algo}")
    if "transform" in user_code.components:
        require_one_agent(game, "transform=")
    if ranks.size() > 1 and not algorithm_class.distributed:
        raise InputError(
            f"{algorithm_class.__name__} would train apart in each process: leave out torchrun, or "
            "share its gradients and set `distributed = True`"
        )


def _make_environments(
    algorithm_class: type[Algorithm], config: Config, levels: LevelChoice, user_code: UserCode
) -> Simulator:
    """Make the batch of training environments, with the user's sampler and transform."""
    seed = derive_seed(config.train.seed, ranks.rank())
    options = dict(levels.training)
    is_multi_agent = isinstance(registry.first_game(config.env.id), MultiAgentGame)
    if is_multi_agent:
        options["global_state"] = algorithm_class.uses_global_state(config)

    def make_sim(num_envs: int) -> Simulator:
        sim = make(config.env.id, num_envs, seed=seed, **options).sim
        return AgentBatch(sim) if is_multi_agent else sim

    sim = algorithm_class.make_environments(config, make_sim)
    if "sampler" in user_code.components:
        sampler = _instantiate(user_code.components["sampler"], sim)
        if not is_sampler(sampler):
            raise InputError(f"a sampler needs a method sample(rows), and {sampler!r} has none")
        sim.sampler = sampler
    if isinstance(sim, AgentBatch):
        sim.prepare()  # This requests the compilation of its step.
        sim.stagger()
    if "transform" in user_code.components:
        return TransformedSim(sim, make_transform(user_code.components["transform"]))
    return sim


def _instantiate(component: Any, sim: Simulator) -> Any:
    """Make an instance of a component that was given as a class. Return any other as it is."""
    return call_factory(component, sim) if isinstance(component, type) else component
