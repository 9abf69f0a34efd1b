"""Tensors and NumPy arrays, which a checkpoint holds as views of blocks of memory.

Arrays that share memory share one block, so they still share it after a resume.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy_format
from torch import Tensor, nn

Array = Tensor | np.ndarray
Block = Tensor | tuple[int, int]
"""Memory, or for a small block its start and its end in the bytes that all of those share."""

_SMALL_BYTES = 2**14  # Below this, a tensor's own entry in the file costs more than its data.


class Layout(NamedTuple):
    """Where an array lies in a block."""

    block: int
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Any  # torch's own, or the description of NumPy's
    on_accelerator: bool


def pack(arrays: list[Array]) -> tuple[dict[str, Any], list[Layout]]:
    """Return the memory that holds the arrays, and the layout of each array."""
    arrays = [*map(_in_one_piece, arrays)]
    buffers = [*map(_buffer_of, arrays)]

    def position(index: int) -> tuple[str, int, int]:
        buffer = buffers[index]
        return str(buffer.device), buffer.data_ptr(), -buffer.nbytes

    blocks: list[Tensor] = []
    layouts = {}
    for index in sorted(range(len(arrays)), key=position):
        if not blocks or not _contains(blocks[-1], buffers[index]):
            blocks.append(buffers[index])
        layouts[index] = _layout(arrays[index], blocks[-1], len(blocks) - 1)
    return _joined(blocks), [layouts[index] for index in range(len(arrays))]


def _joined(blocks: list[Tensor]) -> dict[str, Any]:
    """Join the small blocks, of which a replay buffer of tuples may have millions."""
    stored: list[Block] = []
    pieces, size = [torch.empty(0, dtype=torch.uint8)], 0
    for block in blocks:
        if block.nbytes >= _SMALL_BYTES:
            stored.append(block)
            continue
        stored.append((size, size + block.nbytes))
        size += block.nbytes
        if block.nbytes:
            pieces.append(block.cpu().view(torch.uint8))
    return {"blocks": stored, "small": torch.cat(pieces)}


class Memory:
    """Makes the arrays of a checkpoint, or fills those that exist.

    Args:
        memory: What `pack` returned.
        device: Where the tensors go that were saved from an accelerator.
    """

    def __init__(self, memory: dict[str, Any], device: torch.device) -> None:
        self._device = device
        self._blocks = [
            block if isinstance(block, Tensor) else memory["small"][slice(*block)].clone()
            for block in memory["blocks"]
        ]
        self._existing: dict[int, list[tuple[Array, Layout]]] = {}
        self._live_blocks: dict[int, Tensor] = {}

    def fill(self, array: Array, layout: Layout) -> bool:
        """Give an existing array its saved values. Return whether it could take them."""
        saved = _view(self._blocks[layout.block], layout)
        if (array.shape, array.dtype) != (saved.shape, saved.dtype):
            return False
        _write(array, saved)
        self._existing.setdefault(layout.block, []).append((array, layout))
        return True

    def rebind(self, tensor: Tensor, layout: Layout) -> None:
        """Give an existing tensor other memory, as the run did. Call it after every `fill`."""
        data = torch.as_tensor(self.create(layout, is_parameter=False))
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(data.shape, dtype=data.dtype)
        tensor.grad = None
        tensor.data = data.to(tensor.device)

    def create(self, layout: Layout, is_parameter: bool) -> Array:
        """Make an array that the run made after its start. Call it after every `fill`."""
        saved_block = self._blocks[layout.block]
        if is_parameter and layout.block in self._existing:
            # An optimiser had moved it into a flat buffer, which the optimiser lays out anew.
            saved = torch.as_tensor(_view(saved_block, layout))
            return saved.to(self._device_of(layout), copy=True)
        if layout.block not in self._live_blocks:
            shared = self._shared_buffer(layout.block)
            if shared is None:
                shared = saved_block.to(self._device_of(layout), copy=True)
            self._live_blocks[layout.block] = shared
        array = _view(self._live_blocks[layout.block], layout)
        if layout.block in self._existing:
            _write(array, _view(saved_block, layout))
        return array

    def _shared_buffer(self, block: int) -> Tensor | None:
        """Return the memory of a block's existing arrays, if they lie in it as they did."""
        existing = self._existing.get(block)
        if not existing:
            return None
        buffers = [_buffer_of(_in_one_piece(array)) for array, _ in existing]
        buffer = max(buffers, key=lambda candidate: candidate.nbytes)
        if buffer.nbytes != self._blocks[block].nbytes:
            return None
        for array, saved in existing:
            now = _layout(array, buffer, block)
            if (now.offset, now.strides) != (saved.offset, saved.strides):
                return None
        return buffer

    def _device_of(self, layout: Layout) -> torch.device:
        return self._device if layout.on_accelerator else torch.device("cpu")


