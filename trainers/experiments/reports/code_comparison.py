"""Deciding which runs had the same user code, and saying how their code differs.

*User code* is what the user passed to `train` as Python objects. Each piece has a *role*, which is
the name of the argument, such as `reward`. A run records a *fingerprint* of each piece: the text of
every value that the piece reaches, under a *path* such as `config.weight`. A record from an earlier
release has only a single digest. A `Source` is the record of one piece of code or one data file.

A report *pools* runs, which means that it treats them as seeds of one experiment. The runs of one
call of `train_seeds` or `sweep` form a *series*, and share its id. A *label* is a name that the
user gives to runs in their config, as `[train] label`, to declare them comparable.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchgrid.trainers.experiments.reports.setups import Setup
from torchgrid.trainers.run_files import (
    OLDER_SERIES,
    Source,
    Sources,
    get_series_id,
    is_file_role,
    is_game_role,
)

Fingerprint = dict[str, str]
"""The text of each value, by its path."""

_MAX_PATHS_SHOWN = 3
_OLD_DIGEST_PATH = "recorded code"
_DIGEST = re.compile(r"\b[0-9a-f]{16}\b(?<!\.[0-9a-f]{16})")
"""Matches the hash by which a fingerprint describes bytecode, an array or a long text. It does not
match the sixteen decimals of a float."""


@dataclass
class RunCode:
    """The user code of one run.

    Attributes:
        names: The name of each class or function, by role.
        fingerprints: The fingerprint of each, by role.
        doubts: Reasons why equal fingerprints would not prove that another run had the same code.
        has_old_record: Whether its record is from an earlier release, and so has no fingerprints.
        identity: Runs with the same settings are pooled if, and only if, this is equal.
    """

    names: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    has_old_record: bool = False
    identity: Hashable = None

    def contents(self) -> Hashable:
        """Return the names and the fingerprints, in a form that can be compared and hashed."""
        return frozenset(
            (role, self.names[role], frozenset(fingerprint.items()))
            for role, fingerprint in self.fingerprints.items()
        )


def identify_code(setups: Sequence[Setup]) -> dict[Path, RunCode]:
    """Return each run's code, by the run's folder.

    Runs with no label get the same identity if they are of one series, or if the first runs of
    their series have complete and equal fingerprints. Runs with a label get the same identity if
    their pieces of code have the same names. The labels themselves are compared as settings.
    """
    runs = {setup.folder: setup for setup in setups}
    code_sources = {
        folder: {role: source for role, source in run.sources.items() if not is_file_role(role)}
        for folder, run in runs.items()
    }
    codes = _read_code(code_sources)
    _drop_games_that_never_vary(codes, code_sources)

    # A series takes the identity of its first run. A later run's fingerprint can differ, if an
    # earlier run in the same process has changed a global variable.
    identity_of_series: dict[Hashable, Hashable] = {}
    for run in sorted(runs.values(), key=_position_in_series):
        code = codes[run.folder]
        series = _series_of(run)
        if series not in identity_of_series:
            identity_of_series[series] = series if code.doubts else code.contents()
        if run.settings["train.label"] == "none":
            code.identity = identity_of_series[series]
        else:
            code.identity = _identity_under_label(code)
    return codes


def merge_code(codes: list[RunCode]) -> RunCode:
    """Return the first code, with "various" in place of each value that the others do not share.

    An old record's digest can't be compared with a fingerprint, so a code is skipped unless its
    record is of the same kind as the first code's.
    """
    first, *others = codes
    merged = {role: dict(fingerprint) for role, fingerprint in first.fingerprints.items()}
    for code in others:
        if code.has_old_record != first.has_old_record:
            continue
        for role, fingerprint in code.fingerprints.items():
            if role in merged:
                unshared = merged[role].items() ^ fingerprint.items()
                merged[role] |= {path: "various" for path, _ in sorted(unshared)}
    return replace(first, fingerprints=merged)


def describe_each(codes: Sequence[RunCode]) -> list[dict[str, str]]:
    """Describe each code, by role, as in `Bonus (weight = 5.0)`, or as `none` if it lacks the role.

    A description has only the values that it takes to tell apart the codes with that name. A hash
    means nothing to a reader, so such values are numbered instead, as in `(code = version 2)`.
    """
    indices_by_name = defaultdict(list)
    for index, code in enumerate(codes):
        for role, name in code.names.items():
            indices_by_name[role, name].append(index)

    descriptions = [dict.fromkeys(_roles_of(codes), "none") for _ in codes]
    for (role, name), indices in indices_by_name.items():
        fingerprints = [codes[index].fingerprints[role] for index in indices]
        paths = _distinguishing_paths(fingerprints)
        values = {path: _readable_values(fingerprints, path) for path in paths}
        for position, index in enumerate(indices):
            details = ", ".join(
                f"{_readable_path(path)} = {values[path][position]}" for path in paths
            )
            descriptions[index][role] = f"{name} ({details})" if details else name
    return descriptions


def describe_differences(codes: Sequence[RunCode]) -> str:
    """Name the roles and the first few paths in which the codes differ, or return "" if none do."""
    differences = []
    for role in _roles_of(codes):
        if len({code.names.get(role) for code in codes}) > 1:
            differences.append(role)
            continue
        paths = _differing_paths([code.fingerprints[role] for code in codes])
        if len(paths) > _MAX_PATHS_SHOWN:
            paths = [*paths[:_MAX_PATHS_SHOWN], "…"]
        if paths:
            differences.append(f"{role} ({', '.join(map(_readable_path, paths))})")
    return " and ".join(differences)


def _read_code(code_sources: dict[Path, Sources]) -> dict[Path, RunCode]:
    """Make each run's `RunCode` from its record.

    A value that is the run's own seed or folder must not set the run apart. The record lists such
    paths under "per_run", each with a phrase that is the same in all runs and replaces the value.

    There is one exception. Suppose that `env_seed = 3` in the runs of both seed 3 and seed 4. It is
    then a constant that one seed happens to equal, and it is not replaced.
    """
    constants = set()
    for sources in code_sources.values():
        for role, source in sources.items():
            for path, value in _fingerprint_of(source).items():
                if path not in source.get("per_run", ()):
                    constants.add((role, source["name"], path, value))

    codes = {}
    for folder, sources in code_sources.items():
        code = RunCode()
        for role, source in sources.items():
            fingerprint = _fingerprint_of(source)
            for path, phrase in source.get("per_run", {}).items():
                if (role, source["name"], path, fingerprint[path]) not in constants:
                    fingerprint[path] = phrase
            code.names[role] = source["name"]
            code.fingerprints[role] = fingerprint
            if _has_fingerprint(source):
                # "unknown" has a sentence for each value that the fingerprint could not read.
                code.doubts += [f"in {role}, {sentence}" for sentence in source["unknown"]]
            else:
                code.doubts.append(f"an earlier torchgrid recorded only part of {role}")
                code.has_old_record = True
        codes[folder] = code
    return codes


def _has_fingerprint(source: Source) -> bool:
    return "values" in source


def _fingerprint_of(source: Source) -> Fingerprint:
    if not _has_fingerprint(source):
        return {_OLD_DIGEST_PATH: source["digest"]}
    return source["values"] | source["arrays"]  # "arrays" has tensors and random generators.


def _drop_games_that_never_vary(
    codes: dict[Path, RunCode], code_sources: dict[Path, Sources]
) -> None:
    """Remove from `codes` each game whose code is known to be the same in every run that has it.

    A game (an environment) that the user wrote is recorded as user code, with a role for each game.
    Pooled runs may be on different tasks, so playing different games must not keep runs apart.
    """
    variants = defaultdict(set)
    incomplete = set()
    for folder, code in codes.items():
        for role in filter(is_game_role, code.fingerprints):
            variants[role].add(frozenset(code.fingerprints[role].items()))
            if code_sources[folder][role]["unknown"]:
                incomplete.add(role)
    for role in variants.keys() - incomplete:
        if len(variants[role]) == 1:
            for code in codes.values():
                code.names.pop(role, None)
                code.fingerprints.pop(role, None)


def _position_in_series(run: Setup) -> tuple[bool, int]:
    """Sort by seed, but put the runs that an earlier release recorded first."""
    return any(map(_has_fingerprint, run.sources.values())), run.seed


def _series_of(run: Setup) -> Hashable:
    """Return a value that is equal for the runs of one series.

    An old record has no series id, so one is made from its digests. Such runs must also have the
    same parent folder.
    """
    series_id = get_series_id(run.sources)
    if series_id.startswith(OLDER_SERIES):
        return series_id, run.folder.absolute().parent
    return series_id


def _identity_under_label(code: RunCode) -> Hashable:
    """Return the identity of a labelled run's code, which is just the names of its pieces.

    The label says that the runs are comparable. So their values may differ, and so may their
    callbacks and games.
    """
    names = frozenset(
        (role, name)
        for role, name in code.names.items()
        if role != "callbacks" and not is_game_role(role)
    )
    return "label", names


def _roles_of(codes: Sequence[RunCode]) -> list[str]:
    return list(dict.fromkeys(role for code in codes for role in code.names))


def _differing_paths(fingerprints: list[Fingerprint]) -> list[str]:
    """Return the paths whose values differ, with the most informative first."""

    def differs(path: str) -> bool:
        return len({fingerprint.get(path) for fingerprint in fingerprints}) > 1

    def obscurity(path: str) -> tuple[bool, bool]:
        is_missing_somewhere = any(path not in fingerprint for fingerprint in fingerprints)
        return is_missing_somewhere, _has_digest(fingerprints, path)

    paths = dict.fromkeys(path for fingerprint in fingerprints for path in fingerprint)
    paths.pop("", None)  # The empty path is the piece of code itself.
    return sorted(filter(differs, paths), key=obscurity)


def _has_digest(fingerprints: list[Fingerprint], path: str) -> bool:
    if path == _OLD_DIGEST_PATH:
        return True
    return any(_DIGEST.search(fingerprint.get(path, "")) for fingerprint in fingerprints)


def _readable_values(fingerprints: list[Fingerprint], path: str) -> list[str]:
    """Return each fingerprint's value at a path. If any is a hash, number them in their order."""
    values = [fingerprint.get(path, "none") for fingerprint in fingerprints]
    if not _has_digest(fingerprints, path):
        return values
    distinct = dict.fromkeys(value for value in values if value not in ("none", "various"))
    versions = {value: f"version {number}" for number, value in enumerate(distinct, 1)}
    return [versions.get(value, value) for value in values]


def _readable_path(path: str) -> str:
    """Remove the hash that stands for the start of a very long path."""
    return _DIGEST.sub("", path)


def _distinguishing_paths(fingerprints: list[Fingerprint]) -> list[str]:
    """Choose few paths that tell the fingerprints apart: each one that makes a new distinction."""
    chosen: list[str] = []
    num_distinct = 1
    for path in _differing_paths(fingerprints):
        candidates = [*chosen, path]
        combinations = {tuple(map(fingerprint.get, candidates)) for fingerprint in fingerprints}
        if len(combinations) > num_distinct:
            chosen = candidates
            num_distinct = len(combinations)
    return chosen
