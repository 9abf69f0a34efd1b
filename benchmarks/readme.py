"""The README's figures, read from the tables of the docs."""

import re
import textwrap

from benchmarks.harness import ROOT
from benchmarks.waiting import COLD, WARM

Table = dict[str, list[str]]


def headlines() -> str:
    """Return the README's claims about speed."""
    training = _read("performance.md", "against_jax")
    stepping = _read("performance.md", "headline")
    waiting = _read("performance.md", "whole_run")
    _, single_ratio, best_batch, batch_ratio = stepping["torchgrid, `sim.step`"]
    best_rate, best_size = best_batch.split(" at ")
    recipe_rate, _, recipe_ratio, _ = next(iter(training.values()))
    babyai_ratios = [row[2] for row in _read("babyai.md", "babyai_speed").values()]
    lowest_babyai_ratio = min(float(ratio.rstrip("×")) for ratio in babyai_ratios)
    return _bullets(
        f"A batch of {best_size} environments takes **{best_rate} steps a second**, which is "
        f"{batch_ratio} the fastest of XLand-MiniGrid, NAVIX and EnvPool.",
        f"Four BabyAI tasks each step at least {int(lowest_babyai_ratio)}× as fast as in MiniGrid.",
        f"A single environment is {single_ratio} as fast as MiniGrid, but slower than the two JAX "
        "libraries.",
        f"PPO with the default settings trains at **{recipe_rate} steps a second**, which is "
        f"{recipe_ratio} a tuned, fully jitted JAX PPO.",
        f"On two cores, `torchgrid train` takes {waiting[WARM][0]} from the command to a trained "
        f"agent and its video, or {waiting[COLD][0]} the first time, when it compiles.",
    )


def learnt() -> str:
    """Return the README's claims about learning."""
    atlas = _read("results.md", "atlas")
    _, solved, _, _, lower_threshold_count, _ = atlas["MiniGrid"]
    solved_by_general = atlas["MiniGrid, `general`"][1]
    plain_limit, solved_by_plain = atlas["MiniGrid, `plain`"][:2]
    plain_caveat = "" if plain_limit.isdigit() else ", but some of its failures had only a minute"
    return _bullets(
        f"With the default recipe, `tuned`, PPO reaches 90% success on **{solved}** classic "
        "MiniGrid 3.3 tasks, within three CPU-minutes each. "
        f"{lower_threshold_count} of those tasks have unsolvable levels, so their threshold is 90% "
        "of the solvable ones. The recipe has a bonus for new observations (`first_visit`), and "
        "two priors about MiniGrid: a bonus for new object types (`new_objects`), and a weight "
        "initialisation that favours objects.",
        f"The recipe `general` has no prior, and solves **{solved_by_general}** with the bonuses "
        "`first_visit`, `new_events` and `irreversible`.",
        f"The recipe `plain` is textbook PPO, with no bonus. It solves {solved_by_plain}"
        f"{plain_caveat}.",
        f"With `tuned`, PPO solves {atlas['BabyAI, one room'][1]} one-room BabyAI "
        "tasks within a CPU-minute each.",
        f"With `tuned`, which there has `first_visit` and a crop around the agent, it beats random "
        f"play on {atlas['GridWorlds'][1]} GridWorlds games, though it rarely "
        "finishes a Sokoban level.",
    )


def _bullets(*claims: str) -> str:
    wrapper = textwrap.TextWrapper(100, "- ", "  ", break_on_hyphens=False)
    return "\n".join(wrapper.fill(claim) for claim in claims)


def _read(page: str, name: str) -> Table:
    """Return the rows of a suite's first table, by their first cell."""
    part = (ROOT / "docs" / page).read_text().partition(f"<!-- {name} -->\n")[2]
    lines = re.split(r"\n\n|\n<!--", part)[0].splitlines()[2:]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {first: rest for first, *rest in rows}
