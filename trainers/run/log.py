"""Where a run's numbers go: `metrics.jsonl`, `curve.png`, the progress bar and wandb."""

import contextlib
import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchgrid.errors import import_extra
from torchgrid.trainers.config.schema import Config

METRICS, CURVE = "metrics.jsonl", "curve.png"
_SCORES = ("mean_return", "success_rate")


@contextlib.contextmanager
def reported(what: str) -> Iterator[None]:
    """Report a failure and go on: a run is worth more than its video or its dashboard."""
    try:
        yield
    except Exception as error:
        tqdm.write(f"torchgrid: {what} failed, and training goes on: {error}", file=sys.stderr)


class RecentMeans:
    """Means over the latest updates that together ended at least `episodes` episodes.

    One update's own means mislead: until the first time limit, only the successes have ended.
    """

    def __init__(self, episodes: int) -> None:
        self._wanted, self._held = episodes, 0
        self._rows: deque[dict[str, Any]] = deque()

    def add(self, row: dict[str, Any]) -> dict[str, Any]:
        """`row` with those means in place of its own, or with none if too few have ended."""
        if row["episodes"]:
            self._rows.append(row)
            self._held += row["episodes"]
        while self._rows and self._held - self._rows[0]["episodes"] >= self._wanted:
            self._held -= self._rows.popleft()["episodes"]
        rest = {key: value for key, value in row.items() if key not in _SCORES}
        if self._held < self._wanted:
            return rest
        return rest | {
            k: sum(r[k] * r["episodes"] for r in self._rows) / self._held for k in _SCORES
        }


class Log:
    """On a resume, rows past the first `kept_bytes` are dropped: the run will repeat them."""

    def __init__(
        self, folder: Path, config: Config, run_id: str, steps: int, kept_bytes: int
    ) -> None:
        self._folder, self._config = folder, config
        self._file = (folder / METRICS).open("ab", buffering=0)
        self._file.truncate(min(kept_bytes, self._file.tell()))
        self._recent = RecentMeans(config.env.num_envs)
        self._wandb: Any = None
        if config.log.wandb:
            with reported("starting wandb"):
                self._wandb = _start_wandb(folder, config, run_id)
        total = config.train.total_steps
        self._bar = tqdm(
            total=total,
            initial=min(steps, total),
            unit=" steps",
            unit_scale=True,
            disable=not config.log.progress,
            mininterval=0.2 if sys.stderr.isatty() else 5,
        )

    def write(self, row: dict[str, Any], videos: Sequence[Path] = ()) -> None:
        with reported(f"writing {METRICS}"):
            self._file.write(json.dumps(row).encode() + b"\n")
        if "mean_return" in (recent := self._recent.add(row)):
            scores = f"return {recent['mean_return']:.3f}, success {recent['success_rate']:.0%}"
            self._bar.set_postfix_str(scores, refresh=False)
        self._bar.update(min(row["step"], self._config.train.total_steps) - self._bar.n)
        if self._wandb is not None:
            with reported("logging to wandb"):
                self._wandb.log(row | self._wandb_videos(videos))

    def synced_bytes(self) -> int:
        """The length of the metrics file, once it is safely on disk."""
        with reported(f"writing {METRICS}"):
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._bar.close()
        self._file.close()
        with reported(f"drawing {CURVE}"):
            _draw_curve(self._folder, self._config)
        if self._wandb is not None:
            with reported("finishing wandb"):
                self._wandb.finish()

    def _wandb_videos(self, videos: Sequence[Path]) -> dict[str, Any]:
        wandb, views = import_extra("wandb", "wandb"), self._config.eval.views
        return {
            f"videos/{views[i % len(views)]}/{i // len(views)}": wandb.Video(
                str(path), format="mp4"
            )
            for i, path in enumerate(videos)
        }


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS).read_text().splitlines()]


def _start_wandb(folder: Path, config: Config, run_id: str) -> Any:
    run = import_extra("wandb", "wandb").init(
        project=config.log.wandb_project,
        mode=config.log.wandb_mode,
        id=run_id,
        resume="allow",
        name=folder.name,
        dir=folder,
        config=config.model_dump(),
    )
    # wandb drops a row whose own step is not the newest, as after a resume, so ours is a metric.
    run.define_metric("*", step_metric="step")
    return run


def _draw_curve(folder: Path, config: Config) -> None:
    from matplotlib.figure import Figure

    rows = list(map(RecentMeans(config.env.num_envs).add, read_metrics(folder)))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    lines = {
        "": ("training episodes", "-"),
        "eval/": ("evaluation", "o"),
        "eval_train/": ("evaluation on training levels", "s"),
    }
    for axes, key in zip(figure.subplots(1, 2), _SCORES, strict=True):
        for prefix, (label, style) in lines.items():
            points = [(row["step"] / 1e6, row[prefix + key]) for row in rows if prefix + key in row]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(xlabel="million steps", ylabel=key.replace("_", " "))
        axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    figure.suptitle(f"{config.env.id}, {config.train.algo.upper()}")
    figure.savefig(folder / CURVE, dpi=130)
