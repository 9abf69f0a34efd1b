"""Which levels a config trains on and is scored on."""

import functools
from typing import Any

from torchgrid.env.factory import longest_mission
from torchgrid.errors import InputError
from torchgrid.games import registry
from torchgrid.levels.bank import Levels
from torchgrid.levels.generating import distinct_levels
from torchgrid.levels.loading import load_levels
from torchgrid.trainers.config.schema import Config

GENERATED_BANK = 20_000
"""With a split or a level count but no file, the bank is this many distinct levels, or all."""


class LevelChoice:
    """The levels of a run. Each bank is read or generated once, and split once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._bank = functools.cache(self._read)
        self._halves = functools.cache(lambda path: self._bank(path).split(config.env.test_share))

    @functools.cached_property
    def training(self) -> dict[str, Any]:
        """The options of `make` for the training levels."""
        env = self._config.env
        options = self._chosen(env.levels, env.split, wanted=env.level_count is not None)
        if env.level_count is not None:
            if env.level_count > len(levels := options["levels"]):
                raise InputError(
                    f"[env] level_count is {env.level_count:,}, but there are only {len(levels):,}"
                )
            options["levels"] = levels[: env.level_count]
        return self._config.game_options() | options

    def evaluation(self) -> dict[str, dict[str, Any]]:
        """Return the options of `make` for each set of levels to score, by the prefix of its
        metrics.
        """
        env, settings = self._config.env, self._config.eval
        path, split = settings.levels, settings.split
        if path is None and split is None:
            if env.split != "train":
                return {"eval": self.training}
            split = "test"
        held_out = self._config.game_options() | self._chosen(path or env.levels, split)
        return {"eval": held_out, "eval_train": self.training}

    def other_tasks(self) -> dict[str, dict[str, Any]]:
        """Return the options of `make` for each of `[eval] tasks`. They have the run's view and
        time limit, and their own parameters and levels. A mixture's own tasks are scored already.
        """
        config = self._config
        dropped = {"weights", *(config.env.model_extra or {})}
        options = {k: v for k, v in config.game_options().items() if k not in dropped}
        mixed = registry.tasks_of(config.env.id) or []
        found = {task: dict(options) for task in config.eval.tasks if task not in mixed}
        for task, own in found.items() if config.env.mission_length else ():
            own["mission_length"] = max(own["mission_length"], longest_mission([task], {}))
        return found

    def files(self) -> dict[str, tuple[str, str]]:
        """The path and the digest of each level file in use, by its key."""
        env, scoring = self._config.env, self._config.eval
        paths = {"env.levels": env.levels}
        if registry.first_game(env.id).default_levels:  # GridWorlds.jl's name for the same
            paths["env.file"] = (env.model_extra or {}).get("file")
        if scoring.episodes or scoring.curve_episodes:
            paths["eval.levels"] = scoring.levels
        return {key: (path, self._bank(path).digest()) for key, path in paths.items() if path}

    def _chosen(self, path: str | None, split: str | None, wanted: bool = False) -> dict[str, Any]:
        env = self._config.env
        if path is None and split and registry.first_game(env.id).splits_itself:
            own = {"split": split, "test_share": env.test_share}
            if not wanted:
                return own | {"levels": None}
            parameters = dict(env.model_extra or {}) | own
            return own | {"levels": distinct_levels(env.id, GENERATED_BANK, 0, parameters)}
        if path is None and split is None and not wanted:
            return {"levels": None}
        return {"levels": self._halves(path)[split == "test"] if split else self._bank(path)}

    def _read(self, path: str | None) -> Levels:
        if path is not None:
            return load_levels(path)
        env = self._config.env
        if registry.tasks_of(env.id):
            raise InputError("a mixture's generated levels have no split or level_count")
        return distinct_levels(env.id, GENERATED_BANK, 0, dict(env.model_extra or {}))
