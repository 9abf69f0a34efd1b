"""Describing groups of runs by what sets each apart from the others.

A group's *conditions* are its settings, its game's parameters and its data files, as text by names
such as `ppo.gamma`. Its *code* is the Python objects that the user passed to `train`. Its *recipe*
is the named set of defaults that it started from.

A recipe decides a dozen keys at once. So where the groups' recipes differ, a description has the
recipe's name and the group's overrides, in place of the keys that follow from the recipe.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchgrid.trainers.config.schema import Train
from torchgrid.trainers.experiments.reports.code_comparison import RunCode, describe_each
from torchgrid.trainers.experiments.reports.setups import Recipe, is_bonus_role

Conditions = dict[str, str]
"""Values as text, by names such as `ppo.gamma` or `env.size`."""

_DEFAULT_RECIPE = Train.model_fields["recipe"].default
# These say how long a run is, and not how it learns. A description has them only if they differ.
_RUN_LENGTH_KEYS = ("train.total_steps", "train.stop_at", "train.min_steps", "train.max_seconds")


class Arm(NamedTuple):
    """One of the alternatives that an experiment compares: a group of runs, or a single run."""

    conditions: Conditions
    code: RunCode
    recipe: Recipe | None


def describe_arms(arms: Sequence[Arm]) -> list[Conditions]:
    """Return, for each arm, the values that set it apart from the others."""
    all_values = _add_code(arms)
    differing_keys = _differing_keys(all_values)
    # A run that is older than the names of recipes can only have started from the default one.
    recipe_names = {arm.recipe.name if arm.recipe else _DEFAULT_RECIPE for arm in arms}

    descriptions = []
    for arm, values in zip(arms, all_values, strict=True):
        differing = {key: values[key] for key in differing_keys if key in values}
        if arm.recipe is not None and len(recipe_names) > 1:
            descriptions.append(_describe_by_recipe(arm.recipe, differing))
        else:
            descriptions.append(differing)
    if len(recipe_names) == 1:
        implied = _keys_that_all_leave_to_recipe(arms, differing_keys)
        descriptions = [_without(description, implied) for description in descriptions]
    return _tell_apart_equal_descriptions(descriptions, all_values)


def label_arms(
    arms: Sequence[Arm], common_folders: Sequence[str], first_runs: Sequence[str]
) -> list[str]:
    """Return a distinct label for each arm, such as `ppo.clip = 0.3; env.size = 6`.

    Arms that can't be told apart otherwise are named by the folder that holds all their runs, and
    at last by the folder of their first run.
    """
    labels = [
        "; ".join(f"{key} = {value}" for key, value in description.items())
        for description in describe_arms(arms)
    ]
    labels = _disambiguate(labels, [f"in {folder}" for folder in common_folders])
    labels = _disambiguate(labels, [f"with {folder}" for folder in first_runs])
    return [label or "all runs" for label in labels]


def _add_code(arms: Sequence[Arm]) -> list[Conditions]:
    """Return each arm's conditions, together with a description of each piece of its code."""
    all_values = []
    code_descriptions = describe_each([arm.code for arm in arms])
    for arm, code_description in zip(arms, code_descriptions, strict=True):
        values = arm.conditions | code_description
        # A user's algorithm is already named by `train.algo`, so append only its differing values.
        if "algo" in arm.code.names:
            values["train.algo"] += code_description["algo"].removeprefix(arm.code.names["algo"])
        values.pop("algo", None)
        # `train.bonuses` names a user's bonus, so its class matters only where its code differs.
        for role in filter(is_bonus_role, code_description):
            if code_description[role] in ("none", arm.code.names.get(role)):
                del values[role]
        all_values.append(values)
    return all_values


def _differing_keys(all_values: Iterable[Conditions]) -> list[str]:
    """Return the keys that have several values. An arm lacks the keys that had no effect on it."""
    values_by_key = defaultdict(set)
    for values in all_values:
        for key, value in values.items():
            values_by_key[key].add(value)
    return [key for key, values in values_by_key.items() if len(values) > 1]


def _describe_by_recipe(recipe: Recipe, differing: Conditions) -> Conditions:
    """Name a recipe, its overrides even if all arms share them, and any other difference."""
    overrides = _without(recipe.overrides, _RUN_LENGTH_KEYS)
    unexplained = _without(differing, recipe.followed | overrides.keys())
    return {"train.recipe": recipe.name} | overrides | unexplained


def _keys_that_all_leave_to_recipe(arms: Sequence[Arm], keys: list[str]) -> set[str]:
    """Return the keys that differ only because one recipe depends on the task or the algorithm."""
    return {
        key
        for key in keys
        if all(arm.recipe is not None and key in arm.recipe.followed for arm in arms)
    }


def _tell_apart_equal_descriptions(
    descriptions: list[Conditions], all_values: list[Conditions]
) -> list[Conditions]:
    """Put back the keys that differ between arms with the same description.

    That happens if two releases of torchgrid gave one recipe different values.
    """
    indices_by_description = defaultdict(list)
    for index, description in enumerate(descriptions):
        indices_by_description[frozenset(description.items())].append(index)

    completed = list(descriptions)
    for indices in indices_by_description.values():
        keys = _differing_keys(all_values[index] for index in indices)
        for index in indices:
            values = all_values[index]
            completed[index] = completed[index] | {
                key: values[key] for key in keys if key in values
            }
    return completed


def _without(values: Conditions, keys: Iterable[str]) -> Conditions:
    excluded = set(keys)
    return {key: value for key, value in values.items() if key not in excluded}


def _disambiguate(labels: list[str], suffixes: list[str]) -> list[str]:
    """Append its suffix to each label that occurs more than once."""
    counts = Counter(labels)
    return [
        f"{label}; {suffix}".removeprefix("; ") if counts[label] > 1 else label
        for label, suffix in zip(labels, suffixes, strict=True)
    ]
