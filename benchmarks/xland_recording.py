"""Record the real XLand-MiniGrid, for `tests/games/test_xland.py`. It runs in the peers' venv.

Usage: python xland_recording.py OUT.npz ROWS. The rooms are small and crowded with few kinds of
tile, so that every kind of rule fires. It also notes where each id can have walls and doors.
"""

import sys
from typing import Any

import numpy as np

HEIGHT, WIDTH, RULES, STEPS = 5, 6, 6, 90
_FLOOR, _WALL = (1, 7), (2, 6)
_ITEMS = np.array([(3, 1), (7, 2), (12, 9)])
_OTHERS = np.array([(6, 2), (8, 2), (9, 3), (10, 3), (1, 4), (2, 1), (4, 1), (5, 1), (11, 1)])


def _tiles(random: np.random.Generator, floor: float, *shape: int) -> np.ndarray:
    kinds = np.concatenate([[_FLOOR], _ITEMS, _OTHERS])
    others = [0.15 / len(_OTHERS)] * len(_OTHERS)
    chances = [floor, *[(0.85 - floor) / len(_ITEMS)] * len(_ITEMS), *others]
    return kinds[random.choice(len(kinds), shape, p=chances)]


def starts(rows: int) -> dict[str, Any]:
    random = np.random.default_rng(rows)
    grid = np.tile(np.array(_WALL), (rows, HEIGHT, WIDTH, 1))
    grid[:, 1:-1, 1:-1] = _tiles(random, 0.35, rows, HEIGHT - 2, WIDTH - 2)
    position, spot = random.integers(1, (HEIGHT - 1, WIDTH - 1), (2, rows, 2))
    grid[np.arange(rows), *position.T] = _FLOOR

    rules = np.zeros((rows, RULES, 7), int)
    rules[..., 0] = random.integers(12, size=(rows, RULES))
    rules[..., 1:] = _tiles(random, 0.06, rows, RULES, 3).reshape(rows, RULES, 6)
    goal = np.zeros((rows, 5), int)
    goal[:, 0], goal[:, 1:] = np.arange(rows) % 15, _tiles(random, 0.06, rows, 2).reshape(rows, 4)
    goal[2::15, 1:3] = _OTHERS[random.choice([0, 3, 4], len(goal[2::15]))]  # to stand on
    goal[5::15, 3:], goal[6::15, 1:3] = spot[5::15], spot[6::15]
    actions = random.choice(6, (STEPS, rows), p=[0.2, 0.15, 0.1, 0.22, 0.25, 0.08])
    arrays = {"grid": grid, "position": position, "direction": random.integers(4, size=rows)}
    arrays |= {"goal": goal, "rules": rules, "actions": actions}
    return {name: value.astype(np.uint8) for name, value in arrays.items()}


def played(given: dict[str, np.ndarray]) -> dict[str, Any]:
    """What each step gave, up to and with each row's last."""
    import jax
    import xminigrid

    env = xminigrid.make("XLand-MiniGrid-R1-9x9")[0]
    parameters = env.default_params(height=HEIGHT, width=WIDTH, grid_type="R1")

    def episode(own: dict[str, Any], actions: Any) -> dict[str, Any]:
        first = env.reset(parameters, jax.random.key(0))
        pose = {name: own[name].astype("int32") for name in ("position", "direction")}
        state = first.state.replace(grid=own["grid"], agent=first.state.agent.replace(**pose))
        state = state.replace(goal_encoding=own["goal"], rule_encoding=own["rules"])

        def step(before: Any, action: Any) -> tuple[Any, dict[str, Any]]:
            after = env.step(parameters, before, action)
            seen = {"observation": after.observation, "reward": after.reward, "done": after.last()}
            seen |= {"terminated": after.discount == 0, "pocket": after.state.agent.pocket}
            return after, seen | {"grids": after.state.grid}

        return jax.lax.scan(step, first.replace(state=state), actions.astype("int32"))[1]

    own = {name: value for name, value in given.items() if name != "actions"}
    steps = jax.tree.map(np.array, jax.jit(jax.vmap(episode, (0, 1), 1))(own, given["actions"]))
    ended = steps["done"].cumsum(0) - steps["done"] > 0
    for value in steps.values():
        value[ended] = 0
    return steps


def layouts() -> dict[str, Any]:
    """For each id, its time limit and which (type, colour) can start in each cell."""
    import jax
    import xminigrid

    found = {}
    for name in (each for each in xminigrid.registered_environments() if "XLand" in each):
        env, parameters = xminigrid.make(name)
        keys = jax.random.split(jax.random.key(0), 2048)
        first = jax.jit(jax.vmap(env.reset, (None, 0)))(parameters, keys)
        tiles = np.array(first.state.grid) @ np.array([16, 1], np.uint8)
        found[name] = np.packbits([(tiles == tile).any(0) for tile in range(256)], 0)
        found[f"{name} limit"] = np.array(parameters.max_steps)
    return found


if __name__ == "__main__":
    arrays = starts(int(sys.argv[2]))
    np.savez_compressed(sys.argv[1], **arrays, **played(arrays), **layouts())
