"""`torchgrid train`, `torchgrid eval` and `torchgrid film`, and the scores that they print.

`film` records a video. A *run* is one training job and its folder, a *level* is the starting state
of an episode, and a `MetricsRow` is a dict with the metrics of one update.
"""

import argparse
import json
import math
import re
import sys
from typing import TYPE_CHECKING, Any

from torchgrid import trainers
from torchgrid.cli import last_lines
from torchgrid.cli.cluster import make_executor
from torchgrid.cli.garbage import importing_torch
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.trainers import curve_plot
from torchgrid.trainers.experiments.agent_scores import read_agent_returns
from torchgrid.trainers.run_files import MetricsRow, read_metrics
from torchgrid.validation import check_int

if TYPE_CHECKING:
    from torchgrid.evaluation.report import Report
    from torchgrid.trainers.config.schema import Config


def run_train(arguments: argparse.Namespace) -> None:
    """Train one run, or with `--seeds` a run for each seed."""
    options = {
        "algo": arguments.algo,
        "network": arguments.network,
        "bonus": arguments.bonus,
        "config": arguments.config,
        "init": arguments.init,
        "settings": arguments.settings,
    }
    if arguments.seeds is None:
        _train_one_run(arguments, options)
        return
    folder = trainers.train_seeds(
        arguments.id,
        arguments.seeds,
        arguments.out,
        jobs=arguments.jobs,
        resume=arguments.resume,
        executor=make_executor(arguments),
        **options,
    )
    last_lines.print_for_seeds(folder, arguments)


def run_film(arguments: argparse.Namespace) -> None:
    """Record one video in which the policies of several runs play the same level."""
    trainers.film_runs(
        arguments.folders,
        arguments.video,
        arguments.id,
        level_id=arguments.level,
        settings=_evaluation_settings(arguments),
        algo=arguments.algo,
        network=arguments.network,
    )
    print(f"filmed {arguments.video}")


def run_evaluate(arguments: argparse.Namespace) -> None:
    """Score a run's policy, and print the scores as text or as JSON.

    Several runs get their cross-play matrix instead.
    """
    repeats = check_int("--repeats", arguments.repeats, 1, 2**16)
    level_ids = arguments.level_ids
    if level_ids is not None:
        level_ids = level_ids * repeats
    elif repeats > 1:
        raise InputError("--repeats goes with --level-ids")
    settings = _evaluation_settings(arguments)
    if arguments.episodes is not None:
        settings["eval.episodes"] = arguments.episodes
    if len(arguments.folders) > 1:
        _run_cross_play(arguments, settings, level_ids)
        return
    if arguments.out is not None:
        raise InputError("--out goes with several runs: one run's scores are saved in its folder")

    # The reports are keyed by their metrics' prefix: `eval` for the main one, `eval_train` for the
    # training levels, and `eval/<id>` for each further task.
    other_reports = trainers.evaluate(
        arguments.folders[0],
        arguments.id,
        settings=settings,
        algo=_only_value("--algo", arguments.algo),
        network=_only_value("--network", arguments.network),
        level_ids=level_ids,
        step=arguments.step,
    )
    report = other_reports.pop("eval")
    if arguments.json:
        summaries = {prefix: other.summary() for prefix, other in other_reports.items()}
        videos = {"videos": [str(path) for path in report.videos]}
        print(json.dumps(report.summary() | summaries | videos))
        return

    _print_report(report)
    # If the run has several tasks, each gets its own scores. So does each kind of level, if the
    # game sorts its levels into kinds, such as by the type of their goal.
    for group_name, group_report in (report.by_task() | report.by_kind()).items():
        print(f"in {group_name}:")
        _print_report(group_report)
    for prefix, other in other_reports.items():
        if prefix.startswith("eval/"):
            print(f"in {prefix.removeprefix('eval/')}:")
        else:
            print("on the training levels:")
        _print_report(other)


def _run_cross_play(
    arguments: argparse.Namespace, settings: dict[str, Any], level_ids: list[int] | None
) -> None:
    matrix = trainers.cross_play(
        arguments.folders,
        arguments.id,
        out=arguments.out,
        settings=settings,
        level_ids=level_ids,
        step=arguments.step,
        algo=arguments.algo,
        network=arguments.network,
    )
    videos = [str(path) for row in matrix.reports for report in row for path in report.videos]
    if arguments.json:
        print(json.dumps(matrix.summary() | {"folder": str(matrix.folder), "videos": videos}))
        return
    print(matrix)
    for path in videos:
        print(f"filmed {path}")
    print(f"the heat map and the tables are in {matrix.folder}")


def _only_value(flag: str, values: list[str] | None) -> str | None:
    """Return the value of a flag that may be repeated only if there are several runs."""
    if values is None:
        return None
    if len(values) > 1:
        raise InputError(f"one run takes one {flag}, not {len(values)}")
    return values[0]


