"""Where a run's output goes: the metrics file, the progress bar, `curve.png` and dashboards.

The training loop hands over one *row* of metrics for each update. Names that start with `curve/`
are a point of the *evaluation curve*: the scores of whole episodes, played while training pauses.
Only some rows have such a point.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchgrid.files.atomic import naming_file_in_errors
from torchgrid.game import MultiAgentGame
from torchgrid.games import registry
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.curve_plot import PendingPlot, PlotRequest
from torchgrid.trainers.run.clock import Activity
from torchgrid.trainers.run.dashboards import TensorBoard, Wandb
from torchgrid.trainers.run.progress_bar import ProgressBar
from torchgrid.trainers.run_files import CURVE_FILE, METRICS_FILE, MetricsRow


@contextlib.contextmanager
def reporting_failure(activity: str) -> Iterator[None]:
    """Print any error from the block and go on: a run is worth more than its video or dashboard."""
    try:
        yield
    except Exception as error:
        tqdm.write(f"torchgrid: {activity} failed, and training goes on: {error}", file=sys.stderr)


def has_success_rate(config: Config) -> bool:
    """Return whether an episode of a run's game can succeed. In Overcooked, for one, none can."""
    game = registry.first_game(config.env.id)
    return not isinstance(game, MultiAgentGame) or game.has_success


class Log:
    """Writes a run's metrics to its file, shows its progress, and plots its curve at the end.

    Args:
        folder: The run's folder.
        config: The run's settings.
        run_id: The run's id in Weights & Biases.
        steps: The step count at which the run starts or resumes.
        checkpointed_bytes: The length of the metrics file at the checkpoint. Later rows are
            dropped, since the resumed run will repeat those updates.
    """

    def __init__(
        self, folder: Path, config: Config, run_id: str, steps: int, checkpointed_bytes: int
    ) -> None:
        self._folder = folder
        self._config = config
        self._path = folder / METRICS_FILE
        self._file = self._path.open("ab", buffering=0)
        # Keep the whole lines that the checkpoint covers, and no more.
        complete_bytes = self._path.read_bytes().rfind(b"\n", 0, checkpointed_bytes) + 1
        if complete_bytes < checkpointed_bytes:
            print(f"torchgrid: {self._path} is cut off, so it will lack some rows", file=sys.stderr)
        self._file.truncate(complete_bytes)

        self._dashboards: dict[str, TensorBoard | Wandb] = {}
        if config.log.wandb:
            with reporting_failure("starting wandb"):
                self._dashboards["wandb"] = Wandb(folder, config, run_id)
        if config.log.tensorboard:
            with reporting_failure("starting TensorBoard"):
                self._dashboards["TensorBoard"] = TensorBoard(folder, steps)

        self._pending_plot: PendingPlot | None = None
        self._bar = ProgressBar(config, steps, has_success_rate(config))

    @property
    def has_dashboards(self) -> bool:
        """Whether wandb or TensorBoard has started."""
        return bool(self._dashboards)

    def show_activity(self, activity: Activity) -> None:
        """Have the progress bar say what the run is doing."""
        self._bar.show_activity(activity)

    def write(self, row: MetricsRow) -> None:
        """Append a row to the metrics file, and move the progress bar."""
        unwritten = json.dumps(row, default=float).encode() + b"\n"
        with naming_file_in_errors(self._path):
            while unwritten:  # A disk that is filling up may take only a part.
                written_bytes = self._file.write(unwritten)
                unwritten = unwritten[written_bytes:]
        self._bar.update(row)
        if row.get("finished"):  # This marks the last row of a run.
            self._bar.close()
            # Another process may draw the plot while this one records the final videos.
            self._pending_plot = self._request_plot()

    def send_to_dashboards(
        self, row: MetricsRow, media: Sequence[Path] = (), level_table: Sequence[Sequence[Any]] = ()
    ) -> None:
        """Send a row to each dashboard, with any videos, pictures and per-episode scores."""
        for name, dashboard in self._dashboards.items():
            with reporting_failure(f"logging to {name}"):
                dashboard.log(row, media, level_table)

    def flush(self) -> int:
        """Force the metrics file onto the disk, and return its length in bytes."""
        with naming_file_in_errors(self._path):
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Close the file and the dashboards, and finish the plot of the curve."""
        self._bar.close()
        self._file.close()
        with reporting_failure(f"drawing {CURVE_FILE}"):
            plot = self._pending_plot or self._request_plot()
            plot.finish()
        for name, dashboard in self._dashboards.items():
            with reporting_failure(f"finishing {name}"):
                dashboard.finish()

    def _request_plot(self) -> PendingPlot:
        """Ask for `curve.png`. A run on a mixture of several tasks also plots each task."""
        env = self._config.env
        request = PlotRequest(
            folder=str(self._folder),
            title=f"{env.id}, {self._config.train.algo.upper()}",
            num_envs=env.num_envs,
            mixture_tasks=list(registry.task_ids(env.id)) if registry.is_mixture(env.id) else [],
            other_tasks=list(self._config.eval.tasks),
            shows_success=has_success_rate(self._config),
        )
        return PendingPlot(request)
