"""The subcommands of `torchgrid` and their flags.

This imports no torch, so `--help` and the error for a mistyped flag are quick. Each subcommand sets
two defaults that are not flags:

- `run` is the `module:function` in this package that carries it out.
- `sections` lists the config sections whose keys it takes as flags, such as `--env.max-steps 50`.
  Those flags are collected in `settings`, and are validated with the rest of the config.

In the help texts, a *run* is one training job and its folder. A *level* is the starting state of an
episode, and a level *bank* is a saved list of levels.
"""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torchgrid
from torchgrid.errors import InputError
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.schema import section_model
from torchgrid.trainers.config.values import parse_literal

if TYPE_CHECKING:
    Subcommands = argparse._SubParsersAction[argparse.ArgumentParser]

BENCH_LAYERS = ("sim", "env", "collector", "ppo", "es")
"""What `bench` can time: the bare simulator, the TorchRL environment, TorchRL's data collector, and
training with PPO or with evolution strategies.
"""
DEFAULT_BENCH_BATCHES = "1,16,256,4096,65536"

# For `sections`: accept any, since a user's algorithm has a section with its own name.
_ANY_SECTION = None
_VIEWS_HELP = "0 (the whole board), 1 (the observed cells) or 2 (from behind the agent)"
_SETTING_FLAG = re.compile(r"--(?P<name>\w+\.[\w-]+)(?:=(?P<value>.*))?", re.DOTALL)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the words after `torchgrid`.

    Raises:
        InputError: A flag such as `--train.seed` names a section that the command does not take,
            or a short flag such as `--device` differs from its long form, `--env.device`.
    """
    settings, other_words = _extract_settings(argv)
    defaults = argparse.Namespace(
        settings=settings, id=None, env_device=None, recipe=None, sections=()
    )
    arguments = _make_parser().parse_args(other_words, defaults)
    if arguments.env_device is not None:
        _set_by_short_flag(settings, "env.device", arguments.env_device)
    if arguments.recipe is not None:
        _set_by_short_flag(settings, "train.recipe", arguments.recipe)
    if arguments.sections is not _ANY_SECTION:
        for name in settings:
            section = name.partition(".")[0].lower()
            if section not in arguments.sections:
                raise InputError(f"`torchgrid {other_words[0]}` does not take --{name}")
    return arguments


def _extract_settings(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separate flags such as `--train.total-steps 2e6` from the words that argparse reads."""
    settings = {}
    other_words = []
    remaining = list(argv)
    while remaining:
        word = remaining.pop(0)
        flag = _SETTING_FLAG.fullmatch(word)
        if flag is None:
            other_words.append(word)
            continue
        name = flag["name"].replace("_", "-")
        if flag["value"] is not None:
            settings[name] = flag["value"]
        elif remaining and not remaining[0].startswith("--"):
            settings[name] = remaining.pop(0)
        else:
            settings[name] = "yes"  # A flag with no value switches its setting on.
    return settings, other_words


def _set_by_short_flag(settings: dict[str, str], key: str, value: str) -> None:
    """Store a flag such as `--device` as the setting that it is short for, such as `env.device`."""
    short_name = key.partition(".")[2]
    for name, other_value in settings.items():
        if name.lower() == key and other_value != value:
            raise InputError(
                f"--{short_name} {value} and --{name} {other_value} differ: give only one"
            )
    settings[key] = value


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchgrid", description="Batched grid worlds in PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"torchgrid {torchgrid.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="print the id of every task").set_defaults(
        run="listing:run_list"
    )
    _add_train(commands)
    _add_eval(commands)
    _add_film(commands)
    _add_view(commands)
    _add_report(commands)
    _add_export(commands)
    _add_sweep(commands)
    _add_demos(commands)
    _add_play(commands)
    _add_replay(commands)
    _add_solve(commands)
    _add_bench(commands)
    _add_cache(commands)
    return parser


# The subcommands.


