"""Checking the arguments of `view` that decide which episodes are played. This imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchgrid.errors import InputError, warn_no_effect
from torchgrid.games import registry
from torchgrid.trainers.config import layers
from torchgrid.trainers.config.schema import section_model
from torchgrid.trainers.config.values import parse_integer, parse_list
from torchgrid.validation import check_int, suggestion

_DEFAULT_EPISODES = 16
_DEFAULT_PICK_FROM = 64
_MAX_EPISODES = 1024
_MAX_PICK_FROM = 2**16
_MAX_INT64 = 2**63 - 1

_USED_EVAL_KEYS = ("greedy", "levels", "split")
_UNUSED_ENV_KEYS = ("num_envs", "render_mode", "final_weights")


@dataclass(frozen=True)
class PlayOptions:
    """The arguments of `view`, whose docstring describes them, with their defaults filled in."""

    episodes: int = _DEFAULT_EPISODES
    pick_from: int = _DEFAULT_PICK_FROM
    steps: tuple[int | str, ...] = ("last",)
    seed: int | None = None
    level_ids: list[int] | None = None
    env_id: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    network: Any = None
    algo: Any = None
    bonus: Any = None
    transform: Any = None

    @property
    def changes_what_is_played(self) -> bool:
        """Whether the user has asked for other checkpoints, levels or rules than a run's own."""
        return bool(self.settings or self.env_id or self.level_ids or self.steps != ("last",))


def make_play_options(episodes: int | None, **arguments: Any) -> PlayOptions:
    """Check the arguments that the user has given to `view`.

    Raises:
        InputError: One of them can't be used.
    """
    options = PlayOptions(**arguments)
    episode_count = _DEFAULT_EPISODES
    if episodes is not None:
        episode_count = check_int("episodes", parse_integer(episodes), 0, _MAX_EPISODES)
    pick_from = max(episode_count, _DEFAULT_PICK_FROM)
    if "pick_from" in arguments:
        pick_from = check_int(
            "pick_from",
            parse_integer(arguments["pick_from"]),
            max(episode_count, 1),
            _MAX_PICK_FROM,
            "the episodes that are shown are among them",
        )
    if options.level_ids is not None and episode_count > 0:
        level_ids = _check_level_ids(options.level_ids)
        for name, value in (("episodes", episodes), ("pick_from", arguments.get("pick_from"))):
            if value is not None:
                warn_no_effect(name, "the level ids are given")
        episode_count = len(level_ids)
        options = replace(options, level_ids=level_ids)
    if options.seed is not None:
        check_int("seed", options.seed, 0, _MAX_INT64)
    if options.env_id is not None:
        options = replace(options, env_id=registry.import_id_modules(options.env_id))
    return replace(
        options,
        episodes=episode_count,
        pick_from=pick_from,
        steps=_check_steps(options.steps),
        settings=_keep_used_settings(options.settings),
    )


def _check_level_ids(level_ids: Any) -> list[int]:
    listed = np.asarray(level_ids, dtype=object).tolist()  # It may be a tensor or a range.
    if not isinstance(listed, list) or not 1 <= len(listed) <= _MAX_EPISODES:
        raise InputError(f"level_ids must be a list of 1 to {_MAX_EPISODES:,} whole numbers")
    return [check_int("a level id", level_id, 0, _MAX_INT64) for level_id in listed]


def _check_steps(steps: Any) -> tuple[int | str, ...]:
    checked = [parse_integer(step) for step in parse_list(steps)]
    are_valid = [step in ("last", "all") or (type(step) is int and step >= 0) for step in checked]
    if not checked or not all(are_valid):
        raise InputError(f"steps must be whole numbers, 'last' or 'all', not {steps!r}")
    return tuple(checked)


def _keep_used_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by names such as `env.max_steps`. Warn of those that a page ignores."""
    used = {}
    for (section, key), setting in layers.read_flags(settings).items():
        if section not in ("env", "eval") or (section, key) == ("env", "id"):
            raise InputError(f"view does not take {setting.origin}")
        eval_keys = section_model("eval").model_fields
        if section == "eval" and key not in eval_keys:
            raise InputError(f"there is no {setting.origin}.{suggestion(key, eval_keys)}")
        is_used = key in _USED_EVAL_KEYS if section == "eval" else key not in _UNUSED_ENV_KEYS
        if is_used:
            used[f"{section}.{key}"] = setting.value
        else:
            warn_no_effect(setting.origin, "view does not use it")
    return used
