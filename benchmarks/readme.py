"""The README's figures, read from the tables of the docs."""

import re
import textwrap

from benchmarks.harness import ROOT, table
from benchmarks.waiting import COLD, WARM

Table = dict[str, list[str]]


def headlines() -> str:
    training, stepping = _read("performance.md", "against_jax"), _read("performance.md", "headline")
    step, babyai = stepping["torchgrid, `sim.step`"], _read("babyai.md", "babyai_speed").values()
    peer = "a tuned, fully jitted JAX PPO on XLand-MiniGrid"
    rows = [
        (name, training[row][0], f"{training[row][2]} {beside}")
        for name, row, beside in (
            ("PPO as `train` runs it, end to end", "the recipe, which `train` runs", peer),
            ("PPO with no memory and no bonuses", "plain defaults: no memory", "the same JAX PPO"),
            ("PPO with the usual GRU", "with the GRU", "the same, with that cell"),
        )
    ]
    peers = "the fastest of XLand-MiniGrid and NAVIX with pooled resets, and EnvPool"
    rates, on_minigrid, on_envpool = (_span([row[n] for row in babyai]) for n in (0, 2, 4))
    rows += [
        ("`sim.step`, with resets and observations", step[2], f"{step[3]} {peers}"),
        ("`sim.step` on four BabyAI tasks", rates, f"{on_minigrid} MiniGrid, {on_envpool} EnvPool"),
        ("`sim.step`, one environment", step[0], f"{step[1]} MiniGrid"),
    ]
    waits = _read("performance.md", "whole_run")
    soon = _read("results.md", "door_key")["CPU-seconds to a return of 0.95"][0].split("**")[1]
    text = (
        f"`torchgrid train` on that task reaches a return of 0.95 after {soon} CPU-seconds of "
        f"updates. It takes {waits[WARM][0]} from the command to its exit, film included, and "
        f"{waits[COLD][0]} the first time, when it compiles on two cores."
    )
    return f"{table(('layer', 'steps a second', 'beside'), rows)}\n\n{textwrap.fill(text, 100)}"


def learnt() -> str:
    atlas = _read("results.md", "atlas")
    classic, plain = atlas["MiniGrid"], atlas["MiniGrid without the two priors"]
    text = (
        f"One PPO recipe reaches 90% success on {classic[1]} classic MiniGrid 3.3 ids that have "
        f"a goal, within three CPU-minutes each. {classic[4]} of those count by a lower mark, as "
        "some of their levels can't be solved. "
        "It reads no state, but it has two priors about MiniGrid's "
        "objects: a bonus for seeing a new kind, and larger first weights on them. Without the two "
        f"it solves {plain[1]}. With them it solves {atlas['BabyAI, one room'][1]} one-room BabyAI "
        f"ids within a minute each. It beats random play on {atlas['GridWorlds'][1]} GridWorlds "
        "games, though it rarely finishes a Sokoban level."
    )
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _read(page: str, name: str) -> Table:
    """Return the rows of a suite's first table, by their first cell."""
    part = (ROOT / "docs" / page).read_text().partition(f"<!-- {name} -->\n")[2]
    lines = re.split(r"\n\n|\n<!--", part)[0].splitlines()[2:]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {first: rest for first, *rest in rows}


def _span(cells: list[str]) -> str:
    """Return the lowest and the highest of some figures in one unit."""
    ordered = sorted(cells, key=lambda cell: float(cell.rstrip(" M×")))
    return f"{ordered[0]} to {ordered[-1]}"
