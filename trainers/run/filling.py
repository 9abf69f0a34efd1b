"""Compiling ahead all that a run would, with no run."""

import tempfile
from pathlib import Path
from typing import Any

from torchgrid.compiler.program import make_planned
from torchgrid.errors import InputError
from torchgrid.trainers.run import training
from torchgrid.trainers.run.loop import Run


def fill_cache(env_id: str | None, **options: Any) -> None:
    """It takes the arguments of `train`."""
    given, own = training.arguments(env_id, **options)
    config = training.new_config(given)
    if not (config.env.device == "cpu" and config.env.compile is not False):
        raise InputError("the cache holds the CPU's builds: leave out [env] device and compile")
    with tempfile.TemporaryDirectory() as folder, training.using_threads(config.train.threads):
        run = Run(config, Path(folder), own, config.train.init)
        make_planned(everything=True)
        run.rehearse()
        make_planned(everything=True)
