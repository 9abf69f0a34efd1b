"""The engine's speed, beside its peers."""

import contextlib
import itertools
import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch

import torchgrid
from benchmarks.harness import (
    DOOR_KEY,
    PEERS,
    Rates,
    Run,
    by_batch,
    in_turns,
    one_core,
    our_runs,
    peer_runs,
    table,
)
from benchmarks.peer import steps_per_cpu_second
from torchgrid.cli.bench import rate

FAMILIES = (
    "Empty-8x8-v0 DoorKey-8x8-v0 LavaCrossingS9N1-v0 LavaGapS7-v0 DistShift1-v0 "
    "Dynamic-Obstacles-8x8-v0 Fetch-8x8-N3-v0 GoToDoor-8x8-v0 GoToObject-8x8-N2-v1 "
    "PutNear-8x8-N3-v1 MemoryS17Random-v0 MultiRoom-N6-v0 FourRooms-v0 LockedRoom-v0 "
    "KeyCorridorS6R3-v0 Unlock-v0 UnlockPickup-v0 BlockedUnlockPickup-v0 RedBlueDoors-8x8-v0 "
    "ObstructedMaze-Full-v1 Playground-v0"
)

_GOOD_BATCHES = {"envpool": (64, 512, 4096), "xland": (64, 512, 2048), "navix": (512, 4096)}
"""They include each peer's best on DoorKey."""

JULIA = {
    "SingleRoom": (4.5, 27),
    "GridRooms": (3.6, 26),
    "SequentialRooms": (0.10, 3.5),
    "Maze": (3.6, 23),
    "GoToTarget": (3.5, 21),
    "DoorKey": (3.0, 24),
    "CollectGems": (4.3, 25),
    "CollectGemsMultiAgent": (2.4, 16),
    "DynamicObstacles": (2.4, 6.3),
    "Sokoban": (2.2, 12),
    "Transport": (3.5, 26),
    "Snake": (3.1, 14),
    "Catcher": (5.9, 27),
}
"""GridWorlds.jl in M steps per CPU-second, from another run: with its standard copy of the
observation, and with the observation unpacked to bytes."""


def _fastest(*results: Rates) -> float:
    return max((value for rates in results for value in rates.values() if value > 0), default=0)


def _shown(rates: Rates) -> str:
    """Blank where a peer lacks the task."""
    if any(map(math.isnan, rates.values())):
        return "missing"
    return rate(_fastest(rates)) if _fastest(rates) else ""


def _ratio(ours: float, theirs: float) -> float:
    return ours / theirs if theirs else math.nan


@one_core()
def headline() -> str:
    layers = {"sim": "sim.step", "env": "step_and_maybe_reset", "collector": "Collector"}
    with contextlib.ExitStack() as stack:
        systems = {
            name: stack.enter_context(
                peer_runs(
                    "peer.py", (peer, DOOR_KEY), (1,) if peer == "minigrid" else (1, 64, 512, 4096)
                )
            )
            for peer, name in PEERS.items()
        }
        for layer, name in layers.items():
            systems[f"torchgrid, `{name}`"] = our_runs(DOOR_KEY, (1, 4096, 16384, 65536), layer)
        systems["torchgrid, Gymnasium `Env`"] = {1: _gymnasium_run()}
        results = by_batch(systems, rounds=15)
    fastest = _fastest(*(results[name] for name in PEERS.values()))
    rows = [
        (
            name,
            rate(rates[1]),
            f"{_ratio(rates[1], _fastest(results['MiniGrid'])):.1f}×",
            f"{_shown(rates)} at {max(rates, key=rates.__getitem__):,}" if len(rates) > 1 else "",
            f"{_ratio(_fastest(rates), fastest):.1f}×" if len(rates) > 1 else "",
        )
        if _fastest(rates)
        else (name, "missing", "", "", "")
        for name, rates in results.items()
    ]
    return table(
        ("system", "one environment", "÷ MiniGrid", "best batch", "÷ the fastest peer"), rows
    )


def _gymnasium_run() -> Run:
    import gymnasium

    env: Any = gymnasium.make(f"torchgrid/{DOOR_KEY}", compile=True).unwrapped
    env.reset(seed=0)
    actions = itertools.cycle(random.Random(0).choices(range(7), k=4096))

    def work() -> int:
        for action in itertools.islice(actions, 64):
            if any(env.step(action)[2:4]):
                env.reset()
        return 64

    return lambda: steps_per_cpu_second(work)


@one_core()
def families() -> str:
    rows, ratios = [], []
    for name in FAMILIES.split():
        env_id = f"MiniGrid-{name}"
        with contextlib.ExitStack() as stack:
            systems = {"ours": our_runs(env_id, (4096, 16384))} | {
                peer: stack.enter_context(peer_runs("peer.py", (peer, env_id), sizes))
                for peer, sizes in _GOOD_BATCHES.items()
            }
            ours, *peers = by_batch(systems, rounds=5).values()
        ratios.append(_ratio(_fastest(ours), _fastest(*peers)))
        rows.append((name, *map(_shown, (ours, *peers)), f"{ratios[-1]:.1f}×"))
    mean = statistics.geometric_mean(ratios)
    rows.append(("**geometric mean**", "", "", "", "", f"**{mean:.1f}×**"))
    return table(("task", "torchgrid", "EnvPool", "XLand-MiniGrid", "NAVIX", "÷ the fastest"), rows)


@one_core()
def gridworlds() -> str:
    ids = [env_id for env_id in torchgrid.list_envs() if env_id.startswith("GridWorlds")]
    results = by_batch({env_id: our_runs(env_id, (4096, 16384)) for env_id in ids})
    rows = []
    for name, (copied, unpacked) in JULIA.items():
        forms = [f"GridWorlds-{name}{form}-v0" for form in ("", "Undirected", "Directed")]
        ours = [_shown(results[env_id]) for env_id in forms if env_id in results]
        rows.append((name, *[*ours, ""][:2], rate(copied * 1e6), rate(unpacked * 1e6)))
    return table(("game", "torchgrid", "directed", "Julia, standard copy", "Julia, unpacked"), rows)


@one_core()
def planning() -> str:
    sim = torchgrid.make(DOOR_KEY, 256, seed=0, compile=True).sim
    sim.reset()
    rows, actions = torch.randint(256, (256,)), itertools.cycle(torch.randint(7, (64, 256)))
    planner = torchgrid.make(DOOR_KEY, 256, seed=0, compile=True).sim
    planner.reset()

    def through_a_snapshot() -> None:
        planner.set_state(planner.get_state().apply(lambda x: x[rows] if x.dim() else x))

    def timed(call: Callable[[], object]) -> Run:
        call()
        return lambda: steps_per_cpu_second(lambda: len([call() for _ in range(16)]))

    calls = {
        "`step`": lambda: sim.step(next(actions)),
        "`branch`": lambda: planner.branch(rows),
        "`branch(reseed=False)`": lambda: planner.branch(rows, reseed=False),
        "`state_hash`": planner.state_hash,
        "`get_state`, indexing and `set_state`": through_a_snapshot,
    }
    rates = in_turns({name: timed(call) for name, call in calls.items()})
    lines = [(name, f"{1e6 / x:.0f}", f"{rates['`step`'] / x:.1f}×") for name, x in rates.items()]
    return table(("256 rows", "µs", "÷ a step"), lines)
