"""Reading and writing a run's `checkpoint.pt`, and checking that a network or a game fits it.

A checkpoint is a dict of tensors and plain values, so loading one runs no code. `load` upgrades
earlier versions, and the entries marked * may then be None, as those versions did not record them.
The earlier checkpoints that a run keeps, in its folder `checkpoints`, have the same format.

| key | holds |
|---|---|
| `config` | every setting, by section and key |
| `versions`, `parameters` | the versions of torchgrid and torch, and each task's game parameters |
| `sources` | the name and hash of each data file and of the code that the user gave to `train` |
| `own_network` | whether the network was the user's |
| `own_parts` | the names of the user's code besides network and algorithm, such as "reward" |
| `network` | the network's `state_dict` |
| `initial_shapes` * | the shapes in that `state_dict` when the run began |
| `network_changes` * | whatever else the run changed in the network, such as a temperature |
| `inputs` * | the sizes of the network's observations and actions: the fields of `Inputs` |
| `meanings` | by game, what each action index and each integer in an observation stands for |
| `choice` | the name of the way in which actions are selected from the network's outputs |
| `ranks` | by process, the state of its environments, algorithm, user code and random generators |
| `progress` | the step count and other counters of the training loop |
| `watch` | the state of early stopping |
| `trained_on` * | the training levels, so that a test split can be checked against them |
| `learnt_levels` | for behaviour cloning, the hashes of the demonstrations' levels, or else None |
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchgrid.errors import InputError
from torchgrid.files.tensors import load_versioned, save_versioned
from torchgrid.game.meaning import require_transferable
from torchgrid.games import registry
from torchgrid.trainers import saving
from torchgrid.trainers.config import layers
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.migrations.checkpoint import VERSION, meanings_from_config, upgrade
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.run_files import CHECKPOINT_FILE, kept_checkpoint_path, kept_steps
from torchgrid.validation import check_int

Checkpoint = dict[str, Any]
"""The contents of a checkpoint, with the keys that this module's docstring lists."""

_FILE_KIND = "checkpoint"
_KEYS_OF_EVERY_VERSION = ("config", "network", "ranks", "progress", "own_network")


def save(folder: Path, contents: Checkpoint) -> None:
    """Write the checkpoint in a run's folder. The earlier one is replaced whole or not at all."""
    save_versioned(folder / CHECKPOINT_FILE, _FILE_KIND, VERSION, contents)


def save_kept(folder: Path, contents: Checkpoint) -> None:
    """Write a checkpoint among those that a run keeps, whole or not at all."""
    path = kept_checkpoint_path(folder, contents["progress"]["steps"])
    path.parent.mkdir(exist_ok=True)
    save_versioned(path, _FILE_KIND, VERSION, contents)


def load(run: str | os.PathLike[str], step: int | None = None) -> Checkpoint:
    """Load a checkpoint of any version, from a run's folder or from the path of the file itself.

    `step` selects one of the checkpoints that the run has kept. None selects its last checkpoint,
    and so does that checkpoint's own step.

    Raises:
        InputError: There is no such file, it is damaged, or a newer torchgrid wrote it.
    """
    run = Path(run).expanduser()
    if step is not None:
        return _load_at_step(run, check_int("step", step, 0, 2**63 - 1))
    path = run if run.is_file() else run / CHECKPOINT_FILE
    if not path.exists():
        raise InputError(
            f"there is no {CHECKPOINT_FILE} in {run}: name a folder that `torchgrid train` wrote"
        )
    return upgrade(load_versioned(path, _FILE_KIND, VERSION, _KEYS_OF_EVERY_VERSION))


def _load_at_step(run: Path, step: int) -> Checkpoint:
    steps = kept_steps(run)
    if step in steps:
        return load(kept_checkpoint_path(run, step))
    contents = load(run)
    last_step = contents["progress"]["steps"]
    if step == last_step:
        return contents
    if run.is_file():
        raise InputError(
            f"{run} is the checkpoint of step {last_step}, not {step}: name the run's folder to "
            "choose a step"
        )
    if not steps:
        raise InputError(
            f"{run} has only its last checkpoint, of step {last_step}, and none of step {step}: "
            "train with --train.keep-checkpoints N to keep earlier ones"
        )
    listed = ", ".join(str(kept_step) for kept_step in steps)
    raise InputError(
        f"{run} kept no checkpoint of step {step}: choose one of {listed}, or its last, {last_step}"
    )


