"""Evaluating the policy of a finished run, and recording several runs side by side in one video.

Both start from the run's stored config, which the user's settings may change: to play more
episodes, other levels or another task, for example. Settings are merged as *layers*, which are
dicts by (section, key) in which a later layer overrides an earlier one. `[eval] tasks` means the
key `tasks` in the config's section `[eval]`.

A *task* is a registered environment id, and a *mixture* is a list of tasks that one batch plays. A
*level* is an episode's starting state, and a *split* is the train, validation or test part of a
task's levels.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchgrid.env.factory import longest_mission
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.report import Report
from torchgrid.evaluation.videos import film_together
from torchgrid.files.atomic import write_text
from torchgrid.files.numbered import make_numbered_folder
from torchgrid.files.spreadsheets import write_csv
from torchgrid.game import MultiAgentGame
from torchgrid.games import registry
from torchgrid.render.video import validate_video_path
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config import ini, layers
from torchgrid.trainers.config.effects import (
    VIDEO_KEYS,
    split_key_names,
    unused_keys,
    warn_of_unused,
)
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.migrations.config import FORMAT
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.run import checkpoint, record
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.dashboards import Wandb
from torchgrid.trainers.run.evaluators import (
    FALLBACK_EPISODES,
    agent_to_follow,
    draw_policy_maps,
    make_evaluators,
    make_level_table,
    report_to_metrics,
    require_other_tasks_fit,
)
from torchgrid.trainers.run.held_out import (
    count_shared_levels,
    names_same_levels,
    read_training_levels,
    require_held_out,
)
from torchgrid.trainers.run.loading import make_transformed_sim, policy_from_checkpoint
from torchgrid.trainers.run.policy_outputs import options_for_values
from torchgrid.trainers.run.user_code import (
    UserCode,
    UserNetwork,
    import_eval_tasks,
    resolve_algorithm,
    resolve_network,
)
from torchgrid.trainers.run_files import VIDEO_FOLDER, Sources, find_run_folder, kept_steps

# The settings that choose among one task's levels, and so make no sense for another task.
_LEVEL_KEYS = (
    ("env", "levels"),
    ("env", "level_count"),
    ("env", "validation_share"),
    ("eval", "levels"),
)
_SPLIT_KEYS = (("env", "split"), ("eval", "split"))


def evaluate(
    run: str | os.PathLike[str],
    env_id: str | Sequence[str] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    level_ids: Any = None,
    network: UserNetwork | None = None,
    algo: type[Algorithm] | str | None = None,
    transform: Any = None,
    step: int | None = None,
) -> dict[str, Report]:
    """Evaluate a run's policy and record videos. The scores are saved in the run's `evals/N`.

    Args:
        run: The run's folder, or its checkpoint file.
        env_id: Another task to play, with the same observations and actions. `module:ID` imports
            the module first. The run's `max_steps` still applies. A task that the run did not train
            on gets its own default parameters and levels, without the run's split. XLand's tasks
            do keep that split, since they all divide their rulesets in the same way.
        settings: Settings of `[eval]`, `[env]` and `[log]`, such as `{"eval.episodes": 1024}`.
        level_ids: The levels to play, one episode for each entry. An id may be repeated.
        network: If the run trained a network of your own: a new instance of it, or whatever `train`
            was given as `network`.
        algo: The run's algorithm. It is needed only if it is yours and selects actions in its own
            way.
        transform: If the run had a TorchRL transform, a new one like it.
        step: The step of one of the earlier checkpoints that `[train] keep_checkpoints` has kept.
            Its scores are saved in `evals/step-STEP/N`, and the names of its videos start with
            `eval-step-STEP`. None evaluates the last checkpoint.

    Returns:
        The reports by name. "eval" is the main one. "eval_train" is on the training levels, if
        those are other levels. Each further task in the setting `eval.tasks` has a report
        "eval/ID".

    Raises:
        InputError: The checkpoint can't be read, its weights don't fit the task, a file of levels
            or rulesets has changed since the run and is not named in `settings`, or the test split
            that is asked for is not held out from the run.
    """
    if env_id:
        env_id = registry.import_id_modules(env_id)
    user_code = UserCode.from_arguments(network, algo)
    contents = checkpoint.load(run, step)
    steps = contents["progress"]["steps"]
    folder = find_run_folder(run)
    # An earlier checkpoint's results get other names, so that they can't pass for the final ones.
    name = "eval"
    scores_folder = Path("evals")
    is_kept = steps in kept_steps(folder)
    if is_kept:
        name = f"eval-step-{steps}"
        scores_folder /= f"step-{steps}"

    trained_config = checkpoint.read_config(contents)
    config = make_evaluation_config(trained_config, env_id, settings, command="eval")
    given_layer = layers.read_flags(settings or {})
    if level_ids is not None and ("eval", "episodes") in given_layer:
        warn_no_effect("the number of episodes", "the level ids are given")

    levels = LevelChoice(config)
    level_sources = record.fingerprint_level_files(levels)
    require_unchanged_level_files(contents["sources"], level_sources, given_layer)
    training_levels = read_training_levels(contents, levels)
    demonstrated_levels = contents["learnt_levels"]  # Behaviour cloning learnt from these.
    require_held_out(config, levels, training_levels, demonstrated_levels, trained_config)

    transformed_sim = _restore_transform(contents, transform, config)
    evaluators = make_evaluators(
        config,
        video_dir=folder / VIDEO_FOLDER if config.eval.videos else None,
        levels=levels,
        level_ids=level_ids,
        transform=None if transformed_sim is None else transformed_sim.transform,
    )
    main_evaluator = evaluators["eval"]
    policy = policy_from_checkpoint(contents, user_code, transformed_sim or main_evaluator.env.sim)
    policy.to(config.env.device)
    require_other_tasks_fit(evaluators, policy.module.network)

    reports = {prefix: evaluator.run(policy, name=name) for prefix, evaluator in evaluators.items()}
    has_levels_of_run = names_same_levels(config, trained_config)
    # Each report says how many of its episodes were on levels that the network may have trained on.
    shared_counts = count_shared_levels(
        evaluators, levels, training_levels, demonstrated_levels, has_levels_of_run
    )
    for prefix, report in reports.items():
        reports[prefix] = replace(report, shared_levels=shared_counts.get(prefix))
    main_report = reports["eval"]
    level_table = make_level_table(main_evaluator, main_report)
    if config.eval.maps:  # These are pictures of the policy's actions and values on the board.
        stem = folder / VIDEO_FOLDER / name
        main_report.videos.extend(
            draw_policy_maps(levels, main_evaluator, main_report, policy, stem)
        )

    sources = contents["sources"] | level_sources
    _save_scores(folder, scores_folder, reports, level_table, config, steps, sources)
    if config.log.wandb:
        dashboard = Wandb(folder, config, contents["progress"]["run_id"])
        row = report_to_metrics(main_report, name)
        if is_kept:  # Its step, videos and table would replace the final ones in wandb's summary.
            dashboard.log(row, media=())
        else:
            dashboard.log(row | {"step": steps}, main_report.videos, level_table)
        dashboard.finish()
    return reports


def film_runs(
    runs: Sequence[str | os.PathLike[str]],
    path: str | os.PathLike[str],
    env_id: str | None = None,
    *,
    level_id: int | None = None,
    settings: Mapping[str, Any] | None = None,
    network: UserNetwork | Sequence[UserNetwork] | None = None,
    algo: type[Algorithm] | str | Sequence[type[Algorithm] | str] | None = None,
    transform: Any = None,
) -> None:
    """Record one video of the policies of several runs, side by side on the same level.

    Args:
        runs: The folders or the checkpoint files of the runs. Their names become the captions.
        path: The .mp4, .webm or .gif file to write.
        env_id: The task to play. None is the task of the first run.
        level_id: The level to play. None is the first level that `evaluate` plays.
        settings: Settings of `[env]` and `[eval]`, such as `eval.views`, `eval.frame_size`,
            `eval.fps` and `eval.overlay`.
        network: Your network, for the runs that trained one. From a list of networks, each run
            takes the one with the same name as the network class that it trained.
        algo: Your algorithm, or a list of them, which is matched to the runs as `network` is.
        transform: A function that makes a new TorchRL transform, for the runs that had one.

    Raises:
        InputError: A checkpoint can't be read, or its weights don't fit the task.
    """
    if env_id:
        env_id = registry.import_id_modules(env_id)
    path = validate_video_path(path)
    networks = [resolve_network(candidate) for candidate in _as_list(network)]
    algorithm_classes = [resolve_algorithm(candidate) for candidate in _as_list(algo)]
    checkpoints = {str(run): checkpoint.load(run) for run in runs}
    first_config = checkpoint.read_config(checkpoints[str(runs[0])])
    config = make_evaluation_config(first_config, env_id, settings, command="film")
    options: dict[str, Any] = LevelChoice(config).evaluation()["eval"] | {
        "compile": False,
        "seed": config.train.seed,
        "greedy": config.eval.greedy,
        "keep_outputs": config.eval.overlay,
        "level_ids": None if level_id is None else [level_id],
    }

    captions = name_runs(list(checkpoints))
    episodes_by_caption = {}
    for caption, contents in zip(captions, checkpoints.values(), strict=True):
        transformed_sim = None
        if "transform" in contents["own_parts"]:  # That lists the components that the user gave.
            transformed_sim = _restore_transform(contents, transform, config)
        run_transform = None if transformed_sim is None else transformed_sim.transform
        run_options = options
        if config.eval.overlay:
            run_options = options | options_for_values(checkpoint.read_config(contents))
        evaluator = Evaluator(config.env.id, episodes=1, transform=run_transform, **run_options)

        user_code = select_user_code(contents, networks, algorithm_classes)
        policy = policy_from_checkpoint(contents, user_code, transformed_sim or evaluator.env.sim)
        evaluator.score(policy.to(config.env.device))
        episodes_by_caption[caption] = evaluator.episode(0)

    video = config.eval
    film_together(
        episodes_by_caption,
        path,
        video.views,
        agent_id=agent_to_follow(config),
        overlay=video.overlay,
        frame_size=video.frame_size,
        fps=video.fps,
    )


def name_runs(paths: list[str]) -> list[str]:
    """Name each run by its path without the folder that all the runs share."""
    common_folder = os.path.dirname(os.path.commonprefix(paths))
    return [path.removeprefix(common_folder).lstrip(os.sep) or path for path in paths]


def select_user_code(contents: Checkpoint, network: Any, algo: Any) -> UserCode:
    """Pick a run's network and algorithm from the user's, which may each be one or a list."""
    run_network = None
    if contents["own_network"]:
        networks = [resolve_network(candidate) for candidate in _as_list(network)]
        run_network = _select_by_recorded_name(networks, contents, "network")
    algorithm_classes = [resolve_algorithm(candidate) for candidate in _as_list(algo)]
    return UserCode(run_network, _select_by_recorded_name(algorithm_classes, contents, "algo"))


def require_unchanged_level_files(
    recorded: Sources, current: Sources, given_layer: layers.Layer
) -> None:
    """Refuse a level file that has changed since the run, unless `given_layer` gives its path."""
    # A file's role is its config key, such as "env.levels", which a layer has as a tuple.
    not_named_again = {
        role: source
        for role, source in recorded.items()
        if tuple(role.split(".")) not in given_layer
    }
    action = "score it as it was, without naming the levels again"
    record.require_same_sources(not_named_again, current, action)


def _save_scores(
    folder: Path,
    scores_folder: Path,
    reports: dict[str, Report],
    level_table: list[list[Any]],
    config: Config,
    steps: int,
    sources: Sources,
) -> None:
    """Write `levels.csv` and `scores.json` into a new folder `folder/scores_folder/N`."""
    if not os.access(folder, os.W_OK):
        print(f"torchgrid: the scores are not saved, as {folder} is read-only", file=sys.stderr)
        return
    eval_folder = make_numbered_folder(lambda number: folder / scores_folder / str(number))
    table_path = eval_folder / "levels.csv"
    write_csv(table_path, level_table)
    scores = {
        **{prefix: report.summary() for prefix, report in reports.items()},
        "step": steps,
        "settings": layers.non_default_values(config),
        **record.describe_games(config),
        "sources": sources,
    }
    write_text(eval_folder / "scores.json", json.dumps(scores, indent=1))
    print(f"torchgrid: the scores of each level are in {table_path}", file=sys.stderr)


def _as_list(one_or_several: Any) -> list[Any]:
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]


def _select_by_recorded_name(candidates: list[Any], contents: Checkpoint, role: str) -> Any:
    """Return the candidate named like the run's "network" or "algo" (`role`), or else the first."""
    recorded_name = contents["sources"].get(role, {}).get("name")
    for candidate in candidates:
        if record.name_of(candidate) == recorded_name:
            return candidate
    return candidates[0] if candidates else None


