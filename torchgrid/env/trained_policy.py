"""Checking a trained policy against the environment that it is given to."""

from typing import Any

from torchrl.envs import TransformedEnv

from torchgrid.engine.sim import Sim
from torchgrid.game.meaning import Meaning, policy_meanings, require_transferable


class TrainedPolicy:
    """A policy that knows what its actions and observations stood for in training.

    Attributes:
        meanings: The `policy_meanings` of the games that it was trained on.
    """

    meanings: dict[str, Meaning]


def meanings_of(sim: Sim) -> dict[str, Meaning]:
    """Return the `policy_meanings` of a batch, which may be a mixture."""
    return policy_meanings(part.game for part in getattr(sim, "parts", [sim]))


def require_policy_fits(policy: Any, env: Any) -> None:
    """Refuse a `TrainedPolicy` that would misread a torchgrid environment, transformed or not.

    A transform that rewrites the actions gives them a meaning of its own, so nothing is checked
    behind one.
    """
    if not isinstance(policy, TrainedPolicy):
        return
    while isinstance(env, TransformedEnv):
        if any(getattr(part, "in_keys_inv", None) for part in env.transform.modules()):
            return
        env = env.base_env
    require_transferable(policy.meanings, meanings_of(env.sim), f"the policy doesn't fit {env.id}")