def read_config(contents: Checkpoint) -> Config:
    """Return a checkpoint's config.

    If the default of a game's parameter has changed since, the config gets the value of the run.

    Raises:
        InputError: The game has lost a parameter, or a default has changed in a run on several
            tasks. Such a run's config can't give a parameter to one task alone.
    """
    # A layer is a dict of settings by (section, key), which `resolve` turns into a `Config`.
    layer = layers.from_config(Config.from_values(contents["config"]))
    # This sets `[train] own_network`, which records whether the network was the user's.
    layer = layers.with_own_network(layer, contents["own_network"])
    is_mixture = len(contents["parameters"]) > 1
    for task, recorded in contents["parameters"].items():
        defaults = registry.parameters(registry.find(task))
        for name, value in recorded.items():
            is_default = name in defaults and defaults[name] == value
            if is_default or ("env", name) in layer:
                continue
            if name not in defaults or is_mixture:
                raise InputError(f"{task} had {name}={value!r} in training: give it that again")
            layer["env", name] = layers.Setting(value, origin=layers.STORED)
    return layers.resolve(layer)


def read_inputs(contents: Checkpoint) -> Inputs | None:
    """Return the inputs that the network was trained on, or None if they were not recorded."""
    if contents["inputs"] is None:
        return None
    return Inputs(**contents["inputs"], meanings=contents["meanings"])


def load_weights(network: nn.Module, contents: Checkpoint) -> None:
    """Load a checkpoint's parameters and buffers into a network.

    Raises:
        InputError: The network has other layers or sizes.
    """
    try:
        network.load_state_dict(contents["network"])
    except RuntimeError as error:
        # The first line of torch's message is only a heading.
        first_mismatch = str(error).splitlines()[1].strip()
        raise InputError(
            f"the checkpoint's weights don't fit this network: {first_mismatch}"
        ) from None


def load_trained_network(network: nn.Module, contents: Checkpoint) -> None:
    """Load the weights, and all else that the run changed in the network, such as a temperature."""
    if contents["network_changes"] is not None:
        require_same_layers(network, contents)
        tensors = [value for value in network.state_dict().values() if torch.is_tensor(value)]
        device = tensors[0].device if tensors else torch.device("cpu")
        saving.ObjectSaver(network, device).restore(contents["network_changes"])
    load_weights(network, contents)


def get_weight_shapes(network: nn.Module) -> dict[str, tuple[int, ...] | None]:
    """Return the shape of each parameter and buffer, or None for one of a lazy layer."""
    return {
        name: None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        for name, tensor in network.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor)
    }


def require_same_layers(network: nn.Module, contents: Checkpoint) -> None:
    """Refuse a network unless it has the run's initial layers, or those at the checkpoint.

    The two differ if the run changed the network's layers or their sizes. A network that does not
    have the initial layers is checked by loading the checkpoint's weights into it.
    """
    if get_weight_shapes(network) != contents["initial_shapes"]:
        load_weights(network, contents)  # This raises unless the layers are the checkpoint's.


def require_unchanged_games(contents: Checkpoint, problem: str) -> None:
    """Refuse a checkpoint if its games now number their actions or objects in another way.

    `problem` is the start of the error message.
    """
    current_meanings = meanings_from_config(Config.from_values(contents["config"]))
    require_transferable(contents["meanings"], current_meanings, problem)


def require_compatible_inputs(contents: Checkpoint, inputs: Inputs, task_name: str) -> None:
    """Refuse a task whose inputs the checkpoint's network would misread, or that have other sizes.

    The sizes are not compared if they were not recorded, or if the network is a user's, which may
    take any size. Only the checkpoint's `meanings` are compared then.
    """
    trained_inputs = read_inputs(contents)
    if trained_inputs is None or contents["own_network"]:
        problem = f"the weights don't fit {task_name}"
        require_transferable(contents["meanings"], inputs.meanings, problem)
    else:
        trained_inputs.require_same(inputs, task_name)
