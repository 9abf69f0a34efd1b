"""`torchgrid export`, which writes a run's policy as a file that runs without torchgrid."""

import argparse

from torchgrid.cli.garbage import importing_torch


def run_export(arguments: argparse.Namespace) -> None:
    """Export the policy, and print where it and its description are."""
    with importing_torch():
        from torchgrid.trainers.exporting.export import description_path, export

    path = export(
        arguments.folder,
        arguments.out,
        arguments.id,
        step=arguments.step,
        network=arguments.network,
        algo=arguments.algo,
    )
    print(f"the policy is in {path}, and was checked against the original")
    print(f"its inputs and actions are described in {description_path(path)}")
