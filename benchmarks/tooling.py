"""The speed of what stands around the engine: drawing, level files, banks and the solver."""

import itertools
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torchgrid
from benchmarks.harness import DOOR_KEY, Run, in_new_process, in_turns, one_core, our_run, table
from torchgrid.cli.bench import rate
from torchgrid.cli.measuring import Case, random_actions


def _frames_per_second(step: Callable[[], object], draw: Callable[[], object]) -> Run:
    """Each run goes on with the same random play. Only the drawing is timed."""

    def run(frames: int = 200) -> float:
        spent = 0.0
        for _ in range(frames):
            step()
            start = time.process_time()
            draw()
            spent += time.process_time() - start
        return frames / spent

    return run


def _minigrid_frames(env_id: str, tile: int) -> Run:
    import gymnasium
    import minigrid  # noqa: F401

    real: Any = gymnasium.make(env_id, render_mode="rgb_array", tile_size=tile)
    real.reset(seed=0)
    moves = itertools.cycle(random.Random(0).choices(range(7), k=4096))
    return _frames_per_second(
        lambda: any(real.step(next(moves))[2:4]) and real.reset(), real.render
    )


def _our_frames(env_id: str, view: torchgrid.RenderView) -> Run:
    env = torchgrid.make(env_id, seed=0, compile=True)
    env.sim.sight.compile()  # as a long film has it
    env.reset()
    actions = random_actions(env.sim)
    return _frames_per_second(lambda: env.sim.step(next(actions)), lambda: env.render(view))


@one_core()
def rendering() -> str:
    rows = []
    for env_id, tile in ((DOOR_KEY, 64), ("MiniGrid-MultiRoom-N6-v0", 20)):
        runs = {"real": _minigrid_frames(env_id, tile)}
        runs |= {view.name: _our_frames(env_id, view) for view in torchgrid.RenderView}
        theirs, whole, *others = in_turns(runs, rounds=11).values()
        ahead = f"{whole:,.0f} ({whole / theirs:.1f}×)"
        rows.append((env_id, f"{theirs:,.0f}", ahead, *(f"{fps:,.0f}" for fps in others)))
    return table(
        (
            "frames a second",
            "MiniGrid's `render`",
            *(f"`{view.name}`" for view in torchgrid.RenderView),
        ),
        rows,
    )


_JOB = """
import json, time, torch, torchgrid
from torchgrid.cli.measuring import peak_bytes
torch.set_num_threads(1)
{setup}
before, start = peak_bytes(torch.device("cpu")), time.process_time()
{job}
print(json.dumps([time.process_time() - start, peak_bytes(torch.device("cpu")) - before]))
"""


def _job(job: str, setup: str = "") -> str:
    seconds, memory = in_new_process(_JOB.format(setup=setup, job=job))
    return f"{seconds:.1f} s, {memory / 1e6:,.0f} MB"


def _boxoban_like(path: Path, count: int) -> None:
    """Boards of Boxoban's size and layout, with four boxes each."""
    rng, boards = random.Random(0), []
    for _ in range(1000):
        cells = rng.sample("@$$$$...." + "#" * 25 + " " * 30, 64)
        rows = ["#" + "".join(cells[start : start + 8]) + "#" for start in range(0, 64, 8)]
        boards.append("\n".join(["#" * 10, *rows, "#" * 10]))
    with path.open("w") as file:
        file.writelines(f"; {n}\n{boards[n % 1000]}\n\n" for n in range(count))


@one_core()
def levels() -> str:
    with tempfile.TemporaryDirectory() as folder:
        loads = []
        for count in (10**5, 10**6):
            _boxoban_like(path := Path(folder, "levels.txt"), count)
            loads.append(_job(f"torchgrid.load_levels({str(path)!r})"))
    made = [
        _job(f"torchgrid.generate_levels({DOOR_KEY!r}, {n}, unique=False).unique()")
        for n in (10**6, 10**7)
    ]
    solved = [
        _job(
            "assert torchgrid.solve(env).solved.all()",
            f"env = torchgrid.make({DOOR_KEY!r}, {n}, seed=0, compile=True); env.reset()",
        )
        for n in (1024, 10240)
    ]
    banks = {"generated": None, "stored": torchgrid.generate_levels(DOOR_KEY, 4000)}
    runs = {name: our_run(Case(DOOR_KEY, 8192), levels=bank) for name, bank in banks.items()}
    generated, stored = map(rate, in_turns(runs).values())
    rows = [
        ("load 100,000 Sokoban levels of Boxoban's size", *loads),
        ("generate and deduplicate 1,000,000 DoorKey-8x8 levels", *made),
        ("solve 1,024 DoorKey-8x8 levels", *solved),
    ]
    steps = (
        f"8,192 environments step at {generated} with generated levels, and {stored} from a bank."
    )
    return table(("job", "CPU time, added peak memory", "ten times as many"), rows) + f"\n\n{steps}"
