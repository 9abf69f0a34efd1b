"""The evaluators that a config asks for, during training and after it."""

from pathlib import Path

from torchgrid.evaluation.evaluator import Evaluator
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config

_CHECKING = 2**62  # added to the seed, which is below that


def checker(config: Config, levels: LevelChoice) -> Evaluator:
    """For `stop_at`. It draws other levels than `eval`, whose score a lucky stop would flatter."""
    episodes, seed = config.eval.episodes or 256, config.train.seed + _CHECKING
    options = levels.evaluation()["eval"]
    return Evaluator(config.env.id, episodes, seed=seed, greedy=config.eval.greedy, **options)


def evaluators(
    config: Config, video_dir: Path | None, levels: LevelChoice | None = None
) -> dict[str, Evaluator]:
    """Each by the prefix of its metrics. Only `eval` films."""
    settings = config.eval
    if not settings.episodes:
        return {}
    return {
        prefix: Evaluator(
            config.env.id,
            settings.episodes,
            seed=config.train.seed,
            greedy=settings.greedy,
            regret=settings.regret,
            video_dir=video_dir,
            videos=settings.videos if prefix == "eval" else 0,
            select=settings.select,
            views=settings.views,
            render_mode=config.env.render_mode,
            **options,
        )
        for prefix, options in (levels or LevelChoice(config)).evaluation().items()
    }
