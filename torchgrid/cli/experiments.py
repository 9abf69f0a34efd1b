"""`torchgrid report` and `torchgrid sweep`."""

import argparse

from torchgrid import trainers
from torchgrid.cli.cluster import executor_for


def run_report(arguments: argparse.Namespace) -> None:
    print(trainers.report(arguments.folders, arguments.out))
    print(f"the curves and tables are in {arguments.out}")


def run_sweep(arguments: argparse.Namespace) -> None:
    names = "confirm", "jobs", "settings", "algo", "network", "init", "seed"
    options = {name: getattr(arguments, name) for name in names}
    options["executor"] = executor_for(arguments)
    out = trainers.sweep(arguments.id, arguments.config, arguments.trials, arguments.out, **options)
    if arguments.confirm:
        print(f"on fresh seeds:\n{(out / 'confirm' / 'report.md').read_text(encoding='utf-8')}")
    print(f"the best settings are in {out / 'best.ini'}")
