"""Plotting a run's `curve.png`: its return and its success rate against its steps.

Importing matplotlib takes about a second. To save that time, the `train` command starts a second
process, which imports matplotlib during training and draws the plot at the end. The second process
runs this module, so the module must not import torch.
"""

import contextlib
import io
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchgrid.files.figures import save_figure
from torchgrid.trainers.run_files import (
    CURVE_FILE,
    SCORE_NAMES,
    MetricsRow,
    RecentMeans,
    read_metrics,
)

# Holds the process that `plotting_process` has started, until a plot uses it.
_idle_processes: list[subprocess.Popen[str]] = []


class PlotRequest(NamedTuple):
    """All that is needed to plot a run, as plain values that can be sent to another process."""

    folder: str
    title: str
    num_envs: int
    """The batch size. The training scores are averaged over about this many recent episodes."""
    mixture_tasks: list[str]
    """The tasks of a run that trains on several. Each gets its own curve. Otherwise it is empty."""
    other_tasks: list[str]
    """The tasks that the run is evaluated on but does not train on."""
    shows_success: bool = True
    """Whether an episode of the game can succeed. If not, the success rate gets no panel."""


@contextlib.contextmanager
def plotting_process() -> Iterator[None]:
    """Start a process that gets ready to draw the first plot that is requested in the block."""
    if "torch" in sys.modules:
        # The `train` command gets here before it imports torch, so the caller is another program.
        # Such a program may draw many plots, and one import is cheaper than a process for each.
        yield
        return
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],  # -P keeps the working folder out of `sys.path`.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    _idle_processes.append(process)
    with process:
        try:
            yield
        finally:
            _idle_processes.clear()
            process.kill()


class PendingPlot:
    """A plot that has been requested. If a plotting process is waiting, it starts to draw now."""

    def __init__(self, request: PlotRequest) -> None:
        self._request = request
        self._process = _idle_processes.pop() if _idle_processes else None
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError), self._process.stdin as pipe:
                json.dump(request, pipe)

    def finish(self) -> None:
        """Wait for the plotting process. If there is none or it has failed, draw the plot here."""
        if self._process is not None and self._process.stdout is not None:
            confirmation = self._process.stdout.readline()
            if confirmation:
                return
        draw(self._request)


def draw(request: PlotRequest) -> None:
    """Read a run's metrics, and write its `curve.png`."""
    folder = Path(request.folder)
    recent_means = RecentMeans(request.num_envs)
    rows = [recent_means.add(row) for row in read_metrics(folder)]
    save_figure(_make_figure(request, rows), folder / CURVE_FILE)


def _make_figure(request: PlotRequest, rows: list[MetricsRow]) -> Any:
    """Return a matplotlib figure with one panel for each score."""
    from matplotlib.figure import Figure

    # Metrics under "curve/" are from the frequent, small evaluations during training. Those under
    # "eval/" are from the full evaluations, and those with no prefix from the training episodes. If
    # a run holds some starting states (levels) out of training, "eval/" is scored on those, and
    # "eval_train/" on the others.
    curve_rows = [row for row in rows if "curve/step" in row]
    # Both dicts below are keyed by the prefix of the metrics' names.
    curve_labels = {f"curve/{task}/": task for task in request.mixture_tasks}
    if not curve_labels:
        curve_labels = {"curve/": "policy, with 95% interval"}
    labels_and_styles = {}
    if not curve_rows:  # Training episodes are a biased sample, so they are only a last resort.
        labels_and_styles[""] = ("training episodes", "-")
    labels_and_styles["eval/"] = ("evaluation", "o")
    labels_and_styles["eval_train/"] = ("evaluation on training levels", "s")
    for task in request.other_tasks:
        labels_and_styles[f"eval/{task}/"] = (task, "^:")

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    score_names = SCORE_NAMES if request.shows_success else ("mean_return",)
    panels = figure.subplots(1, len(score_names), squeeze=False)[0]
    for axes, score_name in zip(panels, score_names, strict=True):
        if curve_rows:
            for prefix, label in curve_labels.items():
                _plot_with_interval(axes, curve_rows, prefix + score_name, label)
        for prefix, (label, style) in labels_and_styles.items():
            _plot_metric(axes, rows, prefix + score_name, label, style)
        axes.set(xlabel="million steps", ylabel=score_name.replace("_", " "))
        axes.grid(alpha=0.3)
    if panels[-1].lines:
        panels[-1].legend()
    figure.suptitle(request.title)
    return figure


def _plot_with_interval(axes: Any, curve_rows: list[MetricsRow], metric: str, label: str) -> None:
    """Plot a metric of the evaluation curve, with its confidence interval as a band."""
    import numpy as np

    def read_column(name: str) -> Any:
        # A missing value becomes NaN, which matplotlib leaves out.
        return np.array([row.get(name) for row in curve_rows], dtype=float)

    million_steps = read_column("curve/step") / 1e6
    axes.plot(million_steps, read_column(metric), label=label)
    low = read_column(f"{metric}_low")
    high = read_column(f"{metric}_high")
    axes.fill_between(million_steps, low, high, alpha=0.2)


def _plot_metric(axes: Any, rows: list[MetricsRow], metric: str, label: str, style: str) -> None:
    """Plot a metric from the rows that have it, if there are any."""
    rows = [row for row in rows if metric in row]
    if rows:
        million_steps = [row["step"] / 1e6 for row in rows]
        axes.plot(million_steps, [row[metric] for row in rows], style, label=label)


def _serve_one_request() -> None:
    """Act as the plotting process: get ready, draw the plot that stdin asks for, and confirm."""
    # Rendering an empty figure imports matplotlib and loads its fonts.
    empty = PlotRequest(folder="", title="title", num_envs=1, mixture_tasks=[], other_tasks=[])
    _make_figure(empty, rows=[]).savefig(io.BytesIO())
    draw(PlotRequest(*json.load(sys.stdin)))
    print("drawn", flush=True)


if __name__ == "__main__":
    _serve_one_request()