def _add_train(commands: "Subcommands") -> None:
    parser = commands.add_parser(
        "train",
        help="train an agent",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument(
        "-h",
        "--help",
        nargs=0,
        action=_TrainingHelp,
        help="show this help; put --algo NAME or --bonus NAME before it to see its settings",
    )
    parser.add_argument("id", nargs="?", metavar="ID", help="the game, unless the config names it")
    _add_training_flags(parser)
    parser.add_argument("--config", metavar="F.ini", help="settings; flags override them")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", metavar="N")
    seeds.add_argument(
        "--seeds", metavar="0-4", help="train each of these seeds, or of 0,3,7, in OUT/seed-N"
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="seeds at once (default: the cores)")
    _add_cluster_flags(parser)
    parser.add_argument("--init", metavar="DIR", help="start from that run's weights")
    _add_device_flag(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder (default: a new one in runs/)"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    parser.set_defaults(run="training:run_train", sections=_ANY_SECTION)


class _TrainingHelp(argparse.Action):
    """`train --help`, which lists the settings too.

    Listing the settings of `pqn` or of a user's algorithm needs torch, which is slow to import. So
    they are listed only if `--algo` names that algorithm. The same goes for a bonus and `--bonus`.
    """

    def __call__(
        self, parser: argparse.ArgumentParser, arguments: argparse.Namespace, *_: Any
    ) -> None:
        algorithm_sections = ["ppo", "es", "bc"]
        if arguments.algo or arguments.bonus:
            from torchgrid.trainers.config.layers import added_bonus_names
            from torchgrid.trainers.run.training import parse_train_arguments

            # This imports a `module:Name`, and sets `train.algo` to the name of the algorithm's
            # config section. The None stands for the game's id, which the help does not need.
            settings, _user_code = parse_train_arguments(
                None, algo=arguments.algo, bonus=arguments.bonus
            )
            if arguments.algo:
                algorithm_sections = [settings["train", "algo"].value.lower()]
            algorithm_sections += added_bonus_names(settings)
        parser.epilog = _settings_help("env", "train", *algorithm_sections, "eval", "log")
        parser.print_help()
        parser.exit()


def _add_eval(commands: "Subcommands") -> None:
    parser = commands.add_parser(
        "eval",
        help="score a run and record videos of it, or cross-play several multi-agent runs",
        epilog=_settings_help("eval"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="a run; or several multi-agent runs, to score each with each other as its partner",
    )
    _add_step_flag(parser)
    parser.add_argument("--episodes", metavar="N")
    # A level's id is its seed, or its index if the run's levels are a saved list.
    parser.add_argument(
        "--level-ids", type=_parse_integers, metavar="N,N", help="play just these levels"
    )
    parser.add_argument(
        "--repeats", type=int, default=1, metavar="N", help="episodes on each of --level-ids"
    )
    _add_evaluation_flags(parser)
    # The flags can be repeated, as the runs may have different algorithms and networks.
    _add_user_code_flags(parser, action="append")
    parser.add_argument(
        "--out", metavar="DIR", help="for a cross-play matrix (default: new, in cross-play/)"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.set_defaults(run="training:run_evaluate", sections=("env", "eval", "log"))


def _add_film(commands: "Subcommands") -> None:
    parser = commands.add_parser("film", help="record a video of runs side by side on one level")
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument("--video", required=True, metavar="PATH", help="an .mp4, .webm or .gif")
    parser.add_argument(
        "--level", type=int, metavar="N", help="the level's seed, or its index in the run's levels"
    )
    _add_evaluation_flags(parser)
    # The flags can be repeated, as the runs may have different algorithms and networks.
    _add_user_code_flags(parser, action="append")
    parser.set_defaults(run="training:run_film", sections=("env", "eval"))


def _add_view(commands: "Subcommands") -> None:
    parser = commands.add_parser("view", help="write a web page of runs' curves and episodes")
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="RUN",
        help="a run, a folder of runs, a checkpoint file, or a language model's transcript",
    )
    parser.add_argument(
        "--out", default="page.html", metavar="PATH", help="an .html file (default: page.html)"
    )
    parser.add_argument(
        "--episodes",
        metavar="N",
        help="how many to show of each policy; 0 shows only the curves (default: 16)",
    )
    parser.add_argument(
        "--pick-from",
        metavar="N",
        help="how many episodes to score, in search of failures to show (default: 64)",
    )
    parser.add_argument(
        "--steps",
        metavar="N,N",
        help="the checkpoints to play: steps that a run has kept, last (the default) or all",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="chooses the levels (default: the first run's)"
    )
    parser.add_argument(
        "--level-ids", type=_parse_integers, metavar="N,N", help="show just these levels"
    )
    _add_other_task_flag(parser)
    _add_device_flag(parser)
    # The flags can be repeated, as the runs may have different code.
    _add_user_code_flags(parser, action="append")
    parser.add_argument(
        "--bonus",
        action="append",
        metavar="module:Name",
        help="an exploration bonus of your own that a run had, to plot it",
    )
    parser.epilog = (
        "It also takes --eval.greedy, --eval.levels, --eval.split, and options of the game such as "
        "--env.max-steps 50."
    )
    parser.set_defaults(run="viewing:run_view", sections=("env", "eval"))


def _add_report(commands: "Subcommands") -> None:
    parser = commands.add_parser("report", help="compare runs, with curves and a table")
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument("--out", default="report", metavar="DIR", help="(default: report)")
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="what to plot and compare: mean_return (the default), success_rate or any logged "
        "metric",
    )
    parser.add_argument(
        "--axis",
        metavar="LIST",
        help="what to plot it against: steps (the default), seconds, or steps,seconds",
    )
    parser.add_argument(
        "--band",
        metavar="NAME",
        help="the spread of the seeds to draw: stderr (the default), interval, std, range, seeds "
        "or none",
    )
    parser.add_argument(
        "--group",
        action="append",
        default=[],
        metavar="[NAME=]GROUP",
        help="put a group first, and name it; GROUP is its label or a folder of its runs; repeat "
        "the flag in the order that you want",
    )
    parser.add_argument(
        "--format", metavar="LIST", help="of the figure: any of png,pdf,svg (default: png,pdf)"
    )
    parser.add_argument(
        "--width", metavar="INCHES", help="of the figure (default: 3.25 for one panel, else 6.75)"
    )
    parser.set_defaults(run="experiments:run_report")


def _add_export(commands: "Subcommands") -> None:
    parser = commands.add_parser("export", help="write a run's policy for use without torchgrid")
    parser.add_argument("folder", metavar="RUN")
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="an .onnx file, or .pt2 for torch.export"
    )
    _add_step_flag(parser)
    _add_user_code_flags(parser)
    # The run names the game. This flag is for importing the module that registers it.
    parser.add_argument("--env", dest="id", metavar="module:ID", help="for a game of your own")
    parser.set_defaults(run="exporting:run_export")


def _add_sweep(commands: "Subcommands") -> None:
    parser = commands.add_parser("sweep", help="search for the best settings")
    parser.add_argument("id", nargs="?", metavar="ID", help="the game, unless the config names it")
    parser.add_argument(
        "--config",
        required=True,
        metavar="F.ini",
        help="settings, with the ranges to search under [sweep]",
    )
    _add_training_flags(parser)
    parser.add_argument("--init", metavar="DIR", help="start each trial from that run's weights")
    parser.add_argument("--seed", metavar="N", help="the first trial's seed")
    _add_device_flag(parser)
    parser.add_argument(
        "--trials", type=int, default=20, metavar="N", help="training runs to try (default: 20)"
    )
    parser.add_argument(
        "--confirm",
        type=int,
        default=5,
        metavar="N",
        help="fresh seeds on which to train the best settings again (default: 5)",
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once (default: the cores)")
    _add_cluster_flags(parser)
    parser.add_argument("--out", metavar="DIR", help="the sweep's folder; a sweep in it is resumed")
    parser.set_defaults(run="experiments:run_sweep", sections=_ANY_SECTION)


def _add_demos(commands: "Subcommands") -> None:
    parser = commands.add_parser("demos", help="write episodes of an expert or any policy")
    parser.add_argument("id", metavar="ID")
    parser.add_argument(
        "--policy",
        metavar="RUN",
        help="a run's folder, random, expert (a scripted policy that sees the whole state), or "
        "explorer (the expert, limited to what the agent has seen)",
    )
    parser.add_argument(
        "--keep", default="successes", help="the episodes to store: successes, failures or all"
    )
    parser.add_argument("--episodes", type=parse_literal, default=10_000, metavar="N")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="chooses the levels")
    _add_device_flag(parser)
    parser.add_argument("--levels", metavar="PATH", help="a level file, folder or bank")
    parser.set_defaults(run="solving:run_demos", sections=("env",))


def _add_play(commands: "Subcommands") -> None:
    parser = commands.add_parser("play", help="play a game with the keyboard")
    _add_level_flags(parser)
    parser.add_argument("--record", metavar="FILE", help="save the episode, for `torchgrid replay`")
    parser.add_argument(
        "--partner",
        metavar="RUN",
        help="in a multi-agent game, the run that plays the other agents; without it, they act at "
        "random",
    )
    _add_user_code_flags(parser)
    _add_screen_flags(parser)
    parser.set_defaults(run="playing:run_play", sections=("env",))


def _add_replay(commands: "Subcommands") -> None:
    parser = commands.add_parser(
        "replay", help="step through a recorded episode, or make a video of it"
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--video", metavar="PATH", help="write an .mp4, .webm or .gif instead")
    _add_screen_flags(parser)
    _add_video_flags(parser)
    # The file names the game. This flag is for importing the module that registers it.
    parser.add_argument("--env", dest="id", metavar="module:ID", help="for a game of your own")
    parser.set_defaults(run="playing:run_replay")


def _add_solve(commands: "Subcommands") -> None:
    parser = commands.add_parser("solve", help="find a shortest solution of one level")
    _add_level_flags(parser)
    parser.add_argument(
        "--max-states",
        type=int,
        default=2_000_000,
        metavar="N",
        help="give up after so many states",
    )
    parser.add_argument("--video", metavar="PATH", help="record it as .mp4, .webm or .gif")
    parser.add_argument("--view", default=0, metavar="V", help=f"the video's camera: {_VIEWS_HELP}")
    _add_video_flags(parser)
    parser.set_defaults(run="solving:run_solve", sections=("env",))


def _add_bench(commands: "Subcommands") -> None:
    parser = commands.add_parser("bench", help="measure steps a second on this machine")
    parser.add_argument("id", nargs="?", default="MiniGrid-DoorKey-8x8-v0", metavar="ID")
    parser.add_argument(
        "--batch", help=f"sizes up to 4194304 (default on the CPU: {DEFAULT_BENCH_BATCHES})"
    )
    parser.add_argument(
        "--layer", help=f"any of {','.join(BENCH_LAYERS)} (default on the CPU: sim,env)"
    )
    parser.add_argument("--mode", default="compiled", help="any of compiled,eager")
    parser.add_argument("--threads", default="1", help="such as 1,2")
    parser.add_argument(
        "--device", default="cpu", help="such as cpu,cuda; a GPU is first checked against the CPU"
    )
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of each timed run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--out", metavar="DIR", help="for bench.json, .md and .png (default: new, in bench/)"
    )
    parser.epilog = (
        "Lists are comma-separated. Options of torchgrid.make are flags too: --env.encoding rgb."
    )
    parser.set_defaults(run="bench:run_bench", sections=("env",))


def _add_cache(commands: "Subcommands") -> None:
    parser = commands.add_parser("cache", help="show, clear or fill the cache of compiled code")
    parser.set_defaults(run="caching:run_show")
    actions = parser.add_subparsers(metavar="ACTION")
    actions.add_parser("show", help="print its folder and size (the default)")
    actions.add_parser("clear", help="remove all compiled code").set_defaults(
        run="caching:run_clear"
    )

    fill = actions.add_parser("fill", help="compile all that `train` would, and train nothing")
    fill.add_argument("id", nargs="?", metavar="ID", help="the game, unless the config names it")
    fill.add_argument("--config", metavar="F.ini", help="settings; flags override them")
    _add_training_flags(fill)
    _add_device_flag(fill)
    fill.epilog = "It takes the settings of `train` too, such as --train.hidden 128."
    fill.set_defaults(run="caching:run_fill", sections=_ANY_SECTION)


# Flags that several subcommands share.


def _add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", dest="env_device", metavar="D", help="such as cuda; the same as --env.device"
    )


