"""Records the action probabilities and values that a policy reports while it plays.

A policy reports them by writing them into its TensorDict, beside `action`:

| key | holds |
|---|---|
| `probs` | `[N, actions]`, the probability of each action |
| `logits` | `[N, actions]`, whose softmax is those probabilities |
| `action_value` | `[N, actions]`, Q-values |
| `action_scores` | `[N, actions]`, any other numbers that it selects its action by |
| `state_value` | `[N]` or `[N, 1]`, the value of the state |

All but `action_scores` are TorchRL's usual keys. A team's policy writes them under `agents`, with a
further dimension for the agents. The numbers come from the very call that chose the action, so they
are right for a recurrent or noisy network too.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchgrid.engine.recording.policy_outputs import OutputKind, PolicyOutputs
from torchgrid.errors import InputError

VALUE_KEY = "state_value"
_KIND_BY_KEY: dict[str, OutputKind] = {
    "probs": "probability",
    "logits": "probability",
    "action_value": "Q-value",
    "action_scores": "score",
}
OUTPUT_KEYS = (*_KIND_BY_KEY, VALUE_KEY)

# This allows for the rounding of a policy that computes in half precision.
_PROBABILITY_TOLERANCE = 0.02

_are_wanted = contextvars.ContextVar("torchgrid_outputs_are_wanted", default=False)


def outputs_are_wanted() -> bool:
    """Return whether the policy that is acting should write its outputs, as they are recorded."""
    return _are_wanted.get()


@contextlib.contextmanager
def wanting_outputs() -> Iterator[None]:
    """Make `outputs_are_wanted` true within the block."""
    token = _are_wanted.set(True)
    try:
        yield
    finally:
        _are_wanted.reset(token)


class StepOutputs(NamedTuple):
    """What one agent's policy reported at one step of a batch of N environments, on the CPU."""

    kind: OutputKind | None
    per_action: Tensor | None  # [N, actions]
    value: Tensor | None  # [N]


def read_outputs(data: TensorDictBase) -> StepOutputs:
    """Copy what a policy has written into one agent's TensorDict `[N]`.

    Raises:
        InputError: A shape is wrong, or the probabilities are not those of its `action_log_prob`.
    """
    value = data.get(VALUE_KEY, None)
    if value is not None:
        if value.numel() != len(data):
            raise InputError(
                f"the policy's {VALUE_KEY!r} must have one number for each environment, and not "
                f"the shape {list(value.shape)}"
            )
        value = value.reshape(-1).to("cpu", torch.float32, copy=True)

    for key, kind in _KIND_BY_KEY.items():
        per_action = data.get(key, None)
        if per_action is None:
            continue
        if per_action.dim() != 2:
            raise InputError(
                f"the policy's {key!r} must have the shape [environments, actions], and not "
                f"{list(per_action.shape)}"
            )
        per_action = per_action.to("cpu", torch.float32, copy=True)
        if key == "logits":
            per_action = per_action.softmax(1)
        if kind == "probability":
            _require_acted_on(per_action, data, key)
        return StepOutputs(kind, per_action, value)
    return StepOutputs(None, None, value)


def _require_acted_on(probabilities: Tensor, data: TensorDictBase, key: str) -> None:
    """Refuse probabilities `[N, actions]` that the policy's own log-probability contradicts."""
    log_prob = data.get("action_log_prob", None)
    action = data["action"]
    if log_prob is None or action.numel() != len(data):
        return
    reported = probabilities.gather(1, action.reshape(-1, 1).long().cpu())
    acted_on = log_prob.reshape(-1, 1).exp().cpu()
    if ((reported - acted_on).abs() > _PROBABILITY_TOLERANCE).any():
        raise InputError(
            f"the policy's {key!r} disagree with its 'action_log_prob': write the probabilities "
            "that it samples from under 'probs', after any mask or temperature"
        )


class OutputRecorder:
    """Gathers the outputs of a batch step by step, and then gives those of any one episode.

    Args:
        are_game_actions: Whether the policy's actions reach the game unchanged.
    """

    def __init__(self, are_game_actions: bool) -> None:
        self._are_game_actions = are_game_actions
        self._steps: list[Sequence[StepOutputs]] = []

    def add(self, outputs_by_agent: Sequence[StepOutputs]) -> None:
        """Record one step."""
        self._steps.append(outputs_by_agent)

    def episode_outputs(self, env_index: int, step_count: int) -> list[PolicyOutputs]:
        """Return each agent's outputs in the first `step_count` steps of one environment.

        Raises:
            InputError: A policy did not report the same things at every step.
        """
        steps_by_agent = zip(*self._steps[:step_count], strict=True)
        return [self._join_steps(steps, env_index) for steps in steps_by_agent]

    def _join_steps(self, steps: Sequence[StepOutputs], env_index: int) -> PolicyOutputs:
        if len({step.kind for step in steps}) > 1:
            raise InputError("the policy must write its actions' numbers at every step, or at none")
        rows = [step.per_action[env_index] for step in steps if step.per_action is not None]
        values = torch.tensor(
            [math.nan if step.value is None else float(step.value[env_index]) for step in steps]
        )
        return PolicyOutputs(
            kind=steps[0].kind,
            per_action=torch.stack(rows) if rows else None,
            values=None if values.isnan().all() else values,
            are_game_actions=self._are_game_actions,
        )
