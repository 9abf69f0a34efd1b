"""Words for how the user code of several runs differs."""

from collections import defaultdict
from collections.abc import Sequence

from torchgrid.trainers.experiments.likeness import Code

_MOST_SHOWN = 3
_DIGESTS = ("code", "older digest", "further values", "further arrays")


def described(codes: Sequence[Code]) -> list[dict[str, str]]:
    """Return for each code, by role, its name and what sets it apart from others of that name."""
    roles = dict.fromkeys(role for code in codes for role in code.names)
    descriptions = [dict.fromkeys(roles, "none") for _ in codes]
    for (role, name), indices in _namesakes(codes).items():
        tables = [codes[index].values[role] for index in indices]
        shown = _telling_paths(tables)
        for index, values in zip(indices, tables, strict=True):
            details = ", ".join(f"{path} = {values.get(path, 'none')}" for path in shown)
            descriptions[index][role] = f"{name} ({details})" if details else name
    return descriptions


def differences(codes: Sequence[Code]) -> str:
    """Name the first few parts in which the codes differ. The text is empty if there are none."""
    parts = []
    for role in dict.fromkeys(role for code in codes for role in code.names):
        if len({code.names.get(role) for code in codes}) > 1:
            parts.append(role)
        elif paths := _differing_paths([code.values[role] for code in codes]):
            more = ", …" if len(paths) > _MOST_SHOWN else ""
            parts.append(f"{role} ({', '.join(paths[:_MOST_SHOWN])}{more})")
    return " and ".join(parts)


def _namesakes(codes: Sequence[Code]) -> dict[tuple[str, str], list[int]]:
    indices = defaultdict(list)
    for index, code in enumerate(codes):
        for role_and_name in code.names.items():
            indices[role_and_name].append(index)
    return indices


def _differing_paths(tables: list[dict[str, str]]) -> list[str]:
    """Return the paths whose values differ: first those that all have, and that are no digest."""
    paths = dict.fromkeys(path for table in tables for path in table)
    differing = [path for path in paths if len({table.get(path) for table in tables}) > 1]

    def obscurity(path: str) -> tuple[bool, bool]:
        is_digest = path.rpartition(":")[2] in _DIGESTS
        return not all(path in table for table in tables), is_digest

    return [path for path in sorted(differing, key=obscurity) if path]


def _telling_paths(tables: list[dict[str, str]]) -> list[str]:
    """Return as few of the differing paths as it takes to tell the tables apart."""
    chosen: list[str] = []
    distinct = 1
    for path in _differing_paths(tables):
        now_distinct = len({tuple(map(table.get, [*chosen, path])) for table in tables})
        if now_distinct > distinct:
            chosen.append(path)
            distinct = now_distinct
    return chosen
