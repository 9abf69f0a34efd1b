"""The speed of PPO with each published exploration bonus, for the table in docs/exploration.md."""

import contextlib

from benchmarks.harness import in_turns, one_core, table
from benchmarks.training import ppo_run
from torchgrid.cli.bench import rate

_TASKS = ("MiniGrid-DoorKey-8x8-v0", "MiniGrid-MultiRoom-N6-v0")
_BONUSES = ("none", "noveld", "rnd", "e3b")


@one_core()
def exploration_speed() -> str:
    """Tabulate the steps per CPU-second of the recipe `plain` with each bonus, and without."""
    header = ["task", *(f"`{bonus}`" for bonus in _BONUSES)]
    return table(header, [_measure(task) for task in _TASKS])


def _measure(task: str) -> list[str]:
    """Time a run with each bonus in turns, and return the task's row of the table."""
    settings = {"env.id": task, "train.recipe": "plain"}
    with contextlib.ExitStack() as stack:
        runs = {
            bonus: stack.enter_context(ppo_run(settings | {"ppo.explore": bonus}, recipe=True))
            for bonus in _BONUSES
        }
        rates = in_turns(runs, rounds=9)
    cells = [f"{rate(rates[bonus])} ({rates[bonus] / rates['none']:.2f})" for bonus in _BONUSES]
    return [task, *cells]
