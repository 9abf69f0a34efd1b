"""Compressing arrays and texts so that they fit in JSON. `unpack` in web/data.js undoes it."""

import base64
import json
import math
import zlib
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike

ElementType = Literal["uint16", "uint32", "float32"]

_PROBABILITY_SCALE = 65535  # web/panel.js has the same number.


class Packed(TypedDict):
    """An array or a JSON value."""

    type: ElementType | Literal["json"]
    data: str  # The bytes, compressed by zlib and then written in base64.
    shape: NotRequired[list[int]]


def pack_array(values: ArrayLike, element_type: ElementType) -> Packed:
    """Pack an array, a list or a CPU tensor."""
    little_endian = np.dtype(element_type).newbyteorder("<")
    array = np.asarray(values).astype(little_endian)
    return {"type": element_type, "data": _compress(array.tobytes()), "shape": list(array.shape)}


def pack_indices(indices: ArrayLike) -> Packed:
    """Pack integers that are not negative, in two bytes each if they fit."""
    largest = np.asarray(indices).max(initial=0)
    return pack_array(indices, "uint16" if largest < 2**16 else "uint32")


def pack_probabilities(probabilities: ArrayLike) -> Packed:
    """Pack numbers from 0 to 1 in two bytes each, which changes none by more than 0.00001."""
    return pack_array(np.rint(np.asarray(probabilities) * _PROBABILITY_SCALE), "uint16")


def pack_json(value: Any) -> Packed:
    """Pack any value that JSON can hold."""
    return {"type": "json", "data": _compress(json.dumps(value).encode())}


def json_number(value: object) -> float | None:
    """Return a number with six significant digits. Anything but a finite number gives None."""
    if isinstance(value, int | float) and math.isfinite(value):
        return float(f"{value:.6g}")
    return None


def _compress(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()
