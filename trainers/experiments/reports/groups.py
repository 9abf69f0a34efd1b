"""Deciding which runs a report pools into one group.

A group's runs differ only in seed and task. They share their *conditions*, which are the settings,
the game's parameters and the data files. They also have the same *user code*, which is the Python
objects that the user passed to `train`, such as a reward function (see `code_comparison`). A user
can declare runs' code comparable by giving them one *label*, the config key `train.label`.

An *arm* is one of the alternatives that an experiment compares, which ought to be one group.

Where a decision may surprise the user, a sentence that explains it is added to a list `notes`.
"""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchgrid.trainers.experiments.reports.code_comparison import (
    RunCode,
    describe_differences,
    identify_code,
    merge_code,
)
from torchgrid.trainers.experiments.reports.labels import Arm, Conditions, describe_arms, label_arms
from torchgrid.trainers.experiments.reports.results import Result
from torchgrid.trainers.experiments.reports.setups import Method, Recipe, Setup, describe_method
from torchgrid.trainers.run_files import SCORE_NAMES, is_file_role

ResultsByTask = dict[str, list[Result]]

ALL_TASKS = "all tasks"
_VARIES_BY_TASK = "the recipe's for each task"
_HOW_TO_POOL = "give them one `label` under [train], which you may also edit in each config.ini"


@dataclass(frozen=True)
class Group:
    """Runs that differ only in seed and task.

    Attributes:
        name: What the report calls it, which is its label unless the user has named it.
        label: What sets it apart from the other groups, as in `ppo.clip = 0.3`.
        results: Its runs' results, by task.
        method: Its recipe, bonuses and priors.
        folder: The deepest folder that holds all its runs.
    """

    name: str
    label: str
    results: ResultsByTask
    method: Method
    folder: str

    @property
    def runs(self) -> list[Result]:
        """The results on all its tasks."""
        return [result for results in self.results.values() for result in results]


