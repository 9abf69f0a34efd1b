"""Level replay against uniform sampling. The runs are kept, so a second call goes on."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import torchgrid
from benchmarks.harness import IMAGES, RUNS, table
from benchmarks.learning import QUIET, median_and_each
from torchgrid.trainers import load_policy, train_seeds
from torchgrid.trainers.run_files import read_metrics

_SEEDS = range(5)
_ROBUST = {"ppo.level_replay": True, "ppo.replay_robust": True, "ppo.replay_share": 0.8}
_METHODS: dict[str, dict[str, Any]] = {
    "uniform": {},
    "PLR": {"ppo.level_replay": True},
    "robust PLR, regret": _ROBUST | {"ppo.replay_score": "regret"},
    "ACCEL, regret": _ROBUST | {"ppo.replay_score": "regret", "ppo.replay_edits": 5},
}
_EASY = "MiniGrid-SimpleCrossingS9N1-v0"
_MAZES: dict[str, tuple[str, dict[str, Any]]] = {
    "one wall, 9×9": (_EASY, {}),
    "five walls, 11×11": ("MiniGrid-SimpleCrossingS11N5-v0", {}),
    "WFC mazes, 13×13": ("MiniGrid-WFC-MazeSimple-v0", {"size": 13}),
}


def _runs(env_id: str, name: str, settings: dict[str, Any]) -> list[Path]:
    root = train_seeds(
        env_id, _SEEDS, RUNS / "replay" / name, resume=True, settings=QUIET | settings
    )
    return [root / f"seed-{seed}" for seed in _SEEDS]


def curriculum() -> str:
    scorers = [torchgrid.Evaluator(env_id, **options) for env_id, options in _MAZES.values()]
    shared, rows = {"train.total_steps": 1.5e6, "ppo.anneal_steps": None}, []
    for name, settings in _METHODS.items():
        runs = _runs(_EASY, name, shared | settings)
        scores = [[each.score(load_policy(run)).success_rate for run in runs] for each in scorers]
        seconds = statistics.median(read_metrics(run)[-1]["cpu_seconds"] for run in runs)
        rows.append((name, *(median_and_each(each, 2) for each in scores), f"{seconds:.0f}"))
    return table(("levels chosen by", *_MAZES, "CPU-seconds"), rows)


def study() -> str:
    counts, figure = (16, 64, 256), Figure(figsize=(6.5, 4), layout="constrained")
    shared = {"env.split": "train", "train.total_steps": 1.5e6, "eval.episodes": 512}
    shared |= {"eval.interval": 1e9, "eval.videos": 0}
    axes, columns = figure.subplots(), []
    for index, label in enumerate(("uniform", "replay")):
        settings = {n: shared | {"env.level_count": n, "ppo.level_replay": index} for n in counts}
        runs = [_runs("MiniGrid-LavaCrossingS9N2-v0", f"{label}-{n}", settings[n]) for n in counts]
        last = [[read_metrics(run)[-1] for run in seeds] for seeds in runs]
        for prefix, style, name in (("eval_train", ":", "training"), ("eval", "o-", "test")):
            scores = [[row[f"{prefix}/mean_return"] for row in seeds] for seeds in last]
            medians = [*map(statistics.median, scores)]
            axes.semilogx(
                counts, medians, style, color=f"C{index}", label=f"{label}, {name} levels"
            )
        columns.append([median_and_each(seeds, 2) for seeds in scores])
        axes.fill_between(
            counts, [*map(min, scores)], [*map(max, scores)], color=f"C{index}", alpha=0.15
        )
    axes.set(xlabel="training levels", ylabel="mean return", title="PPO on LavaCrossingS9N2")
    axes.set_xticks(counts, map(str, counts))
    axes.set_xticks([], minor=True)
    axes.legend()
    figure.savefig(IMAGES / "study.png", dpi=120)
    return table(("training levels", "uniform", "level replay"), zip(counts, *columns, strict=True))
