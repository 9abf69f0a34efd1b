"""Turning a user's objects into tensors and plain values for a checkpoint, and back."""

import collections
import inspect
import random
import warnings
from collections.abc import Collection, Iterable
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import pydantic
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from torchgrid.trainers.seeding import derived_seed

KIND = "__kind__"
"""The key that marks a dict which stands for something else."""
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)
_CONSTANT = (pydantic.BaseModel, PurePath, Enum, range, slice, frozenset)
_OF_MODULES = frozenset(vars(nn.Module()))
_LIBRARIES = ("torch", "torchrl", "tensordict", "torchgrid")
_KEPT = {KIND: "kept"}  # what the constructor made stays


def pack_attributes(owner: object, but: Collection[str], known: Iterable[object]) -> dict[str, Any]:
    """Pack the attributes that `but` does not name. The `known` objects are saved elsewhere."""
    return _Packer(owner, known).attributes(owner, type(owner).__name__, but)


def pack(value: object, name: str) -> Any:
    return _Packer(value, ()).pack(value, name)


def load_attributes(owner: object, saved: dict[str, Any], device: torch.device) -> None:
    _Loader(device).attributes(owner, saved)


def load(value: object, saved: Any, device: torch.device) -> None:
    _Loader(device).load(value, saved)


def of_state_dict(state: Any) -> dict[str, Any]:
    """What `pack` gives for an object that has nothing to save but this plain `state_dict`."""
    return {KIND: "object", "state": state, "packed": False, "attributes": {}}


