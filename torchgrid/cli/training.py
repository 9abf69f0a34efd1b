"""`torchgrid train` and `torchgrid eval`."""

import argparse
import json
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError
from torchgrid.evaluate import Report
from torchgrid.trainers import checkpoint, ini, ranks, train
from torchgrid.trainers.config import SECTIONS
from torchgrid.trainers.folder import VIDEOS
from torchgrid.trainers.log import read_metrics
from torchgrid.trainers.policy import policy_from
from torchgrid.trainers.scoring import evaluators


def add_commands(commands: Any) -> None:
    plain = argparse.RawDescriptionHelpFormatter
    parser = commands.add_parser(
        "train", help="train an agent", epilog=_flags_help(*SECTIONS), formatter_class=plain
    )
    parser.add_argument("id", nargs="?", metavar="ID", help="the game, unless the config names it")
    parser.add_argument("--algo", help="ppo (the default) or es")
    parser.add_argument("--config", metavar="F.ini", help="settings; flags override them")
    parser.add_argument("--seed", metavar="N")
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder (default: a new one in runs/)"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    parser.set_defaults(run=_train, sections=SECTIONS)

    parser = commands.add_parser(
        "eval", help="score and film a run", epilog=_flags_help("eval"), formatter_class=plain
    )
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--episodes", metavar="N")
    parser.add_argument("--seed", metavar="N", help="chooses the levels (default: the run's)")
    parser.add_argument("--view", metavar="V", help="the same as --eval.views")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.set_defaults(run=_evaluate, sections=("env", "eval"))


def _flags_help(*sections: str) -> str:
    lines = ["settings, each also a key of the .ini:"]
    for section in sections:
        for key, field in SECTIONS[section].model_fields.items():
            flag = f"--{section}.{key.replace('_', '-')} {ini.typed(field.default)}"
            lines.append(f"  {flag:<34} {field.description}")
    return "\n".join(lines)


def _train(arguments: argparse.Namespace) -> None:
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


def _evaluate(arguments: argparse.Namespace) -> None:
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
