"""`export`, which writes the policy of a run as a file that runs without torchgrid.

The original policy first plays some steps. One of those is the example on which `torch.export`
traces it. The traced program is serialised, loaded again as a user would load it, and compared with
the original on all the steps. Only then is a file written.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchrl.envs import Transform

from torchgrid import global_generators
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.evaluation.transforms import frozen_copy
from torchgrid.files.atomic import write_atomically, write_text
from torchgrid.games import registry
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.exporting.checking import require_repeatable, require_same_outputs
from torchgrid.trainers.exporting.description import describe
from torchgrid.trainers.exporting.examples import (
    Example,
    make_environments,
    play_examples,
    run_original,
)
from torchgrid.trainers.exporting.formats import FORMATS, Format
from torchgrid.trainers.exporting.policy_step import PolicyStep
from torchgrid.trainers.exporting.tracing import silenced, summarise_error, trace
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.loading import make_transformed_sim, policy_from_checkpoint
from torchgrid.trainers.run.policy import NetworkPolicy
from torchgrid.trainers.run.user_code import UserCode, UserNetwork

# The tracer takes a size of 1 for a constant, so the example needs a larger batch.
_TRACED_BATCH_SIZE = 5


class _Original(NamedTuple):
    """The policy to export, and the environments in which it is checked."""

    policy: NetworkPolicy
    sim: Simulator
    transform: Transform | None
    """What the export must apply to the game's observations, if the run's transform changed any."""


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    env_id: str | None = None,
    *,
    step: int | None = None,
    network: UserNetwork | None = None,
    algo: type[Algorithm] | str | None = None,
    transform: Any = None,
) -> Path:
    """Write the policy of a run as an ONNX or a `torch.export` file, which needs no torchgrid.

    The exported policy takes the observed fields by name, each `[B, ...]` for any `B`. It gives
    `logits` `[B, actions]` and `value` `[B]`. A recurrent one also takes `memory` `[B, H]`, which
    is zeros at the start of an episode, and gives `next_memory`.

    A description of the inputs, the vocabulary and the actions is stored in the file. It is also
    written beside the file, with `.json` added to the name.

    Args:
        run: The run's folder, or its checkpoint file.
        out: The file to write or replace. Its suffix, `.onnx` or `.pt2`, selects the format.
        env_id: If the run's game is your own, its `module:ID`, which imports the module. No other
            task than the run's is accepted.
        step: The step of one of the earlier checkpoints that `[train] keep_checkpoints` has kept.
            None exports the last checkpoint.
        network: If the run trained a network of your own: a new instance of it, or whatever `train`
            was given as `network`.
        algo: The run's algorithm. It is needed only if it is yours and selects actions in its own
            way.
        transform: If the run had a TorchRL transform, a new one like it. It becomes part of the
            export, so it must not depend on earlier steps as `CatFrames` does.

    Returns:
        The path of the file.

    Raises:
        InputError: The checkpoint can't be loaded, the packages for ONNX are missing, the network
            can't be traced, or the export's outputs differ from the original's by more than 1e-4.
            Nothing is written then.
    """
    path = Path(out).expanduser()
    file_format = _choose_format(path)
    user_code = UserCode.from_arguments(network, algo)
    contents = checkpoint.load(run, step)
    if env_id is not None:
        _require_game_of_run(registry.import_id_modules(env_id), contents)
    cpu = torch.device("cpu")
    with global_generators.preserved(cpu), torch.no_grad():
        global_generators.seed_all(0, cpu)
        original = _load_original(contents, user_code, transform)
        examples = play_examples(original.policy, original.sim)
        description = describe(
            contents,
            checkpoint.read_config(contents),
            original.sim.untransformed,
            examples[0].inputs,
            run_original(original.policy, examples[0]),
        )
        description_text = json.dumps(description, indent=1)
        try:
            file_contents = _convert_and_check(original, examples, file_format, description_text)
        except InputError as error:
            raise InputError(f"can't export the policy as {path.suffix}: {error}") from error

    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lambda file: file.write(file_contents))
    write_text(description_path(path), description_text + "\n")
    return path


def description_path(path: Path) -> Path:
    """Return the path of the JSON file beside an exported policy."""
    return path.with_name(f"{path.name}.json")


def _choose_format(path: Path) -> Format:
    suffix = path.suffix.lower()
    if suffix not in FORMATS or path.is_dir():
        raise InputError(f"can't export to {path}: name a file that ends in {' or '.join(FORMATS)}")
    return FORMATS[suffix]()


def _require_game_of_run(env_id: str, contents: Checkpoint) -> None:
    trained_id = checkpoint.read_config(contents).env.id
    if not set(registry.task_ids(env_id)) <= set(registry.task_ids(trained_id)):
        raise InputError(
            f"a policy is exported for the run's game, {trained_id}, and not for {env_id}: give "
            "--env only to import a game of your own"
        )


def _load_original(contents: Checkpoint, user_code: UserCode, transform: Any) -> _Original:
    checkpoint.require_unchanged_games(
        contents, "the weights don't fit the run's game as it is now"
    )
    sim = make_environments(checkpoint.read_config(contents), checkpoint.read_inputs(contents))
    if transform is None:
        if "transform" in contents["own_parts"]:
            raise InputError(
                "this run trained behind a transform: pass transform= again, from Python"
            )
        return _Original(policy_from_checkpoint(contents, user_code, sim).cpu(), sim, None)

    restored_transform = make_transformed_sim(contents, transform).transform
    transformed_sim = TransformedSim(sim, frozen_copy(restored_transform))
    policy = policy_from_checkpoint(contents, user_code, transformed_sim).cpu()
    if not transformed_sim.transformed_fields:
        return _Original(policy, transformed_sim, None)
    exported_transform = frozen_copy(restored_transform)
    exported_transform.set_missing_tolerance(True)  # The export has no reward for it to change.
    return _Original(policy, transformed_sim, exported_transform)


def _convert_and_check(
    original: _Original, examples: list[Example], file_format: Format, description: str
) -> bytes:
    """Return the contents of the exported file, once they have passed the check."""
    module = PolicyStep(original.policy, original.transform)
    require_repeatable(original.policy, examples[-1])
    _require_single_steps_suffice(module, original, examples)
    inputs = examples[-1].select(torch.arange(_TRACED_BATCH_SIZE)).inputs
    with silenced():
        program = trace(module, inputs)
        try:
            file_contents = file_format.serialise(program, description)
            require_same_outputs(file_format.load(file_contents), original.policy, examples)
        except InputError:
            raise
        except Exception as error:  # The converters and onnxruntime raise many kinds.
            raise InputError(
                f"the traced network can't be stored or run in that format "
                f"({summarise_error(error)}). Replace that operation, or try the other format"
            ) from error
    return file_contents


def _require_single_steps_suffice(
    module: PolicyStep, original: _Original, examples: list[Example]
) -> None:
    """Refuse a policy that needs more than one step's fields and `memory`.

    This checks the module before it is traced, so that the error can name the cause.
    """
    if isinstance(original.sim, TransformedSim):
        advice = (
            "An export can hold only a transform that treats each step alone. Move any other, such "
            "as CatFrames, into a recurrent network"
        )
    else:
        advice = (
            "An export takes a `memory` of zeros for the start of an episode, and has no other "
            "state. Keep all state in `memory`, and make it nonzero after the first step"
        )
    try:
        require_same_outputs(lambda inputs: module(**inputs), original.policy, examples)
    except InputError as error:
        raise InputError(f"{error}. {advice}") from error
    except Exception as error:
        if original.transform is None:
            raise
        raise InputError(
            f"its transform can't run on one step ({summarise_error(error)}). {advice}"
        ) from error
