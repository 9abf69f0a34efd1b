"""Time one other library on one task. It runs in the peers' own venv.

Usage: python peer.py PEER MINIGRID_ID. For each batch size on its input, it prints a line that ends
in the steps per CPU-second of one short run, or in 0 if the library lacks the task.
"""

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Work = Callable[[], int]
ANSWER = "steps per CPU-second:"
SECONDS = 0.2  # of each timed run
_SCAN, _XLAND_SCAN = 64, 200  # the second is near the length of an episode


def minigrid(env_id: str, batch: int) -> Work:
    import gymnasium
    import minigrid  # noqa: F401

    env: Any = gymnasium.make(env_id).unwrapped
    env.reset(seed=0)
    actions = itertools.cycle(
        np.random.default_rng(0).integers(env.action_space.n, size=4096).tolist()
    )

    def work() -> int:
        for action in itertools.islice(actions, 64):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return 64

    return work


def envpool(env_id: str, batch: int) -> Work:
    import envpool

    if env_id not in envpool.list_all_envs():
        env_id = _first_version(env_id)
    env = envpool.make(env_id, env_type="gymnasium", num_envs=batch, num_threads=1, seed=0)
    env.reset()
    pool = np.random.default_rng(0).integers(env.action_space.n, size=(1021, batch), dtype=np.int32)
    actions = itertools.cycle(pool)

    def work() -> int:
        for action in itertools.islice(actions, 16):
            env.step(action)
        return 16 * batch

    return work


def envpool_levels(env_id: str, batch: int) -> Work:
    import envpool

    env = envpool.make(env_id, env_type="gymnasium", num_envs=batch, num_threads=1, seed=0)
    return lambda: len(env.reset()[0]["image"])


def xland(env_id: str, batch: int) -> Work:
    import xminigrid

    name = (
        env_id.removesuffix("-v0")
        .replace("Pickup", "PickUp")
        .replace("MemoryS17Random", "MemoryS16")
    )
    if name not in xminigrid.registered_environments():
        raise LookupError(name)
    env, parameters = xminigrid.make(name)
    return _scanned(
        lambda key: env.reset(parameters, key),
        lambda timestep, action: env.step(parameters, timestep, action),
        env.num_actions(parameters),
        batch,
    )


def xland_rulesets(path: str, batch: int) -> Work:
    """R1-9x9, where each level draws one of the rulesets in an .npz."""
    import jax
    import xminigrid
    from xminigrid.types import RuleSet

    env, parameters = xminigrid.make("XLand-MiniGrid-R1-9x9")
    with np.load(path) as file:
        stored = [jax.numpy.asarray(file[name]) for name in ("goals", "rules", "init_tiles")]

    def reset(key: Any) -> Any:
        key, own = jax.random.split(key)
        index = jax.random.randint(own, (), 0, len(stored[0]))
        return env.reset(parameters.replace(ruleset=RuleSet(*(x[index] for x in stored))), key)

    step = functools.partial(env.step, parameters)
    return _scanned(reset, step, env.num_actions(parameters), batch, _XLAND_SCAN)


def navix(env_id: str, batch: int) -> Work:
    import navix

    # Its DoorKey has one fixed layout unless the id says Random.
    name = _first_version(env_id).replace("MiniGrid", "Navix").replace("DoorKey", "DoorKey-Random")
    if name not in navix.registry():
        raise LookupError(name)
    env = navix.make(name, observation_fn=navix.observations.symbolic_first_person)

    def reset(key: Any) -> Any:
        timestep = env.reset(key)  # only pictures need the cache, which each reset would copy
        return timestep.replace(state=timestep.state.replace(cache=None))

    return _scanned(reset, env._step, len(env.action_set), batch)  # its `step` also resets


def _first_version(env_id: str) -> str:
    """Return the id of a task's first version, which stands in where a peer has no later one."""
    return env_id.rpartition("-v")[0] + "-v0"


def _scanned(reset: Any, step: Any, actions: int, batch: int, scan: int = _SCAN) -> Work:
    """`vmap` over environments inside a jitted `scan`, as both JAX libraries advise.

    Their own resets make a level for every row at every step under `vmap`. Here the resets are
    pooled, as torchgrid's are: one level is made for each row ahead of each scan.
    """
    import jax

    def fresh(key: Any) -> Any:
        return jax.vmap(reset)(jax.random.split(key, batch))

    def restarted(timestep: Any, level: Any) -> Any:
        ended = timestep.last() if hasattr(timestep, "last") else timestep.is_done()
        return jax.tree.map(functools.partial(jax.numpy.where, ended), level, timestep)

    @jax.jit
    def run(timestep: Any, key: Any, actions: Any) -> Any:
        key, own = jax.random.split(key)
        levels = fresh(own)

        def advance(timestep: Any, action: Any) -> tuple[Any, Any]:
            timestep = jax.vmap(restarted)(jax.vmap(step)(timestep, action), levels)
            return timestep, timestep.observation  # kept, or the compiler would not compute it

        return key, *jax.lax.scan(advance, timestep, actions)

    timestep, key = jax.jit(fresh)(jax.random.key(0)), jax.random.key(1)
    pool = np.random.default_rng(0).integers(actions, size=(31, scan, batch), dtype=np.int32)
    draws = itertools.cycle([jax.numpy.asarray(part) for part in pool])

    def work() -> int:
        nonlocal timestep, key
        key, timestep, observations = run(timestep, key, next(draws))
        observations.block_until_ready()
        return scan * batch

    work()  # the first result's types differ from a reset's, so it compiles twice
    return work


def steps_per_cpu_second(work: Work) -> float:
    """On a GPU it goes by the clock."""
    clock = time.perf_counter if os.environ.get("JAX_PLATFORMS") == "cuda" else time.process_time
    steps, start = 0, clock()
    while clock() - start < SECONDS:
        steps += work()
    return steps / (clock() - start)


def serve(prepare: Callable[[int], Work]) -> None:
    works: dict[int, Work] = {}
    for batch in map(int, sys.stdin):
        if batch not in works:
            try:
                works[batch] = prepare(batch)
            except LookupError:
                print(ANSWER, 0, flush=True)
                continue
            works[batch]()
        print(ANSWER, steps_per_cpu_second(works[batch]), flush=True)


if __name__ == "__main__":
    every = minigrid, envpool, envpool_levels, xland, xland_rulesets, navix
    peers = {peer.__name__: peer for peer in every}
    serve(functools.partial(peers[sys.argv[1]], sys.argv[2]))
