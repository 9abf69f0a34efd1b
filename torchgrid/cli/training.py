"""`torchgrid train` and `torchgrid eval`."""

import argparse
import json
from pathlib import Path

from torchgrid.errors import InputError
from torchgrid.evaluation.evaluator import Report
from torchgrid.trainers import ranks, train
from torchgrid.trainers.config import ini
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.folder import VIDEOS
from torchgrid.trainers.run.log import read_metrics
from torchgrid.trainers.run.policy import policy_from
from torchgrid.trainers.run.scoring import evaluators


def run_train(arguments: argparse.Namespace) -> None:
    run = train(
        arguments.id,
        arguments.out,
        algo=arguments.algo,
        seed=arguments.seed,
        config=arguments.config,
        settings=arguments.settings,
        resume=arguments.resume,
    )
    if not ranks.launched_first():
        return
    last = (read_metrics(run) or [{}])[-1]
    for prefix, levels in (("eval_train", "training levels"), ("eval", "evaluation levels")):
        if f"{prefix}/episodes" in last:
            print(
                f"success {last[f'{prefix}/success_rate']:.1%} and mean return "
                f"{last[f'{prefix}/mean_return']:.3f} on {last[f'{prefix}/episodes']} {levels}"
            )
    print(f"the run is in {run}")


def run_evaluate(arguments: argparse.Namespace) -> None:
    contents = checkpoint.load(arguments.folder)
    trained = checkpoint.config_of(contents)
    named = {
        "eval.episodes": arguments.episodes,
        "eval.views": arguments.view,
        "train.seed": arguments.seed,
    }
    # The run may have trained on a GPU, or with evaluation off.
    flags = {"env.device": "cpu", "eval.episodes": trained.eval.episodes or 256}
    given = arguments.settings | {name: v for name, v in named.items() if v is not None}
    config = ini.resolve(ini.from_config(trained) | ini.read_flags(flags) | ini.read_flags(given))
    if not config.eval.episodes:
        raise InputError("--episodes must be at least 1")

    run = Path(arguments.folder)
    videos = (run.parent if run.is_file() else run) / VIDEOS if config.eval.videos else None
    scorers = evaluators(config, videos)
    policy = policy_from(contents, sim=scorers["eval"].env.sim).to(config.env.device)
    reports = {name: evaluator.run(policy, "eval") for name, evaluator in scorers.items()}
    report = reports.pop("eval")
    if arguments.json:
        others = {name: other.summary() for name, other in reports.items()}
        print(json.dumps(report.summary() | others | {"videos": list(map(str, report.videos))}))
        return
    _print_report(report)
    for other in reports.values():
        print("on the training levels:")
        _print_report(other)


def _print_report(report: Report) -> None:
    print(f"{report.episodes} episodes, with 95% intervals")
    for name in report.per_episode.exclude("level_id").sorted_keys:
        low, high = report.interval(name)
        print(f"  {name:<15}{report.mean(name):9.3f}   {low:.3f} to {high:.3f}")
    for path in report.videos:
        print(f"filmed {path}")
