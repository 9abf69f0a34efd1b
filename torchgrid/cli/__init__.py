"""The `torchgrid` command.

parser.py declares the subcommands and their flags. The other modules run them, and each is
imported only when its command is used, so that `torchgrid list` and `--help` do not load torch.
"""

import os
import pkgutil
import signal
import sys
import time
from collections.abc import Sequence

from torchgrid.cli.garbage import reduce_garbage_collection
from torchgrid.cli.parser import parse
from torchgrid.errors import InputError, ReportedByAnotherProcess, Stopped, plain_warnings
from torchgrid.games import registry
from torchgrid.signals import stopping_on_signals

_EXIT_BAD_INPUT = 2
_EXIT_SIGNAL_BASE = 128  # A shell reports an end by a signal as this plus the signal's number.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status.

    Args:
        argv: The words after `torchgrid`. By default they are those of the process.
    """
    start_time = time.perf_counter()
    if argv is None:
        argv = sys.argv[1:]
        # The next call affects the whole process, so a program that passes `argv` is spared it.
        reduce_garbage_collection()
        # The CPU time so far is roughly how long starting Python and the imports have taken.
        start_time -= time.thread_time()
    try:
        _run_command(argv, start_time)
    except BrokenPipeError:
        # The reader has gone, as in `torchgrid list | head`. Python flushes stdout once more at
        # exit, which would fail again, so send what is left to the null device.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ReportedByAnotherProcess:  # Under torchrun, only one process prints the error.
        return _EXIT_BAD_INPUT
    except (InputError, OSError) as error:
        print(f"torchgrid: error: {error}", file=sys.stderr)
        return _EXIT_BAD_INPUT
    except KeyboardInterrupt as interrupt:
        message = interrupt.args[0] if interrupt.args else "interrupted"
        print(f"torchgrid: {message}", file=sys.stderr)
        signal_number = interrupt.signal_number if isinstance(interrupt, Stopped) else signal.SIGINT
        return _EXIT_SIGNAL_BASE + signal_number
    return 0


def _run_command(argv: Sequence[str], start_time: float) -> None:
    arguments = parse(argv)
    arguments.start_time = start_time  # A training run reports its start-up from this time on.
    arguments.id_as_given = arguments.id  # A command that `train` suggests needs the module too.
    if arguments.id:
        # An id such as `my_games:MyGame-v0` names the module that registers the game.
        arguments.id = registry.import_id_modules(arguments.id)
    # `arguments.run` is the subcommand's function, such as "training:run_train".
    command = pkgutil.resolve_name(f"torchgrid.cli.{arguments.run}")
    # SIGTERM now raises `Stopped`, a `KeyboardInterrupt`, and our warnings print as one line.
    with stopping_on_signals(), plain_warnings():
        command(arguments)
    sys.stdout.flush()  # A closed pipe then raises here, where `main` handles it, and not at exit.
