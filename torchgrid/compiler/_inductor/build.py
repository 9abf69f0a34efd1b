"""The calls into Inductor, with its settings. docs/architecture.md gives their reasons."""

import contextlib
import logging
import math
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config, cpp_builder, cpu_vec_isa
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.cache_dir_utils import cache_dir

from torchgrid.compiler._inductor.patches import patched
from torchgrid.compiler.job import Job

if TYPE_CHECKING:
    from torchgrid.compiler._inductor.tracing import Traced

Build = dict[str, Any]
"""Inductor's generated source and the tensors that it needs."""


def cache_folder() -> Path:
    """Return the folder of our builds. It is inside Inductor's cache, whose files they need."""
    return Path(cache_dir(), "torchgrid")


def settings(job: Job) -> dict[str, Any]:
    chosen = {
        "cpp.simdlen": max((each.bit_width() for each in _vectors(job)), default=1),
        "cpp.use_decompose_tanh": True,
        "cpp.vec_isa_ok": True,
        "cpp.threads": -1 if job.threads else 1,
        "cpp.dynamic_threads": job.threads,
        "assert_indirect_indexing": job.checks_indices,
        "fallback_random": True,
        "emulate_precision_casts": job.deep,
        "size_asserts": False,
        "alignment_asserts": False,
        "pattern_matcher": False,
        "use_joint_graph_passes": False,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    newer = "loop_reindexing_after_fusion"  # torch 2.11 has no such pass
    return chosen | ({newer: False} if hasattr(config, newer) else {})


def flags() -> list[str]:
    """What is added to the C++ compiler's command line, after Inductor's own flags."""
    if sys.platform == "win32":
        return []
    # The define keeps unlike CPUs apart in a shared cache.
    cpu = torch.backends.cpu.get_cpu_capability().replace(" ", "_")
    vectorise = ["ftree-vectorize", "ftree-loop-vectorize"] if _is_gcc_on_x86() else []
    return ["fwrapv", "g0", *vectorise, f"DCPU_{cpu}"]


def everything_set(job: Job) -> str:
    """Describe every setting and version that affects a build, for its key in the cache."""
    with config.patch(settings(job)):
        chosen = sorted(config.save_config_portable().items())
    compilers = [os.path.realpath(shutil.which(name) or name) for name in config.cpp.cxx if name]
    return repr((torch.__version__, sys.version, platform.machine(), compilers, flags(), chosen))


def build(traced: "Traced", job: Job) -> Build:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    built: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        built.append(compile_fx_inner(*args, **kwargs))
        return built[0]

    with (
        torch._guards.tracing(torch._guards.TracingContext(traced.inputs[-1].fake_mode)),
        torch._functorch.config.patch(enable_autograd_cache=False),
        _safe_fusions(),
        configured(job),
    ):
        compile_fx(traced.graph, traced.inputs, inner_compile=keep)
    return {
        "source": built[0].source_code,
        "globals": dict(built[0].constants),
        "constants": traced.constants,
    }


def load(entry: Build, job: Job) -> Any:
    """Load a build, and return its generated function, which takes a list of inputs."""
    with configured(job):
        key, path = PyCodeCache.write(entry["source"])
        return PyCodeCache.load_by_key_path(key, path, attrs=entry["globals"]).call


@contextlib.contextmanager
def configured(job: Job) -> Iterator[None]:
    """Apply the job's settings and the patches, for one build or load."""
    with (
        config.patch(settings(job)),
        patched(flags(), _vectors(job)),
        contextlib.ExitStack() as undo,
    ):
        # With no GPU, a CUDA build of torch warns of that as it looks for its headers.
        logger = logging.getLogger("torch.utils.cpp_extension")
        logger.addFilter(silence := lambda record: False)
        undo.callback(logger.removeFilter, silence)
        yield


def _vectors(job: Job) -> list[Any]:
    """The instruction sets that Inductor's vectoriser may use."""
    sets = {"AVX2": cpu_vec_isa.VecAVX2, "AVX512": cpu_vec_isa.VecAVX512}
    best = sets.get(torch.backends.cpu.get_cpu_capability())
    return [best()] if best and job.floats else []


def _is_gcc_on_x86() -> bool:
    return platform.machine() == "x86_64" and cpp_builder.is_gcc()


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