@dataclass
class _Pool:
    """A group that is still being formed."""

    conditions: Conditions
    code: RunCode  # what the code of all its runs has in common
    results: list[Result]

    @property
    def common_folder(self) -> str:
        """The deepest folder that holds all its runs."""
        folders = [result.folder for result in self.results]
        if len({folder.is_absolute() for folder in folders}) > 1:
            folders = [folder.absolute() for folder in folders]
        return os.path.commonpath(folders) or "."

    @property
    def tasks(self) -> set[str]:
        """The tasks of its runs."""
        return {result.task for result in self.results}

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that all its tasks have, with the overrides on any of them."""
        recipes = [_best_described(runs).recipe for runs in _by_task(self.results).values()]
        known = [recipe for recipe in recipes if recipe is not None]
        if len(known) < len(recipes) or len({recipe.name for recipe in known}) > 1:
            return None
        overrides = {key: value for recipe in known for key, value in recipe.overrides.items()}
        followed = frozenset().union(*(recipe.followed for recipe in known)).difference(overrides)
        return Recipe(known[0].name, followed, overrides)


def group_results(results: list[Result], notes: list[str]) -> list[Group]:
    """Group the runs that are known to differ only in seed and task."""
    codes = identify_code(results)
    groups_by_key: dict[Hashable, _Pool] = {}
    for result, conditions in zip(results, _list_conditions(results, notes), strict=True):
        code = codes[result.folder]
        key = frozenset(conditions.items()), code.identity
        if key not in groups_by_key:
            groups_by_key[key] = _Pool(conditions, code, [])
        groups_by_key[key].results.append(result)
    merged = _merge_tasks_of_one_recipe(list(groups_by_key.values()))

    for group in merged:
        group.results = _drop_duplicates(group.results, notes)
        run_folders = dict.fromkeys(result.folder for result in group.results)
        member_codes = [codes[folder] for folder in run_folders]
        group.code = merge_code(member_codes)
        _explain_pooling(group, member_codes, notes)
    _explain_separation(merged, notes)

    groups = [part for group in merged for part in _split_if_seeds_conflict(group, notes)]
    labels = label_arms(
        [Arm(group.conditions, group.code, group.recipe) for group in groups],
        common_folders=[group.common_folder for group in groups],
        first_runs=[str(group.results[0].folder) for group in groups],
    )
    return [
        Group(label, label, _by_task(group.results), _describe_method(group), group.common_folder)
        for label, group in zip(labels, groups, strict=True)
    ]


def differing_settings(setups: Sequence[Setup]) -> list[Conditions]:
    """Return, for each run, the settings in which it differs from some of the others.

    They are text, by names such as `ppo.gamma`, and include the game's parameters, the data files
    and the user's code. The seed and the task are left out. So is a key that had no effect on the
    run, or that follows from its `train.recipe`.
    """
    codes = identify_code(setups)
    arms = [
        Arm(conditions, codes[setup.folder], setup.recipe)
        for setup, conditions in zip(setups, _list_conditions(setups, notes=[]), strict=True)
    ]
    return describe_arms(arms)


def task_selections(results: ResultsByTask) -> dict[str, ResultsByTask]:
    """Return what a report shows of a group: all its tasks, if it has several, and each alone."""
    single_tasks = {task: {task: runs} for task, runs in results.items()}
    if len(results) == 1:
        return single_tasks
    return {ALL_TASKS: results} | single_tasks


def _by_task(results: list[Result]) -> ResultsByTask:
    by_task: ResultsByTask = {}
    for result in results:
        by_task.setdefault(result.task, []).append(result)
    return by_task


def _best_described(results: list[Result]) -> Result:
    """Of runs with the same settings, return the one whose recipe needs the fewest overrides."""
    with_recipe = [(len(run.recipe.overrides), run) for run in results if run.recipe is not None]
    if not with_recipe:
        return results[0]
    return min(with_recipe, key=lambda pair: pair[0])[1]


def _describe_method(group: _Pool) -> Method:
    """Name a group's recipe, bonuses and priors, and the tasks of any that not all of them have."""
    methods = {
        task: describe_method(_best_described(results))
        for task, results in _by_task(group.results).items()
    }
    return Method(
        recipe=_join_by_task({task: method.recipe for task, method in methods.items()}),
        bonuses=_join_by_task({task: method.bonuses for task, method in methods.items()}),
        priors=_join_by_task({task: method.priors for task, method in methods.items()}),
    )


def _join_by_task(texts: dict[str, str]) -> str:
    tasks_by_text = defaultdict(list)
    for task, text in texts.items():
        tasks_by_text[text].append(task)
    if len(tasks_by_text) == 1:
        return next(iter(tasks_by_text))
    return "; ".join(f"{text} (on {', '.join(tasks)})" for text, tasks in tasks_by_text.items())


def _merge_tasks_of_one_recipe(groups: list[_Pool]) -> list[_Pool]:
    """Merge the groups that differ only because their recipe has other values for other tasks.

    If two such groups share a task, the recipe changed between releases, and they all stay apart.
    """
    similar_groups: dict[Hashable, list[_Pool]] = defaultdict(list)
    for index, group in enumerate(groups):
        recipe = group.recipe
        if recipe is None:
            similar_groups[index].append(group)
            continue
        chosen = {item for item in group.conditions.items() if item[0] not in recipe.followed}
        similar_groups[recipe.name, frozenset(chosen), group.code.identity].append(group)

    merged = []
    for similar in similar_groups.values():
        tasks = [task for group in similar for task in group.tasks]
        if len(set(tasks)) < len(tasks):
            merged += similar
            continue
        conditions: Conditions = {}
        for group in similar:
            for key, value in group.conditions.items():
                if conditions.setdefault(key, value) != value:
                    conditions[key] = _VARIES_BY_TASK
        results = [result for group in similar for result in group.results]
        merged.append(_Pool(conditions, similar[0].code, results))
    return merged


def _list_conditions(setups: Sequence[Setup], notes: list[str]) -> list[Conditions]:
    conditions = [dict(setup.settings) for setup in setups]
    _add_game_parameters(setups, conditions)
    _add_file_versions(setups, conditions, notes)
    _merge_per_seed_inits(setups, conditions)
    return conditions


