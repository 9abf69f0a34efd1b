"""The flags of the commands that make an environment without a run's config."""

import argparse
from typing import Any

from torchgrid.trainers import ini
from torchgrid.trainers.level_choice import LevelChoice


def add_game_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--seed", type=int, metavar="N", help="chooses the level")
    parser.add_argument("--level", type=int, metavar="N", help="a level id; in a file, from 0")
    parser.add_argument("--levels", metavar="PATH", help="a level file, folder or bank")
    parser.epilog = (
        "Options of the game are flags too, such as --env.height 12 or --env.max-steps 50."
    )
    parser.set_defaults(sections=("env",))


def game_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `make` that the flags give."""
    flags = arguments.settings | {"env.id": arguments.id}
    if arguments.levels is not None:
        flags["env.levels"] = arguments.levels
    return LevelChoice(ini.resolve(ini.read_flags(flags))).training
