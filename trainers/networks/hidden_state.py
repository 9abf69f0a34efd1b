"""The two forms of a hidden state: as its owner declares it, and as one flat tensor.

A network declares its hidden state in the attribute `memory_size`, and a recurrent cell in `size`.
The declaration is one of:

- A whole number `H`. The hidden state of `N` environments is then one tensor `[N, H]`.
- A dict of shapes by name, such as `{"map": (9, 9), "cell": 64}`. The hidden state is then a dict
  of tensors, here `[N, 9, 9]` and `[N, 64]`. An entry may be such a dict itself.

The trainers store, reset and slice every hidden state as one *flat* tensor of floats, which joins
the declared tensors in the order of their declaration. So every declared tensor holds floats, and
starts as zeros.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from torchgrid.errors import InputError

StateSize: TypeAlias = int | Mapping[str, "StateSize | Sequence[int]"]
"""The declaration of one environment's hidden state: a length, or a dict of shapes."""

HiddenState: TypeAlias = Tensor | dict[str, Any]
"""A hidden state in its declared form: one tensor, or a dict of tensors."""


def unpack(network: nn.Module, flat: Tensor) -> HiddenState:
    """Turn a flat hidden state `[..., H]` into what the network's `forward` takes.

    That is `flat` itself, or a dict of views of it, each `[..., *shape]`.
    """
    return split_state(declared_size(network), flat)


def pack(network: nn.Module, state: HiddenState) -> Tensor:
    """Turn a hidden state that the network's `forward` has returned into a flat one, `[N, H]`.

    Raises:
        InputError: It differs from the network's `memory_size`.
    """
    return join_state(declared_size(network), state)


def declared_size(network: nn.Module) -> StateSize:
    """Return a network's attribute `memory_size`, or 0 if it has none."""
    return getattr(network, "memory_size", 0)


def flat_size(size: StateSize, attribute: str = "memory_size") -> int:
    """Return the length of one environment's flat hidden state.

    Args:
        size: The declaration.
        attribute: The name of the declaration, for an error message.

    Raises:
        InputError: `size` is not a valid declaration.
    """
    if isinstance(size, Mapping):
        return sum(_entry_sizes(size, attribute))
    length = _as_whole_number(size)
    if length is None or length < 0:
        raise InputError(
            f"{attribute} must be one whole number, not {size!r}. For other shapes or several "
            'tensors, use a dict such as {"map": (9, 9), "cell": 64}'
        )
    return length


def split_state(size: StateSize, flat: Tensor) -> HiddenState:
    """Turn a flat hidden state `[..., H]` into the form that `size` declares, without copying."""
    if not isinstance(size, Mapping):
        return flat
    parts = flat.split(_entry_sizes(size, "memory_size"), -1)
    state: dict[str, Any] = {}
    for (name, entry), part in zip(size.items(), parts, strict=True):
        if isinstance(entry, Mapping):
            state[name] = split_state(entry, part)
        else:
            state[name] = part.view(*flat.shape[:-1], *_shape(entry, name))
    return state


def join_state(size: StateSize, state: HiddenState) -> Tensor:
    """Turn the hidden state of `N` environments, in the form that `size` declares, into `[N, H]`.

    Raises:
        InputError: A dict was declared, and a name, a shape or a dtype differs from it.
    """
    if not isinstance(size, Mapping):
        if not isinstance(state, Tensor):
            raise InputError(
                f"the returned memory is a {type(state).__name__}, and one tensor was declared: "
                "return a tensor, or declare a dict of shapes"
            )
        return state
    parts = _flatten_entries(size, state, "memory")
    if any(part.shape[0] != parts[0].shape[0] for part in parts):
        lengths = [part.shape[0] for part in parts]
        raise InputError(
            f"the returned memory's tensors have the lengths {lengths}: give each of them the "
            "environments as its first dimension"
        )
    return torch.cat(parts, 1)


def _flatten_entries(size: Mapping[str, Any], state: object, path: str) -> list[Tensor]:
    """Check a dict of tensors against its declaration, and return each as `[N, length]`."""
    if not isinstance(state, Mapping) or set(state) != set(size):
        found = f"has {list(state)}" if isinstance(state, Mapping) else f"is a {_kind(state)}"
        raise InputError(f"the returned {path} {found}: return a dict with the keys {list(size)}")
    parts = []
    for name, entry in size.items():
        entry_path = f"{path}[{name!r}]"
        if isinstance(entry, Mapping):
            parts += _flatten_entries(entry, state[name], entry_path)
        else:
            parts.append(_flatten_tensor(_shape(entry, entry_path), state[name], entry_path))
    return parts


def _flatten_tensor(shape: tuple[int, ...], tensor: object, path: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dim() == 0 or tensor.shape[1:] != shape:
        expected = ", ".join(["N", *map(str, shape)])
        raise InputError(f"the returned {path} is a {_kind(tensor)}: return a tensor [{expected}]")
    if not tensor.is_floating_point():
        raise InputError(
            f"the returned {path} has the dtype {tensor.dtype}, and a hidden state holds only "
            "floats: return it with .float(), which is exact for whole numbers up to 2**24"
        )
    return tensor.reshape(tensor.shape[0], math.prod(shape))


def _entry_sizes(size: Mapping[str, Any], path: str) -> list[int]:
    """Return how many numbers each entry of a declaration holds for one environment."""
    if not size or not all(isinstance(name, str) for name in size):
        raise InputError(f"{path} must have at least one entry, and strings as keys, not {size!r}")
    lengths = []
    for name, entry in size.items():
        entry_path = f"{path}[{name!r}]"
        if isinstance(entry, Mapping):
            lengths.append(sum(_entry_sizes(entry, entry_path)))
        else:
            lengths.append(math.prod(_shape(entry, entry_path)))
    return lengths


def _shape(entry: object, path: str) -> tuple[int, ...]:
    """Return the shape that an entry declares. A number stands for a vector of that length."""
    declared_lengths = entry if isinstance(entry, tuple | list) else [entry]
    shape = []
    for declared_length in declared_lengths:
        length = _as_whole_number(declared_length)
        if length is None or length < 1:
            raise InputError(
                f"{path} must be a shape of positive whole numbers, such as 64 or (9, 9), not "
                f"{entry!r}. It takes no dtype, since a hidden state holds only floats"
            )
        shape.append(length)
    return tuple(shape)


def _as_whole_number(value: Any) -> int | None:
    try:
        return operator.index(value)
    except TypeError:
        return None


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"tensor {list(value.shape)}"
    return type(value).__name__
