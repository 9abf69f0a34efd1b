"""The survey's results as a table and a figure."""

import statistics
import textwrap
from collections import defaultdict

from matplotlib.figure import Figure

from benchmarks import survey
from benchmarks.harness import IMAGES, single_agent_ids, table
from benchmarks.survey import (
    CAPS,
    LONG_SECONDS,
    QUICK_SECONDS,
    SECONDS,
    SOLVED,
    Job,
    Result,
    group_of,
    is_solved,
)

TUNED_ON = (
    *(f"MiniGrid-{name}-v0" for name in ("DoorKey-8x8", "DoorKey-16x16", "KeyCorridorS3R3")),
    *(f"MiniGrid-{name}-v0" for name in ("KeyCorridorS6R3", "ObstructedMaze-1Dlhb", "MemoryS13")),
    *(f"MiniGrid-{name}-v0" for name in ("MultiRoom-N6", "FourRooms", "LavaCrossingS11N5")),
    *(f"MiniGrid-{name}-v0" for name in ("Dynamic-Obstacles-8x8", "Fetch-8x8-N3")),
    *(f"MiniGrid-{name}-v0" for name in ("PutNear-6x6-N2", "GoToObject-8x8-N2")),
    "MiniGrid-ObstructedMaze-2Dlhb-v1",
    *(
        f"GridWorlds-{name}-v0"
        for name in ("DoorKeyDirected", "MazeDirected", "GoToTargetUndirected")
    ),
    *(f"BabyAI-{name}-v0" for name in ("GoToLocal", "PickupLoc", "PutNextLocal")),
)
GENERAL_TUNED_ON = (
    *TUNED_ON,
    *(f"MiniGrid-{name}-v0" for name in ("LavaGapS5", "LockedRoom", "PutNear-8x8-N3")),
    *(f"MiniGrid-ObstructedMaze-{name}-v1" for name in ("2Q", "Full")),
)
"""`general` has most of the settings of `tuned`, so it shares that recipe's tasks."""
_TUNED_ON_BY_RECIPE = {"tuned": TUNED_ON, "general": GENERAL_TUNED_ON, "plain": TUNED_ON}
"""The tasks that are marked † in each recipe's rows."""
_ZOO = {
    "DoorKey-5x5": "0.96 in 0.1 M",
    "Empty-Random-5x5": "0.97 in 0.1 M",
    "FourRooms": "0.57 in 5 M",
    "GoToDoor-5x5": "0.53 in 5 M",
    "KeyCorridorS3R1": "0.95 in 0.5 M",
    "LockedRoom": "0 in 10 M",
    "MultiRoom-N4-S5": "0 in 10 M",
    "ObstructedMaze-2Dlh": "0 in 10 M",
    "PutNear-6x6-N2": "0.61 in 10 M",
    "RedBlueDoors-6x6": "0.86 in 1 M",
    "Unlock": "0.96 in 0.1 M",
}
"""The return and steps of PPO, from the benchmark.md of rl-baselines3-zoo."""
Runs = dict[str, list[Result]]


def atlas() -> str:
    survey.complete()
    return written()


