"""The `torchgrid` command."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from torchgrid.cli import bench, playing, solving, training
from torchgrid.errors import InputError
from torchgrid.registry import list_envs


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchgrid", description="Batched grid worlds in PyTorch."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = commands.add_parser("list", help="print every id")
    listing.set_defaults(run=lambda _: print("\n".join(list_envs())))
    for module in (training, playing, solving, bench):
        module.add_commands(commands)

    settings, rest = _split_settings(argv)
    arguments = parser.parse_args(rest, argparse.Namespace(settings=settings))
    for name in settings:
        if name.partition(".")[0].lower() not in getattr(arguments, "sections", ()):
            raise InputError(f"`torchgrid {rest[0]}` does not take --{name}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `torchgrid list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        print(f"torchgrid: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print(f"torchgrid: {stop.args[0] if stop.args else 'interrupted'}", file=sys.stderr)
        return 128 + getattr(stop, "signal_number", 2)
    return 0


def _split_settings(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Take out flags such as `--train.total-steps 2e6`. One without a value means yes."""
    settings, rest, words = {}, [], list(argv)
    while words:
        word = words.pop(0)
        if not (flag := re.fullmatch(r"--(\w+\.[\w-]+)(?:=(.*))?", word, re.DOTALL)):
            rest.append(word)
            continue
        name, value = flag[1].replace("_", "-"), flag[2]
        if value is None:
            value = words.pop(0) if words and not words[0].startswith("--") else "yes"
        settings[name] = value
    return settings, rest
