"""Which levels a config trains on and is scored on."""

import functools
from typing import Any

from torchgrid.errors import InputError
from torchgrid.generating import distinct_levels
from torchgrid.levels.bank import Levels
from torchgrid.levels.loading import load_levels
from torchgrid.trainers.config import Config

GENERATED_BANK = 20_000
"""With a split or a level count but no file, the bank is this many distinct levels, or all."""


def training_options(config: Config) -> dict[str, Any]:
    """The options of `make` for the training levels."""
    env = config.env
    levels = _chosen(config, env.levels, env.split, wanted=env.level_count is not None)
    if levels is not None and env.level_count is not None:
        if env.level_count > len(levels):
            raise InputError(
                f"[env] level_count is {env.level_count:,}, but there are only {len(levels):,}"
            )
        levels = levels[: env.level_count]
    return config.game_options() | {"levels": levels}


def evaluation_options(config: Config) -> dict[str, dict[str, Any]]:
    """By the prefix of their metrics: the evaluation levels, and other training ones if any."""
    env, settings = config.env, config.eval
    training = training_options(config)
    path, split = settings.levels, settings.split
    if path is None and split is None:
        if env.split != "train":
            return {"eval": training}
        split = "test"
    held_out = training | {"levels": _chosen(config, path or env.levels, split)}
    return {"eval": held_out, "eval_train": training}


def _chosen(
    config: Config, path: str | None, split: str | None, wanted: bool = False
) -> Levels | None:
    if path is not None:
        levels = load_levels(path)
    elif split is not None or wanted:
        levels = _generated(config.env.id, tuple((config.env.model_extra or {}).items()))
    else:
        return None
    return levels if split is None else levels.split(config.env.test_share)[split == "test"]


@functools.lru_cache(maxsize=1)
def _generated(env_id: str, parameters: tuple[tuple[str, Any], ...]) -> Levels:
    return distinct_levels(env_id, GENERATED_BANK, 0, dict(parameters))
