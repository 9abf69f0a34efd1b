"""The settings of behaviour cloning and of DAgger: the section `[bc]` of a run's config.

The command line reads these settings before it needs torch, so this module must not import torch.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import model_validator

from torchgrid.trainers.config.settings import Settings, UnusedKeys
from torchgrid.trainers.config.values import AbsolutePath, PositiveInteger, config_key

if TYPE_CHECKING:
    from torchgrid.trainers.config.schema import Config


class CloningSettings(Settings):
    """The keys of `[bc]`. Cloning reads its batch size, learning rate and discount from `[ppo]`."""

    # The keys of other sections that cloning uses.
    also_reads = (
        "ppo.rollout_steps",
        "ppo.epochs",
        "ppo.minibatches",
        "ppo.optimizer",
        "ppo.learning_rate",
        "ppo.anneal",
        "ppo.weight_decay",
        "ppo.warmup_updates",
        "ppo.gamma",
        "ppo.value_weight",
        "ppo.max_grad_norm",
        "ppo.gae_lambda",
    )
    selects_variant = ("dagger",)

    data: AbsolutePath | tuple[AbsolutePath, ...] | None = config_key(
        None, "a folder of `torchgrid demos` or of a saved TorchRL rollout; or several, with commas"
    )
    dagger: bool = config_key(
        False, "DAgger: the learner plays, and the expert labels its steps; this needs no `data`"
    )
    patience: PositiveInteger = config_key(
        320, "with `dagger`, steps after which an episode restarts, in case the learner is stuck"
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_text_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Parse `data`, in place of the base class's parser, which would split a path at spaces."""
        if "data" not in values:
            return values
        return values | {"data": _parse_folders(values["data"])}

    @property
    def folders(self) -> tuple[str, ...]:
        """The folders that `data` names, of which there may be none."""
        if self.data is None:
            return ()
        return (self.data,) if isinstance(self.data, str) else self.data

    def without_effect(self, config: "Config") -> Iterator[UnusedKeys]:
        """Yield the config keys that are ignored, so that a user who sets one is warned."""
        section = f"[{config.train.algo}]"
        if self.dagger:
            yield UnusedKeys(("data",), f"{section} dagger is on")
        else:
            yield UnusedKeys(("patience", "ppo.gae_lambda"), f"{section} dagger is off")

    def ideas_to_try(self, section: str) -> list[str]:
        """Return what to suggest after a run that has learnt nothing."""
        return [] if self.dagger else ["more demonstrations"]


def _parse_folders(data: Any) -> Any:
    """Return one path, a list of several, or None.

    Commas separate the folders in a string, unless the whole string names a folder that exists.
    """
    if isinstance(data, str) and not Path(data).expanduser().exists():
        if data.lower() == "none":
            return None
        data = [folder.strip() for folder in data.split(",")]
    if not isinstance(data, list | tuple):
        return data
    folders = [os.fspath(folder) for folder in data]
    return folders[0] if len(folders) == 1 else folders
