"""What runs inside a Slurm job: a parcel, and the answers to Slurm's signals."""

import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from submitit.core.utils import DelayedSubmission, UncompletedJobError

from torchgrid.errors import Stopped
from torchgrid.trainers.experiments.parcel import Failure, Parcel
from torchgrid.trainers.experiments.slurm.journal import Event, Journal
from torchgrid.trainers.experiments.slurm.states import MAX_STARTS

_WAIT_FOR_KILL_S = 600
STARTED_TOO_OFTEN = f"it has not finished in {MAX_STARTS} starts"


@dataclass(frozen=True)
class SlurmTask:
    """The callable that submitit runs, at each start of a job.

    submitit stores a return value or an `Exception` as the job's result. So a run that is to go on
    ends with `SystemExit`, which leaves none.

    Args:
        parcel: The run.
        journal: This job's.
        max_starts: How often this job may start. Slurm sets no limit on requeues by pre-emption.
    """

    parcel: Parcel
    journal: Journal
    max_starts: int

    def __call__(self) -> Any:
        if not self.journal.path.exists():
            raise SystemExit("torchgrid: this job is no longer wanted")
        if self.journal.start_count() >= self.max_starts:
            return Failure(STARTED_TOO_OFTEN)
        self.journal.note(Event.STARTED)
        try:
            return self.parcel.run()
        except UncompletedJobError:  # submitit has declined to requeue the job
            return Failure(
                "it ran out of time more often than max_num_timeout allows: raise timeout_min"
            )
        except (subprocess.SubprocessError, OSError) as error:  # from `scontrol requeue`
            raise SystemExit(f"torchgrid: saved, but not requeued: {error}") from None
        except Stopped:
            if self.journal.last_event() != Event.REQUEUEING:
                self._wait_to_be_killed()
            raise SystemExit("torchgrid: stopped by Slurm") from None

    def checkpoint(self) -> DelayedSubmission:
        """Tell submitit what to run next. It asks just before it requeues the job."""
        self.journal.note(Event.REQUEUEING)
        return DelayedSubmission(self)

    def _wait_to_be_killed(self) -> None:
        """Leave it to Slurm to end the job, which it does with another SIGTERM or with SIGKILL.

        A job that exits within its grace time counts towards `MaxBatchRequeue`, and is held at that
        limit. Older releases of Slurm do not requeue it at all.
        """
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform != "win32":
            # The grace time moves the job's end forward, so Slurm may warn of that end too.
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self.journal.note(Event.STOPPED)
        time.sleep(_WAIT_FOR_KILL_S)
