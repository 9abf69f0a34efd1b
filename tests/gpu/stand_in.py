"""A torch device that computes on the CPU and is as strict as a GPU.

- An op that mixes its tensors with the CPU's fails.
- It counts each time that the host would wait until it has nothing left to do.
- A copy to the host that does not block holds rubbish until the host has waited for it.
- It has graphs. Capturing runs nothing and fails at a wait. A replay runs no Python, uses the
  memory that was recorded, and fails if any of that has been freed.
- It hands out 32 streams in turn. Freeing a graph frees what matrix products on its stream use.
- After a failed capture it draws no random numbers until one succeeds, as with torch 2.11.
- `topk` keeps equal values in their order, which the CPU does not.
- An op that writes different values to one element fails, as CUDA would keep any of them.

A process can't take a device back, so the tests that use it run in processes of their own.
"""

import contextlib
import functools
import itertools
import traceback
import types
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.gpu.races import without_race

NAME = "standin"
aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "set_", "is_set_to"}
_COMPOSITES = ("copy_", "_to_copy", "convolution", "convolution_backward")
# Their result has a size that depends on the data, or CUDA's kernel reads a value on the host.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_embedding_bag_backward"),
}
_INDEXING = {"index", "_index_put_impl_"}


@dataclass
class Log:
    kernels: int = 0
    replays: int = 0
    waits: list = field(default_factory=list)
    """Where each one came from."""
    late_reads: list = field(default_factory=list)
    """For each wait on an event that left the device busy, the kernels queued after the event."""


log = Log()
_finished = 0  # the kernels that the host knows to have run
_travelling = []  # (the kernels before it, the host's tensor, its values)
_capturing = None
_generators = set()
_spoilt = False  # whether the latest capture failed


@contextlib.contextmanager
def watched():
    """Yields a `Log` of the block alone, which is filled when that ends."""
    own, before = Log(), (log.kernels, log.replays, len(log.waits), len(log.late_reads))
    yield own
    own.kernels, own.replays = log.kernels - before[0], log.replays - before[1]
    own.waits, own.late_reads = log.waits[before[2] :], log.late_reads[before[3] :]


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if not _is_ours(tensor):
        return tensor
    memory, layout = tensor.untyped_storage().memory, (tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), *layout)


