"""Which MiniGrid tasks PQN learns with its defaults. `survey.py` runs and stores the jobs."""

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
    """Train on each id that PPO solves in `SECONDS`, seed after seed, until a seed fails."""
    for seed in SEEDS:
        runs = _runs()
        ids = (env_id for env_id in _candidates() if all(map(is_solved, runs[env_id])))
        survey.run_all(Job(env_id, seed, SECONDS, algo="pqn") for env_id in ids)
    return written()


def written() -> str:
    """Format the stored results as the tables of the docs."""
    runs = _runs()
    candidates = _candidates()
    solved = [env_id for env_id in candidates if sum(map(is_solved, runs[env_id])) == len(SEEDS)]
    failed = [env_id for env_id in candidates if not all(map(is_solved, runs[env_id]))]
    times = ", ".join(f"{run['seconds']:.1f}" for run in runs[DOOR_KEY] if is_solved(run))
    counts = [
        ("MiniGrid ids that PPO solves within 60 CPU-seconds", len(candidates)),
        ("of those, solved by PQN on all three seeds", len(solved)),
        ("solved by PQN, and not used for tuning", len(set(solved) - set(TUNED_ON))),
        ("not solved by PQN on some seed", len(failed)),
        ("not yet run with PQN on all three seeds", len(candidates) - len(solved) - len(failed)),
        ("CPU-seconds on DoorKey-8x8, for each seed", times),
    ]
    rows = [
        (
            f"{env_id} †" if env_id in TUNED_ON else env_id,
            ", ".join(f"{run['scores']['success_rate']:.2f}" for run in runs[env_id]),
            ", ".join(f"{run['seconds']:.0f}" for run in runs[env_id]),
        )
        for env_id in sorted(candidates)
        if runs[env_id]
    ]
    names = ", ".join(env_id.partition("-")[2].removesuffix("-v0") for env_id in failed)
    per_id_table = table(("id", "success", "CPU-s"), rows)
    return "\n\n".join(
        [
            table(("PQN", "result"), counts),
            textwrap.fill(f"**Not solved:** {names}.", 100, break_on_hyphens=False),
            f"<details><summary>Every id</summary>\n\n{per_id_table}\n\n</details>",
        ]
    )


def _runs() -> dict[str, list[Result]]:
    """Return the stored results of PQN's runs, by id."""
    runs = defaultdict(list)
    for job, result in sorted(survey.results().items()):
        if job.algo == "pqn":
            runs[job.id].append(result)
    return runs


def _candidates() -> list[str]:
    """Return the MiniGrid ids that PPO solves within `SECONDS` in the median, fastest first."""
    times = defaultdict(list)
    for job, result in survey.results().items():
        if job.algo == "ppo" and job.method == "tuned" and group_of(job.id) == "MiniGrid":
            times[job.id].append(result["seconds"] if is_solved(result) else float("inf"))
    medians = {env_id: statistics.median(seconds) for env_id, seconds in times.items()}
    return sorted(
        (env_id for env_id in medians if medians[env_id] <= SECONDS), key=medians.__getitem__
    )
