"""The table and the figure of docs/baselines.md: every recipe and bonus on three hard tasks.

`survey.py` runs the jobs. Their results are added to `baselines.jsonl` as they come, so a second
call does only what is missing.
"""

import itertools

from matplotlib.figure import Figure

from benchmarks import survey
from benchmarks.harness import IMAGES, ROOT, table
from benchmarks.survey import COMPARED, METHODS, QUICK_SECONDS, SECONDS, Job, Result, is_solved

RESULTS = ROOT / "benchmarks" / "baselines.jsonl"
# The other methods often take their whole time limit, so they get one seed and a short limit.
_WITH_THREE_SEEDS = ("plain + noveld", "general", "tuned")
_COLOURS = ("#555555", "#E69F00", "#D55E00", "#CC79A7", "#0072B2", "#009E73")


def baselines() -> str:
    """Train what is missing, draw the curves, and return the table."""
    jobs = []
    for method, env_id in itertools.product(METHODS, COMPARED):
        if method in _WITH_THREE_SEEDS:
            jobs += [Job(env_id, seed, SECONDS["MiniGrid"], method) for seed in (0, 1, 2)]
        else:
            jobs.append(Job(env_id, 0, QUICK_SECONDS, method))
    survey.run_all(jobs, RESULTS)
    draw()
    return written()


def written() -> str:
    """Format the stored results, with one line in a cell for each seed."""
    rows = []
    for method in METHODS:
        cells = ["<br>".join(map(_describe, _runs(env_id, method))) for env_id in COMPARED]
        rows.append((f"`{method}`", *(cell or "not run" for cell in cells)))
    return table(("method", *map(_short_name, COMPARED)), rows)


def draw() -> None:
    """Plot the training episodes' success rate, with one line for each seed."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(COMPARED), sharey=True, squeeze=False)[0]
    lines = {}
    for axes, env_id in zip(all_axes, COMPARED, strict=True):
        for method, colour in zip(METHODS, _COLOURS, strict=True):
            for result in _runs(env_id, method):
                steps, success = zip(*result["curve"], strict=True)
                (lines[method],) = axes.plot(steps, success, color=colour, linewidth=1.3)
        axes.set(xscale="log", xlim=(1e5, 1e8), xlabel="steps", title=_short_name(env_id))
    all_axes[0].set(ylim=(-0.03, 1.03), ylabel="success rate of the training episodes")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines))
    figure.savefig(IMAGES / "baselines.png", dpi=100)


def _runs(env_id: str, method: str) -> list[Result]:
    results = sorted(survey.results(RESULTS).items())
    return [result for job, result in results if (job.id, job.method) == (env_id, method)]


def _describe(result: Result) -> str:
    success = f"{result['scores']['success_rate']:.2f}"
    if is_solved(result):
        success = f"**{success}**"
    return f"{success} at {result['steps'] / 1e6:.1f} M, {result['seconds']:.0f} s"


def _short_name(env_id: str) -> str:
    return env_id.removeprefix("MiniGrid-").removesuffix("-v0")
