"""The last lines of `torchgrid train`: how the result was reached, and the command to view it.

A *recipe* is a named set of default settings. A *bonus* is a reward that is added in training only,
and a *prior* is knowledge of the task that the network starts with.
"""

import argparse
import shlex
import statistics
from pathlib import Path

from torchgrid.trainers.run_files import CONFIG_FILE, read_metrics


def print_for_run(folder: Path, arguments: argparse.Namespace) -> None:
    """Print the lines that follow one run's scores."""
    print(_describe_training(folder))
    print(f"the run is in {folder}")
    print(f"view it with: {_view_command(folder, arguments)}")


def print_for_seeds(folder: Path, arguments: argparse.Namespace) -> None:
    """Print the mean score of all the seeds in a folder, and the same lines once for them all."""
    runs = sorted(path.parent for path in folder.glob(f"seed-*/{CONFIG_FILE}"))
    for line in _describe_mean_scores(runs):
        print(line)
    print(_describe_training(runs[0]))
    print(f"the runs are in {folder}")
    print(f"view them with: {_view_command(folder, arguments)}")


def _describe_mean_scores(runs: list[Path]) -> list[str]:
    """Return a line for each final score, with its mean and its range over the finished runs."""
    from torchgrid.trainers.experiments.reports.setups import read_config
    from torchgrid.trainers.run.log import has_success_rate

    final_rows = []
    for run in runs:
        rows = read_metrics(run)
        if rows and rows[-1].get("finished") and "eval/episodes" in rows[-1]:
            final_rows.append(rows[-1])
    if not final_rows:
        return []

    scores = [("mean return", "eval/mean_return", ".3f")]
    if has_success_rate(read_config(runs[0])):
        scores.insert(0, ("success", "eval/success_rate", ".1%"))
    seeds = "1 seed" if len(final_rows) == 1 else f"{len(final_rows)} seeds"
    lines = []
    for label, metric, style in scores:
        values = [row[metric] for row in final_rows]
        lines.append(
            f"{label} {statistics.mean(values):{style}} over {seeds}, "
            f"from {min(values):{style}} to {max(values):{style}}"
        )
    return lines


def _describe_training(run: Path) -> str:
    """Return the algorithm, recipe, bonuses and priors of a run, in the words of a report."""
    # These load torch, which `train` must not do before it has started its plotting process.
    from torchgrid.trainers.experiments.reports import results, setups
    from torchgrid.trainers.run.announcement import wrap

    config = setups.read_config(run)
    setup = setups.make_setups(run, config, results.read_record(run, notes=[]))[0]
    method = setups.describe_method(setup)
    recipe = method.recipe.replace(" = ", "=")  # Then no line breaks within a setting.
    lines = [
        wrap(f"trained by {config.train.algo.upper()}; recipe: {recipe}"),
        wrap(f"bonuses: {method.bonuses}", indent="  "),
        wrap(f"priors: {method.priors}", indent="  "),
    ]
    return "\n".join(lines)


def _view_command(folder: Path, arguments: argparse.Namespace) -> str:
    """Return the shell command that views a folder, with the flags that import the user's code."""
    path = str(folder)
    if path.startswith("-"):  # It would be read as a flag.
        path = f"./{path}"
    words = ["torchgrid", "view", path]
    if ":" in (arguments.id_as_given or ""):
        words += ["--env", arguments.id_as_given]
    if arguments.network is not None:
        words += ["--network", arguments.network]
    algo = arguments.algo or arguments.settings.get("train.algo", "")
    if ":" in algo:  # A built-in algorithm goes by its bare name.
        words += ["--algo", algo]
    for bonus in arguments.bonus or ():
        words += ["--bonus", bonus]
    return shlex.join(words)
