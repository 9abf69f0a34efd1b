"""What PQN learns with its defaults. The results are kept with the atlas's."""

import statistics
import textwrap
from collections import defaultdict

from benchmarks import survey
from benchmarks.harness import DOOR_KEY, table
from benchmarks.survey import Job, Result, group_of, is_solved

SECONDS, SEEDS = 60, (0, 1, 2)
TUNED_ON = tuple(
    f"MiniGrid-{name}-v0"
    for name in ("DoorKey-8x8", "LavaCrossingS9N2", "Fetch-8x8-N3", "KeyCorridorS3R2")
)


def pqn() -> str:
    """Run seed 0 on each id that PPO solves as soon, and the other seeds where that is solved."""
    for seed in SEEDS:
        runs = _runs()
        ids = (i for i in _candidates() if all(map(is_solved, runs[i])))
        survey.run_all(Job(i, seed, SECONDS, algo="pqn") for i in ids)
    return written()


def written() -> str:
    runs, candidates = _runs(), _candidates()
    solved = [i for i in candidates if sum(map(is_solved, runs[i])) == len(SEEDS)]
    failed = [i for i in candidates if not all(map(is_solved, runs[i]))]
    times = ", ".join(f"{run['seconds']:.1f}" for run in runs[DOOR_KEY] if is_solved(run))
    counts = [
        ("MiniGrid ids that PPO solves within 60 CPU-seconds", len(candidates)),
        ("of those, solved by PQN on all three seeds", len(solved)),
        ("of those, not tuned on", len({*solved} - {*TUNED_ON})),
        ("not solved on some seed", len(failed)),
        ("not yet run on all three", len(candidates) - len(solved) - len(failed)),
        ("CPU-seconds on DoorKey-8x8, for each seed", times),
    ]
    rows = [
        (
            i + " †" * (i in TUNED_ON),
            ", ".join(f"{run['scores']['success_rate']:.2f}" for run in runs[i]),
            ", ".join(f"{run['seconds']:.0f}" for run in runs[i]),
        )
        for i in sorted(candidates)
        if runs[i]
    ]
    names = ", ".join(i.partition("-")[2].removesuffix("-v0") for i in failed)
    each = table(("id", "success", "CPU-s"), rows)
    return "\n\n".join(
        [
            table(("PQN", "result"), counts),
            textwrap.fill(f"**Not solved:** {names}.", 100, break_on_hyphens=False),
            f"<details><summary>Every id</summary>\n\n{each}\n\n</details>",
        ]
    )


def _runs() -> dict[str, list[Result]]:
    runs = defaultdict(list)
    for job, result in sorted(survey.results().items()):
        if job.algo == "pqn":
            runs[job.id].append(result)
    return runs


def _candidates() -> list[str]:
    times = defaultdict(list)
    for job, result in survey.results().items():
        if job.algo == "ppo" and job.priors and group_of(job.id) == "MiniGrid":
            times[job.id].append(result["seconds"] if is_solved(result) else float("inf"))
    medians = {env_id: statistics.median(each) for env_id, each in times.items()}
    return sorted((i for i in medians if medians[i] <= SECONDS), key=medians.__getitem__)
