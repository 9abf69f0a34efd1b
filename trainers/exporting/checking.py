"""Checking that an exported file computes what the original policy does."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers.exporting.examples import Example, run_original
from torchgrid.trainers.run.policy import NetworkPolicy

TOLERANCE = 1e-4

# A float32 has about seven digits, so `TOLERANCE` is too strict for a large number. Such a number
# may be off by this fraction of itself. That applies to logits above 100, and to others above 10.
_RELATIVE_TOLERANCES = {"logits": 1e-6, "value": 1e-5, "next_memory": 1e-5}

_OTHER_BATCH_SIZES = (1, 2, 7, 300)


def require_same_outputs(
    run_export: Callable[[Fields], Fields], policy: NetworkPolicy, examples: list[Example]
) -> None:
    """Compare an export with the original, on every example and at several batch sizes.

    Both get the original's hidden state at each step, and their next hidden states are compared.

    Args:
        run_export: Computes the export's outputs from its inputs.
        policy: The original.
        examples: Consecutive steps of the original's episodes.

    Raises:
        InputError: An output differs by more than the tolerance, or is NaN.
    """
    cases = list(enumerate(examples))
    last_step, last_example = cases[-1]
    num_samples = len(last_example.inputs["observation"])
    for batch_size in _OTHER_BATCH_SIZES:
        cases.append((last_step, last_example.select(torch.arange(batch_size) % num_samples)))

    for step, example in cases:
        expected_outputs = run_original(policy, example)
        outputs = run_export(example.inputs)
        for name, expected in expected_outputs.items():
            place = f"at step {step} with a batch of {len(expected)}"
            _require_close(name, outputs[name], expected, place)


def require_repeatable(policy: NetworkPolicy, example: Example) -> None:
    """Refuse a policy that gives other outputs when it gets the same inputs again."""
    first_outputs = run_original(policy, example)
    for name, second in run_original(policy, example).items():
        if not torch.allclose(first_outputs[name], second, rtol=0, atol=TOLERANCE, equal_nan=True):
            raise InputError(
                f"the network gives other `{name}` each time for the same inputs. Make it draw no "
                "random numbers in eval mode, and keep its state in `memory`"
            )


def _require_close(name: str, actual: Tensor, expected: Tensor, place: str) -> None:
    """Compare one output. `place` says for the error message which example it came from."""
    if expected.isnan().any():
        raise InputError(f"the original's `{name}` has a NaN {place}")
    if actual.shape != expected.shape:
        raise InputError(
            f"its `{name}` would have the shape {list(actual.shape)} {place}, and the original's "
            f"has {list(expected.shape)}"
        )
    # Equal infinities, such as the logits of forbidden actions, have no difference.
    differences = torch.where(actual == expected, 0, (actual - expected).abs())
    magnitudes = expected.abs().nan_to_num(posinf=0)
    tolerances = (_RELATIVE_TOLERANCES[name] * magnitudes).clamp(min=TOLERANCE)
    if not (differences <= tolerances).all():
        largest_difference = float(differences.max())
        raise InputError(
            f"its `{name}` would differ from the original's by {largest_difference:.2g} {place}, "
            f"and {TOLERANCE:g} is allowed"
        )
