"""Stopping a run between two updates, so that it can save first."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_HANG_UP = [each for each in signal.Signals if each.name == "SIGHUP"]  # Windows has none


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C, SIGTERM and SIGHUP, so that the run stops between updates."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        # A third acts at once: torchrun passes on a copy of the first, and a shell of its SIGHUP.
        if len(received) > 1 and number not in _HANG_UP:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            heeded = (
                each for each in _HANG_UP if signal.getsignal(each) != signal.SIG_IGN
            )  # nohup
            for number in (signal.SIGINT, signal.SIGTERM, *heeded):
                undo.callback(signal.signal, number, signal.signal(number, note))
        yield received
