"""Putting a report's groups in the order that the user asks for, and giving them the user's names.

A group is *selected* by the label that the report made for it, by the key `label` under `[train]`
in its runs' configs, or by a folder that holds some of its runs and none of another group's.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torchgrid.errors import InputError
from torchgrid.trainers.experiments.reports.groups import Group

GroupChoices = Mapping[str, str | Path] | Sequence[str | Path] | str
"""Either what selects each group by its new name, or texts of the form `[NAME=]GROUP`."""


def arrange_groups(groups: list[Group], choices: GroupChoices) -> list[Group]:
    """Return the chosen groups in the order of `choices`, and then the others.

    Raises:
        InputError: A choice selects no group or several, a group is chosen twice, or two groups
            would have one name.
    """
    if isinstance(choices, str):
        choices = [choices]
    if isinstance(choices, Mapping):
        named = [(name, str(selector)) for name, selector in choices.items()]
    else:
        named = [_split_choice(str(choice), groups) for choice in choices]

    chosen: dict[str, Group] = {}  # by label
    for name, selector in named:
        group = _select_one(selector, groups)
        if group.label in chosen:
            raise InputError(f"the group {group.label!r} is chosen twice: name it only once")
        chosen[group.label] = replace(group, name=name.strip() or group.label)
    arranged = [*chosen.values(), *(group for group in groups if group.label not in chosen)]

    for name, count in Counter(group.name for group in arranged).items():
        if count > 1:
            raise InputError(f"{count} groups would be named {name!r}: give each its own name")
    return arranged


def _split_choice(choice: str, groups: list[Group]) -> tuple[str, str]:
    """Split `[NAME=]GROUP` in two. Both parts may contain "=", so every reading is tried."""
    if _select(choice, groups):
        return "", choice
    readings = [
        (choice[:index], choice[index + 1 :])
        for index, character in enumerate(choice)
        if character == "=" and _select(choice[index + 1 :], groups)
    ]
    if len(readings) > 1:
        selectors = " or ".join(repr(selector) for _, selector in readings)
        raise InputError(f"in {choice!r}, the group could be {selectors}: give it another way")
    return readings[0] if readings else ("", choice)


def _select_one(selector: str, groups: list[Group]) -> Group:
    selected = _select(selector, groups)
    if len(selected) == 1:
        return selected[0]
    problem = f"stands for {len(selected)} groups" if selected else "stands for no group"
    options = [f"  {group.label!r}, in {group.folder}" for group in selected or groups]
    raise InputError(
        f"{selector!r} {problem}: give the label of one of these, or a folder of its runs\n"
        + "\n".join(options)
    )


def _select(selector: str, groups: list[Group]) -> list[Group]:
    """Return the group with this label, or else those with this `[train] label` or folder."""
    if not selector:
        return []
    labelled = [group for group in groups if group.label == selector]
    return labelled or [group for group in groups if _has_run_of(group, selector)]


def _has_run_of(group: Group, selector: str) -> bool:
    folder = Path(os.path.expanduser(selector))  # `Path.expanduser` raises for a name like "~PPO".
    for run in group.runs:
        if selector != "none" and run.settings["train.label"] == selector:
            return True
        # The folder may hold a link to the run, or itself be a link.
        if run.folder.absolute().is_relative_to(folder.absolute()):
            return True
        if run.folder.resolve().is_relative_to(folder.resolve()):
            return True
    return False
