"""`checkpoint.pt`: tensors and plain values only, so that loading one runs no code."""

import os
from pathlib import Path
from typing import Any

import torch

from torchgrid.errors import InputError
from torchgrid.files import load_versioned, save_versioned
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.schema import Config

NAME = "checkpoint.pt"
VERSION = 2
_KIND = "checkpoint"


def save(folder: Path, contents: dict[str, Any]) -> None:
    save_versioned(folder / NAME, _KIND, VERSION, contents)


def load(run: str | os.PathLike[str]) -> dict[str, Any]:
    """From a run's folder, or from the file itself."""
    path = Path(run) if Path(run).is_file() else Path(run, NAME)
    if not path.exists():
        raise InputError(f"there is no {NAME} in {run}: name a folder that `torchgrid train` wrote")
    keys = ("config", "network", "optimizer", "ranks", "progress", "own_network")
    contents = load_versioned(path, _KIND, VERSION, keys)
    return {"own_parts": [], "inputs": None} | contents  # which version 1 lacks


def config_of(contents: dict[str, Any]) -> Config:
    return ini.resolve(ini.from_config(Config.model_validate(contents["config"])))


def load_weights(network: torch.nn.Module, contents: dict[str, Any]) -> None:
    try:
        network.load_state_dict(contents["network"])
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise InputError(f"the checkpoint's weights don't fit this network: {detail}") from None
