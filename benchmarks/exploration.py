"""The speed of PPO with each published exploration bonus, for the table in docs/exploration.md."""

import contextlib

from benchmarks.harness import in_turns, one_core, table
from benchmarks.training import ppo_run
from torchgrid.cli.bench import rate

_TASKS = ("MiniGrid-MultiRoom-N6-v0", "MiniGrid-KeyCorridorS4R3-v0")
_BONUSES = ("none", "noveld", "rnd", "e3b")


@one_core()
def exploration_speed() -> str:
    """Tabulate the steps per CPU-second of the recipe `plain` with each bonus, and without."""
    rows = []
    for task in _TASKS:
        with contextlib.ExitStack() as stack:
            runs = {}
            for bonus in _BONUSES:
                settings = {"env.id": task, "train.recipe": "plain", "ppo.explore": bonus}
                runs[bonus] = stack.enter_context(ppo_run(settings, recipe=True))
            rates = in_turns(runs, rounds=9)
        cells = [f"{rate(rates[name])} ({rates[name] / rates['none']:.2f})" for name in _BONUSES]
        rows.append([f"`{task}`", *cells])
    return table(["task", *(f"`{bonus}`" for bonus in _BONUSES)], rows)
