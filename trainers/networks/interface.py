"""Calling any network, built in or a user's, and checking what it returns.

A network's `forward` has one of two forms. `observed` is a dict of the observation's fields, each
with `B` samples along its first dimension.

- A feed-forward network has `forward(observed)`. It returns the logits and the values, or the
  logits alone.
- A recurrent network has `forward(observed, memory, starts)`, where `memory` is the hidden state.
  It returns the logits, the values and the next hidden state.

The trainers call every network through `run_network`, which hides that difference. It takes and
returns the hidden state as one flat tensor, even if the network declares several (see
`hidden_state.py`).
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchgrid.compiler.safety.recording import end_stage
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.game import Fields
from torchgrid.trainers.fast.deduplication import select_samples
from torchgrid.trainers.networks.hidden_state import pack, unpack
from torchgrid.trainers.networks.previous_step import previous_step_fields
from torchgrid.trainers.networks.traits import memory_size, reads_previous

MASKED_LOGIT = -1e9
"""The logit, or Q-value, of an action that a multi-agent game's `action_mask` forbids."""


def run_network(
    network: nn.Module, observed: Fields, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run a network on `T` steps of `N` environments, which are `B = T * N` samples.

    Args:
        network: A feed-forward or a recurrent network.
        observed: The observation's fields, each `[B, ...]`.
        memory: The flat hidden state before the first step, `[N, memory_size]`.
        starts: Whether each step is the first of an episode, `[T, N]`.

    Returns:
        The logits `[B, actions]`, the values `[B]`, and the hidden state after the last step. A
        feed-forward network ignores `memory` and `starts`, and `memory` is returned as it is.

    Raises:
        InputError: The network returns other things, or tensors of other shapes.
    """
    batch_size = observed["observation"].shape[0]
    next_memory = memory
    if memory_size(network):
        outputs = network(observed, unpack(network, memory), starts)
        _require_outputs(outputs, ("logits", "value", "memory"))
        logits, value, next_state = outputs
        next_memory = pack(network, next_state)
        if next_memory.shape != memory.shape:
            raise _shape_error("a memory", next_memory, "[N, memory_size]", list(memory.shape))
    else:
        outputs = network(observed)
        if isinstance(outputs, Tensor):
            outputs = outputs, outputs.new_zeros(batch_size)
        _require_outputs(outputs, ("logits", "value"))
        logits, value = outputs
    if logits.shape[:-1] != (batch_size,):
        raise _shape_error("logits", logits, "[B, actions]", f"B = {batch_size}")
    if value.numel() != batch_size:
        raise _shape_error("a value", value, "one number for each sample, [B]", [batch_size])
    if "agent_index" in observed and "action_mask" in observed:  # a multi-agent game with masks
        logits = logits.masked_fill(~observed["action_mask"][:, : logits.shape[1]], MASKED_LOGIT)
    return logits, value.reshape(-1), next_memory


def run_network_stacked(
    network: nn.Module, observed: Fields, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """Call `run_network`, and stack the logits and the values into one tensor.

    Returns:
        A tensor `[actions + 1, B]` whose last row holds the values, and the next hidden state. With
        the batch as the last dimension, compiled code can vectorise over the samples.
    """
    logits, value, next_memory = run_network(network, observed, memory, starts)
    # Before reusing compiled code, a trainer runs the user's Python code again to see whether it
    # still does the same. `end_stage` tells that check that the network's code ends here, so that
    # it may stop early. The arguments are all that later code uses of the network.
    end_stage(logits, value, None if next_memory is memory else next_memory)
    stacked = torch.cat([logits.T, value[None]])
    return stacked.to(torch.get_default_dtype()), next_memory


def make_logit_count_check(num_actions: int, min_logits: int = 1) -> Callable[[int], None]:
    """Return a function that checks a network's number of logits against the game's actions.

    That function raises `InputError` for more logits than `num_actions`, or fewer than
    `min_logits`. Otherwise it warns, once, if some actions have no logit and so are never taken.
    """

    @functools.cache
    def check(num_logits: int) -> None:
        if not min_logits <= num_logits <= num_actions:
            raise InputError(
                f"the network gives {num_logits} logits, and the game has {num_actions} actions"
            )
        if num_logits < num_actions:
            reason = f"the network gives {num_logits} logits for {num_actions} actions"
            warn_no_effect(f"each action from number {num_logits} on", reason)

    return check


def example_observations(sim: Simulator, network: nn.Module, batch_size: int) -> Fields:
    """Return valid inputs `[batch_size, ...]` for a network, with which to trace or check it.

    They repeat the simulator's example observations, and use no random numbers.
    """
    examples = sim.example_observations
    index = torch.arange(batch_size, device=sim.device)
    observed = select_samples(examples, index % len(examples["observation"]))
    if reads_previous(network):  # It also takes the previous action and reward.
        # Any values do, as long as they vary and include some starts of episodes.
        action = index % len(sim.game.actions)
        observed |= previous_step_fields(action, reward=index % 3 / 2, starts=index % 5 == 0)
    return observed


def _require_outputs(outputs: object, names: tuple[str, ...]) -> None:
    """Raise an error unless `outputs` has one item for each name, and the first two are tensors."""
    if isinstance(outputs, tuple | list):
        if len(outputs) == len(names) and all(isinstance(item, Tensor) for item in outputs[:2]):
            return
        found = f"({', '.join(type(item).__name__ for item in outputs)})"
    else:
        found = f"a {type(outputs).__name__}"
    raise InputError(
        f"the network's forward must return the tensors ({', '.join(names)}), not {found}. "
        "A network returns a memory if, and only if, it has a memory_size"
    )


def _shape_error(what: str, tensor: Tensor, expected_form: str, expected: object) -> InputError:
    return InputError(
        f"the network returns {what} of shape {list(tensor.shape)}: "
        f"return {expected_form}, here {expected}"
    )
