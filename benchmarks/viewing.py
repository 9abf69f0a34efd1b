"""What a page from `torchgrid view` costs to write and to use, and the README's picture of one.

The runs are short ones on DoorKey-8x8, so that many episodes fail and last their whole 640 steps.
The page of 100 runs is of ten copies of them, each of which plays its own episodes.
"""

import shutil
import statistics
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.browser import headless_chromium
from benchmarks.harness import DOOR_KEY, IMAGES, RUNS, cache_in, in_new_process, table
from torchgrid import trainers
from torchgrid.trainers.run_files import CURVE_FILE, kept_steps

if TYPE_CHECKING:
    from playwright.sync_api import Browser, Page

_RECIPES = ("plain", "tuned")
_SEEDS = range(5)
_SETTINGS: dict[str, Any] = {
    "train.total_steps": 200_000,
    "train.stop_at": None,
    "train.keep_checkpoints": 3,
    "eval.videos": 0,
    "log.progress": False,
}
_SLIDER_STEPS = 100
_PICTURE_TASK = "MiniGrid-KeyCorridorS3R3-v0"
_PICTURE_SETTINGS = {"train.total_steps": 1_500_000}

_WRITE_PAGE = """
import contextlib, io, sys, time, torchgrid.cli
sys.argv[1:] = {arguments!r}
with contextlib.redirect_stdout(io.StringIO()):
    assert torchgrid.cli.main() == 0
print(time.process_time())
"""
# Each step is timed from the slider's event until the browser has drawn the next frame.
_MOVE_SLIDER = """async (count) => {
    const slider = document.getElementById("slider");
    const milliseconds = [];
    for (let step = 1; step <= count; step++) {
        const start = performance.now();
        slider.value = Math.round((step * slider.max) / count);
        slider.dispatchEvent(new Event("input"));
        await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
        milliseconds.push(performance.now() - start);
    }
    return milliseconds;
}"""


class _BrowserCosts(NamedTuple):
    opening_cpu_seconds: float
    opening_seconds: float
    step_cpu_milliseconds: float
    step_milliseconds: float


def view_costs() -> str:
    """Return the table of the costs of a page of 10 runs, and of one of 100."""
    runs = _train_runs()
    rows = []
    with tempfile.TemporaryDirectory() as scratch, headless_chromium() as browser:
        many_runs = Path(scratch, "copies")
        for copy in range(10):
            shutil.copytree(runs, many_runs / str(copy), ignore=shutil.ignore_patterns("step-*"))
        path = Path(scratch, "page.html")
        cases = [
            ("10 runs", runs, {}),
            ("100 runs", many_runs, {}),
            ("10 runs, with nothing compiled yet", runs, cache_in(scratch)),
        ]
        for name, folder, variables in cases:
            code = _WRITE_PAGE.format(arguments=["view", str(folder), "--out", str(path)])
            cpu_seconds = in_new_process(code, OMP_NUM_THREADS="1", **variables)
            costs = _measure_in_browser(browser, path)
            row = (
                name,
                f"{cpu_seconds:.1f}",
                f"{path.stat().st_size / 1e6:.1f}",
                f"{costs.opening_cpu_seconds:.2f} ({costs.opening_seconds:.2f})",
                f"{costs.step_cpu_milliseconds:.1f} ({costs.step_milliseconds:.0f})",
            )
            rows.append(row)
    header = (
        "16 episodes each of",
        "writing, CPU s",
        "size, MB",
        "opening, CPU s (clock s)",
        "a step of the slider, CPU ms (median clock ms)",
    )
    return table(header, rows)


def view_picture() -> str:
    """Save a screenshot of two checkpoints of one run side by side, and return its Markdown."""
    run = RUNS / "viewing-picture" / "key-corridor"
    _train_once(_PICTURE_TASK, run, seed=0, settings=_SETTINGS | _PICTURE_SETTINGS)
    with tempfile.TemporaryDirectory() as scratch, headless_chromium() as browser:
        page = trainers.view(run, Path(scratch, "page.html"), steps=[kept_steps(run)[0], "last"])
        assert page.path is not None
        tab = browser.new_page(viewport={"width": 1400, "height": 900})
        tab.goto(page.path.as_uri())
        tab.select_option("#rival", index=1)
        tab.locator("#episode-list button", has_text="beside: failed").last.click()
        _wait_for_episode(tab)
        tab.fill("#slider", "12")
        tab.locator("#slider").blur()
        tab.mouse.move(0, 0)
        tab.screenshot(path=IMAGES / "view.png", full_page=True)
    return "![Two checkpoints of one run, side by side on the same level](images/view.png)"


def _train_runs() -> Path:
    """Train five seeds of each recipe, unless an earlier call has, and return their folder."""
    folder = RUNS / "viewing"
    for recipe in _RECIPES:
        for seed in _SEEDS:
            settings = _SETTINGS | {"train.recipe": recipe}
            _train_once(DOOR_KEY, folder / recipe / f"seed-{seed}", seed, settings)
    return folder


def _train_once(task: str, out: Path, seed: int, settings: dict[str, Any]) -> None:
    if not (out / CURVE_FILE).exists():  # A run draws this last.
        shutil.rmtree(out, ignore_errors=True)
        trainers.train(task, out=out, seed=seed, settings=settings)


def _measure_in_browser(browser: "Browser", path: Path) -> _BrowserCosts:
    """Open a page until its first episode is ready, and then step through two side by side."""
    tab = browser.new_page(viewport={"width": 1400, "height": 1200})
    tab.goto(path.as_uri())
    _wait_for_episode(tab)
    opening_seconds = tab.evaluate("performance.now()") / 1000
    session = tab.context.new_cdp_session(tab)
    session.send("Performance.enable")

    def cpu_seconds_of_tab() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(float(metric["value"]) for metric in metrics if metric["name"] == "ProcessTime")

    opening_cpu_seconds = cpu_seconds_of_tab()
    tab.click("#show-episodes")
    tab.select_option("#rival", index=len(_SEEDS))  # a run of the other recipe, which has bonuses
    _wait_for_episode(tab)
    start = cpu_seconds_of_tab()
    milliseconds = tab.evaluate(_MOVE_SLIDER, _SLIDER_STEPS)
    step_cpu_milliseconds = 1000 * (cpu_seconds_of_tab() - start) / _SLIDER_STEPS
    tab.close()
    return _BrowserCosts(
        opening_cpu_seconds, opening_seconds, step_cpu_milliseconds, statistics.median(milliseconds)
    )


def _wait_for_episode(tab: "Page") -> None:
    tab.wait_for_selector("#player[aria-busy=false]", state="attached")