def written(draw: bool = True) -> str:
    """Of the runs that have ended."""
    runs: Runs = defaultdict(list)
    longer: Runs = defaultdict(list)
    general_for_longer: Runs = defaultdict(list)
    by_recipe: dict[str, Runs] = {"general": defaultdict(list), "plain": defaultdict(list)}
    for job, result in sorted(survey.results().items()):
        if job.algo != "ppo":
            continue
        if job.method == "tuned":
            kind = longer if job.seconds == LONG_SECONDS else runs
            kind[job.id].append(result)
        elif job.method == "general" and job.seconds == LONG_SECONDS:
            general_for_longer[job.id].append(result)
        elif job.method in by_recipe and job.seed == 0:
            by_recipe[job.method][job.id] = [result]  # The highest time limit comes last.
    groups = {g: [i for i in single_agent_ids() if group_of(i) == g] for g in SECONDS}
    if draw:
        _draw(runs, groups)

    counts, lists, rows = [], [], []
    sets = [(group, group, "tuned", runs) for group in groups]
    sets[1:1] = [(f"MiniGrid, `{name}`", "MiniGrid", name, own) for name, own in by_recipe.items()]
    for name, group, recipe, own in sets:
        run = [i for i in groups[group] if own[i]]
        tuned_on = _TUNED_ON_BY_RECIPE[recipe]
        sides = [i for i in run if i in tuned_on], [i for i in run if i not in tuned_on]
        shares = (f"{sum(_solved(own[i]) for i in part)} of {len(part)}" for part in (run, *sides))
        capped = sum(
            _solved(own[i]) and _median(own[i], "success_rate") < SOLVED for i in run if i in CAPS
        )
        limit = _describe_limit(SECONDS[group], [own[i][0] for i in run if not _solved(own[i])])
        counts.append((name, limit, *shares, capped, len(groups[group]) - len(run)))
        if failed := [_short(i) for i in run if not _solved(own[i])]:
            line = f"- **Not solved, {name}:** {', '.join(failed)}."
            lists.append(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))
    row_kinds = [  # Each has a recipe, the words that follow the id, and the runs.
        ("tuned", "", runs),
        ("tuned", ", for longer", longer),
        ("general", ", `general`", by_recipe["general"]),
        ("general", ", `general`, for longer", general_for_longer),
        ("plain", ", `plain`", by_recipe["plain"]),
    ]
    for i in (i for ids in groups.values() for i in ids):
        rows += [_row(i, own[i], recipe, suffix) for recipe, suffix, own in row_kinds if own[i]]
    totals = (
        "group",
        "time limit, CPU-seconds",
        "tasks solved",
        "solved among those marked †",
        "solved among the rest",
        "solved only by the lower threshold",
        "not run",
    )
    header = "id", "success", "return", "M steps", "CPU-s", "seeds solved", "zoo's PPO"
    details = f"<details><summary>Every id</summary>\n\n{table(header, rows)}\n\n</details>"
    overview = table(totals, counts)
    return "\n\n".join([overview, "\n".join(lists), details])


def _describe_limit(limit: int, unsolved: list[Result]) -> str:
    """Return a group's time limit, and say if some unsolved tasks have had only a short try."""
    cut_short = sum(Job(*result["job"]).seconds < limit for result in unsolved)
    if not cut_short:
        return str(limit)
    return f"{limit}, but only {QUICK_SECONDS} for {cut_short} of the unsolved"


def _solved(runs: list[Result]) -> bool:
    return 2 * sum(map(is_solved, runs)) > len(runs)


def _short(env_id: str) -> str:
    return env_id.partition("-")[2].removesuffix("-v0")


def _median(runs: list[Result], key: str) -> float:
    return statistics.median((run | run["scores"])[key] for run in runs)


def _row(env_id: str, runs: list[Result], recipe: str, suffix: str) -> tuple[str, ...]:
    random, cap = runs[0]["random"], CAPS.get(env_id)
    seeds = sum(run.get("medians_of", 1) for run in runs)
    return (
        env_id + " †" * (env_id in _TUNED_ON_BY_RECIPE[recipe]) + suffix,
        f"{_median(runs, 'success_rate'):.3f}" + (f" (at most {cap})" if cap else ""),
        f"{_median(runs, 'mean_return'):.2f}"
        + (f" (random {random['mean_return']:.2f})" if random else ""),
        f"{_median(runs, 'steps') / 1e6:.1f}",
        f"{_median(runs, 'seconds'):.0f}",
        f"{sum(run.get('solved', is_solved(run)) for run in runs)} of {seeds}",
        _ZOO.get(_short(env_id), "") if env_id.startswith("MiniGrid") else "",
    )


def _draw(runs: Runs, groups: dict[str, list[str]]) -> None:
    def order(env_id: str) -> tuple[bool, float]:
        own = runs[env_id]
        return not _solved(own), _median(own, "seconds") if _solved(own) else -_median(
            own, "success_rate"
        )

    ranked = {g: sorted((i for i in ids if runs[i]), key=order) for g, ids in groups.items()}
    columns = [
        (group, ids[start : start + 38])
        for group, ids in ranked.items()
        for start in range(0, len(ids), 38)
    ]
    figure = Figure(figsize=(4 * len(columns), 8), layout="constrained")
    for axes, (group, ids) in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        colours = ["C0" if _solved(runs[i]) else "C1" for i in ids]
        bars = axes.barh(
            [*map(_short, ids)], [_median(runs[i], "seconds") for i in ids], color=colours
        )
        axes.bar_label(
            bars, [f"{_median(runs[i], 'success_rate'):.2f}" for i in ids], fontsize=7, padding=2
        )
        axes.set(xscale="log", xlim=(1, 600), ylim=(37.6, -0.6), xlabel="CPU-seconds", title=group)
        axes.tick_params(axis="y", labelsize=8)
    figure.suptitle(
        "Each id's time and success rate. "
        "Blue: solved, which in GridWorlds is only to beat random play. Orange: not solved."
    )
    figure.savefig(IMAGES / "atlas.png", dpi=100)
