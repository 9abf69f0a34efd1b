"""`view`, which makes one web page of runs' settings, curves and episodes."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchgrid.errors import warn_no_effect
from torchgrid.trainers.page import contents
from torchgrid.trainers.page.contents import EpisodeData, Index
from torchgrid.trainers.page.document import Page, check_page_path, render_html
from torchgrid.trainers.page.options import make_play_options
from torchgrid.trainers.page.runs import Inputs, find_inputs, make_table

PathLike = str | os.PathLike[str]


def view(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    episodes: int | None = None,
    pick_from: int | None = None,
    steps: int | str | Sequence[int | str] | None = None,
    seed: int | None = None,
    level_ids: Sequence[int] | None = None,
    env_id: str | None = None,
    settings: Mapping[str, Any] | None = None,
    network: Any = None,
    algo: Any = None,
    bonus: Any = None,
    transform: Any = None,
) -> Page:
    """Make a web page of runs' curves and episodes, which needs no server and no network.

    Each checkpoint plays new evaluation episodes. Nothing in a run's folder is changed. A run that
    is damaged or unfinished is named on the page and on stderr, and does not stop the others.

    Args:
        runs: One or several of: a run's folder, a folder to search for runs, a checkpoint file, or
            a language model's transcript.
        out: The .html file to write. It may replace an earlier page. None writes no file.
        episodes: How many episodes to show of each policy. None is 16, and 0 shows only the curves.
        pick_from: How many episodes each checkpoint plays on each task, among which failures are
            looked for. None is 64, or `episodes` if that is more.
        steps: Which checkpoints of each run to play: steps that `[train] keep_checkpoints` has
            kept, "last" or "all". None is the last.
        seed: Chooses the levels, which all runs share. None is the first run's seed.
        level_ids: The levels to play and show, in place of those that the seed chooses.
        env_id: Another task to play. `module:ID` imports the module first, which is also how to
            name a game of your own.
        settings: Settings of `[env]`, such as `{"env.device": "cuda"}`, and any of `eval.greedy`,
            `eval.levels` and `eval.split`. A transcript needs the options that its game had.
        network: Your network, for the runs that trained one. From a list of networks, each run
            takes the one with the same name as the network class that it trained.
        algo: Your algorithm, or a list of them, which is matched to the runs as `network` is.
        bonus: Your exploration bonuses. Without its class, a bonus is not plotted.
        transform: A function that makes a new TorchRL transform, for the runs that had one.

    Returns:
        The page, which a notebook shows.

    Raises:
        InputError: A path holds no run, `out` is some other file, an argument can't be used, or
            the arguments leave no policy that can play.
    """
    out_path = None if out is None else check_page_path(out)
    play_arguments = {
        "pick_from": pick_from,
        "steps": steps,
        "seed": seed,
        "level_ids": level_ids,
        "env_id": env_id,
        "settings": settings or None,
        "network": network,
        "algo": algo,
        "bonus": bonus,
        "transform": transform,
    }
    given_arguments = {name: value for name, value in play_arguments.items() if value is not None}
    options = make_play_options(episodes, **given_arguments)

    notes: list[str] = []
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    inputs = find_inputs([Path(path).expanduser() for path in paths], notes)
    table = make_table(inputs.runs, notes)
    if options.episodes > 0:
        _warn_of_unused_arguments(inputs, {*given_arguments, *options.settings})
        from torchgrid.trainers.page.policies import record_policies  # This imports torch.

        episode_data = record_policies(inputs, options, notes)
        for run, row in zip(inputs.runs, table, strict=True):
            if run.has_damaged_checkpoint:
                row["status"] = "damaged"
    else:
        for name in [*given_arguments, *inputs.transcripts]:
            warn_no_effect(name, "no episodes are shown")
        episode_data = EpisodeData(policies=[], blocks=[], atlas=None, atlas_png=b"")

    index = Index(
        version=contents.VERSION,
        notes=notes,
        differing_settings=list(dict.fromkeys(name for row in table for name in row["settings"])),
        runs=table,
        policies=episode_data.policies,
        atlas=episode_data.atlas,
    )
    page = Page(render_html(inputs.title, index, episode_data), notes)
    for note in notes:
        print(f"torchgrid: {note}", file=sys.stderr)
    if out_path is None:
        return page
    return replace(page, path=page.save(out_path))


def _warn_of_unused_arguments(inputs: Inputs, names: set[str]) -> None:
    """Warn of each argument or setting among `names` that applies to none of the inputs."""
    if not inputs.runs:
        for name in sorted(names):
            if name in ("pick_from", "steps", "seed") or name.startswith("eval."):
                warn_no_effect(name, "a transcript's episodes have been played already")
    elif "steps" in names and not any(run.is_whole for run in inputs.runs):
        warn_no_effect("steps", "a checkpoint file has only one step")
