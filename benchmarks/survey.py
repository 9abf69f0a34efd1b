"""Training every single-agent id with the recipe `tuned`, and the MiniGrid ids with all three.

Each run's result is added to `atlas.jsonl` as it comes, so a second call does only what is missing.
To measure an id again, remove its lines. A line with `medians_of` stands for so many seeds, of
which only the rounded medians and the number `solved` were kept.
"""

import json
import math
import multiprocessing
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torchgrid
from benchmarks.harness import ROOT, RUNS, single_agent_ids
from torchgrid.games import registry
from torchgrid.trainers import RolloutSettings, load_policy, train
from torchgrid.trainers.run.training import fill_cache
from torchgrid.trainers.run_files import read_metrics

FOLDER, RESULTS = RUNS / "atlas", ROOT / "benchmarks" / "atlas.jsonl"
SOLVED, QUICK_SECONDS, LONG_SECONDS = 0.9, 60, 1200
SECONDS = {"MiniGrid": 180, "GridWorlds": 180, "BabyAI, one room": 60, "other": 20}
"""The limit on each group's runs."""
CAPS = {"MiniGrid-ObstructedMaze-2Dlhb-v0": 0.93, "MiniGrid-ObstructedMaze-1Q-v0": 0.93}
"""The share of levels that have their key."""
NO_GOAL = "MiniGrid-Playground-v0"
METHODS: dict[str, dict[str, Any]] = {
    "plain": {"train.recipe": "plain"},
    "plain + rnd": {"train.recipe": "plain", "ppo.explore": "rnd"},
    "plain + noveld": {"train.recipe": "plain", "ppo.explore": "noveld"},
    "plain + e3b": {"train.recipe": "plain", "ppo.explore": "e3b"},
    "general": {"train.recipe": "general"},
    "tuned": {},
}
"""The settings of each way to train, by the name that its results are stored under."""
COMPARED = tuple(
    f"MiniGrid-{name}-v0" for name in ("MultiRoom-N6", "KeyCorridorS4R3", "ObstructedMaze-2Dlh")
)
"""The ids on which docs/baselines.md compares all methods. Their results include a curve."""
CURVE_POINTS = 40
Result = dict[str, Any]


class Job(NamedTuple):
    id: str
    seed: int
    seconds: int
    method: str = "tuned"
    algo: str = "ppo"


def group_of(env_id: str) -> str:
    family = env_id.partition("-")[0]
    if family == "BabyAI":
        game: Any = registry.find(env_id)
        return "BabyAI, one room" if game.shape == (game.room_size,) * 2 else "other"
    return "other" if "-WFC-" in env_id else family


def results(path: Path = RESULTS) -> dict[Job, Result]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {Job(*result["job"]): result for result in map(json.loads, lines)}


def is_solved(result: Result) -> bool:
    """GridWorlds has no one measure of success, so there it is to be clearly better than random
    play: in the return, or else in the steps to a success that is as sure.
    """
    if "medians_of" in result:
        return 2 * result["solved"] > result["medians_of"]
    ours, random = result["scores"], result["random"]
    if not result["job"][0].startswith("GridWorlds"):
        return ours["success_rate"] >= SOLVED * CAPS.get(result["job"][0], 1)
    sooner = ours["mean_length_interval"][1] < random["mean_length_interval"][0]
    sure = ours["success_rate"] >= max(SOLVED, random["success_rate"])
    return ours["mean_return_interval"][0] > random["mean_return_interval"][1] or (sooner and sure)


def complete() -> None:
    """Run what is missing, with the most telling runs first."""
    ids = [env_id for env_id in single_agent_ids() if env_id != NO_GOAL and "XLand" not in env_id]
    first = {g: [Job(i, 0, s) for i in ids if group_of(i) == g] for g, s in SECONDS.items()}
    other = first.pop("other")
    main = [job for jobs in first.values() for job in jobs]
    general = [job._replace(method="general") for job in first["MiniGrid"]]
    run_all([*main, *other, *general])
    # Many of these runs fail. A short try at each comes first, so that an interrupted survey
    # covers every id.
    plain = [job._replace(method="plain", seconds=QUICK_SECONDS) for job in first["MiniGrid"]]
    run_all(plain)
    done = results()
    unsolved = (job for job in plain if not is_solved(done[job]))
    run_all(job._replace(seconds=SECONDS["MiniGrid"]) for job in unsolved)
    done = results()
    single = (job for job in main if "medians_of" not in done[job])
    quick = [job for job in single if is_solved(done[job]) and done[job]["seconds"] < QUICK_SECONDS]
    run_all(job._replace(seed=seed) for job in quick for seed in (1, 2))
    hard = (job for job in first["MiniGrid"] + general if not is_solved(done[job]))
    run_all(job._replace(seconds=LONG_SECONDS) for job in hard)


def run_all(jobs: Iterable[Job], path: Path = RESULTS) -> None:
    done, spawn = results(path), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), spawn) as pool:
        for ended in as_completed([pool.submit(run, job) for job in jobs if job not in done]):
            with path.open("a") as file:
                print(json.dumps(ended.result()), file=file)


def run(job: Job) -> Result:
    """A run with a longer limit goes on from the shorter one."""
    folder = FOLDER / job.algo / job.method.replace(" ", "") / f"{job.id}-{job.seed}"
    settings: dict[str, Any] = {"train.max_seconds": job.seconds, "log.progress": False}
    settings |= {"train.algo": job.algo, "eval.episodes": 0, "eval.curve_episodes": 0}
    settings |= METHODS[job.method]
    if not job.id.startswith("GridWorlds"):
        settings |= {"train.total_steps": 511_500_000, "train.min_steps": 500_000}
        settings["train.stop_at"] = 0.95 * CAPS.get(job.id, 1)
    resume = (folder / "config.ini").exists()
    fill_cache(job.id, settings=settings)  # or eager steps would count against its seconds
    rows = read_metrics(train(job.id, folder, seed=job.seed, settings=settings, resume=resume))
    last = rows[-1]
    evaluator = torchgrid.Evaluator(job.id, seed=job.seed)
    result = {
        "job": job,
        "steps": last["step"],
        "seconds": last["cpu_seconds"],
        "scores": evaluator.score(load_policy(folder)).summary(),
        "random": evaluator.score().summary() if job.id.startswith("GridWorlds") else None,
    }
    if job.id in COMPARED:
        result["curve"] = training_curve(rows, evaluator.env.sim.setup.rules.longest_episode)
    if is_solved(result):
        shutil.rmtree(folder)
    print(*job, f"{result['scores']['success_rate']:.2f} in {result['seconds']:.0f} s", flush=True)
    return result


def training_curve(rows: list[dict[str, Any]], time_limit: int) -> list[tuple[int, float]]:
    """Return the steps, and the training episodes' success rate, after equal parts of a run.

    Failures all end together, at the time limit. A part lasts a whole number of such limits, since
    a shorter one could hold only the successes.
    """
    points = []
    updates_per_limit = math.ceil(time_limit / RolloutSettings().rollout_steps)
    part_length = updates_per_limit * math.ceil(len(rows) / CURVE_POINTS / updates_per_limit)
    for start in range(0, len(rows), part_length):
        part = rows[start : start + part_length]
        episodes = sum(row["episodes"] for row in part)
        successes = sum(row["episodes"] * row.get("success_rate", 0) for row in part)
        if episodes:
            points.append((part[-1]["step"], round(successes / episodes, 3)))
    return points
