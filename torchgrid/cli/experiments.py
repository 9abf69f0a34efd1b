"""`torchgrid report`, which compares training runs, and `torchgrid sweep`, which tunes settings."""

import argparse

from torchgrid import trainers
from torchgrid.cli.cluster import make_executor


def run_report(arguments: argparse.Namespace) -> None:
    """Compare the runs in some folders, print a table of their scores, and save the report."""
    flags = {
        "metric": arguments.metric,
        "axis": arguments.axis,
        "band": arguments.band,
        "format": arguments.format,
        "width": arguments.width,
    }
    options = {name: value for name, value in flags.items() if value is not None}
    print(trainers.report(arguments.folders, arguments.out, groups=arguments.group, **options))
    print(f"the curves and tables are in {arguments.out}")


def run_sweep(arguments: argparse.Namespace) -> None:
    """Search for the best settings, and print how they score when trained again on fresh seeds."""
    folder = trainers.sweep(
        arguments.id,  # the task
        arguments.config,  # an .ini file, whose section [sweep] has the ranges to search
        arguments.trials,  # how many training runs to try
        arguments.out,
        confirm=arguments.confirm,
        jobs=arguments.jobs,
        settings=arguments.settings,  # flags such as --train.hidden, which override the .ini file
        algo=arguments.algo,
        network=arguments.network,
        bonus=arguments.bonus,
        init=arguments.init,  # a run whose weights each trial starts from
        seed=arguments.seed,
        executor=make_executor(arguments),
    )
    if arguments.confirm:  # With --confirm 0, the best settings are not trained again.
        report = (folder / "confirm" / "report.md").read_text(encoding="utf-8")
        print(f"on fresh seeds:\n{report}")
    print(f"the best settings are in {folder / 'best.ini'}")