def _point(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    storage.memory = memory
    setter = aten.set_.source_Storage_storage_offset
    setter.redispatch(_CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())
    if _capturing:
        _capturing.own.append(storage)
    return tensor


def on_device(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _wait(why):
    if _capturing:
        raise RuntimeError(f"{why} is not permitted while a graph is captured")
    frames = [f for f in traceback.extract_stack() if "site-packages" not in f.filename]
    caller = next(f for f in reversed(frames) if f.filename != __file__)
    log.waits.append(f"{why} at {caller.filename}:{caller.lineno}")
    _finish(log.kernels)


def _finish(kernels):
    global _finished
    _finished = max(_finished, kernels)
    for _, target, values in (each for each in _travelling if each[0] <= _finished):
        target.copy_(values)
    _travelling[:] = [each for each in _travelling if each[0] > _finished]


def spoil(tensor):
    tensor.untyped_storage().fill_(1 if tensor.dtype == torch.bool else 0x7F)


def _to_copy(source, *, device=None, non_blocking=False, dtype=None, **options):
    layout = options.get("memory_format") or torch.preserve_format
    target = torch.empty_like(source, device=device, dtype=dtype, memory_format=layout)
    return _copy(target, source, non_blocking)


def _copy(target, source, non_blocking=False):
    if _is_ours(target) and _is_ours(source):
        return _kernel(aten.copy_.default, target, source)
    if target.is_meta:
        return target
    if _capturing or not non_blocking:
        _wait("a copy to the device" if _is_ours(target) else "a copy to the host")
    elif not _is_ours(target):
        log.kernels += 1
        _travelling.append((log.kernels, target, on_host(source).clone()))
        spoil(target)
        return target
    on_host(target).copy_(on_host(source))
    return target


def _topk(values, count, dim=-1, largest=True, sorted=True):
    ordered = _kernel(aten.sort.stable, values, stable=True, dim=dim, descending=largest)
    return tuple(each.narrow(dim, 0, count) for each in ordered)


def _check(op, args, kwargs):
    name = op.overloadpacket.__name__
    if _spoilt and torch.Tag.nondeterministic_seeded in op.tags:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
    if _capturing and name in ("mm", "addmm", "bmm"):
        _capturing.workspace = _capturing.stream.workspace
    foreign = [t for t in _tensors([args, *kwargs.values()]) if not _is_ours(t)]
    if name in _INDEXING:
        if not _is_ours(args[0]):
            raise RuntimeError("indices should be on the device of the indexed tensor (cpu)")
        if foreign:
            _wait("a copy of indices or values to the device")
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            _wait("indexing by a mask")
    elif any(t.dim() for t in foreign) or any(not _is_ours(t) for t in _written(op, args, kwargs)):
        raise RuntimeError(f"{op} expected all tensors on one device, but found {NAME} and cpu")
    elif name in _WAITING and not (name == "repeat_interleave" and kwargs.get("output_size")):
        _wait(name)
    if (random := kwargs.get("generator")) is not None and random._cdata not in _generators:
        raise RuntimeError(f"{op} expected a generator of {NAME}, but found one of the cpu")


class _Signature(NamedTuple):
    names: list[str]
    written: list[str]
    is_tensor: list[bool]


@functools.cache
def _signature(op):
    arguments = op._schema.arguments
    return _Signature(
        [a.name for a in arguments],
        [a.name for a in arguments if a.alias_info and a.alias_info.is_write],
        [str(a.type) == "Tensor" for a in arguments],
    )


def _written(op, args, kwargs):
    signature = _signature(op)
    given = dict(zip(signature.names, args, strict=False)) | kwargs
    return _tensors([given.get(name) for name in signature.written])


def _tensors(values):
    """The tensors in nested lists. Torch's pytrees would be most of an op's cost."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return []


def _mapped(function, values):
    if isinstance(values, Tensor):
        return function(values)
    if isinstance(values, list):
        return [_mapped(function, value) for value in values]
    if isinstance(values, tuple):
        return tuple(_mapped(function, value) for value in values)
    return values


def _kernel(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if name in _VIEWS:
        return op.redispatch(_CPU_KEY, *args, **kwargs)
    if name == "resize_":
        return _point(args[0], op(on_host(args[0]), *args[1:], **kwargs))
    _check(op, args, kwargs)
    # Torch hands Python a plain number where it had wrapped one as a tensor.
    wanted = _signature(op).is_tensor
    if not torch._C._should_allow_numbers_as_tensors(name.rstrip("_")):
        args = [
            torch.as_tensor(a) if is_tensor and not isinstance(a, Tensor) else a
            for a, is_tensor in zip(args, wanted, strict=False)
        ]
    originals = {}

    def twin(tensor):
        host = on_host(tensor) if _is_ours(tensor) else tensor.detach().clone()
        originals[id(host)] = tensor
        return host

    host_args = _mapped(twin, args)
    host_kwargs = {key: _mapped(twin, value) for key, value in kwargs.items()}
    if "device" in kwargs:
        host_kwargs["device"] = "cpu"
    call = functools.partial(without_race, op, *host_args, **host_kwargs)
    if _capturing:
        written = _written(op, host_args, host_kwargs)
        _capturing.before(written, [t for t in originals.values() if _is_ours(t)])
    results = call()
    if not name.startswith("empty"):
        log.kernels += 1
        if _capturing:
            _capturing.calls.append((call, results))

    def result(host):
        original = originals.get(id(host))
        if original is None:
            return on_device(host)
        return original if original.shape == host.shape else _point(original, host)

    return _mapped(result, results)


def _unobserved(kernel, *args, **kwargs):
    """A `TorchFunctionMode` would see the kernels of a backward pass, as it can't on a GPU."""
    with torch._C.DisableTorchFunction():
        return kernel(*args, **kwargs)


class CUDAGraph:
    def __init__(self):
        self.calls, self.own, self._undo, self._used = [], [], [], []
        self.stream = self.workspace = None

    def __del__(self):
        if self.stream:
            self.stream.workspace = object()

    def before(self, written, used):
        self._undo += [(tensor, tensor.clone()) for tensor in written if tensor.numel()]
        self._used += [weakref.ref(tensor.untyped_storage()) for tensor in used]

    def end(self):
        for tensor, values in reversed(self._undo):
            tensor.copy_(values)
        for storage in self.own:
            storage.memory.fill_(1)
        self._undo = []

    def replay(self):
        if any(storage() is None for storage in self._used):
            raise RuntimeError("a graph uses memory that has been freed since it was captured")
        if self.workspace not in (None, self.stream.workspace):
            raise RuntimeError("a graph uses a workspace that was freed with another graph")
        log.replays += 1
        log.kernels += len(self.calls)
        for call, results in self.calls:
            for recorded, new in zip(_tensors(results), _tensors(call()), strict=True):
                if new is not recorded:
                    recorded.copy_(new)


@contextlib.contextmanager
def _graph(graph, stream, capture_error_mode):
    global _capturing, _spoilt
    _wait("the start of a capture")
    _capturing, graph.stream, _spoilt = graph, stream, False
    try:
        yield
    except BaseException:
        _spoilt = True
        raise
    finally:
        _capturing = None
        graph.end()


class Event:
    def record(self, stream):
        self._kernels = log.kernels

    def synchronize(self):
        if self._kernels <= _finished:
            return
        if self._kernels == log.kernels:
            _wait("an event with nothing queued after it")
        else:
            log.late_reads.append(log.kernels - self._kernels)
            _finish(self._kernels)


class Stream:
    def __init__(self, device=None):
        self.workspace = object()

    def wait_stream(self, other):
        pass


def _generator_class(real):
    class Either(type(real)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    class Generator(real, metaclass=Either):
        def __new__(cls, device="cpu"):
            if torch.device(device).type != NAME:
                return real(device)
            generator = real.__new__(cls)
            _generators.add(generator._cdata)
            weakref.finalize(generator, _generators.discard, generator._cdata)
            return generator

        def __init__(self, device="cpu"):
            pass

        device = property(lambda self: torch.device(NAME, 0))

        def get_state(self):
            return super().get_state()[:16]  # as long as CUDA's, and of no use on the CPU

    return Generator


@functools.cache
def install():
    """Returns the libraries, which must be kept."""
    streams = itertools.cycle([Stream() for _ in range(32)])
    module = types.SimpleNamespace(
        **dict.fromkeys(("is_initialized", "is_available"), lambda: True),
        **dict.fromkeys(("device", "stream"), contextlib.nullcontext),
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_name=lambda device=None: "the stand-in device",
        max_memory_allocated=lambda device=None: 0,
        empty_cache=lambda: None,
        synchronize=lambda device=None: _wait("synchronize"),
        current_stream=Stream,
        Stream=lambda device=None: next(streams),
        get_device_properties=lambda device: types.SimpleNamespace(uuid="the only one"),
        Event=Event,
        CUDAGraph=CUDAGraph,
        graph=_graph,
    )
    _setup_privateuseone_for_python_backend(rename=NAME, backend_module=module)
    torch.Generator = _generator_class(torch.Generator)
    library = torch.library.Library("aten", "IMPL")
    own = {"copy_": _copy, "_to_copy": _to_copy, "topk": _topk}
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        packet, _, overload = name.partition(".")
        computed = has(full, "CPU") and not has(full, "CompositeImplicitAutograd")
        if space == "aten" and (computed or name in _COMPOSITES):
            op = getattr(getattr(aten, packet), overload or "default")
            kernel = own.get(name) or functools.partial(_kernel, op)
            library.impl(op, functools.partial(_unobserved, kernel), "PrivateUse1")
    return library
