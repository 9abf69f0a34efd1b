"""Immutable values, such as a date or a NumPy scalar, written as plain values and read back."""

import datetime
import decimal
import fractions
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_LARGEST_INT = 2**256  # `torch.load` refuses integers of some hundreds of bytes


class Codec(NamedTuple):
    """How one type is written and read."""

    cls: Any
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def is_plain(value: object) -> bool:
    """Whether a checkpoint holds a value as it is."""
    if type(value) is int:
        return abs(value) < _LARGEST_INT
    return value is None or type(value) in (bool, float, str)


def is_plain_tuple(value: Any) -> bool:
    """Whether it is a tuple of plain values, such as a cell's position."""
    return type(value) is tuple and all(map(is_plain, value))


def codec_name(value: object) -> str | None:
    """Return the key in `CODECS` of a value's type, if it has one."""
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        return "NumPy scalar"
    if isinstance(value, np.dtype) and value.names is None:
        return "NumPy dtype"
    if type(value) is slice and not is_plain_tuple((value.start, value.stop, value.step)):
        return None
    return _NAMES.get(type(value))


def _numpy_scalar(parts: tuple[str, str]) -> Any:
    return np.frombuffer(bytes.fromhex(parts[1]), parts[0])[0]


def _numpy_scalar_parts(scalar: np.generic) -> tuple[str, str]:
    array = np.array([scalar])
    return array.dtype.str, array.tobytes().hex()


def _bounds(value: range | slice) -> tuple[Any, Any, Any]:
    return value.start, value.stop, value.step


CODECS = {
    "int": Codec(int, hex, lambda text: int(text, 16)),
    "complex": Codec(complex, repr, complex),
    "bytes": Codec(bytes, lambda data: data.decode("latin-1"), lambda text: text.encode("latin-1")),
    "range": Codec(range, _bounds, lambda bounds: range(*bounds)),
    "slice": Codec(slice, _bounds, lambda bounds: slice(*bounds)),
    "decimal": Codec(decimal.Decimal, str, decimal.Decimal),
    "fraction": Codec(fractions.Fraction, str, fractions.Fraction),
    "date": Codec(datetime.date, str, datetime.date.fromisoformat),
    "datetime": Codec(datetime.datetime, str, datetime.datetime.fromisoformat),
    "timedelta": Codec(
        datetime.timedelta,
        lambda span: (span.days, span.seconds, span.microseconds),
        lambda parts: datetime.timedelta(*parts),
    ),
    "path": Codec(type(pathlib.Path()), str, pathlib.Path),
    "device": Codec(torch.device, str, torch.device),
    "dtype": Codec(torch.dtype, lambda dtype: dtype, lambda dtype: dtype),
    "size": Codec(torch.Size, tuple, torch.Size),
    "NumPy dtype": Codec(np.dtype, lambda dtype: dtype.str, np.dtype),
    "NumPy scalar": Codec(np.generic, _numpy_scalar_parts, _numpy_scalar),
}
_NAMES = {codec.cls: name for name, codec in CODECS.items()}

OF_THE_MACHINE = ("path", "device")
"""A resume may be on another machine, so these keep the values that the new process gave them."""