def _add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cluster", type=str.lower, choices=["slurm", "local"], help="submit each run as a job"
    )
    parser.add_argument(
        "--cluster-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for each job, such as partition=long, timeout_min=60, mem_gb=4 or gpus_per_node=1",
    )


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe",
        metavar="NAME",
        help="tuned (the default), general (no knowledge of any game) or plain (textbook PPO)",
    )
    _add_user_code_flags(parser)
    parser.add_argument(
        "--bonus",
        action="append",
        metavar="module:Name",
        help="an exploration bonus to add: your own, or a built-in one such as rnd; repeat the "
        "flag for several",
    )


def _add_step_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        type=parse_literal,
        metavar="N",
        help="use the checkpoint that was kept at this step (default: the last)",
    )


def _add_user_code_flags(parser: argparse.ArgumentParser, action: str = "store") -> None:
    parser.add_argument(
        "--algo",
        action=action,
        metavar="NAME",
        help="ppo (the default), pqn (Q-learning), es (evolution strategies), bc (behaviour "
        "cloning), or module:Name for your own",
    )
    parser.add_argument(
        "--network", action=action, metavar="module:Name", help="a network of your own"
    )


def _add_other_task_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env",
        dest="id",
        metavar="ID",
        help="play another task; module:ID first imports the module that registers it",
    )


