"""A report's figure: each group's curve of one metric, at the size at which a paper prints it.

A *group* is a set of training runs that differ only in seed and task. The figure has a panel for
each task and x axis, or for the mean over the tasks if there are many.
"""

import math
import textwrap
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchgrid.files.figures import save_figure
from torchgrid.trainers.experiments.reports.curves import BANDS, GroupCurve, average_curves
from torchgrid.trainers.experiments.reports.groups import Group
from torchgrid.trainers.experiments.reports.summary import title_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = ("png", "pdf", "svg")


class _XAxis(NamedTuple):
    column: str  # the key of the x values in a run's `curve`, which is a dict of arrays
    label: str


AXES = {
    "steps": _XAxis("step", "environment steps"),
    "seconds": _XAxis("cpu_seconds", "CPU-seconds"),
}

_MAX_TASKS = 12  # With more tasks than this, the figure shows only their mean.
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness. Their
# yellow is too pale for a line. With four line styles, the first 28 groups all look different.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,  # Embedded TrueType, since journals refuse Type 3 fonts.
    "svg.fonttype": "path",  # Outlines, which need no font on the reader's machine.
    "text.parse_math": False,  # A "$" in a group's name starts no formula.
}
_DOTS_PER_INCH = 300
# Sizes in inches.
_COLUMN_WIDTH = 3.25  # of a paper with two columns
_PAGE_WIDTH = 6.75
_MIN_PANEL_WIDTH = 2.2
_PANEL_HEIGHT = 2.0
_Y_AXIS_WIDTH = 0.3
_CHARACTER_WIDTH = 0.065  # a little over the mean
_LEGEND_HANDLE_WIDTH = 0.6  # with the gaps around it


class FigureOptions(NamedTuple):
    """What the user chose. The arguments of `report` describe the fields."""

    metric: str
    axes: list[str]
    band: str
    formats: list[str]
    width: float | None


class _Panel(NamedTuple):
    title: str
    x_label: str
    curves: dict[str, GroupCurve]  # by the group's name


def draw_curves(groups: list[Group], options: FigureOptions, out: Path) -> None:
    """Write the figure into the folder `out`, as `curves.png` and so on for each format."""
    figure = make_figure(groups, options)
    with _paper_style():
        for extension in options.formats:
            save_figure(figure, out / f"curves.{extension}", dpi=_DOTS_PER_INCH)


def _paper_style() -> AbstractContextManager[None]:
    """Replace the user's matplotlibrc, which could bring Type 3 fonts or run names through TeX."""
    import matplotlib.style

    return matplotlib.style.context(["default", _STYLE])


def make_figure(groups: list[Group], options: FigureOptions) -> "Figure":
    """Lay out the panels in a grid, above a legend whose title says what the bands are."""
    from matplotlib.figure import Figure

    panels = _make_panels(groups, options)
    width = options.width or (_COLUMN_WIDTH if len(panels) == 1 else _PAGE_WIDTH)
    num_columns = _count_columns(len(panels), len(options.axes), width)
    num_rows = math.ceil(len(panels) / num_columns)
    styles = {group.name: _line_style(index) for index, group in enumerate(groups)}

    with _paper_style():
        figure = Figure(figsize=(width, _PANEL_HEIGHT * num_rows), layout="constrained")
        for index, panel in enumerate(panels):
            plot = figure.add_subplot(num_rows, num_columns, index + 1)
            _draw_panel(plot, panel, styles, options.band)
            plot.set_title(_wrap(panel.title, width / num_columns - _Y_AXIS_WIDTH))
            if index % num_columns == 0:
                plot.set_ylabel(_wrap(title_of(options.metric), _PANEL_HEIGHT))
        _add_legend(figure, panels, styles, options.band)
    return figure


def _make_panels(groups: list[Group], options: FigureOptions) -> list[_Panel]:
    panels = []
    for title, tasks in _choose_tasks(groups).items():
        for axis in options.axes:
            x_axis = AXES[axis]
            curves = {}
            for group in groups:
                results = {task: group.results[task] for task in tasks if task in group.results}
                curve = average_curves(results, options.metric, x_axis.column, options.band)
                if curve is not None:
                    curves[group.name] = curve
            panels.append(_Panel(title, x_axis.label, curves))
    return panels


