"""The calls into torch's compiler, with its settings."""

import functools
import math
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchgrid.errors import InputError

Function = Callable[..., Sequence[Tensor]]
Build = dict[str, Any]
"""Inductor's generated source and the tensors that it needs."""

_LIKELY_ROWS = 4099  # the batch size that Inductor's heuristics are told to expect


def cache_folder() -> Path:
    """Beside Inductor's own files, since a build is useless without them."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "torchgrid")


def through_torch_compile(function: Function, example: list[Tensor]) -> Function:
    graph, _, constants = _trace(function, example)
    # Tracing wrote `numel()` as an op that torch.compile refuses.
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_numel.default):
        node.op, node.target = "call_method", "numel"
    graph.recompile()
    return functools.partial(torch.compile(graph, fullgraph=True), *constants)


def build(function: Function, example: list[Tensor], threads: bool) -> Build:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    graph, inputs, constants = _trace(function, example)
    built: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        built.append(compile_fx_inner(*args, **kwargs))
        return built[0]

    with (
        torch._guards.tracing(torch._guards.TracingContext(inputs[0].fake_mode)),
        torch._functorch.config.patch(enable_autograd_cache=False),
        _safe_fusions(),
        _forgetting_the_isa(),
    ):
        compile_fx(graph, inputs, inner_compile=keep, config_patches=settings(threads))
    return {
        "source": built[0].source_code,
        "globals": dict(built[0].constants),
        "constants": constants,
    }


@contextmanager
def _forgetting_the_isa() -> Iterator[None]:
    """Our settings skip Inductor's slow probe of the CPU, and it would remember "no vectors" for
    the user's own `torch.compile` too.
    """
    from torch._inductor.cpu_vec_isa import valid_vec_isa_list

    try:
        yield
    finally:
        valid_vec_isa_list.cache_clear()


def _safe_fusions() -> AbstractContextManager[Any]:
    """Never fuse loops of different shapes.

    To fuse them, Inductor 2.13 rebuilds one loop's dependencies and forgets any change in place, so
    the loop can run before the write that it should see.
    """
    from torch._inductor.choices import InductorChoices
    from torch._inductor.virtualized import V

    class Choices(InductorChoices):
        @staticmethod
        def can_fuse(scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:
            first, second = node1.group[1][0], node2.group[1][0]
            if first != second and math.prod(first) == math.prod(second):
                return False
            return InductorChoices.can_fuse(scheduler, node1, node2, shared_data_score)

    return V.set_choices_handler(Choices())


def settings(threads: bool) -> dict[str, Any]:
    """Inductor's settings for these programs alone. docs/architecture.md gives the reasons."""
    chosen: dict[str, Any] = {
        "cpp.simdlen": 1,
        "cpp.vec_isa_ok": False,
        "cpp.threads": -1 if threads else 1,
        "cpp.dynamic_threads": threads,
        "assert_indirect_indexing": False,
        "size_asserts": False,
        "alignment_asserts": False,
        "loop_reindexing_after_fusion": False,
        "pattern_matcher": False,
        "use_joint_graph_passes": False,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    if sys.platform == "linux" and platform.machine() == "x86_64":
        # Inductor turns the C++ compiler's loop vectoriser off; this is the one setting that
        # reaches the command line after it. The define keeps unlike CPUs apart in a shared cache.
        cpu = torch.backends.cpu.get_cpu_capability().replace(" ", "_")
        chosen["cpp.march"] = f"native -ftree-vectorize -ftree-loop-vectorize -fwrapv -DCPU_{cpu}"
    return chosen


class Loaded:
    """A build, ready to call at any batch size."""

    def __init__(self, entry: Build, threads: bool) -> None:
        from torch._inductor import config
        from torch._inductor.codecache import PyCodeCache

        with config.patch(settings(threads)), _forgetting_the_isa():
            key, path = PyCodeCache.write(entry["source"])
            self.wrapper = PyCodeCache.load_by_key_path(key, path, attrs=entry["globals"]).call
        self.constants: list[Tensor] = entry["constants"]

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self.wrapper([*self.constants, *arguments])
        return results


def _trace(
    function: Function, example: list[Tensor]
) -> tuple[torch.fx.GraphModule, list[Any], list[Tensor]]:
    """The graph of `function` for any batch size, taking its constants as leading arguments."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)

    @functools.cache
    def free(rows: int) -> Any:
        hint = _LIKELY_ROWS + rows
        symbol = shapes.create_symbol(hint, ConstantSource(f"rows{rows}"), DimDynamic.DYNAMIC)
        return shapes.create_symintnode(symbol, hint=hint)

    with mode:
        inputs = [
            torch.empty(
                (free(len(t)), *t.shape[1:]) if t.dim() else (), dtype=t.dtype, device=t.device
            )
            for t in example
        ]
    graph = make_fx(
        lambda *arguments: tuple(function(*arguments)),
        tracing_mode="symbolic",
        _allow_non_fake_inputs=True,
    )(*inputs)
    if any(isinstance(size, int) for t in inputs if t.dim() for size in [_maybe_int(t.shape[0])]):
        raise InputError("the code depends on the batch size: use tensor.shape[0], not len(tensor)")

    first, constants, placeholders = next(iter(graph.graph.nodes)), [], {}
    for node in graph.graph.find_nodes(op="get_attr"):
        if node.target not in placeholders:
            constants.append(getattr(graph, node.target))
            delattr(graph, node.target)
            with graph.graph.inserting_before(first):
                placeholders[node.target] = graph.graph.placeholder(f"table{len(constants)}")
        node.replace_all_uses_with(placeholders[node.target])
        graph.graph.erase_node(node)
    graph.graph.set_codegen(torch.fx.CodeGen())
    graph.graph.eliminate_dead_code()
    graph.recompile()
    fakes = [mode.from_tensor(t, static_shapes=True) for t in constants]
    return graph, fakes + inputs, constants


def _maybe_int(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.maybe_as_int()