def _add_evaluation_flags(parser: argparse.ArgumentParser) -> None:
    _add_other_task_flag(parser)
    parser.add_argument("--seed", metavar="N", help="chooses the levels (default: the run's)")
    # `eval.views` lists the videos' cameras, which `_VIEWS_HELP` describes.
    parser.add_argument("--view", metavar="V", help="the same as --eval.views")
    _add_device_flag(parser)
    _add_video_flags(parser)


def _add_video_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--frame-size", type=int, metavar="N", help="in pixels (default: 512)")
    parser.add_argument("--fps", type=int, metavar="N", help="frames a second (default: 8)")


def _add_screen_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--window", action="store_true", help="use a window, not the terminal")
    parser.add_argument(
        "--agent", type=int, metavar="I", help="the agent to play or to follow, counted from 0"
    )
    parser.add_argument(
        "--view", default=0, metavar="V", help=f"the camera of a window or video: {_VIEWS_HELP}"
    )


def _add_level_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that choose one level of one game."""
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--seed", type=int, metavar="N", help="chooses the level")
    parser.add_argument(
        "--level",
        type=int,
        metavar="N",
        help="the level's seed, or with --levels its index, from 0",
    )
    _add_device_flag(parser)
    parser.add_argument("--levels", metavar="PATH", help="a level file, folder or bank")
    parser.epilog = (
        "Options of the game are flags too, such as --env.height 12 or --env.max-steps 50."
    )


def _parse_integers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give whole numbers such as 3,17, not {text!r}") from None


def _settings_help(*sections: str) -> str:
    """Return a line of help for each key of the sections, with its default."""
    lines = ["settings, each also a key of the .ini:"]
    for section in sections:
        for key, field in section_model(section).model_fields.items():
            flag = f"--{section}.{key.replace('_', '-')} {ini.format_value(field.default)}"
            lines.append(f"  {flag:<34} {field.description or ''}")
    return "\n".join(lines)
