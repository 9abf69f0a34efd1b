"""Whether a run has learnt enough to stop, and what to say if it has learnt nothing."""

from collections.abc import Callable
from dataclasses import dataclass

from torchgrid.evaluation.report import Report
from torchgrid.trainers.config.schema import Config

_WAIT = 1.1  # after a check that fails, the run grows by so much before the next


@dataclass
class StopRule:
    """Decides when `stop_at` is reached. It scores the policy only once the latest training
    episodes are good enough. It is in the checkpoint, so a resumed run stops where it would have.
    """

    episodes: float = 0
    successes: float = 0
    next_check: float = 0
    checked: float = -1
    """The success rate of the latest check."""

    def note(
        self, row: dict[str, float], promising: float, enough: int, check: Callable[[], float]
    ) -> None:
        """Take an update's metrics. Whenever `enough` more episodes have ended, the policy is
        scored if their success rate is `promising`. If the algorithm plays none, the steps decide.
        """
        self.episodes += row.get("episodes", 0)
        self.successes += row.get("episodes", 0) * row.get("success_rate", 0)
        if "episodes" in row and self.episodes < enough:
            return
        if self.successes >= promising * self.episodes and row["step"] >= self.next_check:
            self.checked, self.next_check = check(), row["step"] * _WAIT
        self.episodes = self.successes = 0


def advice(config: Config, trained: Report, at_random: Report) -> str | None:
    """Return advice on what to try, if the policy is not clearly better than random play."""
    if trained.interval("return")[0] > at_random.interval("return")[1]:
        return None
    train, ideas = config.train, ["more --train.total-steps"]
    ideas += config.algorithm.ideas_to_try(train.algo)
    if not (train.recurrent or train.own_network or train.encoder == "maze"):
        ideas.append("--train.recurrent if the task needs a memory")
    return (
        f"torchgrid: this run is not clearly better than random play, with a mean return of "
        f"{trained.mean_return:.3f} against {at_random.mean_return:.3f}. Try {'; or '.join(ideas)}."
    )
