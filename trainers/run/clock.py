"""`RunClock`, which says where a run's time went, by the wall clock.

The times are of the current process, so they start again when a run is resumed.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

from torchgrid.compiler.scope import wall_seconds_compiling
from torchgrid.trainers.run_files import MetricsRow

Activity = Literal["start_up", "compiling", "updates", "evaluation", "videos", "other"]

_LABELS: dict[Activity, str] = {
    "start_up": "start-up",  # imports, and making the environments and the algorithm
    "compiling": "compiling",  # with loading compiled code from the cache, and checking it
    "updates": "updates",
    "evaluation": "evaluation",  # with the evaluation curve and its plot
    "videos": "videos",
    "other": "other",  # logging, checkpoints and callbacks
}


class RunClock:
    """Divides a run's time among its activities. It starts in "start_up".

    Time spent compiling counts as "compiling", whichever activity it interrupts.

    Args:
        start_time: The `time.perf_counter()` at which the run began, or None for now.

    Attributes:
        on_switch: If it is set, it is called with each activity that begins.
    """

    def __init__(self, start_time: float | None = None) -> None:
        self.on_switch: Callable[[Activity], None] | None = None
        self._seconds = dict.fromkeys(_LABELS, 0.0)
        self._activity: Activity = "start_up"
        self._counted_until = time.perf_counter() if start_time is None else start_time
        self._counted_compiling = wall_seconds_compiling()

    def switch_to(self, activity: Activity) -> None:
        """Count the time from now on as this activity."""
        self._count_until_now()
        self._activity = activity
        if self.on_switch is not None:
            self.on_switch(activity)

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Count the block's time as this activity, and then go back to the earlier one."""
        earlier_activity = self._activity
        self.switch_to(activity)
        try:
            yield
        finally:
            self.switch_to(earlier_activity)

    def metrics(self) -> MetricsRow:
        """Return each activity's seconds so far, under names like `clock/updates`."""
        self._count_until_now()
        return {f"clock/{name}": round(seconds, 3) for name, seconds in self._seconds.items()}

    def describe(self) -> str:
        """Return a line with the total seconds so far, and one with those of each activity."""
        self._count_until_now()
        parts = [f"{_LABELS[name]} {seconds:.1f}" for name, seconds in self._seconds.items()]
        return f"{sum(self._seconds.values()):.1f} s by the clock:\n  {', '.join(parts)}"

    def _count_until_now(self) -> None:
        now = time.perf_counter()
        all_compiling = wall_seconds_compiling()
        elapsed = now - self._counted_until
        compiling = min(elapsed, all_compiling - self._counted_compiling)
        self._seconds["compiling"] += compiling
        self._seconds[self._activity] += elapsed - compiling
        self._counted_until = now
        self._counted_compiling = all_compiling