def digest(array: Array) -> str:
    """Return a hash of an array's shape, type and values."""
    if isinstance(array, Tensor):
        flat = array.detach().cpu().resolve_conj().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    else:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{tuple(array.shape)} {array.dtype} {hashlib.sha256(data.data).hexdigest()}"


def is_strided(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary view of memory."""
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def is_rebound(tensor: Tensor, alias: Tensor | None) -> bool:
    """Whether a tensor has other memory than when `alias` was detached from it."""
    if alias is None:  # It was lazy.
        return True
    before = (alias.data_ptr(), alias.shape, alias.stride(), alias.dtype)
    return before != (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _write(array: Array, values: Any) -> None:
    if isinstance(array, np.ndarray):
        if array.flags.writeable:
            array[...] = values
        return
    # Torch refuses to write to an expanded dimension, whose elements share an address.
    once = tuple(slice(None if step else 1) for step in array.stride())
    with torch.inference_mode(array.is_inference()):
        array.detach()[once].copy_(values[once])


def _in_one_piece(array: Array) -> Array:
    """Return the array, or a copy if its memory can't be described as it is."""
    if isinstance(array, Tensor):
        return array.detach().resolve_conj().resolve_neg()
    owner = _owner_of(array)
    if isinstance(owner, Tensor) or (owner.flags.forc and owner.flags.writeable):
        return array
    return array.copy()


def _owner_of(array: np.ndarray) -> Array:
    """Return the array or tensor of which a NumPy array is a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base if isinstance(array.base, Tensor) else array


def _buffer_of(array: Array) -> Tensor:
    """Return all the memory of which an array is a view, as a flat tensor."""
    owner = array if isinstance(array, Tensor) else _owner_of(array)
    if isinstance(owner, np.ndarray):
        return torch.from_numpy(np.asarray(owner).ravel(order="K").view(np.uint8))
    # It keeps its dtype, as `torch.save` refuses one storage under two of them.
    storage = owner.untyped_storage()
    flat = torch.empty(0, dtype=owner.dtype, device=owner.device)
    return flat.set_(storage, 0, (storage.nbytes() // flat.itemsize,), (1,))


def _contains(block: Tensor, buffer: Tensor) -> bool:
    """Whether `buffer`, which starts no earlier than `block`, lies within it."""
    ends_within = buffer.data_ptr() + buffer.nbytes <= block.data_ptr() + block.nbytes
    return block.device == buffer.device and ends_within


def _layout(array: Array, block: Tensor, number: int) -> Layout:
    if isinstance(array, Tensor):
        address, dtype = array.data_ptr(), array.dtype
        strides = tuple(step * array.itemsize for step in array.stride())
    else:
        address, dtype = array.ctypes.data, npy_format.dtype_to_descr(array.dtype)  # type: ignore[assignment]
        strides = array.strides
    offset = address - block.data_ptr() if array.nbytes else 0
    return Layout(number, offset, tuple(array.shape), strides, dtype, not block.is_cpu)


def _view(block: Tensor, layout: Layout) -> Any:
    if isinstance(layout.dtype, torch.dtype):
        view = torch.empty(0, dtype=layout.dtype, device=block.device)
        strides = [step // view.itemsize for step in layout.strides]
        offset = layout.offset // view.itemsize
        return view.set_(block.untyped_storage(), offset, layout.shape, strides)
    dtype = npy_format.descr_to_dtype(layout.dtype)
    if dtype.hasobject:
        raise ValueError("an array of objects can't be read from bytes")
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    data = block.cpu().view(torch.uint8).numpy()
    return np.ndarray(layout.shape, dtype, data, layout.offset, layout.strides)
