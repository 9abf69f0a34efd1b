"""Which runs belong together, and what to call each group."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from torchgrid.trainers.experiments.reading import Result

Tasks = dict[str, list[Result]]
Groups = dict[str, Tasks]
Facts = dict[str, str]
_INIT, _ALGO = "train.init", "train.algo"


def grouped(results: list[Result], notes: list[str]) -> Groups:
    """Group the runs that differ only in seed and task. A label says what sets a group apart."""
    facts = [dict(result.settings) for result in results]
    for add in (_add_parameters, _add_sources, _join_namesakes):
        add(results, facts)
    values = _collected(item for own in facts for item in own.items())
    groups: Groups = defaultdict(lambda: defaultdict(list))
    firsts: dict[tuple[str, str, int], Path] = {}
    for result, own in zip(results, facts, strict=True):
        differing = (name for name in values if name in own and len(values[name]) > 1)
        label = "; ".join(f"{name} = {own[name]}" for name in differing) or "all runs"
        first = firsts.setdefault((label, result.task, result.seed), result.folder)
        if first == result.folder:
            groups[label][result.task].append(result)
        else:
            notes.append(f"{result.folder} is left out: it has the seed and settings of {first}")
    return groups


def _collected(pairs: Iterable[tuple[object, str]]) -> dict:
    found = defaultdict(set)
    for key, value in pairs:
        found[key].add(value)
    return dict(found)


def _add_parameters(results: list[Result], facts: list[Facts]) -> None:
    """Add each run's game parameters to its facts. One counts as "default" only if all runs of its
    task that left it out had the same value.
    """
    defaults = _collected(
        ((result.task, name), value)
        for result in results
        for name, value in result.parameters.items()
        if name not in result.given
    )
    names = dict.fromkeys(name for result in results for name in result.parameters)
    for result, own in zip(results, facts, strict=True):
        for name in names:
            value = result.parameters.get(name)
            usual = value is None or defaults.get((result.task, name)) == {value}
            own[f"env.{name}"] = "default" if usual else str(value)


def _add_sources(results: list[Result], facts: list[Facts]) -> None:
    """Add each run's files and code to its facts: by name, and by digest where a name has several.

    A `[train] label` vouches that code of one name is the same.
    """
    named = [(role, *_pair(each)) for result in results for role, each in result.sources.items()]
    digests = _collected(((role, name), digest) for role, name, digest in named)
    roles = dict.fromkeys(role for role, _, _ in named)
    for result, own in zip(results, facts, strict=True):
        for role in roles:
            key = _ALGO if role == "algo" else role
            is_key = "." in key  # then its value is the name already
            if role not in result.sources:
                own |= {} if is_key else {key: "none"}
                continue
            name, digest = _pair(result.sources[role])
            own |= {} if is_key else {key: name}
            vouched = "." not in role and own["train.label"] != "none"
            if key in own and len(digests[role, name]) > 1 and not vouched:
                own[key] += f" ({digest[:6]})"


def _pair(source: dict[str, str]) -> tuple[str, str]:
    return source["name"], source["digest"]


def _join_namesakes(results: list[Result], facts: list[Facts]) -> None:
    """Label seeds by one `init` folder if each starts from its own seed's run in that folder.

    The seed whose namesake all the others start from could be either kind, and goes with the runs
    beside it.
    """
    inits = [Path(result.settings[_INIT]) for result in results]
    namesake = [init.name == f"seed-{r.seed}" for init, r in zip(inits, results, strict=True)]
    shared = {init for init, own in zip(inits, namesake, strict=True) if not own}
    beside = _collected(
        ((result.folder.parent, init.parent), str(init))
        for result, init, own in zip(results, inits, namesake, strict=True)
        if own
    )
    for result, own, init, is_namesake in zip(results, facts, inits, namesake, strict=True):
        if is_namesake and (
            init not in shared or len(beside[result.folder.parent, init.parent]) > 1
        ):
            own[_INIT] = str(init.parent)