def _train_one_run(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    if arguments.cluster or arguments.cluster_option:
        raise InputError("--cluster submits a job for each seed: add --seeds, as in --seeds 0")
    if arguments.jobs is not None:
        warn_no_effect("--jobs", "there is no --seeds")
    has_printed_scores = False

    def print_scores(metrics: MetricsRow, config: "Config") -> None:
        """Print the final scores as soon as the run has them, before it records its videos."""
        nonlocal has_printed_scores
        has_printed_scores = True
        _print_final_scores(metrics, config)

    # Another process plots the learning curve. It is started first, so that it imports matplotlib
    # while this one imports torch.
    with curve_plot.plotting_process():
        with importing_torch():
            from torchgrid.trainers import ranks
            from torchgrid.trainers.experiments.reports.setups import read_config
            from torchgrid.trainers.run import training

        # `user_code` is the classes that --algo, --network and --bonus name, if any.
        settings, user_code = training.parse_train_arguments(
            arguments.id, seed=arguments.seed, **options
        )
        folder = training.start_run(
            settings,
            arguments.out,
            user_code,
            arguments.resume,
            on_result=print_scores,
            has_all_cores=True,  # It does not share the machine with other seeds' runs.
            start_time=arguments.start_time,
        )
    if not ranks.was_launched_as_rank_zero():  # Under torchrun, one process prints.
        return
    if not has_printed_scores:  # --resume found a run that had finished already.
        stored_metrics = read_metrics(folder)
        _print_final_scores(stored_metrics[-1] if stored_metrics else {}, read_config(folder))
    last_lines.print_for_run(folder, arguments)


def _evaluation_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings, with the short flags of `eval` and `film` under their full names."""
    short_flags = {
        "train.seed": arguments.seed,
        "eval.views": arguments.view,
        "eval.fps": arguments.fps,
        "eval.frame_size": arguments.frame_size,
    }
    present = {name: value for name, value in short_flags.items() if value is not None}
    return arguments.settings | present


def _print_final_scores(metrics: MetricsRow, config: "Config") -> None:
    """Print the scores in a run's last row of metrics."""
    from torchgrid.trainers.run.log import has_success_rate

    has_success = has_success_rate(config)
    if "eval_train/episodes" in metrics:
        _print_score(metrics, "eval_train", "training levels", has_success)
    if "eval/episodes" in metrics:
        _print_score(metrics, "eval", "evaluation levels", has_success)
        _print_overlap_with_training(metrics.get("eval/shared_levels"), metrics["eval/episodes"])

    for name, value in metrics.items():
        # In meta-RL, an episode has several trials on one level, each with its own scores.
        trial = re.fullmatch(r"eval/mean_trial_(\d+)_return", name)
        if trial:
            success = metrics[f"eval/mean_trial_{trial[1]}_success"]
            percentile = metrics[f"eval/trial_{trial[1]}_return_p20"]
            print(
                f"  trial {trial[1]}: success {success:.1%}, mean return {value:.3f}, "
                f"20th percentile {percentile:.3f}"
            )
        task = re.fullmatch(r"eval/([^/]*)/success_rate", name)
        if task:
            print(f"  success {value:.1%} in {task[1]}")
    sys.stdout.flush()


def _print_score(metrics: MetricsRow, prefix: str, levels: str, has_success: bool) -> None:
    success = metrics[f"{prefix}/success_rate"]
    mean_return = metrics[f"{prefix}/mean_return"]
    episodes = metrics[f"{prefix}/episodes"]
    agent_returns = read_agent_returns(metrics, prefix)
    if not agent_returns:
        print(f"success {success:.1%} and mean return {mean_return:.3f} on {episodes} {levels}")
        return
    scores = f"the team's mean return {mean_return:.3f}"
    if has_success:
        scores += f" and success {success:.1%}"
    print(f"{scores} on {episodes} {levels}")
    print(f"  each agent's: {', '.join(f'{value:.3f}' for value in agent_returns)}")


def _print_overlap_with_training(shared_levels: int | None, episodes: int) -> None:
    """Print how many of the evaluation levels were also training levels, if that is known."""
    if shared_levels is not None:
        print(f"  {shared_levels} of these {episodes} levels are among those that it learnt from")


def _print_report(report: "Report") -> None:
    """Print the mean and the confidence interval of each score."""
    print(f"{report.episodes} episodes, with 95% intervals")
    percentiles = report.percentiles()
    name_width = max(15, *(len(name) for name in report.names))
    for name in report.names:
        line = f"  {name:<{name_width}}{report.mean(name):9.3f}   "
        low, high = report.interval(name)
        line += f"{low:.3f} to {high:.3f}" if math.isfinite(low) else "too few for an interval"
        # Regret, the optimal return minus the policy's, is known only for the levels on which the
        # solver, an exact search, has found the optimum.
        if report.count(name) < report.episodes:
            line += f", of the {report.count(name)} episodes whose level the solver solved"
        if name in percentiles:
            line += f", 20th percentile {percentiles[name]:.3f}"
        print(line)
    _print_overlap_with_training(report.shared_levels, report.episodes)
    for path in report.videos:
        print(f"filmed {path}")
