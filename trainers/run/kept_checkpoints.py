"""Choosing the earlier checkpoints that a run keeps, for the setting `[train] keep_checkpoints`.

A run that keeps K checkpoints divides its `total_steps` into K + 1 equal parts. It ends up with the
checkpoints of the first updates that reach the K marks between those parts.

A run may stop long before `total_steps`, and its checkpoints should be spread over it then too. So
the marks form a series of grids, each twice as fine as the one before, like the marks on a ruler.
Grid 0 has the K marks above. A checkpoint belongs to the coarsest grid with a mark between the
previous kept checkpoint and itself. Those of coarser grids replace those of finer ones as the run
goes on.

The choice depends only on the steps of the files that are present. So it needs no saved state, and
it adapts to a resume with another `total_steps` or another K.
"""

import itertools
from pathlib import Path

from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run_files import kept_checkpoint_path, kept_steps


class CheckpointKeeper:
    """Writes and deletes the kept checkpoints of a run. Only rank 0 has one.

    Args:
        folder: The run's folder, which the caller has locked.
        count: How many checkpoints to keep, at least 1.
        total_steps: The steps at which the run ends, unless it stops early.
    """

    def __init__(self, folder: Path, count: int, total_steps: int) -> None:
        self._folder = folder
        self._count = count
        self._total_steps = total_steps
        self._grid_by_step: dict[int, int] = {}  # for each kept checkpoint
        self._read_folder()

    def wants(self, step: int) -> bool:
        """Return whether a checkpoint at this step is better than one of those kept so far."""
        latest_step = max(self._grid_by_step, default=0)
        if step <= latest_step:
            return False
        if len(self._grid_by_step) < self._count:
            return True
        return self._coarsest_grid_between(latest_step, step) < max(self._grid_by_step.values())

    def keep(self, contents: Checkpoint) -> None:
        """Write a kept checkpoint. Call `delete_surplus` afterwards."""
        checkpoint.save_kept(self._folder, contents)
        self._read_folder()

    def delete_surplus(self) -> None:
        """Delete all but `count` checkpoints: those of the finest grid first, and the latest."""
        best_first = sorted(self._grid_by_step, key=lambda step: (self._grid_by_step[step], step))
        self._delete(best_first[self._count :])

    def delete_later_than(self, last_step: int) -> None:
        """Delete the checkpoints that a resume from `last_step` leaves behind.

        There are such only if the user has put an earlier checkpoint in place of the last one.
        """
        self._delete([step for step in self._grid_by_step if step > last_step])

    def _delete(self, steps: list[int]) -> None:
        for step in steps:
            kept_checkpoint_path(self._folder, step).unlink(missing_ok=True)
        self._read_folder()

    def _read_folder(self) -> None:
        self._grid_by_step = {
            step: self._coarsest_grid_between(previous_step, step)
            for previous_step, step in itertools.pairwise([0, *kept_steps(self._folder)])
        }

    def _coarsest_grid_between(self, previous_step: int, step: int) -> int:
        """Return the first grid with a mark after `previous_step`, and at or before `step`."""
        grid = 0
        while self._marks_reached(step, grid) == self._marks_reached(previous_step, grid):
            grid += 1
        return grid

    def _marks_reached(self, step: int, grid: int) -> int:
        parts = (self._count + 1) * 2**grid
        return step * parts // self._total_steps