def _choose_tasks(groups: list[Group]) -> dict[str, list[str]]:
    """Return the tasks that each panel averages, by its title."""
    tasks = list(dict.fromkeys(task for group in groups for task in group.results))
    if len(tasks) <= _MAX_TASKS:
        return {task: [task] for task in tasks}
    # A group must not look better for having left out a hard task.
    shared = [task for task in tasks if all(task in group.results for group in groups)]
    if len(shared) == len(tasks):
        return {f"mean of {len(tasks)} tasks": tasks}
    if len(shared) == 1:
        return {shared[0]: shared}
    if shared:
        return {f"mean of the {len(shared)} tasks that all groups have": shared}
    return {"mean of each group's own tasks": tasks}


def _count_columns(num_panels: int, num_axes: int, width: float) -> int:
    """Choose a grid that fits the width, with the panels of one task side by side if they fit."""
    max_columns = max(1, int(width / _MIN_PANEL_WIDTH))
    if num_axes > 1:
        return min(num_axes, max_columns)
    num_rows = math.ceil(num_panels / max_columns)
    return math.ceil(num_panels / num_rows)


def _line_style(index: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
    }


def _draw_panel(plot: "Axes", panel: _Panel, styles: dict[str, dict[str, Any]], band: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    for name, curve in panel.curves.items():
        style = styles[name]
        is_single_point = curve.x[0] == curve.x[-1]
        plot.plot(curve.x, curve.mean, marker="o" if is_single_point else "", zorder=3, **style)
        if np.isfinite(curve.edges).all():
            low, high = curve.edges
            plot.fill_between(curve.x, low, high, color=style["color"], alpha=0.2, linewidth=0)
        if band == "seeds":
            for values in curve.seeds:
                plot.plot(curve.x, values, linewidth=0.5, alpha=0.6, **style)
    plot.set_xlabel(panel.x_label)
    plot.set_xmargin(0.01)
    plot.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    if panel.x_label == AXES["steps"].label:
        plot.xaxis.set_major_formatter(EngFormatter(sep=""))  # as in 500k and 1.5M
    plot.grid(alpha=0.3, linewidth=0.5)


def _add_legend(
    figure: "Figure", panels: list[_Panel], styles: dict[str, dict[str, Any]], band: str
) -> None:
    """Put the legend below the panels, and make the figure taller by as much."""
    from matplotlib.lines import Line2D

    names = [name for name in styles if any(name in panel.curves for panel in panels)]
    if not names:
        return
    width = figure.get_figwidth()
    labels = [_wrap(name, width - _LEGEND_HANDLE_WIDTH) for name in names]
    longest_line = max(len(line) for label in labels for line in label.split("\n"))
    entry_width = longest_line * _CHARACTER_WIDTH + _LEGEND_HANDLE_WIDTH
    legend = figure.legend(
        [Line2D([], [], **styles[name]) for name in names],
        labels,
        title=_wrap(_describe_band(panels, band), width),
        ncols=max(1, int(width / entry_width)),
        loc="outside lower center",
        frameon=False,
        columnspacing=1,
        handlelength=2.5,
    )
    legend_height = legend.get_window_extent().height / figure.dpi
    figure.set_figheight(figure.get_figheight() + legend_height)


def _describe_band(panels: list[_Panel], band: str) -> str:
    curves = [curve for panel in panels for curve in panel.curves.values()]
    counts = {count for curve in curves for count in curve.seed_counts}
    if counts == {1}:
        return "One seed"
    if len(counts) == 1:
        return BANDS[band].format(seeds=f"{min(counts)} seeds")
    return BANDS[band].format(seeds=f"{min(counts)} to {max(counts)} seeds")


def _wrap(text: str, inches: float) -> str:
    return textwrap.fill(text, int(inches / _CHARACTER_WIDTH))
