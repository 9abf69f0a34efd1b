"""Inductor's generated module, taken apart so that it loads without Inductor.

Inductor would compile each kernel on its own, and import most of itself to load them.
"""

import ast
import ctypes
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN = ("mm", "addmm", "bmm", "baddbmm", "convolution")


class Parts(NamedTuple):
    wrapper: str
    """Python that defines `call`, which allocates tensors and calls the kernels."""
    kernels: dict[str, str]
    """The C++ of each kernel, by its name in the wrapper."""


def taken_apart(source: str) -> Parts:
    module, kernels = ast.parse(source), {}
    (call,) = (n for n in ast.walk(module) if isinstance(n, ast.FunctionDef) and n.name == "call")
    call.args.args = call.args.args[-1:]  # it may be a method
    kept: list[ast.stmt] = [call]
    wanted = _names_in(call) - {"extern_kernels"}
    for node in reversed(module.body):
        match node:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), [_, code])
            ):
                kernels[name] = ast.literal_eval(code)
            case ast.Assign([ast.Name(name)]) if name in wanted:
                kept.insert(0, node)
                wanted |= _names_in(node)
            case ast.Import(names) | ast.ImportFrom(_, names):
                if wanted & {each.asname or each.name.partition(".")[0] for each in names}:
                    kept.insert(0, node)
    return Parts(ast.unparse(ast.Module(kept, [])), kernels)


def load(
    wrapper: str, kernels: Sequence[str], library: Path, tensors: Mapping[str, Tensor]
) -> Callable[[list[Any]], Sequence[Tensor]]:
    """Return the generated function, which takes a list of inputs."""
    function = ctypes.PyDLL(str(library)).torchgrid_kernel
    function.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.py_object, ctypes.py_object
    function.restype = ctypes.py_object
    guards: Any = torch._C._dynamo.guards
    given = guards._torchinductor_pyobject_tensor_data_ptr, RuntimeError, None
    known = {name: function(index, *given) for index, name in enumerate(kernels)}
    known |= {"extern_kernels": _LibraryFunctions(), **tensors}
    exec(compile(wrapper, "<a compiled program>", "exec"), known)
    call: Callable[[list[Any]], Sequence[Tensor]] = known["call"]
    return call


class _LibraryFunctions:
    """Inductor's `extern_kernels`, of which the usual ones are torch's own functions."""

    def __init__(self) -> None:
        vars(self).update({name: getattr(torch, name) for name in _PLAIN})

    def __getattr__(self, name: str) -> Any:
        from torch._inductor import lowering, select_algorithm  # noqa: F401 - which registers them

        return getattr(select_algorithm.extern_kernels, name)


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
