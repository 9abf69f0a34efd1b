"""What a network declares about itself, for the trainers to act on.

A network is any `nn.Module`, so there is no base class to declare these things in. Each trait is an
optional attribute of the module, and the trainers read those attributes only through this file.
The exception is the form of the hidden state, which `hidden_state.py` reads.
"""

from typing import NamedTuple

from torch import nn

from torchgrid.trainers.networks.hidden_state import declared_size, flat_size


class NetworkTraits(NamedTuple):
    """The traits of one network. The defaults hold for a network that declares nothing.

    Attributes:
        memory_size: The length of one environment's hidden state, as one flat tensor. It is 0 if
            the network is not recurrent.
        reads_previous: Whether the network, or any layer in it, also reads the fields
            `previous_action` and `previous_reward`.
        object_prior: Whether its first layer starts with larger weights for objects, such as keys
            and doors, than for walls and floor.
        prior_knowledge: A sentence on what it knows about the task before any training. A run
            prints that sentence as it starts.
        needs_whole_episodes: Whether its hidden state is only valid when it has been carried from
            an episode's first step, so that it cannot learn from parts of episodes.
        reads_any_mission_length: Whether the same weights read a mission (the agent's instruction)
            of any length.
        independent_samples: Whether its output for one sample never depends on the rest of the
            batch, so that threads may each take a slice of it, and an evaluation may leave out the
            episodes that have ended. A subclass does not inherit this trait, since it may add a
            layer such as batch normalisation.
    """

    memory_size: int = 0
    reads_previous: bool = False
    object_prior: bool = False
    prior_knowledge: str | None = None
    needs_whole_episodes: bool = False
    reads_any_mission_length: bool = False
    independent_samples: bool = False


def network_traits(network: nn.Module) -> NetworkTraits:
    """Read the traits that a network declares.

    This visits every layer, so call it once, outside any loop over steps.

    Raises:
        InputError: The network's `memory_size` is neither a length nor a dict of shapes.
    """
    return NetworkTraits(
        memory_size=memory_size(network),
        reads_previous=reads_previous(network),
        object_prior=bool(getattr(network, "object_prior", False)),
        prior_knowledge=getattr(network, "prior_knowledge", None),
        needs_whole_episodes=getattr(network, "needs_whole_episodes", False),
        reads_any_mission_length=getattr(network, "reads_any_mission_length", False),
        independent_samples=_declares_independent_samples(network),
    )


def memory_size(network: nn.Module) -> int:
    """Read the trait `memory_size` alone, which is cheap enough to do at every step.

    Raises:
        InputError: It is neither a length nor a dict of shapes.
    """
    return flat_size(declared_size(network))


def reads_previous(network: nn.Module) -> bool:
    """Read the trait `reads_previous` alone."""
    return any(getattr(layer, "reads_previous", False) for layer in network.modules())


def _declares_independent_samples(network: nn.Module) -> bool:
    """Read the trait `independent_samples`, which a class does not inherit from its base."""
    return "independent_samples" in vars(type(network)) and bool(network.independent_samples)
