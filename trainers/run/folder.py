"""A run's folder: choosing it, never overwriting an earlier run, and checking a resume."""

import os
from pathlib import Path

from torchgrid.errors import InputError
from torchgrid.files import unused_path
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.log import CURVE, METRICS

CONFIG = "config.ini"
VIDEOS = "videos"

# These never change what is learned, so a resumed run may have others.
_FREE_SECTIONS = ("eval", "log")
_FREE_KEYS = (
    ("env", "render_mode"),
    ("env", "device"),
    ("train", "checkpoint_seconds"),
    ("train", "stop_at"),
    ("train", "max_seconds"),
)


def unused(config: Config) -> Path:
    return unused_path(lambda n: Path("runs", f"{config.env.id}-{config.train.algo}-{n}"))


def require_no_run(folder: Path) -> None:
    """Before any compiling, so that a wrong folder is reported at once."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{folder} can't be made, as {nearest} is no folder that you can write to")
    for name in (CONFIG, checkpoint.NAME, METRICS, CURVE):
        if (folder / name).exists():
            raise InputError(
                f"{folder} already holds a run ({name}): choose another --out, "
                "or continue it with --resume"
            )


def claim(folder: Path, config: Config) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / CONFIG).open("x", encoding="utf-8") as file:  # of two at once, one fails
        file.write(ini.to_text(config))


def resumed_config(stored: Config, given: ini.Layer) -> Config:
    """The run's own settings, with those that were given, if they leave the learning as it was."""
    for_game = given.get(("env", "id"))
    if for_game and for_game.value != stored.env.id:
        raise InputError(f"can't resume: the run is of {stored.env.id}, not {for_game.value}")
    before = ini.from_config(stored)
    config = ini.resolve(before | given)
    for (section, key), (value, _) in ini.from_config(config).items():
        old = before.get((section, key), ini.Setting("the default", "")).value
        if value != old and section not in _FREE_SECTIONS and (section, key) not in _FREE_KEYS:
            raise InputError(
                f"can't resume with other settings: [{section}] {key} was {ini.typed(old)}, "
                f"and is now {ini.typed(value)}"
            )
    return config
