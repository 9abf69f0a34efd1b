"""The engine's speed, beside its peers."""

import itertools
import random
import statistics
import tempfile
from typing import Any

import torch

import torchgrid
from benchmarks.peer import steps_per_cpu_second
from benchmarks.plain_room import PlainRoom
from benchmarks.tools import (
    DOOR_KEY,
    IMAGES,
    PEERS,
    ROOM,
    in_new_process,
    one_core,
    our_rates,
    peer_rates,
    table,
)
from torchgrid.cli.bench import plot, rate
from torchgrid.measuring import Case, measure
from torchgrid.trainers.networks import Network, sample

FAMILIES = (
    "Empty-8x8-v0 DoorKey-8x8-v0 LavaCrossingS9N1-v0 LavaGapS7-v0 DistShift1-v0 "
    "Dynamic-Obstacles-8x8-v0 Fetch-8x8-N3-v0 GoToDoor-8x8-v0 GoToObject-8x8-N2-v0 "
    "PutNear-8x8-N3-v0 MemoryS17Random-v0 MultiRoom-N6-v0 FourRooms-v0 LockedRoom-v0 "
    "KeyCorridorS6R3-v0 Unlock-v0 UnlockPickup-v0 BlockedUnlockPickup-v0 RedBlueDoors-8x8-v0 "
    "ObstructedMaze-Full-v1 Playground-v0"
)

_GOOD_BATCHES = {"envpool": (64, 1024), "xland": (2048,), "navix": (64,)}
"""Near each peer's best on DoorKey."""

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


def _best(rates: dict[int, float] | None) -> str:
    if not rates:
        return "missing" if rates is None else "no such task"
    batch = max(rates, key=rates.__getitem__)
    return f"{rate(rates[batch])} at {batch:,}"


def _fastest(*results: dict[int, float] | None) -> float:
    return max(
        (value for rates in results if rates for value in rates.values()), default=float("nan")
    )


@one_core()
def headline() -> str:
    peers = {
        PEERS[peer]: peer_rates(peer, DOOR_KEY, (1,) if peer == "minigrid" else (1, 64, 512, 4096))
        for peer in PEERS
    }
    layers = {"sim": "sim.step", "env": "step_and_maybe_reset", "collector": "Collector"}
    ours = {
        f"torchgrid, `{name}`": our_rates(DOOR_KEY, (1, 4096, 16384, 65536), layer)
        for layer, name in layers.items()
    }
    ours["torchgrid, Gymnasium `Env`"] = {1: _gymnasium_rate()}
    fastest, minigrid = _fastest(*peers.values()), _fastest(peers["MiniGrid"])
    rows = [
        (
            name,
            rate(rates[1]),
            f"{rates[1] / minigrid:.1f}×",
            _best(rates),
            f"{_fastest(rates) / fastest:.1f}×",
        )
        if rates
        else (name, "missing", "", "missing", "")
        for name, rates in (peers | ours).items()
    ]
    return table(
        ("system", "one environment", "÷ MiniGrid", "best batch", "÷ the fastest peer"), rows
    )


def _gymnasium_rate() -> float:
    import gymnasium

    env: Any = gymnasium.make(f"torchgrid/{DOOR_KEY}").unwrapped
    env.reset(seed=0)
    actions = itertools.cycle(random.Random(0).choices(range(7), k=4096))

    def work() -> int:
        for action in itertools.islice(actions, 64):
            if any(env.step(action)[2:4]):
                env.reset()
        return 64

    return steps_per_cpu_second(work)


@one_core()
def families() -> str:
    rows, ratios = [], []
    for name in FAMILIES.split():
        env_id = f"MiniGrid-{name}"
        peers = [peer_rates(peer, env_id, sizes) for peer, sizes in _GOOD_BATCHES.items()]
        ours = our_rates(env_id, (4096, 16384), seconds=0.3, repeats=3)
        ratios.append(_fastest(ours) / _fastest(*peers))
        cells = [
            rate(_fastest(rates)) if rates else "missing" if rates is None else ""
            for rates in peers
        ]
        rows.append((name, rate(_fastest(ours)), *cells, f"{ratios[-1]:.1f}×"))
    rows.append(
        ("**geometric mean**", "", "", "", "", f"**{statistics.geometric_mean(ratios):.1f}×**")
    )
    return table(("task", "torchgrid", "EnvPool", "XLand-MiniGrid", "NAVIX", "÷ the fastest"), rows)


@one_core()
def gridworlds() -> str:
    rows = []
    for name, (copied, unpacked) in JULIA.items():
        ids = [f"GridWorlds-{name}{form}-v0" for form in ("", "Undirected", "Directed")]
        rates = [
            _fastest(our_rates(i, (4096, 16384), seconds=0.25, repeats=3))
            for i in ids
            if i in torchgrid.list_envs()
        ]
        rows.append((name, *[*map(rate, rates), ""][:2], rate(copied * 1e6), rate(unpacked * 1e6)))
    return table(("game", "torchgrid", "directed", "Julia, standard copy", "Julia, unpacked"), rows)


