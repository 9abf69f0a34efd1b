"""`cross_play`, which pairs the policies of several multi-agent runs with one another.

The first run's config decides the game and the levels, as it does in `evaluate`. The user's
settings are a *layer*, a dict by (section, key), that overrides that config.
"""

import contextlib
import copy
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from torchgrid.engine.simulator import Simulator
from torchgrid.env.factory import make
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.evaluation.cross_play import CrossPlay
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.report import Report
from torchgrid.files.atomic import write_text
from torchgrid.files.numbered import make_numbered_folder
from torchgrid.files.spreadsheets import write_csv
from torchgrid.game import MultiAgentGame
from torchgrid.game.multi_agent import agent_shape
from torchgrid.games import registry
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config import layers
from torchgrid.trainers.config.effects import VIDEO_KEYS, split_key_names
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.run import checkpoint, record
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.evaluating import (
    make_evaluation_config,
    name_runs,
    require_unchanged_level_files,
    select_user_code,
)
from torchgrid.trainers.run.evaluators import make_evaluators
from torchgrid.trainers.run.held_out import read_training_levels, require_held_out
from torchgrid.trainers.run.loading import policy_from_checkpoint
from torchgrid.trainers.run.user_code import UserCode, UserNetwork
from torchgrid.trainers.run_files import CHECKPOINT_FILE, VIDEO_FOLDER

_DEFAULT_PARENT_FOLDER = Path("cross-play")


def cross_play(
    runs: Sequence[str | os.PathLike[str]],
    env_id: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    level_ids: Any = None,
    network: UserNetwork | Sequence[UserNetwork] | None = None,
    algo: type[Algorithm] | str | Sequence[type[Algorithm] | str] | None = None,
    step: int | None = None,
) -> CrossPlay:
    """Score each ordered pair of multi-agent runs: agent 0 from one, and the rest from the other.

    Every pair plays the same levels, which the first run's config chooses. The scores are saved as
    `scores.json`, `pairs.csv` and the heat map `matrix.png`.

    Args:
        runs: The folders or the checkpoint files of two or more runs.
        env_id: The task to play. None is the task that all the runs trained on.
        out: The folder to write to. None is a new one in `cross-play/`.
        settings: Settings of `[eval]` and `[env]`, such as `{"eval.episodes": 1024}`. Videos of
            each pair are recorded only if a setting for videos is among them.
        level_ids: The levels to play, one episode for each entry. An id may be repeated.
        network: Your network, for the runs that trained one. From a list of networks, each run
            takes the one with the same name as the network class that it trained.
        algo: Your algorithm, or a list of them, which is matched to the runs as `network` is.
        step: The step of an earlier checkpoint, which every run must have kept. None takes each
            run's last checkpoint.

    Returns:
        The matrix, with the means of self-play and of cross-play.

    Raises:
        InputError: There are not two different runs, the game does not have several agents, or a
            run's weights don't fit the task.
    """
    if env_id:
        env_id = registry.import_id_modules(env_id)
    _require_different_runs(runs)
    checkpoints = {str(run): checkpoint.load(run, step) for run in runs}
    trained_configs = {run: checkpoint.read_config(checkpoints[run]) for run in checkpoints}
    for run, trained_config in trained_configs.items():
        _require_multi_agent(run, trained_config.env.id)

    given_layer = layers.read_flags(settings or {})
    first_run = str(runs[0])
    config = make_evaluation_config(
        trained_configs[first_run], env_id, _with_video_default(settings), command="eval"
    )
    _warn_of_ignored_settings(given_layer, has_level_ids=level_ids is not None)
    if not env_id:
        _compare_games(trained_configs, config, given_layer)
    levels = LevelChoice(config)
    level_sources = record.fingerprint_level_files(levels)
    require_unchanged_level_files(checkpoints[first_run]["sources"], level_sources, given_layer)

    eager_options: dict[str, Any] = levels.evaluation()["eval"] | {"compile": False}
    sim = make(config.env.id, **eager_options).sim
    if not isinstance(sim.game, MultiAgentGame) or sim.game.agent_count < 2:
        raise InputError(f"cross-play needs two or more agents, and {config.env.id} has one")
    policies = []
    for run, contents in checkpoints.items():
        trained_on = read_training_levels(contents, levels)
        try:
            require_held_out(
                config, levels, trained_on, contents["learnt_levels"], trained_configs[run]
            )
            policies.append(_load_policy(contents, select_user_code(contents, network, algo), sim))
        except InputError as error:
            raise InputError(f"{run}: {error}") from None

    with _output_folder(out) as folder:
        evaluator = make_evaluators(config, folder / VIDEO_FOLDER, levels, level_ids)["eval"]
        names = name_runs(list(checkpoints))
        matrix = CrossPlay(evaluator.env.id, names, _play_all_pairs(evaluator, policies), folder)
        _save(matrix, checkpoints, config)
    return matrix


