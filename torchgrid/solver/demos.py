"""Playing the expert's or the solver's episodes, to keep as demonstrations."""

import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from tqdm import tqdm

from torchgrid.engine.hashing import row_hashes
from torchgrid.engine.state import TRUNCATED
from torchgrid.env.factory import make
from torchgrid.env.grid_env import GridEnv
from torchgrid.errors import InputError, check_int, stopping_on_signals
from torchgrid.files import writing
from torchgrid.game import Fields, Game
from torchgrid.games.babyai.task import BabyTask
from torchgrid.solver.demo_files import LEVELS, options_of, save_demos
from torchgrid.solver.expert import expert
from torchgrid.solver.solution import solve

_EXPERT_ROWS, _SOLVER_ROWS, _BYTES_A_STEP = 4096, 256, 2**21
_PATIENCE = 256  # levels in a row without a success
_MOST_REMEMBERED = 2**16
_NEXT = ("reward", "done", "terminated", "truncated", "success")


def write_demos(
    env_id: str | Game, episodes: int, out: str | os.PathLike[str], *, seed: int = 0, **options: Any
) -> Path:
    """Write successful episodes of the BabyAI expert, or in other games of the solver.

    `TensorDict.load_memmap(out)` opens them, with the keys of a TorchRL rollout and `traj_ids`.

    Args:
        env_id: An id, or an instance of a `Game`.
        episodes: How many. A level that is not solved is passed over, and their number is printed.
        out: A new folder, which is written whole or not at all.
        seed: Chooses the levels. A task with few distinct levels gives an `Evaluator` the same
            ones, whatever the seed. A run that clones them says how many it is scored on.
        options: They go to `make`.

    Returns:
        The folder.

    Raises:
        InputError: The folder is in use, the game's steps are random, or no level is solved.
    """
    check_int("episodes", episodes, 1, 2**31)
    out = Path(out).expanduser().absolute()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} is in use: name a new folder")
    one = make(env_id, **options).sim
    rows = _EXPERT_ROWS if isinstance(one.game, BabyTask) else _SOLVER_ROWS
    rows = min(episodes, rows, max(1, _BYTES_A_STEP // one.sample["observation"].nbytes))
    env = make(env_id, rows, seed=seed, **options)
    notes = {"id": env.id, "seed": seed, "episodes": episodes, "options": options_of(one)}

    for left in out.parent.glob(f".{glob.escape(out.name)}.????????.partial"):  # by `kill -9`
        shutil.rmtree(left, ignore_errors=True)
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with stopping_on_signals(), writing(out):
            save_demos(_batches(env, episodes), partial, notes)
            partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return out


def _batches(env: GridEnv, episodes: int) -> Iterator[Fields]:
    sim, solver = env.sim, _Solver(env)
    done = passed_over = misses = 0
    with tqdm(total=episodes, unit=" episodes", delay=2, mininterval=2) as bar:
        while done < episodes:
            seen = sim.reset()
            levels = row_hashes({name: sim.world[name] for name in sim.source.fields})
            steps, won = _play(env, seen, solver, levels)
            kept = won & (won.cumsum(0) <= episodes - done)
            misses = 0 if won.any() else misses + len(won)
            if misses >= _PATIENCE:
                raise InputError(f"no level of {env.id} was solved: {solver.cause()}")
            rows = steps["traj_ids"]
            order = rows.argsort(stable=True)
            order = order[kept[rows[order]]]
            steps["traj_ids"] = done + kept.cumsum(0)[rows] - 1
            if len(order):
                yield {k: v[order].cpu() for k, v in steps.items()} | {LEVELS: levels[kept].cpu()}
            passed_over += int((~won & (won.cumsum(0) < episodes - done)).sum())
            done += int(kept.sum())
            bar.set_postfix_str(f"{passed_over:,} levels not solved", refresh=False)
            bar.update(done - bar.n)
    if passed_over:
        print(
            f"torchgrid: {passed_over:,} levels were not solved, and are left out", file=sys.stderr
        )


class _Solver:
    """It searches each distinct level once, however often that is drawn."""

    def __init__(self, env: GridEnv) -> None:
        self._env, self._paths, self._statuses = env, dict[int, Tensor](), set[str]()

    def paths(self, levels: list[int]) -> list[Tensor]:
        """The actions for each row, from the hash of its level. They are none if it is unsolved."""
        if len(self._paths) > _MOST_REMEMBERED:
            self._paths.clear()
        if new := {level: row for row, level in enumerate(levels) if level not in self._paths}:
            ending = self._env.sim.state["ending"]
            ending.fill_(TRUNCATED)[[*new.values()]] = 0  # the solver skips rows that have ended
            solution = solve(self._env)
            ending.zero_()
            for level, row in new.items():
                self._paths[level] = solution.actions[row, : solution.lengths[row]]
                self._statuses.add(solution.status[row])
        return [self._paths[level] for level in levels]

    def cause(self) -> str:
        limit = f"the time limit of {self._env.sim.setup.rules.max_steps:,} steps"
        if not self._statuses:
            return f"the expert did not succeed within {limit}: raise max_steps"
        if "budget reached" not in self._statuses:
            return "the solver found that no sequence of actions wins: change the levels"
        return (
            f"the search met its limit on states, or {limit}. `torchgrid solve --max-states N` "
            "searches one level further"
        )


def _play(env: GridEnv, seen: Fields, solver: _Solver, levels: Tensor) -> tuple[Fields, Tensor]:
    """The steps of an episode in each row, and the rows that won."""
    sim, steps = env.sim, []
    live = torch.ones(sim.num_envs, dtype=torch.bool, device=sim.device)
    if isinstance(sim.game, BabyTask):
        policy = expert(env)
        actions = iter(lambda: policy(TensorDict())["action"], None)
    else:
        paths = solver.paths(levels.tolist())
        actions = iter(torch.nn.utils.rnn.pad_sequence(paths))
        live = live.new_tensor([len(path) > 0 for path in paths])
    started = live
    for action in actions:
        after, rows = sim.advance(action), live.nonzero().view(-1)
        step = seen | {"action": action, "level_id": after["level_id"]}
        step |= {"is_init": after["step_count"] == 1, "step_count": after["step_count"] - 1}
        step |= {f"next/{name}": after[name] for name in (*seen, *_NEXT)}
        steps.append({name: value[rows] for name, value in step.items()} | {"traj_ids": rows})
        seen, live = {name: after[name] for name in seen}, live & ~after["done"].view(-1)
        if not live.any():
            break
    joined = (
        {name: torch.cat([step.pop(name) for step in steps]) for name in [*steps[0]]}
        if steps
        else {"traj_ids": live.nonzero().view(-1)}
    )
    return joined, sim.counters()["success"].view(-1) & started
