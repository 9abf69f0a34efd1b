"""What an environment asks of a policy before a rollout.

Actions, the contents of cells and the words of missions are only numbers to a network, and two
games may number them differently. A policy that torchgrid has trained records the names behind
those numbers, which are its *meanings*. So it can be refused in a game where it would silently
misread them.
"""

from typing import Any, Protocol, runtime_checkable

from torchrl.envs import TransformedEnv

from torchgrid.engine.simulator import Simulator
from torchgrid.game.meaning import Meaning, policy_meanings, require_transferable


class TrainedPolicy:
    """The base class of policies that know what their actions and observations stood for.

    Attributes:
        meanings: What `meanings_of` returned for the simulator that it was trained on.
    """

    meanings: dict[str, Meaning]


@runtime_checkable
class EnvBoundPolicy(Protocol):
    """A policy that has to be told its environment, as a language model needs the game's words."""

    def bind_env(self, env: Any) -> None:
        """Take note of the `GridEnv` in which the policy is about to act."""


def meanings_of(sim: Simulator) -> dict[str, Meaning]:
    """Return the names of the actions and observed codes in each of a simulator's games."""
    # A simulator has one part for each game in its batch.
    return policy_meanings(part.game for part in sim.parts)


def require_policy_fits(policy: Any, env: Any) -> None:
    """Refuse a `TrainedPolicy` that would misread an environment. Any other policy is accepted.

    Args:
        policy: Any policy.
        env: A `GridEnv`, which may be wrapped in `TransformedEnv`s. A transform that rewrites the
            actions changes what their numbers mean, so with such a transform nothing is checked.

    Raises:
        InputError: An action or an observed code stands for something else than in training.
    """
    if not isinstance(policy, TrainedPolicy):
        return
    while isinstance(env, TransformedEnv):
        if rewrites_actions(env):
            return
        env = env.base_env
    require_transferable(policy.meanings, meanings_of(env.sim), f"the policy doesn't fit {env.id}")


def rewrites_actions(env: TransformedEnv) -> bool:
    """Return whether an environment's transform changes the actions before they reach the game."""
    # `in_keys_inv` lists the inputs that a transform changes. A submodule that is not a transform
    # lacks that attribute.
    return any(getattr(module, "in_keys_inv", None) for module in env.transform.modules())
