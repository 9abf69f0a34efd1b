"""The tasks of docs/objects.md: their pictures, and their speed beside DoorKey."""

import contextlib
import functools
import re
import sys
import types

import numpy as np
from PIL import Image

import torchgrid
from benchmarks.harness import DOOR_KEY, IMAGES, ROOT, in_turns, one_core, our_run, table
from benchmarks.training import ppo_run
from torchgrid.cli.bench import rate
from torchgrid.cli.measuring import Case

_TASKS = "Forage", "PressurePlate", "Cleaning"


@functools.cache
def _ids() -> list[str]:
    sys.modules["objects_page"] = page = types.ModuleType("objects_page")
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/objects.md").read_text(), re.S):
        exec(block, vars(page))
    for name in _TASKS:
        torchgrid.register(f"{name}-v0", getattr(page, name)())
    return [f"{name}-v0" for name in _TASKS]


def object_pictures() -> str:
    columns = []
    for env_id in _ids():
        env = torchgrid.make(env_id, seed=1, compile=False, frame_size=288)
        env.reset()
        views = [env.render(view) for view in ("full_sim_state", "agent_persp")]
        columns.append(np.pad(np.vstack(views), ((0, 0), (6, 6), (0, 0)), constant_values=255))
    Image.fromarray(np.hstack(columns)).quantize(255).save(IMAGES / "objects.png", optimize=True)
    return "![The three tasks below, from above and in perspective](images/objects.png)"


@one_core()
def own_objects() -> str:
    ids = DOOR_KEY, *_ids()
    steps = in_turns({each: our_run(Case(each, 4096)) for each in ids}, rounds=15)
    with contextlib.ExitStack() as stack:
        runs = {each: stack.enter_context(ppo_run({"env.id": each}, recipe=True)) for each in ids}
        learns = in_turns(runs, rounds=7)
    rows = (
        (
            each,
            *(x for r in (steps, learns) for x in (rate(r[each]), f"{r[each] / r[DOOR_KEY]:.2f}")),
        )
        for each in ids
    )
    return table(("task", "`sim.step`", "÷ DoorKey", "PPO", "÷ DoorKey"), rows)
