"""Text for the values that have no parts to follow: numbers, strings, tensors and generators."""

import enum
import io
import os
import random
import re
import sys
import types
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchgrid.engine.hashing import digest_of

ARRAYS = (Tensor, np.ndarray)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, types.EllipsisType)
_LONGEST_TEXT = 60
_LONGEST_STRING = 20
_MOST_ELEMENTS_SHOWN = 4
_SECRET_NAME = re.compile("key|token|secret|passw|credential|auth", re.IGNORECASE)


def is_literal(value: Any) -> bool:
    """Return whether the value is a scalar, or a list or tuple of them, so its repr is exact."""
    if type(value) in (list, tuple):
        return all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS


def leaf_text(value: Any, path: str) -> str | None:
    """Return short text that differs whenever the value does, or None if the value has parts."""
    if isinstance(value, PurePath):
        value = str(value)
    if is_literal(value):
        return _literal_text(value, path)
    if isinstance(value, np.generic | torch.dtype | torch.device | torch.Size | enum.Flag):
        return shortened(repr(value))
    if isinstance(value, Tensor):
        return _tensor_text(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _array_text(str(value.dtype), value, digest_of(value.tobytes()))
    if _is_process_state(value):
        return f"the process's {type(value).__name__}"
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        return f"generator {digest_of(_generator_state(value))}"
    if isinstance(value, io.IOBase) and _is_output(value):
        return "an output file"
    if isinstance(value, RemovableHandle):  # its id counts the hooks of the whole process
        return "a hook's handle"
    return None


def shortened(text: str) -> str:
    """Return the text, or if it is long, its start and a digest of all of it."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}… {digest_of(text)}"


def is_freshly_seeded(generator: Any, seed: int) -> bool:
    """Return whether one of the `GENERATORS` was seeded with `seed`, and has drawn nothing yet."""
    fresh: Any
    if isinstance(generator, torch.Generator):
        fresh = torch.Generator(generator.device).manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        fresh = np.random.default_rng(seed)
    elif isinstance(generator, np.random.RandomState):
        fresh = np.random.RandomState(seed % 2**32)
    else:
        fresh = random.Random(seed)
    return _generator_state(generator) == _generator_state(fresh)


def _literal_text(value: Any, path: str) -> str:
    """Records are shared, so a string that could be a password is stored only as a digest."""
    items = value if isinstance(value, list | tuple) else [value]
    lengths = [len(item) for item in items if isinstance(item, str | bytes)]
    if lengths and (max(lengths) > _LONGEST_STRING or _SECRET_NAME.search(path)):
        return f"text {digest_of(value)}"
    return shortened(repr(value))


def _tensor_text(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "an uninitialised tensor"
    dense = tensor.detach().to_dense()
    kind = str(tensor.dtype).removeprefix("torch.")
    if tensor.requires_grad:
        kind = f"trainable {kind}"
    return _array_text(kind, dense, digest_of(dense.clone(memory_format=torch.contiguous_format)))


def _array_text(kind: str, array: Tensor | np.ndarray, digest: str) -> str:
    if np.prod(array.shape) <= _MOST_ELEMENTS_SHOWN:
        return f"{kind} {array.tolist()}"
    return f"{kind} {list(array.shape)} {digest}"


def _is_process_state(value: Any) -> bool:
    """The run seeds the global generators, and environment variables are recorded by name."""
    python_generator = random.random.__self__  # type: ignore[attr-defined]
    numpy_generator = np.random.random.__self__  # type: ignore[attr-defined]
    shared = (python_generator, numpy_generator, torch.default_generator, os.environ)
    return any(value is state for state in shared)


def _is_output(file: io.IOBase) -> bool:
    if any(file is stream for stream in (sys.stdout, sys.stderr)):
        return True
    return file.closed or not file.readable()


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    with np.printoptions(threshold=2**16):
        return repr(state)
