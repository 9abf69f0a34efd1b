"""What is shared by all that watches or traces a user's calls of torch."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from torchgrid.compiler._inductor.dynamo import is_dynamo_loaded

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_thread = threading.local()


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among some values, and within their tuples and lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def is_transformed(tensor: Tensor) -> bool:
    """Return whether a tensor is a wrapper that `torch.vmap` or the like has made.

    It then has no memory of its own, and needs operations of fixed shapes.
    """
    return torch.func.debug_unwrap(tensor) is not tensor


def wants_plain_ops() -> bool:
    """Return whether a layer must leave out any shortcut that reads values on the host."""
    return getattr(_thread, "wants_plain_ops", False)


@contextlib.contextmanager
def as_plain_ops() -> Iterator[None]:
    """Have code run as plain tensor operations within the context.

    `torch.distributions` does not read its arguments' values to check them, what `torch.compile`
    has wrapped runs as written, and `wants_plain_ops` is true.
    """
    distribution = torch.distributions.Distribution
    validated, was_plain = distribution._validate_args, wants_plain_ops()
    distribution.set_default_validate_args(False)
    _thread.wants_plain_ops = True
    try:
        with contextlib.ExitStack() as stance:
            if is_dynamo_loaded():
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            yield
    finally:
        _thread.wants_plain_ops = was_plain
        distribution.set_default_validate_args(validated)


class DataAsDetach(TorchFunctionMode):
    """Reads `tensor.data` as `tensor.detach()`, so that a trace notices a write through it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _GET_DATA:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def backward_within(
    mode: TorchFunctionMode, loss: Tensor, weights: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Return the gradients of a loss, while `mode` sees the calls in any custom `backward`.

    Given tensors, `torch.autograd.grad` would itself go to the mode, and run with that turned off.
    So it is given their edges in the graph.
    """
    seed = torch.ones_like(loss)
    loss_edge = get_gradient_edge(loss)
    weight_edges = [get_gradient_edge(weight) for weight in weights]
    # A GPU's backward pass would run in another thread, whose Python no tracer of this one sees.
    with torch.autograd.set_multithreading_enabled(False), mode:
        return torch.autograd.grad([loss_edge], weight_edges, [seed], allow_unused=True)