def _require_different_runs(runs: Sequence[str | os.PathLike[str]]) -> None:
    """Refuse fewer than two runs, or a run given twice, whose self-play would be cross-play."""
    if isinstance(runs, str | os.PathLike) or len(runs) < 2:
        raise InputError("cross-play needs a list of two or more runs")
    checkpoint_paths = set()
    for run in runs:
        path = Path(run).expanduser()
        if path.is_dir():
            path /= CHECKPOINT_FILE
        if path.resolve() in checkpoint_paths:
            raise InputError(f"{run} is given twice: name each run once")
        checkpoint_paths.add(path.resolve())


def _require_multi_agent(run: str, task: str) -> None:
    if not isinstance(registry.first_game(task), MultiAgentGame):
        raise InputError(
            f"several runs are evaluated together only in cross-play, which is for multi-agent "
            f"games, and {run} trained on {task}: evaluate each run alone, or compare them with "
            "`torchgrid report`"
        )


def _with_video_default(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Switch the videos off unless the user has asked for them, as each pair would get its own."""
    settings = dict(settings or {})
    given_layer = layers.read_flags(settings)
    if not any(key in given_layer for key in split_key_names(("eval.videos", *VIDEO_KEYS))):
        settings["eval.videos"] = 0
    return settings


def _warn_of_ignored_settings(given_layer: layers.Layer, has_level_ids: bool) -> None:
    if has_level_ids and ("eval", "episodes") in given_layer:
        warn_no_effect("the number of episodes", "the level ids are given")
    for (section, key), setting in given_layer.items():
        if section == "log" or (section, key) == ("eval", "tasks"):
            warn_no_effect(setting.origin, "cross-play does not use it")


def _compare_games(
    trained_configs: dict[str, Config], config: Config, given_layer: layers.Layer
) -> None:
    """Refuse runs of different tasks, and say so if a run plays with another run's parameters."""
    first_run = next(iter(trained_configs))
    played_parameters = _game_parameters(config)
    for run, trained_config in trained_configs.items():
        if trained_config.env.id != config.env.id:
            raise InputError(
                f"{first_run} trained on {config.env.id}, and {run} on {trained_config.env.id}: "
                "choose the task to play with --env ID, or env_id in Python"
            )
        for name, value in _game_parameters(trained_config).items():
            if value != played_parameters[name] and ("env", name) not in given_layer:
                print(
                    f"torchgrid: {run} trained with {name} = {value}, and plays with "
                    f"{played_parameters[name]}, as {first_run} did",
                    file=sys.stderr,
                )


def _game_parameters(config: Config) -> dict[str, Any]:
    """Return the time limit and all the game's parameters, with their defaults filled in."""
    parameters = registry.parameters(registry.find(config.env.id))
    options = config.game_options()
    chosen = {name: options.get(name, default) for name, default in parameters.items()}
    del chosen["global_state"]  # It changes nothing that an agent observes.
    return chosen | {"max_steps": config.env.max_steps}


def _load_policy(contents: Checkpoint, user_code: UserCode, sim: Simulator) -> nn.Module:
    if isinstance(user_code.network, nn.Module):
        # The weights are loaded in place, and all runs' policies must exist at the same time.
        user_code = replace(user_code, network=copy.deepcopy(user_code.network))
    return policy_from_checkpoint(contents, user_code, sim).to(sim.device)


@contextlib.contextmanager
def _output_folder(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Make the user's folder, or else a numbered one that is removed again if it stays empty."""
    if out is not None:
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    folder = make_numbered_folder(lambda number: _DEFAULT_PARENT_FOLDER / str(number))
    try:
        yield folder
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


def _play_all_pairs(evaluator: Evaluator, policies: list[nn.Module]) -> list[list[Report]]:
    (agent_count,) = agent_shape(evaluator.env.sim.game)
    reports = []
    for i, first_policy in enumerate(policies):
        row = []
        for j, partner_policy in enumerate(policies):
            team = [first_policy] + [partner_policy] * (agent_count - 1)
            row.append(evaluator.run(team, name=f"{i}-with-{j}"))
        reports.append(row)
    return reports


def _save(matrix: CrossPlay, checkpoints: dict[str, Checkpoint], config: Config) -> None:
    scores = {
        **matrix.summary(),
        "folders": list(checkpoints),
        "checkpoint_steps": [contents["progress"]["steps"] for contents in checkpoints.values()],
        "settings": layers.non_default_values(config),
        **record.describe_games(config),
    }
    write_text(matrix.folder / "scores.json", json.dumps(scores, indent=1))
    write_csv(matrix.folder / "pairs.csv", matrix.rows())
    matrix.draw(matrix.folder / "matrix.png")
