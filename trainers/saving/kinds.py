"""The kinds of object that a checkpoint can hold, and how each is taken apart and put together.

An object is a header of plain values, a list of items, and its attributes. Items and attributes are
objects in turn.
"""

import array
import collections
import enum
import functools
import inspect
import itertools
import json
import random
import types
import weakref
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

from torchgrid.trainers.saving import attributes, values
from torchgrid.trainers.saving.code import GlobalVariable, variable_contents


class Kind:
    """The base class of the kinds. By itself, it is an object that has only attributes.

    Attributes:
        name: What a checkpoint calls it.
        has_attributes: Whether its attributes are saved.
        has_class: Whether `create` needs its class.
        is_mutable: Whether an object that exists is filled in place.
        needs_items: Whether `create` is given the items. Otherwise it makes an empty object for
            `fill`, which lets an object contain itself.
        can_create: Whether a resume can make one that the run made after its start.
    """

    name = "instance"
    has_attributes = True
    has_class = True
    is_mutable = True
    needs_items = False
    can_create = True

    def header(self, value: Any) -> Any:
        """Return the part of the state that is plain values."""
        return None

    def items(self, value: Any) -> list[Any]:
        """Return the objects that it contains."""
        return []

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        """Make an object without running a constructor that is written in Python."""
        return native_base(cls).__new__(cls)

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        """Give an object its saved header and items."""


class Fixed(Kind):
    """An object with no state to save, such as a logger. A resume uses the new process's own."""

    name = "fixed"
    has_attributes = has_class = can_create = False


class Opaque(Fixed):
    """An object whose state can't be read, such as a generator function's iterator."""

    name = "opaque"


class Definition(Kind):
    """A class or a function. A checkpoint names it, and holds only its changed attributes."""

    name = "definition"
    has_class = False


class Variable(Fixed):
    """A module's variable or a closure's cell. Its one item is its value."""

    name = "variable"

    def items(self, value: Any) -> list[Any]:
        return variable_contents(value)

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        if isinstance(value, GlobalVariable):
            value.namespace.pop(value.name, None)
            if items:
                value.namespace[value.name] = items[0]
        elif items:
            value.cell_contents = items[0]
        elif variable_contents(value):
            del value.cell_contents


class Stateful(Kind):
    """An object with a `state_dict` of its own, which is its one item."""

    name = "stateful"
    can_create = False

    def items(self, value: Any) -> list[Any]:
        getter, _ = self._methods(value)
        return [getter()]

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        _, setter = self._methods(value)
        if not isinstance(value, ReplayBuffer) or value._rng is None:
            setter(items[0])
            return
        # TorchRL would make a new generator, which the buffer would no longer share with its owner.
        generator = value._rng
        setter(items[0])
        generator.set_state(value._rng.get_state())
        value.set_rng(generator)

    def _methods(self, value: Any) -> list[Any]:
        return [getattr(value, name) for name in attributes.state_methods(type(value)) or ()]


class Environment(Fixed):
    """A `Sim` or an environment. Its one item is a snapshot, if it has started."""

    name = "environment"

    def items(self, value: Any) -> list[Any]:
        sim = getattr(value, "sim", value)
        return [sim.get_state().to_dict()] if sim.started else []

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        if items:
            sim = getattr(value, "sim", value)
            sim.set_state(TensorDict(items[0], device=sim.device))


