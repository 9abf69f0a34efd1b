"""Opening a run's folder to resume it, and deciding which of its settings may change.

A resumed run has three sources of settings. In rising order of priority they are the checkpoint,
the folder's `config.ini`, which the user may have edited, and the arguments of the resume. A change
that would alter what the run learns is refused, since neither the old nor the new config would
then describe the result. The run's limits are an exception: it may be made longer, for example.

Each source is a *layer*: a dict by (section, key) of values, each with the file or flag that gave
it. The key `total_steps` is the run's length, and `stop_at` is a success rate at which the run
ends early.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from torchgrid.errors import InputError
from torchgrid.trainers.config import algorithms, ini, layers
from torchgrid.trainers.config.effects import without_effect
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.folder import has_metrics, lock_file, select_init_for_seed
from torchgrid.trainers.run_files import CHECKPOINT_FILE, CONFIG_FILE, METRICS_FILE

# These never affect what has been learnt so far, so a resumed run may change them.
_CHANGEABLE_SECTIONS = ("eval", "log")
_CHANGEABLE_KEYS = (
    ("env", "render_mode"),
    ("env", "device"),
    ("train", "checkpoint_seconds"),
    ("train", "keep_checkpoints"),
    ("train", "label"),
    ("train", "stop_at"),
    ("train", "min_steps"),
    ("train", "max_seconds"),
)


@contextlib.contextmanager
def open_for_resume(
    folder: Path, given_layer: layers.Layer
) -> Iterator[tuple[Config, Checkpoint | None]]:
    """Lock a run's folder, and yield the config and the checkpoint with which to resume it.

    The checkpoint is None if the run was killed before it saved one. It then starts again.

    Args:
        folder: The run's folder.
        given_layer: The settings that the user gave for the resume.

    Raises:
        InputError: The folder holds no run, is damaged or in use, or the settings differ too much.
    """
    checkpoint_path = folder / CHECKPOINT_FILE
    if not checkpoint_path.exists():
        if has_metrics(folder):
            raise InputError(
                f"{folder} has metrics but no {CHECKPOINT_FILE}: put that back, or choose another "
                "--out"
            )
        if not (folder / CONFIG_FILE).exists():
            raise InputError(
                f"there is no {CHECKPOINT_FILE} in {folder}: start it without --resume"
            )

    with lock_file(folder / METRICS_FILE):
        file_layer = _read_config_file(folder / CONFIG_FILE)
        saved = checkpoint.load(folder) if checkpoint_path.exists() else None
        stored_config = checkpoint.read_config(saved) if saved else layers.resolve(file_layer)
        algorithms.find(stored_config.train.algo)  # This raises if a user's class is missing.
        if saved is not None:
            problem = f"can't resume, as {stored_config.env.id} has changed"
            checkpoint.require_unchanged_games(saved, problem)
        elif stored_config.train.own_network and layers.OWN_NETWORK not in given_layer:
            raise InputError(
                "can't resume without the run's own network: pass network=... or --network again"
            )

        # `init` may name a folder with one run for each seed. The stored config names this seed's.
        given_layer = select_init_for_seed(given_layer, stored_config.train.seed)
        steps = saved["progress"]["steps"] if saved else 0
        config, change_notes = merge_resumed_config(stored_config, file_layer, given_layer, steps)
        sys.stderr.writelines(change_notes)
        yield config, saved


def merge_resumed_config(
    stored_config: Config, file_layer: layers.Layer, given_layer: layers.Layer, steps: int
) -> tuple[Config, list[str]]:
    """Merge a run's stored settings with its config file and the user's new settings.

    A new `total_steps` switches `stop_at` off, unless the user also gives or changes `stop_at`.

    Args:
        stored_config: The settings in the checkpoint.
        file_layer: The settings in the run's `config.ini`.
        given_layer: The settings that the user gave for the resume.
        steps: The steps that the run has taken.

    Returns:
        The config to resume with, and a line to print for each setting that has changed.

    Raises:
        InputError: A setting has changed that would alter what the run learns.
    """
    requested = file_layer | given_layer
    requested_id = requested.get(("env", "id"))
    if requested_id is not None and requested_id.value != stored_config.env.id:
        raise InputError(
            f"can't resume: the run is of {stored_config.env.id}, not {requested_id.value}"
        )
    stored_layer = layers.from_config(stored_config)
    config = layers.resolve(stored_layer | requested)
    old = stored_config.train
    new = config.train
    if new.algo != old.algo:
        raise InputError(f"can't resume: the run is of algo {old.algo}, not {new.algo}")

    is_stop_at_given = new.stop_at != old.stop_at or ("train", "stop_at") in given_layer
    if new.total_steps != old.total_steps and not is_stop_at_given:
        no_stop_at = layers.read_flags({"train.stop_at": None})
        config = layers.resolve(stored_layer | requested | no_stop_at)

    changeable_keys = set(_CHANGEABLE_KEYS)
    # With `stop_at`, the run may have ended long before its old `total_steps`. Then any new value
    # above the steps taken extends it, even one below the old value.
    old_length = steps if old.stop_at else old.total_steps
    if new.total_steps > old_length:
        changeable_keys.add(("train", "total_steps"))

    change_notes = []
    for (section, key), change in _describe_changes(stored_layer, config).items():
        if section not in _CHANGEABLE_SECTIONS and (section, key) not in changeable_keys:
            origin = f" ({requested[section, key].origin})" if (section, key) in requested else ""
            raise InputError(f"can't resume with other settings: {change}{origin}")
        change_notes.append(f"torchgrid: {change}\n")
    return config, change_notes


def _read_config_file(path: Path) -> layers.Layer:
    """Read a run's `config.ini`. If the user has removed it, there are no settings."""
    if not path.exists():
        return {}
    layer = ini.read_file(path)
    if ini.LAST_KEY not in layer:
        raise InputError(
            f"{path} is cut off, as it lacks [log] wandb_mode: mend it, or remove it to go on with "
            "the checkpoint's settings"
        )
    return layer


def _describe_changes(stored_layer: layers.Layer, config: Config) -> dict[tuple[str, str], str]:
    """Return a sentence for each setting that differs from the stored one, by section and key."""
    ineffective_keys = without_effect(config)  # the keys that the other settings make irrelevant
    changes = {}
    for name, setting in layers.from_config(config).items():
        if name in stored_layer:
            old_value = stored_layer[name].value
        elif name in ineffective_keys:
            continue
        else:
            old_value = "the default"
        if setting.value != old_value:
            section, key = name
            old_text = ini.format_value(old_value)
            new_text = ini.format_value(setting.value)
            changes[name] = f"[{section}] {key} was {old_text}, and is now {new_text}"
    return changes
