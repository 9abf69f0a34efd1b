"""Exporting demonstrations as a Minari dataset."""

import ast
import itertools
import os
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError
from torchgrid.game.meaning import policy_meaning
from torchgrid.games import registry
from torchgrid.solver.demo_files import Demos, load_demos

_AT_ONCE = 1024  # episodes


def to_minari(folder: str | os.PathLike[str], dataset_id: str, **about: Any) -> Any:
    """Copy demonstrations into a dataset in Minari's local folder, `MINARI_DATASETS_PATH`.

    The observations are those of the Gymnasium environment, which `recover_environment` makes.
    The metadata has the name of each action and observed code under "torchgrid_meaning".

    Args:
        folder: What `write_demos` wrote, of one registered task.
        dataset_id: Minari's name for it, such as "babyai/go-to-v0".
        about: They go to Minari's `create_dataset_from_buffers`, such as `author`.

    Returns:
        The `MinariDataset`.

    Raises:
        InputError: Minari is not installed, the name is taken, or the folder can't be exported.
    """
    try:
        import gymnasium
        import minari
        from minari.data_collector import EpisodeBuffer
    except ImportError:
        raise InputError("to_minari needs Minari: pip install 'torchgrid[minari]'") from None
    demos = load_demos(Path(folder).expanduser())
    if registry.tasks_of(demos.id) or f"torchgrid/{demos.id}" not in gymnasium.registry:
        raise InputError(f"a Minari dataset has one registered task, and {demos.id} is not one")
    env = gymnasium.make(f"torchgrid/{demos.id}", **_options(demos))
    game = env.unwrapped.grid_env.sim.game  # type: ignore[attr-defined]
    demos.require_same_meaning(demos.id, game)
    names = {key: "observation" if key == "image" else key for key in env.observation_space.keys()}  # type: ignore[attr-defined]  # noqa: SIM118
    data = demos.steps
    ends = [*data["is_init"].view(-1).nonzero().view(-1).tolist(), len(data)]

    def episode(index: int, start: int, stop: int) -> EpisodeBuffer:
        steps = data[start:stop]
        after = steps["next"]
        seen = {
            key: [*steps[name][:1].numpy(), *after[name].numpy()] for key, name in names.items()
        }
        scores = (after[name].view(-1).tolist() for name in ("reward", "terminated", "truncated"))
        own = dict(zip(("rewards", "terminations", "truncations"), scores, strict=True))
        return EpisodeBuffer(index, observations=seen, actions=steps["action"].numpy(), **own)

    episodes = (episode(index, *span) for index, span in enumerate(itertools.pairwise(ends)))
    try:
        dataset = minari.create_dataset_from_buffers(
            dataset_id, [], env, jpeg_encoding=False, **about
        )
    except ValueError as error:
        raise InputError(f"Minari can't make {dataset_id!r}: {error}") from None
    dataset.storage.update_metadata({"torchgrid_meaning": policy_meaning(game)})
    while part := [*itertools.islice(episodes, _AT_ONCE)]:
        dataset.update_dataset_from_buffer(part)
    return dataset


def _options(demos: Demos) -> dict[str, Any]:
    """Those of `make` that were recorded, and are not the task's defaults."""
    usual = registry.plain_parameters(registry.find(demos.id))
    options = {
        name: text if name in ("view", "encoding") else ast.literal_eval(text)
        for name, text in ((demos.options or {}) | demos.made_with).items()
    }
    if len(sides := {*options.get("view_size", ())}) == 1:
        options["view_size"] = sides.pop()
    return {name: value for name, value in options.items() if usual.get(name) != value}