def _add_game_parameters(results: Sequence[Setup], conditions: list[Conditions]) -> None:
    """Add the game's parameters to each run's conditions.

    Tasks have different defaults, such as their sizes, which must not keep their runs apart. So a
    default value is written as "default", and so is a parameter that a task lacks. A task's default
    is read from its runs that did not set the parameter. If those disagree, or there are none, no
    value counts as the default.
    """
    default_values = defaultdict(set)
    for result in results:
        for name, value in result.parameters.items():
            if name not in result.explicit_parameters:
                default_values[result.task, name].add(value)

    names = dict.fromkeys(name for result in results for name in result.parameters)
    for result, run_conditions in zip(results, conditions, strict=True):
        for name in names:
            run_value = result.parameters.get(name)
            if run_value is None or default_values[result.task, name] == {run_value}:
                run_value = "default"
            run_conditions[f"env.{name}"] = run_value


def _add_file_versions(
    setups: Sequence[Setup], conditions: list[Conditions], notes: list[str]
) -> None:
    """Number the versions of each data file whose contents differed between runs."""
    # `sources` describes a run's data files and user code, by *role*. A file's role is the config
    # key that names the file, such as `env.levels`.
    users = defaultdict(list)  # the runs that used a file, by its role and its name
    for setup, run_conditions in zip(setups, conditions, strict=True):
        for role, source in setup.sources.items():
            if is_file_role(role) and role in run_conditions:
                users[role, source["name"]].append((source["digest"], run_conditions))

    for (role, name), runs in users.items():
        digests = dict.fromkeys(digest for digest, _ in runs)
        if len(digests) == 1:
            continue
        versions = {digest: f"version {number}" for number, digest in enumerate(digests, 1)}
        for digest, run_conditions in runs:
            run_conditions[role] += f" ({versions[digest]})"
        listed = ", ".join(f"{version} has {digest}" for digest, version in versions.items())
        notes.append(f"{name} changed between the runs. As its digest in record.json, {listed}")


def _merge_per_seed_inits(results: Sequence[Setup], conditions: list[Conditions]) -> None:
    """Give one `train.init` to runs that each started from an earlier run of the same seed.

    `train.init` is the run whose weights a run started from. Seed 3 with `init = a/seed-3` and
    seed 4 with `init = a/seed-4` both get `a`, so that they fall in one group.

    Seed 0 with `init = a/seed-0` is ambiguous if other seeds also started from `a/seed-0`, since it
    may belong with those. It then gets `a` only if it has a sibling, a run with the same parent
    folder, that is some other seed N and started from `a/seed-N`.
    """
    common_inits = set()  # those from which a run of another seed started
    per_seed_inits = defaultdict(set)  # by the parent folders of the run and of its init
    per_seed_runs = []
    for result, run_conditions in zip(results, conditions, strict=True):
        init = Path(result.settings["train.init"])
        if init.name == f"seed-{result.seed}":
            per_seed_inits[result.folder.parent, init.parent].add(init)
            per_seed_runs.append((result, run_conditions, init))
        else:
            common_inits.add(init)

    for result, run_conditions, init in per_seed_runs:
        has_similar_sibling = len(per_seed_inits[result.folder.parent, init.parent]) > 1
        if init not in common_inits or has_similar_sibling:
            run_conditions["train.init"] = str(init.parent)


def _drop_duplicates(results: list[Result], notes: list[str]) -> list[Result]:
    """Leave out each run that has the task, the seed and the outcome of an earlier one."""
    originals = []
    originals_by_seed: dict[tuple[str, int], list[Result]] = defaultdict(list)
    for result in results:
        same_seed = originals_by_seed[result.task, result.seed]
        original = next((other for other in same_seed if _have_same_outcome(other, result)), None)
        if original is None:
            same_seed.append(result)
            originals.append(result)
        else:
            notes.append(
                f"{result.folder} is left out: it has the seed, settings and results of "
                f"{original.folder}"
            )
    return originals


def _have_same_outcome(first: Result, second: Result) -> bool:
    if any(first.final[score] != second.final[score] for score in SCORE_NAMES):
        return False
    names = first.last_metrics.keys() & second.last_metrics.keys()
    # Compare them as text, so that NaN equals NaN.
    return all(str(first.last_metrics[name]) == str(second.last_metrics[name]) for name in names)