class Array(Kind):
    """A tensor or a NumPy array. `arrays.py` saves its memory. Its one item is any gradient."""

    name = "array"
    has_attributes = has_class = False

    def header(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        has_zero_gradient = self._gradient(value) is not None and not self.items(value)
        requires_grad = value.requires_grad and value.is_leaf
        return isinstance(value, torch.nn.Parameter), requires_grad, has_zero_gradient

    def items(self, value: Any) -> list[Any]:
        gradient = self._gradient(value)
        if gradient is None or (not gradient.is_sparse and not gradient.any()):
            return []
        return [gradient]

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        if header is None or not value.is_leaf:
            return
        _, requires_grad, has_zero_gradient = header
        value.requires_grad_(requires_grad)
        if items:
            value.grad = items[0].to(value.device)
        elif not has_zero_gradient:
            value.grad = None
        elif value.grad is None:
            value.grad = torch.zeros_like(value)
        else:
            value.grad.zero_()

    def _gradient(self, value: Any) -> torch.Tensor | None:
        return value.grad if isinstance(value, torch.Tensor) and value.is_leaf else None


class SparseTensor(Kind):
    """A sparse tensor, whose items are its indices and its values."""

    name = "sparse tensor"
    has_attributes = has_class = False
    needs_items = True

    def header(self, value: Any) -> Any:
        return tuple(value.shape)

    def items(self, value: Any) -> list[Any]:
        return [value._indices(), value._values()]  # The public ones would merge duplicates.

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return torch.sparse_coo_tensor(items[0], items[1], header, check_invariants=True)

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        with torch.no_grad():
            value.copy_(self.create(None, header, items))


class ObjectArray(Kind):
    """A NumPy array of Python objects."""

    name = "object array"
    has_attributes = has_class = False

    def header(self, value: Any) -> Any:
        return value.shape

    def items(self, value: Any) -> list[Any]:
        return [*value.flat]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return np.empty(header, dtype=object)

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        for index, item in zip(np.ndindex(header), items, strict=True):
            value[index] = item


class Bytes(Kind):
    """A `bytearray` or an `array.array`."""

    name = "bytes"
    has_attributes = has_class = False

    def header(self, value: Any) -> Any:
        type_code = value.typecode if isinstance(value, array.array) else None
        return type_code, bytes(value).decode("latin-1")

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        type_code, text = header
        data = bytearray(text, "latin-1")
        return data if type_code is None else array.array(type_code, data)

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        value[:] = self.create(None, header, items)


class Collection(Kind):
    """A list, a deque or a set. The methods of a subclass are not called."""

    name = "collection"

    def header(self, value: Any) -> Any:
        return value.maxlen if isinstance(value, collections.deque) else None

    def items(self, value: Any) -> list[Any]:
        return [*native_base(type(value)).__iter__(value)]

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        base = native_base(type(value))
        if base is collections.deque:
            base.__init__(value, items, header)
        else:
            base.__init__(value, items)


class Dictionary(Kind):
    """A dict. Its items are its keys and values in turn, and then any default factory."""

    name = "dict"

    def items(self, value: Any) -> list[Any]:
        pairs = [*native_base(type(value)).items(value)]
        items = [*itertools.chain.from_iterable(pairs)]
        if isinstance(value, collections.defaultdict):
            items.append(value.default_factory)
        return items

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        native_base(type(value)).clear(value)
        self.update(value, items)
        if isinstance(value, collections.defaultdict):
            value.default_factory = items[-1]

    def update(self, value: Any, items: list[Any]) -> None:
        """Set some of the entries, and keep the others."""
        set_item = native_base(type(value)).__setitem__
        for key, item in zip(items[::2], items[1::2], strict=False):
            set_item(value, key, item)


class Tensors(Dictionary):
    """A `TensorDict`."""

    name = "tensordict"
    has_attributes = has_class = False
    needs_items = True

    def header(self, value: Any) -> Any:
        names = tuple(value.names) if any(value.names) else None
        return tuple(value.batch_size), names, value.device is not None

    def items(self, value: Any) -> list[Any]:
        return [*itertools.chain.from_iterable(value.items())]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        batch_size, names, has_device = header
        entries = dict(zip(items[::2], items[1::2], strict=True))
        device = items[1].device if has_device and items else None
        return TensorDict(entries, batch_size, device=device, names=names and [*names])

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        entries = dict(zip(items[::2], items[1::2], strict=True))
        same_keys = [*value.keys()] == [*entries]
        if same_keys and all(item is entries[key] for key, item in value.items()):
            return
        with value.unlock_():
            value.clear()
            value.batch_size = header[0]
            for key, item in entries.items():
                value.set(key, item)


class RandomGenerator(Kind):
    """A random generator of Python, or a `RandomState` or a bit generator of NumPy."""

    name = "random generator"

    def header(self, value: Any) -> Any:
        if isinstance(value, random.Random):
            return random.Random.getstate(value)
        if isinstance(value, np.random.RandomState):
            return json.dumps([value.get_state(legacy=False), None], default=_to_list)
        seed = value.seed_seq.state if isinstance(value.seed_seq, np.random.SeedSequence) else None
        return json.dumps([value.state, seed], default=_to_list)

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        if issubclass(cls, random.Random):
            return super().create(cls, header, items)
        state, seed = json.loads(header)
        bits = _BIT_GENERATORS[state["bit_generator"]](seed and np.random.SeedSequence(**seed))
        return np.random.RandomState(bits) if cls is np.random.RandomState else bits

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        if isinstance(value, random.Random):
            random.Random.setstate(value, header)
            return
        state, seed = json.loads(header)
        if isinstance(value, np.random.RandomState):
            value.set_state(state)
            return
        value.state = state
        if seed is not None and seed["n_children_spawned"] != value.seed_seq.n_children_spawned:
            value.__setstate__((state, np.random.SeedSequence(**seed)))


class NumpyGenerator(Kind):
    """NumPy's `Generator`, whose state is all in its bit generator."""

    name = "NumPy generator"
    has_attributes = has_class = False
    needs_items = True

    def items(self, value: Any) -> list[Any]:
        return [value.bit_generator]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return np.random.Generator(items[0])


class SeedSequence(Kind):
    """NumPy's `SeedSequence`, which counts the children that it has spawned."""

    name = "seed sequence"
    has_attributes = has_class = False

    def header(self, value: Any) -> Any:
        return json.dumps(value.state, default=_to_list)

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return np.random.SeedSequence(0)

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        value.__init__(**json.loads(header))


class TorchGenerator(Kind):
    """A `torch.Generator`."""

    name = "torch generator"
    has_attributes = has_class = False

    def header(self, value: Any) -> Any:
        return value.device.type, value.get_state().numpy().tobytes().hex()

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        is_available = torch.get_device_module(header[0]).is_available()
        return torch.Generator(header[0] if is_available else "cpu")

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        device_type, state = header
        if device_type == value.device.type:
            value.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        else:  # Each kind of device has its own algorithm, so the state can only be a seed.
            value.manual_seed(random.Random(state).getrandbits(63))


class Partial(Kind):
    """A `functools.partial`."""

    name = "partial"
    has_class = False
    needs_items = True

    def items(self, value: Any) -> list[Any]:
        return [value.func, value.args, value.keywords]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return functools.partial(items[0])

    def fill(self, value: Any, header: Any, items: list[Any]) -> None:
        value.__setstate__((*items, vars(value)))


class Immutable(Kind):
    """A tuple, a frozenset, or a subclass of one of them or of a number or a string."""

    name = "immutable"
    is_mutable = False
    needs_items = True

    def header(self, value: Any) -> Any:
        base = native_base(type(value))
        return base.__getnewargs__(value) if base in (int, float, str) else None

    def items(self, value: Any) -> list[Any]:
        if not isinstance(value, tuple | frozenset):
            return []
        return [*native_base(type(value)).__iter__(value)]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return native_base(cls).__new__(cls, items if header is None else header[0])


class Value(Kind):
    """A value that `values.py` can write."""

    name = "value"
    has_attributes = has_class = is_mutable = False

    def header(self, value: Any) -> Any:
        name = values.codec_name(value)
        assert name is not None
        return name, values.CODECS[name].encode(value)

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        return values.CODECS[header[0]].decode(header[1])


class EnumMember(Kind):
    """A member of an `Enum`, or a combination of flags."""

    name = "enum"
    has_attributes = is_mutable = False

    def header(self, value: Any) -> Any:
        return value.value if isinstance(value, enum.Flag) else value.name

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        if not issubclass(cls, enum.Enum):
            raise TypeError(f"{cls.__name__} is no longer an Enum")
        return cls(header) if issubclass(cls, enum.Flag) else cls[header]


class Method(Kind):
    """A bound method. Its one item is the object that it is bound to."""

    name = "method"
    has_attributes = has_class = False
    needs_items = True

    def header(self, value: Any) -> Any:
        return getattr(value, "__name__", "")

    def items(self, value: Any) -> list[Any]:
        return [value.__self__]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        owner = items[0]
        method = inspect.getattr_static(type(owner), header)
        if values.codec_name(owner) or not inspect.isroutine(method):
            raise TypeError(f"a checkpoint can't name the method {header!r}")
        return cast(Any, method).__get__(owner)


class WeakReference(Kind):
    """A weak reference. Its one item is its target."""

    name = "weak reference"
    has_attributes = has_class = False
    needs_items = True

    def items(self, value: Any) -> list[Any]:
        return [weakref.ref.__call__(value)]

    def create(self, cls: Any, header: Any, items: list[Any]) -> Any:
        # An empty set stands in for a target that has died, since it dies at once too.
        return weakref.ref(set() if items[0] is None else items[0])


@attributes.cached_by_class
def native_base(cls: type) -> Any:
    """Return the nearest base class that is written in C, such as `dict` or `object`."""
    if issubclass(cls, collections.OrderedDict):  # It has no `__new__` of its own.
        return collections.OrderedDict
    constructors = ((base, vars(base).get("__new__")) for base in cls.__mro__)
    return next(base for base, new in constructors if isinstance(new, types.BuiltinFunctionType))


def _to_list(value: np.ndarray | np.generic) -> Any:
    return value.tolist()


_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}

INSTANCE = Kind()
FIXED = Fixed()
OPAQUE = Opaque()
DEFINITION = Definition()
VARIABLE = Variable()
STATEFUL = Stateful()
ENVIRONMENT = Environment()
ARRAY = Array()
SPARSE_TENSOR = SparseTensor()
OBJECT_ARRAY = ObjectArray()
BYTES = Bytes()
COLLECTION = Collection()
DICTIONARY = Dictionary()
TENSORS = Tensors()
RANDOM_GENERATOR = RandomGenerator()
NUMPY_GENERATOR = NumpyGenerator()
SEED_SEQUENCE = SeedSequence()
TORCH_GENERATOR = TorchGenerator()
PARTIAL = Partial()
IMMUTABLE = Immutable()
VALUE = Value()
ENUM_MEMBER = EnumMember()
METHOD = Method()
WEAK_REFERENCE = WeakReference()

BY_NAME = {kind.name: kind for kind in [*globals().values()] if isinstance(kind, Kind)}
