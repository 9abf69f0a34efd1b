"""Telling a user's code from that of torch, torchgrid and Python, and naming places in it."""

import functools
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType

from torchgrid.compiler.reporting import first_line


class Untraceable(BaseException):
    """Code must run eager. It is no `Exception`, so that the code's own handlers let it pass."""


class BuildFailed(Untraceable):
    """Code must run eager because the compiler failed on it."""


def package_of(module_name: object) -> str:
    """Return the top-level package of a module's dotted name."""
    return str(module_name).partition(".")[0]


def is_standard(module_name: object) -> bool:
    """Return whether a module belongs to Python's standard library."""
    package = package_of(module_name)
    if package == "typing_extensions":  # It patches `typing`.
        return True
    return package in sys.stdlib_module_names or package.startswith("namedtuple_")


def is_framework(module_name: object) -> bool:
    """Return whether a module belongs to torch or torchgrid."""
    return package_of(module_name) in ("torch", "torchgrid")


@functools.cache
def is_user_module(module_name: str | None) -> bool:
    """Return whether a module is the user's, which includes any third-party library."""
    return not is_framework(module_name) and not is_standard(module_name)


def has_user_class(value: object) -> bool:
    """Return whether an object's class, or any base of it, is the user's."""
    return any(is_user_module(base.__module__) for base in type(value).__mro__)


def is_user_frame(frame: FrameType) -> bool:
    """Return whether a frame runs the user's code."""
    return is_user_module(frame.f_globals.get("__name__"))


def at_line(code: CodeType, line: int) -> str:
    """Return the end of a message that names a line, such as ", at net.py:14"."""
    return f", at {Path(code.co_filename).name}:{line}"


def at_user_frame(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Name the line of the first frame that is the user's, or return "" if there is none."""
    for frame, line in frames:
        if is_user_frame(frame):
            return at_line(frame.f_code, line)
    return ""


def describe_error(error: Exception) -> str:
    """Return an error's first line, and the place in the user's code where it was raised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    return first_line(error) + at_user_frame(reversed(frames))