def _restore_transform(
    contents: Checkpoint, transform: Any, config: Config
) -> TransformedSim | None:
    """Return environments wrapped in the run's TorchRL transform, or None if it had none."""
    if transform is not None:
        return make_transformed_sim(contents, transform, config)
    if "transform" in contents["own_parts"]:
        raise InputError("this run trained behind a transform: pass transform= again, from Python")
    return None


def make_evaluation_config(
    trained_config: Config, env_id: Any, settings: Mapping[str, Any] | None, command: str
) -> Config:
    """Return the config with which to evaluate a run.

    Args:
        trained_config: The run's config.
        env_id: Another task to play, or None.
        settings: The user's settings, which override all others.
        command: "eval" or "film", which decides what settings get a warning as having no effect.
    """
    given_layer = layers.read_flags(import_eval_tasks(settings))
    # These override the run's settings. It may have trained on a GPU, with wandb, or with its
    # evaluations or videos switched off.
    defaults = {
        "env.device": "cpu",
        "eval.episodes": trained_config.eval.episodes or FALLBACK_EPISODES,
        "log.wandb": False,
    }
    if any(key in given_layer for key in split_key_names(VIDEO_KEYS)):
        defaults["eval.videos"] = trained_config.eval.videos or 1
    if ("eval", "tasks") in given_layer:
        # Under older config formats, these tasks would be scored on all their levels. Tasks that
        # are given now get the current format's rule, which applies the run's test split.
        defaults["train.format"] = FORMAT

    run_layer = layers.from_config(trained_config)
    if env_id and env_id != trained_config.env.id:
        run_layer = _adapt_to_other_task(trained_config, env_id, given_layer)
    config = layers.resolve(run_layer | layers.read_flags(defaults) | given_layer)
    if not config.eval.episodes:
        raise InputError("--episodes must be at least 1")
    warn_of_unused(given_layer, config, unused_keys(config, command=command))
    return config