def scaling() -> str:
    sizes = [4**power for power in range(11)]
    cases = [Case(DOOR_KEY, size) for size in sizes]
    cases += [Case(DOOR_KEY, size, threads=2) for size in sizes[6:]]
    cases += [Case(DOOR_KEY, size, compiled=False) for size in sizes[:9:2]]
    cases += [Case(DOOR_KEY, size, layer) for layer in ("env", "collector") for size in sizes[:9:2]]
    results = [measure(case, 0.3, 5) for case in cases]
    plot(results, IMAGES / "scaling.png")
    speed = {case: result["steps_per_second"] for case, result in zip(cases, results, strict=True)}
    best = max(speed[Case(DOOR_KEY, size)] for size in sizes)
    rows = []
    for size in sizes[6:]:
        one, two = speed[Case(DOOR_KEY, size)], speed[Case(DOOR_KEY, size, threads=2)]
        rows.append((f"{size:,}", rate(one), f"{best / one:.2f}×", rate(two), f"{two / one:.2f}×"))
    return table(
        ("environments", "one thread", "cost ÷ the best batch's", "two threads", "÷ one"), rows
    )


@one_core()
def non_batch() -> str:
    """The plain loop against batches, bare and with a policy network choosing the actions."""
    room, actions = PlainRoom(), itertools.cycle(random.Random(0).choices(range(4), k=4096))
    network = Network(torchgrid.make(ROOM, compile=False).sim).requires_grad_(False)

    def choose(observation: torch.Tensor) -> torch.Tensor:
        return sample(network({"observation": observation})[0], torch.rand(len(observation)))

    def plain() -> int:
        for action in itertools.islice(actions, 256):
            if room.step(action)[2]:
                room.reset()
        return 256

    seen = room.reset()

    def plain_with_policy() -> int:
        nonlocal seen
        seen, _, done = room.step(
            int(choose(torch.frombuffer(seen, dtype=torch.uint8).view(1, 3, 8, 8)))
        )
        seen = room.reset() if done else seen
        return 1

    def batch_with_policy(size: int) -> float:
        sim = torchgrid.make(ROOM, size, seed=0).sim
        out = sim.reset()

        def work() -> int:
            nonlocal out
            out = sim.step(choose(out["observation"]))
            return size

        return steps_per_cpu_second(work)

    bare, acting = steps_per_cpu_second(plain), steps_per_cpu_second(plain_with_policy)
    rows = [("plain Python", rate(bare), "", rate(acting), "")]
    for size, ours in our_rates(ROOM, (1, 2, 16, 32, 64, 128, 256, 4096), seconds=0.2).items():
        with_policy = batch_with_policy(size)
        rows.append(
            (
                f"a batch of {size:,}",
                rate(ours),
                f"{ours / bare:.2f}×",
                rate(with_policy),
                f"{with_policy / acting:.2f}×",
            )
        )
    return table(
        ("SingleRoomUndirected", "random actions", "÷ plain", "with a 64×64 policy", "÷ plain"),
        rows,
    )


_FIRST_STEP = """
import time, torch, torchgrid
start = time.perf_counter()
sim = torchgrid.make({env_id!r}, 4096, compile=True).sim
sim.reset(); sim.step(torch.zeros(4096, dtype=torch.int64))
print(time.perf_counter() - start)
"""

_MEMORY = """
import json, torch, torchgrid
from torchgrid.measuring import peak_bytes, random_actions
torch.set_num_threads(1)
sim = torchgrid.make({env_id!r}, {rows}).sim
sim.reset()
actions, peaks = random_actions(sim), []
for steps in {stages}:
    for _ in range(steps // sim.num_envs):
        sim.step(next(actions))
    peaks.append(peak_bytes(sim.device))
print(json.dumps(peaks))
"""


def costs() -> str:
    with tempfile.TemporaryDirectory() as cache:
        first, second, other = (
            in_new_process(_FIRST_STEP.format(env_id=env_id), TORCHINDUCTOR_CACHE_DIR=cache)
            for env_id in (DOOR_KEY, DOOR_KEY, "MiniGrid-Dynamic-Obstacles-16x16-v0")
        )
    (small,), (large,) = (
        in_new_process(_MEMORY.format(env_id=DOOR_KEY, rows=rows, stages=[4 * rows]))
        for rows in (4096, 2**20)
    )
    stages = [10**6, 10**8 - 10**6, 9 * 10**8]
    peaks = in_new_process(_MEMORY.format(env_id=DOOR_KEY, rows=8192, stages=stages))
    return table(
        ("measure", "result"),
        [
            ("from `make` to the first step, with an empty cache", f"{first:.0f} s"),
            (
                "the same for a second game, Dynamic-Obstacles-16x16, whose step is the longest",
                f"{other:.0f} s",
            ),
            ("from `make` to the first step, in a second process", f"{second:.1f} s"),
            (
                "peak memory for each further environment",
                f"{(large - small) / (2**20 - 4096):,.0f} bytes",
            ),
            (
                "peak memory of 8,192 environments after 1 M, 100 M and 1 G steps",
                ", ".join(f"{p / 2**20:.0f}" for p in peaks) + " MiB",
            ),
        ],
    )
