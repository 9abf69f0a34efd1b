"""Whether the code that runs now is a GPU's step, where each kernel costs more than its work."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_few_kernels = ContextVar("few_kernels", default=False)


@contextlib.contextmanager
def with_few_kernels() -> Iterator[None]:
    token = _few_kernels.set(True)
    try:
        yield
    finally:
        _few_kernels.reset(token)


def wants_few_kernels() -> bool:
    return _few_kernels.get()
