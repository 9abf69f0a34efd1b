"""`PolicyOutputs`: what a policy computed at each step of an episode, besides its actions."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

OutputKind = Literal["probability", "Q-value", "score"]
"""What a policy's number for each action is. A score is any other number that it selects by."""


@dataclass(frozen=True)
class PolicyOutputs:
    """The numbers that one agent's policy acted on, in an episode of T steps.

    Row `t` belongs to the state after `t` steps, in which the policy chose `Episode.actions[t]`.
    The last state has no row, since the policy does not act there.

    Attributes:
        kind: What `per_action` holds: "probability", "Q-value" or "score". It is None if the policy
            reports no number for its actions.
        per_action: `[T, actions]`, or None. An action that an action mask forbids has the
            probability 0, or a Q-value or score of minus infinity.
        values: `[T]`, the policy's estimate of each state's value, or None if it has none. A step
            without an estimate has NaN.
        are_game_actions: Whether the columns of `per_action` are the game's first actions, in
            order. They are not if a TorchRL transform rewrites the policy's actions.
    """

    kind: OutputKind | None = None
    per_action: Tensor | None = None
    values: Tensor | None = None
    are_game_actions: bool = True
