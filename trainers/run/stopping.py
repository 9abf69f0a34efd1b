"""Whether a run has learnt enough to stop, and what to say if it has learnt nothing."""

from collections.abc import Callable
from dataclasses import dataclass

from torchgrid.evaluation.report import Report
from torchgrid.trainers.config.schema import Config

_WAIT = 1.1  # after a check that fails, the run grows by so much before the next


@dataclass
class Watch:
    """It checks on other levels only when the latest training episodes are good enough. All of it
    is in the checkpoint, so a resumed run stops where it would have.
    """

    episodes: float = 0
    successes: float = 0
    next_check: float = 0
    checked: float = -1
    """The success rate of the latest check."""

    def note(
        self, row: dict[str, float], stop_at: float, enough: int, check: Callable[[], float]
    ) -> None:
        """`row` is an update's metrics. It judges whenever `enough` more episodes have ended, or
        by the steps alone if the algorithm plays none.
        """
        self.episodes += row.get("episodes", 0)
        self.successes += row.get("episodes", 0) * row.get("success_rate", 0)
        if "episodes" in row and self.episodes < enough:
            return
        if self.successes >= stop_at * self.episodes and row["step"] >= self.next_check:
            self.checked, self.next_check = check(), row["step"] * _WAIT
        self.episodes = self.successes = 0


def advice(config: Config, trained: Report, at_random: Report) -> str | None:
    """What to try, if the policy is not clearly better than random play."""
    if trained.interval("return")[0] > at_random.interval("return")[1]:
        return None
    train, ideas = config.train, ["more --train.total-steps"]
    if train.algo == "es":
        ideas += ["a larger --es.population", "--algo ppo"]
    elif train.algo == "bc":
        ideas.append("more demonstrations")
    elif not config.ppo.explore:
        ideas.insert(0, "--ppo.explore first_visit if rewards are rare")
    else:
        ideas.append("another --ppo.explore-weight")
    ideas += [] if train.recurrent else ["--train.recurrent if the task needs a memory"]
    return (
        f"torchgrid: this run is not clearly better than random play, with a mean return of "
        f"{trained.mean_return:.3f} against {at_random.mean_return:.3f}. Try {'; or '.join(ideas)}."
    )
