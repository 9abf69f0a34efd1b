"""The three functions of Inductor that are replaced during a build, as no setting does the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor import codecache, cpp_builder, cpu_vec_isa

from torchgrid.compiler._inductor.repair import checked_write


@contextlib.contextmanager
def patched(flags: list[str], vectors: list[Any]) -> Iterator[None]:
    """Add `flags` to the C++ compiler's, allow just these vectors, and repair the cache."""

    def with_flags(own: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        compiling, linking = own(*arguments, **options)
        return [*compiling, *flags], linking

    with (
        _wrapped(cpp_builder, "_get_optimization_cflags", with_flags),
        # Inductor's probe of the CPU is slow, and remembers its first answer for the whole process.
        # Code written for one width of vector and then built for another writes out of bounds.
        _wrapped(cpu_vec_isa, "valid_vec_isa_list", lambda own: vectors),
        _wrapped(codecache, "write", checked_write),
    ):
        yield


@contextlib.contextmanager
def _wrapped(module: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile calls of the function go to `wrapper`, with the function as a first argument."""
    own = getattr(module, name)
    setattr(module, name, lambda *arguments, **options: wrapper(own, *arguments, **options))
    try:
        yield
    finally:
        setattr(module, name, own)
