"""The evaluators that a config asks for, during training and after it."""

from pathlib import Path
from typing import Any

from torchgrid.evaluate import Evaluator
from torchgrid.trainers.config import Config


def evaluators(config: Config, video_dir: Path | None, **options: Any) -> dict[str, Evaluator]:
    """Each by the prefix of its metrics."""
    settings = config.eval
    if not settings.episodes:
        return {}
    evaluator = Evaluator(
        config.env.id,
        settings.episodes,
        seed=config.train.seed,
        greedy=settings.greedy,
        video_dir=video_dir,
        videos=settings.videos,
        select=settings.select,
        views=settings.views,
        render_mode=config.env.render_mode,
        **(config.game_options() | options),
    )
    return {"eval": evaluator}
