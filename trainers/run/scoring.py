"""The evaluators that a config asks for, during training and after it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.evaluation.maps import draw_policy
from torchgrid.evaluation.report import Report
from torchgrid.files import level_id_text, unused_path
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.run.policy import warn_if_cut

_CHECKING = 2**62  # added to the seed, which is below that


def checker(config: Config, levels: LevelChoice, transform: Any) -> Evaluator:
    """Make the evaluator for `stop_at`. It has other levels than `eval`, whose score would be
    flattered by stopping when lucky on them.
    """
    episodes, seed = config.eval.episodes or 256, config.train.seed + _CHECKING
    options = levels.evaluation()["eval"] | {"transform": transform}
    return Evaluator(config.env.id, episodes, seed=seed, greedy=config.eval.greedy, **options)


def evaluators(
    config: Config,
    video_dir: Path | None,
    levels: LevelChoice,
    level_ids: Any = None,
    transform: Any = None,
) -> dict[str, Evaluator]:
    """Return the evaluators by the prefix of their metrics. Only `eval` films."""
    settings = config.eval
    if not settings.episodes:
        return {}
    if settings.maps and transform is not None:
        raise InputError("[eval] maps can't be drawn behind a transform: turn it off")
    sets = {prefix: (config.env.id, options) for prefix, options in levels.evaluation().items()}
    sets |= {f"eval/{task}": (task, options) for task, options in levels.other_tasks().items()}
    found = {
        prefix: Evaluator(
            task,
            settings.episodes,
            seed=config.train.seed,
            greedy=settings.greedy,
            regret=settings.regret,
            video_dir=video_dir,
            videos=settings.videos if prefix == "eval" else 0,
            select=settings.select,
            views=settings.views,
            render_mode=config.env.render_mode,
            frame_size=settings.frame_size,
            fps=settings.fps,
            level_ids=level_ids,
            transform=transform,
            **options,
        )
        for prefix, (task, options) in sets.items()
        if prefix == "eval" or level_ids is None
    }
    for prefix, evaluator in found.items():
        if prefix.startswith("eval/"):
            trained, played = (Inputs.of(each.env.sim) for each in (found["eval"], evaluator))
            trained.require_same(played, evaluator.env.id)
            warn_if_cut(config, trained, played, evaluator.env.id)
    return found


def level_table(evaluator: Evaluator, report: Report) -> list[list[Any]]:
    """Return a table of the scores: a header, and a row for each episode."""
    scores = report.per_episode
    tasks = (
        [report.tasks[i] for i in scores["task"]]
        if report.tasks
        else [evaluator.env.id] * len(scores)
    )
    ids = map(level_id_text, scores["level_id"].tolist())
    columns = tasks, evaluator.missions(), ids, *(scores[name].tolist() for name in report.names)
    return [["task", "mission", "level_id", *report.names], *map(list, zip(*columns, strict=True))]


def shared_levels(scorers: dict[str, Evaluator], learnt: Tensor | None) -> int | None:
    """How many of the evaluation levels have the content of one that the run learnt from: one of
    the hashes `learnt`, or a stored training level where the two sets are meant to differ.
    """
    known = [] if learnt is None else [learnt]
    if "eval_train" in scorers:
        sim = scorers["eval_train"].env.sim
        banks = (part.source for part in getattr(sim, "parts", [sim]) if part.source.count)
        known += (bank.hashes(torch.arange(bank.count, device=sim.device)) for bank in banks)
    if not known or "eval" not in scorers:
        return None
    return int(torch.isin(scorers["eval"].level_hashes(), torch.cat(known)).sum())


def maps(
    levels: LevelChoice, evaluator: Evaluator, report: Report, policy: Any, stem: Path
) -> list[Path]:
    """Draw the policy on each level that was filmed."""
    paths, options = [], dict(levels.evaluation()["eval"])
    if report.tasks:
        del options["weights"]
    for index in report.filmed:
        name, level = f"{stem.name}-{index}-maps", int(report.per_episode["level_id"][index])
        paths.append(unused_path(lambda n, name=name: stem.with_name(f"{name}-{n}.png")))  # type: ignore[misc]
        draw_policy(evaluator.holder(index)[0].env.id, policy, level, paths[-1], **options)
    return paths
