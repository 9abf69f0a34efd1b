"""Run a function of tensors eagerly or through Inductor, with the result cached on disk.

On the CPU the function is compiled once for all batch sizes, and Inductor's generated module is
called directly. That leaves out the guards and wrappers of `torch.compile`, which cost several
times as much as a step of a small batch. Other devices go through `torch.compile` itself.
"""

import functools
import hashlib
import os
import platform
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchgrid.errors import InputError
from torchgrid.files import write_atomically

Function = Callable[..., Sequence[Tensor]]

_FORMAT = 1
_LIKELY_ROWS = 4099  # the batch size that Inductor's heuristics are told to expect
_MAX_OPERATIONS = 3_000
_lock = threading.RLock()  # tracing and Inductor keep global state
_loaded: dict[str, Function] = {}


def should_compile(choice: bool | None, device: torch.device) -> bool:
    """Settle the `compile` option of `make`."""
    if choice is False or device.type == "meta":
        return False
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler):
        return True
    cause = f"no C++ compiler was found ({compiler!r}; install one, or name it in CXX)"
    if choice:
        raise InputError(f"compile=True, but {cause}")
    _warn_eager(cause)
    return False


@functools.cache
def _warn_eager(cause: str) -> None:
    warnings.warn(f"torchgrid runs eager, which is much slower: {cause}", stacklevel=2)


class Program:
    """A function of contiguous tensors, which may change them in place.

    `example` makes small valid arguments. The first dimension of each is free to vary, and
    arguments whose examples have the same length must always agree in length.
    """

    def __init__(
        self, name: str, function: Function, example: Callable[[], list[Tensor]], threads: bool
    ) -> None:
        self.run = function
        self._name = name
        self._function = function
        self._example = example
        self._threads = threads

    @property
    def compiled(self) -> bool:
        return self.run is not self._function

    @functools.cached_property
    def _recording(self) -> "_Recording":
        arguments = self._example()
        with _Recording(arguments) as recording:
            recording.note("return", self._function(*arguments))
        return recording

    @property
    def operations(self) -> int:
        return self._recording.operations

    @functools.cached_property
    def _path(self) -> Path:
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        build = (_FORMAT, torch.__version__, sys.version, _settings(self._threads))
        key = hashlib.sha256(repr(build).encode() + self._recording.digest.digest())
        # Beside Inductor's own files, since the entry is useless without them.
        return Path(cache_dir(), "torchgrid", f"{key.hexdigest()[:32]}.pt")

    def cached(self) -> bool:
        return self._path.exists()

    def compile(self, strict: bool) -> None:
        """Switch `run` to compiled code. Unless `strict`, a failure only warns."""
        with _lock, torch.inference_mode(False), torch.no_grad():
            if self.operations > _MAX_OPERATIONS and not strict:
                _warn_eager(
                    f"{self._name} would take many minutes to compile; compile=True insists"
                )
                return
            try:
                on_cpu = self._example()[0].device.type == "cpu"
                self.run = self._for_cpu() if on_cpu else self._through_torch_compile()
            except Exception as error:
                if strict:
                    raise
                _warn_eager(f"compiling failed with {str(error).strip().splitlines()[0]!r}")

    def _through_torch_compile(self) -> Function:
        _say(f"compiling {self._name} at its first call.\n")
        graph, _, constants = _trace(self._function, self._example())
        return functools.partial(torch.compile(graph, fullgraph=True), *constants)

    def _for_cpu(self) -> Function:
        key = self._path.name
        if key not in _loaded:
            try:
                entry = torch.load(self._path, weights_only=True)
            except Exception:  # missing or damaged: either way it is made again
                entry = self._build()
            _loaded[key] = _load(entry, _settings(self._threads))
        return _loaded[key]

    def _build(self) -> dict[str, Any]:
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner

        _say(f"compiling {self._name}, once; it is cached for later runs... ")
        start = time.perf_counter()
        graph, inputs, constants = _trace(self._function, self._example())
        built: list[Any] = []

        def keep(*args: Any, **kwargs: Any) -> Any:
            built.append(compile_fx_inner(*args, **kwargs))
            return built[0]

        with (
            torch._guards.tracing(torch._guards.TracingContext(inputs[0].fake_mode)),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            compile_fx(graph, inputs, inner_compile=keep, config_patches=_settings(self._threads))
        entry = {
            "source": built[0].source_code,
            "globals": dict(built[0].constants),
            "constants": constants,
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path, lambda file: torch.save(entry, file))
        _say(f"{time.perf_counter() - start:.0f} s\n", prefix="")
        return entry


def _settings(threads: bool) -> dict[str, Any]:
    """Inductor's settings for these programs alone. docs/architecture.md gives the reasons."""
    settings: dict[str, Any] = {
        "cpp.simdlen": 1,
        "cpp.vec_isa_ok": False,
        "cpp.threads": -1 if threads else 1,
        "cpp.dynamic_threads": threads,
        "assert_indirect_indexing": False,
        "size_asserts": False,
        "alignment_asserts": False,
        "pattern_matcher": False,
        "use_joint_graph_passes": False,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    if sys.platform == "linux" and platform.machine() == "x86_64":
        # Inductor turns the C++ compiler's loop vectoriser off; this is the one setting that
        # reaches the command line after it. The define keeps unlike CPUs apart in a shared cache.
        cpu = torch.backends.cpu.get_cpu_capability().replace(" ", "_")
        settings["cpp.march"] = f"native -ftree-vectorize -ftree-loop-vectorize -fwrapv -DCPU_{cpu}"
    return settings


def _load(entry: dict[str, Any], settings: dict[str, Any]) -> Function:
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    with config.patch(settings):
        key, path = PyCodeCache.write(entry["source"])
        call = PyCodeCache.load_by_key_path(key, path, attrs=entry["globals"]).call
    constants = entry["constants"]
    return lambda *arguments: call([*constants, *arguments])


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


class _Recording(TorchDispatchMode):
    """A digest of every operation and constant in one eager call.

    It is the cache key. Unlike a hash of source files, it changes exactly when the computation
    does, in a user's own game too, and games that compute the same thing share one build.
    """

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self.operations = 0
        self._seen: dict[int, tuple[int, Tensor]] = {}  # holding the tensor keeps its id unique
        self._name_all(arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        self.note(func, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._name_all(result)
        return result

    def note(self, operation: Any, operands: Any) -> None:
        self.digest.update(f"{operation}{tree_map_only(Tensor, self._name, operands)}".encode())

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._seen:
            with torch.utils._python_dispatch._disable_current_modes():
                self.digest.update(tensor.cpu().numpy().tobytes())
            self._name_all(tensor)
        return f"t{self._seen[id(tensor)][0]}"

    def _name_all(self, values: Any) -> None:
        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor):
                self._seen.setdefault(id(tensor), (len(self._seen), tensor))
                self.digest.update(f"{tensor.dtype}{tensor.shape}{tensor.device}".encode())


def _say(text: str, prefix: str = "torchgrid: ") -> None:
    print(prefix + text, end="", file=sys.stderr, flush=True)