class _Packer:
    def __init__(self, owner: object, known: Iterable[object]) -> None:
        self._home, self._seen = _package(owner), {id(each): each for each in known}

    def attributes(self, owner: object, path: str, but: Collection[str] = ()) -> dict[str, Any]:
        self._seen[id(owner)] = owner
        return {k: self.pack(v, f"{path}.{k}") for k, v in vars(owner).items() if k not in but}

    def pack(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return value.detach() if value.is_cpu else {KIND: "on device", "value": value.detach()}
        if isinstance(value, TensorDict):
            own = {"value": self.pack(value.to_dict(), path), "size": [*value.batch_size]}
            return {KIND: "tensordict", **own}
        if isinstance(value, dict) and all(map(_is_plain, value)):
            return {key: self.pack(each, f"{path}[{key!r}]") for key, each in value.items()}
        if type(value) in (list, tuple, set, collections.deque):
            items = [self.pack(each, f"{path}[...]") for each in value]
            most = getattr(value, "maxlen", None)
            return {KIND: type(value).__name__, "value": items, "most": most}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {KIND: "array", "value": torch.from_numpy(np.array(value))}
        if isinstance(value, torch.Generator):
            return {KIND: "generator", "value": value.get_state()}
        if isinstance(value, random.Random):
            return {KIND: "generator", "value": value.getstate()}
        if isinstance(value, np.random.Generator):
            return {KIND: "generator", "value": self.pack(value.bit_generator.state, path)}
        return (
            _KEPT
            if id(value) in self._seen or isinstance(value, type)
            else self._object(value, path)
        )

    def _object(self, value: Any, path: str) -> Any:
        self._seen[id(value)] = value
        if _package(value) == "torchgrid" and hasattr(value, "get_state"):  # an environment
            started = getattr(value, "sim", value).started
            return {KIND: "sim", "value": value.get_state().to_dict()} if started else _KEPT
        if hasattr(value, "state_dict"):
            state = value.state_dict()
            packed = of_state_dict(state)
            if not _is_plain(state):
                packed |= {"state": self.pack(state, path), "packed": True}
            for name, module in value.named_modules() if isinstance(value, nn.Module) else ():
                if _package(module) not in _LIBRARIES:  # a module saves no optimiser or counter
                    packed["attributes"][name] = self.attributes(module, path, _OF_MODULES)
            return packed
        if _package(value) == "torchgrid" and type(getattr(value, "state", None)) is dict:
            return {KIND: "instance", "value": {"state": self.pack(value.state, path)}}  # a bonus
        if _package(value) == "torchgrid" or isinstance(value, _CONSTANT):
            return _KEPT
        own = _package(value) in (self._home, "__main__") or self._home == "torchgrid"
        if own and hasattr(value, "__dict__") and not inspect.isroutine(value):
            return {KIND: "instance", "value": self.attributes(value, path)}
        if not callable(value):
            warnings.warn(
                f"{path}, a {type(value).__name__}, can't be saved, so a resume makes it anew: "
                "give it a state_dict, or keep what changes in tensors",
                stacklevel=2,
            )
        return _KEPT


class _Loader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._filled = device, set[int]()

    def attributes(self, owner: object, saved: dict[str, Any]) -> None:
        for name, each in saved.items():
            if name in vars(owner) or not (isinstance(each, dict) and each.get(KIND) == "kept"):
                vars(owner)[name] = self.load(vars(owner).get(name), each, name)

    def load(self, now: Any, saved: Any, name: str = "") -> Any:
        """Return the restored value. That is `now` itself wherever it can be changed in place."""
        if isinstance(saved, Tensor):
            return self._tensor(now, saved)
        if not isinstance(saved, dict):
            return saved
        kind, value = saved.get(KIND), saved.get("value")
        if kind is None:
            old, now = (dict(now), now) if isinstance(now, dict) else ({}, {})
            now.clear()
            for key, each in saved.items():
                now[key] = self.load(old.get(key), each, name)
            return now
        if kind in ("list", "tuple", "set", "deque"):
            old = dict(enumerate(now)) if isinstance(now, list | tuple) else {}
            items = [self.load(old.get(i), each, name) for i, each in enumerate(saved["value"])]
            makers: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
            return (
                makers[kind](items) if kind in makers else collections.deque(items, saved["most"])
            )
        if kind == "on device":
            return self._tensor(now, saved["value"].to(self._device))
        if kind == "tensordict":
            return TensorDict(self.load(None, value), saved["size"])
        if kind == "array":
            return saved["value"].numpy()[()]
        if now is not None:
            self._into(now, saved)
        elif kind != "kept":
            warnings.warn(f"{name} starts afresh, as __init__ did not make it", stacklevel=2)
        return now

    def _into(self, now: Any, saved: dict[str, Any]) -> None:
        kind, value = saved[KIND], saved.get("value", {})
        if kind == "object":
            state = saved["state"]
            now.load_state_dict(self.load(None, state) if saved["packed"] else state)
            for name, attributes in saved["attributes"].items():
                self.attributes(now.get_submodule(name), attributes)
        elif kind == "instance":
            self.attributes(now, value)
        elif kind == "sim":
            now.set_state(TensorDict(value, device=now.device))
        elif isinstance(now, torch.Generator):
            if value.shape == now.get_state().shape:
                now.set_state(value)
            else:  # it was saved on another kind of device
                now.manual_seed(derived_seed(*value[:16].tolist()))
        elif isinstance(now, random.Random):
            now.setstate(value)
        elif isinstance(now, np.random.Generator):
            now.bit_generator.state = self.load(None, value)

    def _tensor(self, now: Any, saved: Tensor) -> Tensor:
        """In place, so that views and an optimiser's references hold. A tensor that two attributes
        shared at first is filled only once.
        """
        alike = isinstance(now, Tensor) and (now.shape, now.dtype) == (saved.shape, saved.dtype)
        if (
            not alike
            or not now.is_contiguous()
            or (id(now) in self._filled and not now.equal(saved.to(now)))
        ):
            return saved
        self._filled.add(id(now))
        now.detach().copy_(saved)
        return now


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it as it is."""
    if type(value) in (dict, collections.OrderedDict):
        return all(map(_is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (*_PLAIN, Tensor, nn.Parameter)
