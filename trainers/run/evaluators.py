"""Making the `Evaluator`s that a config asks for, and turning their reports into tables and maps.

Both a run in progress (`monitor.py`) and `evaluate` on a finished run use these. An evaluator goes
by the *prefix* of its metrics:

| prefix | plays |
|---|---|
| `eval` | the evaluation levels |
| `eval_train` | the training levels, if those are other levels |
| `eval/ID` | one of the further tasks (environment ids) in `[eval] tasks` |

`[eval] tasks` means the key `tasks` in the config's section `[eval]`. A *level* is an episode's
starting state. A *map* is a picture of a policy's actions and values on one level's board.
"""

from pathlib import Path
from typing import Any

from torch import nn

from torchgrid.errors import InputError
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.maps import draw_policy
from torchgrid.evaluation.report import Report
from torchgrid.files.numbered import unused_path
from torchgrid.files.spreadsheets import level_id_text
from torchgrid.game.multi_agent import MultiAgentGame, require_one_agent
from torchgrid.games import registry
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.agent_transfer import warn_of_unread_entries
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.run.loading import warn_if_mission_is_truncated
from torchgrid.trainers.run.policy_outputs import options_for_values
from torchgrid.trainers.run_files import MetricsRow

FALLBACK_EPISODES = 256
"""The number of episodes when an evaluation is needed although `[eval] episodes` is 0."""

_STOPPING_SEED_OFFSET = 2**62  # A run's seed is below this, so the sum is no other run's seed.


def make_evaluators(
    config: Config,
    video_dir: Path | None,
    levels: LevelChoice,
    level_ids: Any = None,
    transform: Any = None,
) -> dict[str, Evaluator]:
    """Return the evaluators of a config by their prefix. There are none if `[eval] episodes` is 0.

    Args:
        config: The settings.
        video_dir: Where the evaluator `eval` puts its videos. The others record none.
        levels: Gives the options that select the config's training and evaluation levels.
        level_ids: The levels to play, instead of ones drawn from the seed. If they are given, the
            result has only the evaluator `eval`.
        transform: The run's TorchRL transform, if it has one.
    """
    settings = config.eval
    if not settings.episodes:
        return {}
    if settings.maps and transform is not None:
        raise InputError("[eval] maps can't be drawn behind a transform: turn it off")
    if settings.maps:
        require_one_agent(registry.first_game(config.env.id), "[eval] maps")

    level_sets = {}
    for prefix, options in levels.evaluation().items():
        level_sets[prefix] = (config.env.id, options)
    for task, options in levels.other_tasks().items():
        level_sets[f"eval/{task}"] = (task, options)
    # Only the evaluator `eval` records videos, so only it needs the policy's outputs.
    if settings.overlay and settings.videos:
        env_id, options = level_sets["eval"]
        level_sets["eval"] = (env_id, options | options_for_values(config) | {"overlay": True})
    if level_ids is not None:
        level_sets = {"eval": level_sets["eval"]}
    return {
        prefix: Evaluator(
            env_id,
            settings.episodes,
            seed=config.train.seed,
            greedy=settings.greedy,
            regret=settings.regret,
            video_dir=video_dir,
            videos=settings.videos if prefix == "eval" else 0,
            select=settings.select,
            views=settings.views,
            agent_id=agent_to_follow(config),
            render_mode=config.env.render_mode,
            frame_size=settings.frame_size,
            fps=settings.fps,
            level_ids=level_ids,
            transform=transform,
            **options,
        )
        for prefix, (env_id, options) in level_sets.items()
    }


def agent_to_follow(config: Config) -> int | None:
    """Return the agent that videos follow, or None if the game is not a multi-agent one."""
    if isinstance(registry.first_game(config.env.id), MultiAgentGame):
        return config.eval.agent
    return None


def make_stopping_evaluator(config: Config, levels: LevelChoice, transform: Any) -> Evaluator:
    """Make the evaluator that decides whether a run has reached the success rate `stop_at`.

    The reported score would be biased if the run stopped whenever that very score happened to be
    high. So this evaluator has another seed than the evaluator `eval`. If the config holds levels
    out, it also plays the validation levels instead, except under config formats before version 3.
    """
    return Evaluator(
        config.env.id,
        config.eval.episodes or FALLBACK_EPISODES,
        seed=config.train.seed + _STOPPING_SEED_OFFSET,
        greedy=config.eval.greedy,
        transform=transform,
        **levels.stopping(),
    )


def require_other_tasks_fit(evaluators: dict[str, Evaluator], network: nn.Module) -> None:
    """Refuse any of `[eval] tasks` whose observations or actions the network can't handle."""
    for prefix, evaluator in evaluators.items():
        if prefix.startswith("eval/"):
            trained_inputs = Inputs.of(evaluators["eval"].env.sim)
            played_inputs = Inputs.of(evaluator.env.sim)
            trained_inputs.require_same(played_inputs, evaluator.env.id)
            warn_if_mission_is_truncated(network, trained_inputs, played_inputs, evaluator.env.id)
            warn_of_unread_entries(network, trained_inputs, played_inputs, evaluator.env.id)


def report_to_metrics(report: Report, prefix: str) -> MetricsRow:
    """Return a report's single numbers, without its intervals, under names like `eval/episodes`."""
    return {
        f"{prefix}/{name}": value
        for name, value in report.summary().items()
        if not isinstance(value, list)
    }


def make_level_table(evaluator: Evaluator, report: Report) -> list[list[Any]]:
    """Return a table of an evaluation's scores: a header, and then a line for each episode."""
    scores = report.per_episode
    if report.tasks:  # The evaluation was of a mixture of several tasks.
        tasks = [report.tasks[task_index] for task_index in scores["task"]]
    else:
        tasks = [evaluator.env.id] * len(scores)
    level_ids = [level_id_text(level_id) for level_id in scores["level_id"].tolist()]
    score_columns = [scores[name].tolist() for name in report.names]
    lines = zip(tasks, evaluator.missions(), level_ids, *score_columns, strict=True)
    header = ["task", "mission", "level_id", *report.names]
    return [header] + [list(line) for line in lines]


def draw_policy_maps(
    levels: LevelChoice, evaluator: Evaluator, report: Report, policy: Any, stem: Path
) -> list[Path]:
    """Draw the policy's actions and values over each level of which a video was recorded.

    Returns:
        The paths of the pictures. Each starts with `stem`.
    """
    options = dict(levels.evaluation()["eval"])
    if report.tasks:
        del options["weights"]  # These divide a batch among tasks, but a picture is of one task.
    paths = []
    for episode in report.filmed:  # the indices of the episodes that have a video
        path = _choose_picture_path(stem.with_name(f"{stem.name}-{episode}-maps"))
        task_evaluator, _ = evaluator.locate(episode)
        level_id = int(report.per_episode["level_id"][episode])
        draw_policy(task_evaluator.env.id, policy, level_id, path, **options)
        paths.append(path)
    return paths


def _choose_picture_path(stem: Path) -> Path:
    """Return `STEM-N.png` for the first number N that is not taken."""
    return unused_path(lambda number: stem.with_name(f"{stem.name}-{number}.png"))
