"""The error for input that a user can correct, the warning for input that has no effect, and the
checks that raise them.
"""

import contextlib
import difflib
import importlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """A `ValueError` for input that can't be used. The message says what to change."""


class UnknownOption(InputError):
    """An option that the game does not have.

    Attributes:
        option: The name that was given.
    """

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


class UnexpectedKeyword(InputError, TypeError):
    """An unknown option of a Gymnasium environment, for which callers expect Python's TypeError."""


class Echo(InputError):
    """The error of another process of the same run, which that process reports."""


class NoEffect(UserWarning):
    """Something was given that changes nothing."""


class Stopped(KeyboardInterrupt):
    """A signal ended the work. The message says how to go on, where there is a way."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def warn_no_effect(what: str, why: str) -> None:
    warnings.warn(f"{what} has no effect, as {why}", NoEffect, stacklevel=3)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Each of torchgrid's warnings gets one line, without Python's file and line number."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if category is NoEffect:
            print(f"torchgrid: warning: {message}", file=sys.stderr)
        elif str(message).startswith("torchgrid "):
            print(message, file=sys.stderr)
        else:
            usual(message, category, *rest, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


def raise_stopped(number: int, frame: object) -> None:
    raise Stopped("stopped", number)


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Have SIGTERM and SIGHUP raise `Stopped`, so that clean-up runs as it does after Ctrl-C."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
                if signal.getsignal(number) == signal.SIG_DFL:
                    undo.callback(signal.signal, number, signal.signal(number, raise_stopped))
        yield


def check_int(name: str, value: Any, low: int, high: int, why: str = "") -> int:
    """Return `value` as an int if it is a whole number in `low..high`, both included."""
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not whole or not low <= int(value) <= high:
        reason = f" ({why})" if why else ""
        raise InputError(
            f"{name} must be a whole number from {low:,} to {high:,}{reason}, not {value!r}"
        )
    return int(value)


def check_pair(name: str, value: Any, low: int, high: int) -> tuple[int, int]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise InputError(f"{name} must be a pair of whole numbers, not {value!r}")
    first, second = (check_int(f"each of {name}", part, low, high) for part in value)
    return first, second


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known words nearest to `word`, or nothing if none is near."""
    by_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_case, n=3)
    near += [name for name in by_case if word.lower() in name and name not in near][:3]
    return f" Did you mean {' or '.join(by_case[name] for name in near)}?" if near else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency when it is first needed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module}: install torchgrid with its '{extra}' extra, "
            f'as in pip install ".[{extra}]"'
        ) from error