def _adapt_to_other_task(
    trained_config: Config, env_id: str, given_layer: layers.Layer
) -> layers.Layer:
    """Return a run's settings, changed to play another task or mixture.

    The time limit stays. A task that is new to the run gets its own parameters and levels. It keeps
    the run's split only if its game divides its levels itself (`splits_itself`). XLand does that in
    the same way for all its tasks: by a level's *ruleset*, which is its goal and its rules.
    """
    trained_env = trained_config.env
    trained_tasks = registry.task_ids(trained_env.id)
    played_tasks = registry.task_ids(env_id)
    has_new_task = not set(played_tasks) <= set(trained_tasks)

    layer = layers.from_config(trained_config)
    if has_new_task:
        # The extra keys of `[env]` are the game's parameters.
        dropped_keys = [("env", name) for name in trained_env.model_extra or {}]
        dropped_keys += _LEVEL_KEYS
        if not registry.first_game(env_id).splits_itself:
            dropped_keys += _SPLIT_KEYS
        _print_dropped_settings(trained_config, env_id, dropped_keys, given_layer)
        layer = {key: setting for key, setting in layer.items() if key not in dropped_keys}
        if isinstance(registry.first_game(env_id), MultiAgentGame):
            layer.pop(("env", "view_size"), None)  # Such a game decides that itself.
    if trained_env.max_steps and ("env", "max_steps") not in given_layer:
        print(
            f"torchgrid: the run's time limit of {trained_env.max_steps} steps holds here too; "
            "--env.max-steps none gives the task its own",
            file=sys.stderr,
        )

    # The two `weights` are each task's share of the run's mixture, which no longer applies.
    changes: dict[str, Any] = {"env.id": env_id, "env.weights": None, "env.final_weights": None}
    # Missions, the instructions that the agent observes, stay padded to at least the length that
    # the network was trained with.
    if not has_new_task:
        longest = longest_mission(list(trained_tasks), trained_config.game_options())
        changes["env.mission_length"] = max(longest, trained_env.mission_length or 0) or None
    elif trained_env.mission_length:
        longest = longest_mission(list(played_tasks), {})
        changes["env.mission_length"] = max(longest, trained_env.mission_length)
    return layer | layers.read_flags(changes)


def _print_dropped_settings(
    trained_config: Config,
    env_id: str,
    dropped_keys: list[tuple[str, str]],
    given_layer: layers.Layer,
) -> None:
    """Print the dropped settings that were not at their defaults, and were not given again."""
    layer = layers.from_config(trained_config)
    default_layer = layers.default_layer(trained_config)
    descriptions = [
        f"{'.'.join(key)} = {ini.format_value(layer[key].value)}"
        for key in dropped_keys
        if key not in given_layer and layer[key] != default_layer.get(key)
    ]
    if descriptions:
        listed = ", ".join(descriptions)
        print(f"torchgrid: {env_id} is played without the run's {listed}", file=sys.stderr)
