"""Tracing a policy with `torch.export`, for any batch size and with no output on the terminal."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from torchgrid.errors import InputError
from torchgrid.game import Fields

BATCH = "batch"
"""The name of the first dimension of every input and output."""

_MAX_CAUSE_LENGTH = 300


class _NamedInputs(nn.Module):
    """Wraps a module that takes `**inputs`, so that its signature lists each of them.

    `torch.export` can give a dynamic shape only to an argument that the signature names.
    """

    def __init__(self, policy: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.policy = policy

        def forward(**inputs: Tensor) -> Fields:
            return self.policy(**inputs)

        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def trace(module: nn.Module, inputs: Fields) -> ExportedProgram:
    """Trace a module whose `forward` takes `**inputs`, each with the batch as its first dimension.

    Raises:
        InputError: The module's code can't be traced, or only for one batch size.
    """
    # The tracer runs on fake tensors. A real call first builds the cached lookup tables, which
    # would otherwise be cached as fakes.
    module(**inputs)
    module = _NamedInputs(module, list(inputs))
    batch = torch.export.Dim(BATCH, min=1)
    dynamic_shapes = {name: {0: batch} for name in inputs}
    try:
        return torch.export.export(module, (), inputs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # The tracer raises many kinds, and so may the user's code.
        # Strict tracing reads the bytecode. It understands less Python, but it does follow some
        # code that the first attempt can't, such as `len(tensor)`.
        with contextlib.suppress(Exception):
            return torch.export.export(
                module, (), inputs, dynamic_shapes=dynamic_shapes, strict=True
            )
        raise InputError(
            f"torch.export can't trace it ({summarise_error(error)}). The network must take any "
            "batch size and use only tensor operations, with no `.item()`, no NumPy and no `if` "
            "on a tensor's values"
        ) from error


def summarise_error(error: BaseException) -> str:
    """Return the start of an exporter's long message, from the error that was raised first."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_paragraph = str(error).strip().partition("\n\n")[0]
    text = " ".join(first_paragraph.split())
    if len(text) > _MAX_CAUSE_LENGTH:
        text = text[:_MAX_CAUSE_LENGTH] + "..."
    return f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Discard what the exporters print, log and warn of. Their results are checked instead."""
    earlier_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(earlier_level)