def _split_if_seeds_conflict(group: _Pool, notes: list[str]) -> list[_Pool]:
    """Split a group by folder if it has two different results for one seed and task.

    Runs are deterministic, so those two must have differed in something that is not recorded.
    """
    conflict = _find_seed_conflict(group.results)
    if conflict is None:
        return [group]
    first, second = conflict
    notes.append(
        f"{first.folder} and {second.folder} have one seed but different results, so the runs "
        "of their settings are grouped by folder. If they differ in something that is not "
        "recorded, give each arm its own `label` under [train]. If one is a rerun, report only one"
    )
    by_parent = defaultdict(list)
    for result in group.results:
        by_parent[result.folder.parent].append(result)

    parts = []
    for siblings in by_parent.values():
        if _find_seed_conflict(siblings) is None:
            parts.append(siblings)
            continue
        by_run = defaultdict(list)
        for result in siblings:
            by_run[result.folder].append(result)
        parts.extend(by_run.values())
    return [replace(group, results=results) for results in parts]


def _find_seed_conflict(results: list[Result]) -> tuple[Result, Result] | None:
    """Return two results of one seed and task, if any. They differ, as duplicates were dropped."""
    first_by_seed: dict[tuple[str, int], Result] = {}
    for result in results:
        first = first_by_seed.setdefault((result.task, result.seed), result)
        if first is not result:
            return first, result
    return None


def _explain_pooling(group: _Pool, member_codes: list[RunCode], notes: list[str]) -> None:
    """Add a note if a group's runs are pooled although their code is not known to be equal.

    They then share a label, one call of `train_seeds` or `sweep`, or a parent folder.
    """
    runs = f"the {len(member_codes)} runs in {group.common_folder}"
    is_labelled = group.conditions["train.label"] != "none"
    has_old_record = any(code.has_old_record for code in member_codes)
    if len(member_codes) > 1 and has_old_record and not is_labelled:
        notes.append(
            f"{runs} are pooled by their folder, as an earlier torchgrid recorded only part of "
            "their code. If they are different arms, give each its own `label` under [train]"
        )
        return
    differences = describe_differences(member_codes)
    if differences:
        reason = "their label" if is_labelled else "the call that made them"
        notes.append(f"{runs} are pooled by {reason}, although they differ in {differences}")


def _explain_separation(groups: Iterable[_Pool], notes: list[str]) -> None:
    """Add a note on groups that could be the seeds of one arm, and are kept apart by their code."""
    by_appearance = defaultdict(list)
    for group in groups:
        appearance = frozenset(group.conditions.items()), frozenset(group.code.names.items())
        by_appearance[appearance].append(group)

    for similar in by_appearance.values():
        if len(similar) == 1:
            continue
        folders = dict.fromkeys(group.common_folder for group in similar)
        runs = f"the runs in {', '.join(folders)}"
        codes = [group.code for group in similar]
        # A doubt is a reason why the recorded description of some code is incomplete.
        doubts = dict.fromkeys(doubt for code in codes for doubt in code.doubts)
        all_differ_visibly = len({code.contents() for code in codes}) == len(codes)
        has_old_record = any(code.has_old_record for code in codes)
        if doubts and (has_old_record or not all_differ_visibly):
            notes.append(
                f"{runs} are kept apart, as their code can't be compared: {'; '.join(doubts)}. "
                f"If some are seeds of one arm, {_HOW_TO_POOL}"
            )
        elif _each_has_one_distinct_seed(similar):
            notes.append(
                f"{runs} are kept apart, as they differ in {describe_differences(codes)}. "
                f"If they are seeds of one arm, {_HOW_TO_POOL}"
            )


def _each_has_one_distinct_seed(groups: list[_Pool]) -> bool:
    seed_sets = [{result.seed for result in group.results} for group in groups]
    if any(len(seeds) != 1 for seeds in seed_sets):
        return False
    return len(set.union(*seed_sets)) == len(groups)
