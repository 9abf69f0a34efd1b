"""Playing every checkpoint and reading every transcript, and recording the chosen episodes.

A policy that fails, even by an error in the user's code, is named in a list `notes` and left out.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torchgrid.errors import InputError, warn_no_effect
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.page.checkpoints import ScoredCheckpoint
from torchgrid.trainers.page.contents import EpisodeBlock, EpisodeData, EpisodeSummary, PolicyEntry
from torchgrid.trainers.page.options import PlayOptions
from torchgrid.trainers.page.packing import json_number
from torchgrid.trainers.page.pictures import TileAtlas
from torchgrid.trainers.page.runs import Inputs, Run
from torchgrid.trainers.page.selection import ScoredPolicy, Selection, select_episodes
from torchgrid.trainers.page.transcripts import read_evaluations
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.user_code import resolve_algorithm, resolve_bonuses, resolve_network
from torchgrid.trainers.run_files import CHECKPOINT_FILE, kept_steps


def record_policies(inputs: Inputs, options: PlayOptions, notes: list[str]) -> EpisodeData:
    """Return the episodes to show of every checkpoint and every transcript.

    Raises:
        InputError: The user's code can't be imported. Or no policy can be shown, and either the
            options may be why, or there is nothing else to show.
    """
    options = _import_user_code(options)
    failures: list[str] = []
    policies: list[ScoredPolicy] = []
    user_code_roles: set[str] = set()
    for run_index, run in enumerate(inputs.runs):
        for contents in _load_checkpoints(run, options, failures):
            name = f"{run.name} at step {contents['progress']['steps']:,}"
            user_code_roles |= _list_user_code(contents)
            with _noting_failure(name, failures):
                if options.seed is None:  # All runs play the levels of the first.
                    options = replace(options, seed=contents["config"]["train"]["seed"])
                policy = ScoredCheckpoint(contents, name, run_index, options)
                if (
                    options.steps == ("last",)
                    and not run.checkpoint_files
                    and kept_steps(run.folder)
                ):
                    policy.protocol += " To see this run's earlier checkpoints, add --steps all."
                policies.append(policy)
    for name, path in inputs.transcripts.items():
        with _noting_failure(name, failures):
            policies += read_evaluations(path, name, options.level_ids, options.settings)
    if failures and not policies and (options.changes_what_is_played or not inputs.runs):
        raise InputError(failures[0])
    given_code = {
        "network": options.network,
        "algo": options.algo,
        "bonus": options.bonus,
        "transform": options.transform,
    }
    for role, code in given_code.items():
        if code not in (None, []) and role not in user_code_roles:
            warn_no_effect(role, f"no run that is shown trained with your own {role}")

    atlas = TileAtlas()
    entries = []
    blocks: list[EpisodeBlock] = []
    selections = select_episodes(policies, options.episodes)
    for scored, selection in zip(policies, selections, strict=True):
        with _noting_failure(scored.name, failures):
            entries.append(_record_policy(scored, selection, atlas, blocks))
    notes += failures
    return EpisodeData(entries, blocks, atlas.shape, atlas.to_png())


def _import_user_code(options: PlayOptions) -> PlayOptions:
    """Import each `module:Name` now, so that a mistyped one is an error and not a note."""
    resolve_bonuses(options.bonus)  # This makes them known by name.
    return replace(
        options,
        network=[resolve_network(network) for network in _as_list(options.network)],
        algo=[resolve_algorithm(algorithm) for algorithm in _as_list(options.algo)],
    )


def _as_list(one_or_several: object) -> list[object]:
    if one_or_several is None:
        return []
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]


def _list_user_code(contents: Checkpoint) -> set[str]:
    """Return the arguments of `train`, such as "network", by which a run got the user's code."""
    roles = set(contents["own_parts"])
    if contents["own_network"]:
        roles.add("network")
    if contents["config"]["train"].get("bonuses"):
        roles.add("bonus")
    if contents["config"]["train"]["algo"] not in algorithms.BUILT_IN:
        roles.add("algo")
    return roles


@contextlib.contextmanager
def _noting_failure(name: str, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        failures.append(f"{name} has no episodes: {error}")
    except Exception as error:
        failures.append(f"{name} has no episodes: {type(error).__name__}: {error}")


def _load_checkpoints(run: Run, options: PlayOptions, failures: list[str]) -> Iterator[Checkpoint]:
    """Yield each checkpoint that is asked for of a run, once."""
    requests: list[tuple[Path, int | None]] = [(path, None) for path in run.checkpoint_files]
    if run.is_whole:
        steps = [step for step in options.steps if isinstance(step, int)]
        if "all" in options.steps:
            steps += kept_steps(run.folder)
        requests += [(run.folder, step) for step in sorted(set(steps))]
        if "all" in options.steps or "last" in options.steps:
            requests.append((run.folder, None))

    loaded_steps = set()
    for path, step in requests:
        contents = None
        with _noting_failure(
            run.name if step is None else f"{run.name} at step {step:,}", failures
        ):
            contents = checkpoint.load(path, step)
        if contents is None and step is None and (run.folder / CHECKPOINT_FILE).exists():
            run.has_damaged_checkpoint = True
        if contents is not None and contents["progress"]["steps"] not in loaded_steps:
            loaded_steps.add(contents["progress"]["steps"])
            yield contents


def _record_policy(
    policy: ScoredPolicy, selection: Selection, atlas: TileAtlas, blocks: list[EpisodeBlock]
) -> PolicyEntry:
    """Add the selected episodes to `blocks`, and return the policy's entry in the index."""
    level_keys = policy.level_keys()
    summaries = []
    recordings = policy.record(selection.indices, atlas)
    for index, recorded in zip(selection.indices, recordings, strict=True):
        episode = policy.episodes[index]
        summary = EpisodeSummary(
            block=len(blocks),
            level=level_keys[index],
            level_id=str(episode.level_id),
            task=episode.task,
            mission=recorded.mission,
            outcome=episode.outcome,
            length=episode.length,
            total_reward=json_number(episode.total_reward),
        )
        summaries.append(summary)
        blocks.append(recorded.block)
    return PolicyEntry(
        name=policy.name,
        run=policy.run_index,
        selection=selection.description,
        action_label=policy.action_label,
        agent_names=policy.agent_names,
        notes=list(dict.fromkeys(policy.notes)),
        episodes=summaries,
    )
