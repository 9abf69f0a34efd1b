"""A run's folder: choosing it, keeping other processes out of it, and writing its settings.

A process holds a lock on the folder's metrics file for as long as it trains there. A new run never
overwrites an earlier one.

The settings are two files. `config.ini` has the config. `record.json` has the game's parameters and
the `sources`: the names and hashes of the data files and the user's code that the run used.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError
from torchgrid.files.atomic import write_text
from torchgrid.files.numbered import make_numbered_folder
from torchgrid.trainers.config import ini, layers
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.run.record import describe_games
from torchgrid.trainers.run_files import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    CURVE_FILE,
    KEPT_FOLDER,
    METRICS_FILE,
    RECORD_FILE,
    RECORD_VERSION,
    VIDEO_FOLDER,
    Sources,
    kept_steps,
)

INIT_KEY = ("train", "init")
"""The section and key of the setting that names a run whose weights to start from."""

# The id of a run on several tasks joins all their ids, and may be too long for a folder's name.
_MAX_ID_LENGTH = 150
# Windows lets nobody write a locked byte, so the lock is on one far beyond the end of the file.
_WINDOWS_LOCK_OFFSET = 2**40


def make_default_folder(config: Config, kind: str = "") -> Path:
    """Make and return a new folder `runs/ID-KIND-N`.

    ID is the environment's id, KIND is `kind` or else the algorithm's name, and N is a free number.
    """
    name = f"{config.env.id[:_MAX_ID_LENGTH]}-{kind or config.train.algo}"
    return make_numbered_folder(lambda number: Path("runs", f"{name}-{number}"))


@contextlib.contextmanager
def claim_new_folder(out: Path | None, config: Config) -> Iterator[Path]:
    """Make and lock the folder of a new run, and yield its path. If `out` is None, choose one.

    If the run fails before it has written its config, its first files are removed again, and so is
    any empty folder that was made for it.

    Raises:
        InputError: The folder can't be made, already holds a run, or is in use.
    """
    target = (out or Path("runs")).absolute()
    new_folders = []  # innermost first
    nearest_existing = target
    while not nearest_existing.exists() and nearest_existing != nearest_existing.parent:
        new_folders.append(nearest_existing)
        nearest_existing = nearest_existing.parent
    if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
        raise InputError(
            f"{target} can't be made, as {nearest_existing} is no folder that you can write to"
        )
    if out is None:
        folder = make_default_folder(config)
        new_folders.insert(0, folder)
    else:
        folder = out
        folder.mkdir(parents=True, exist_ok=True)

    _require_no_run(folder)
    with contextlib.ExitStack() as lock:
        lock.enter_context(lock_file(folder / METRICS_FILE))
        _require_no_run(folder)  # Another process may have used the folder just before the lock.
        try:
            yield folder
        finally:
            if not (folder / CONFIG_FILE).exists():
                lock.close()  # Windows can't delete an open file.
                _remove_unstarted_run(folder, new_folders)


@contextlib.contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file, which is created if need be.

    The operating system releases the lock when the process ends, even if it is killed.

    Raises:
        InputError: Another process holds the lock.
    """
    with path.open("ab") as file:  # Over NFS, only a file that is open for writing can be locked.
        try:
            _acquire_lock(file.fileno())
        except BlockingIOError:
            raise InputError(
                f"another process is working in {path.parent}: stop it first"
            ) from None
        except OSError:  # The file systems of some clusters have no locks.
            print(f"torchgrid: {path.parent} can't be locked: use one process", file=sys.stderr)
        yield


def has_metrics(folder: Path) -> bool:
    """Return whether a run has logged anything in this folder."""
    path = folder / METRICS_FILE
    return path.exists() and path.stat().st_size > 0


def write_settings(
    folder: Path, config: Config, sources: Sources, recipe: dict[str, Any] | None = None
) -> None:
    """Write `record.json` and `config.ini`. A file that is already up to date is left alone.

    So a config file that has not changed keeps any comments that the user has added. `recipe` is
    the result of `recipe_record.describe_recipe`.
    """
    record_path = folder / RECORD_FILE
    games = describe_games(config)
    record = {"version": RECORD_VERSION, **games, "recipe": recipe, "sources": sources}
    record_text = json.dumps(record, indent=1)
    if not record_path.exists() or record_path.read_bytes() != record_text.encode():
        write_text(record_path, record_text)

    config_path = folder / CONFIG_FILE
    if not config_path.exists() or layers.resolve(ini.read_file(config_path)) != config:
        write_config(folder, config)


def write_config(folder: Path, config: Config) -> None:
    """Write `config.ini`.

    The full list of the game's parameters is written as a comment, so that the file also serves
    another game. Only the parameters that the config itself sets are written as keys too.
    """
    games = describe_games(config)
    comments = [", ".join(f"{name} {version}" for name, version in games["versions"].items())]
    for task, parameters in games["parameters"].items():
        arguments = ", ".join(f"{name}={value!r}" for name, value in parameters.items())
        comments.append(f"{task}({arguments})")
    write_text(folder / CONFIG_FILE, ini.to_text(config, comments))


def select_init_for_seed(layer: layers.Layer, seed: int) -> layers.Layer:
    """If the setting `init` names a folder of `seed-N` runs, point it at the run with this seed.

    `layer` is a dict of settings by (section, key). The result is that dict, or a changed copy.

    Raises:
        InputError: That folder has no run with this seed.
    """
    setting = layer.get(INIT_KEY)
    if setting is None or setting.value is None:
        return layer
    init_folder = Path(str(setting.value)).expanduser()
    if (init_folder / CHECKPOINT_FILE).exists() or not any(init_folder.glob("seed-*")):
        return layer
    seed_folder = init_folder / f"seed-{seed}"
    if not seed_folder.exists():
        raise InputError(
            f"{init_folder} has no seed-{seed} to start from: train it, or name one run"
        )
    return layer | {INIT_KEY: layers.Setting(str(seed_folder), setting.origin)}


def _acquire_lock(descriptor: int) -> None:
    """Lock an open file without waiting. Raise `BlockingIOError` if it is locked already."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, _WINDOWS_LOCK_OFFSET, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _require_no_run(folder: Path) -> None:
    names = [CONFIG_FILE, CHECKPOINT_FILE, CURVE_FILE]
    if has_metrics(folder):  # An empty metrics file is only a lock.
        names.append(METRICS_FILE)
    if kept_steps(folder):
        names.append(KEPT_FOLDER)
    for name in names:
        if (folder / name).exists():
            raise InputError(
                f"{folder} already holds a run ({name}): choose another --out, "
                "or continue it with --resume"
            )


def _remove_unstarted_run(folder: Path, new_folders: list[Path]) -> None:
    """Delete a failed run's first files, and those of the folders made for it that are empty."""
    (folder / METRICS_FILE).unlink()
    (folder / RECORD_FILE).unlink(missing_ok=True)
    for path in (folder / VIDEO_FOLDER, *new_folders):
        with contextlib.suppress(OSError):
            path.rmdir()
