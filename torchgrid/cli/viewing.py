"""`torchgrid view`, which writes one web page of runs' curves and episodes."""

import argparse

from torchgrid.trainers.page.viewing import view


def run_view(arguments: argparse.Namespace) -> None:
    """Write the page, and print where it is."""
    page = view(
        arguments.folders,
        arguments.out,
        episodes=arguments.episodes,
        pick_from=arguments.pick_from,
        steps=arguments.steps,
        seed=arguments.seed,
        level_ids=arguments.level_ids,
        env_id=arguments.id,
        settings=arguments.settings,
        network=arguments.network,
        algo=arguments.algo,
        bonus=arguments.bonus,
    )
    print(f"the page is in {page.path}")
