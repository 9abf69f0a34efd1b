"""`torchgrid list`."""

import argparse

from torchgrid.games.registry import list_envs


def run_list(arguments: argparse.Namespace) -> None:
    print("\n".join(list_envs()))
