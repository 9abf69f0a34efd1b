"""`report`, which compares finished runs in a table, a figure and a verdict on each difference.

A *group* is a set of runs that differ only in seed and task. A *verdict* says whether two groups
differ significantly.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchgrid.errors import InputError
from torchgrid.files.atomic import write_text
from torchgrid.trainers.config.values import parse_literal
from torchgrid.trainers.experiments.reports import figure
from torchgrid.trainers.experiments.reports.csv_tables import write_csv_tables
from torchgrid.trainers.experiments.reports.curves import BANDS
from torchgrid.trainers.experiments.reports.groups import Group, group_results
from torchgrid.trainers.experiments.reports.latex import SIGNATURE, format_latex
from torchgrid.trainers.experiments.reports.markdown import format_markdown
from torchgrid.trainers.experiments.reports.metrics import list_metrics
from torchgrid.trainers.experiments.reports.results import RETURN_SCORE, read_results
from torchgrid.trainers.experiments.reports.selection import GroupChoices, arrange_groups
from torchgrid.trainers.experiments.reports.summary import summarise
from torchgrid.validation import check_choice, suggestion

_MIN_WIDTH = 2  # inches
_MAX_WIDTH = 20


def report(
    folders: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    metric: str = RETURN_SCORE,
    axis: str | Sequence[str] = "steps",
    band: str = "stderr",
    groups: GroupChoices = (),
    format: str | Sequence[str] = ("png", "pdf"),
    width: float | str | None = None,
) -> str:
    """Compare groups of finished runs. The runs within a group differ only in seed and task.

    It writes the verdicts and the table to `report.md` and `report.tex`, and their numbers to
    `report.csv`, `seeds.csv` and `comparisons.csv`. The figure is `curves.png` and `curves.pdf`.

    If you gave the runs code of your own, such as a network, a group's runs must also agree in that
    code. They do if it is known to be the same. They also do if its classes and functions have the
    same names, and the runs have the same `label` in the section `[train]` of their configs.

    Args:
        folders: Run folders, or folders that hold them at any depth.
        out: The folder to write to. An earlier report in it is replaced, but no other file.
        metric: What to plot and compare. "mean_return" and "success_rate" are the scores of the
            evaluations. Any other name is a logged metric, such as "entropy" or
            "bonus/rnd/error", and the runs are compared by its last value.
        axis: What to plot it against: "steps", "seconds" of CPU time, or both.
        band: How the figure shows the spread of the seeds: "stderr" for the standard error,
            "interval" for Student's 95% interval, "std" for the standard deviation, "range",
            "seeds" for a thin line each, or "none".
        groups: The groups to put first, in order. Each is given by its label in the report, its
            `[train] label`, or a folder of its runs. To name them too, pass a dict such as
            `{"PPO": "runs/plain"}`, or texts such as "PPO=runs/plain".
        format: The figure's formats: any of "png", "pdf" and "svg".
        width: The figure's width in inches, at which its text has 8 points. By default that is
            3.25 for one panel, which is a paper's column, and 6.75 for several.

    Returns:
        The text of `report.md`. It names each run that is left out, such as one that crashed, and
        says why any runs that look alike are kept apart.

    Raises:
        InputError: There is no finished run, no run logged the metric, a choice is invalid, or the
            report would replace a file of yours.
    """
    check_choice("band", band, BANDS)
    options = figure.FigureOptions(
        metric,
        axes=_read_choices("axis", axis, figure.AXES),
        band=band,
        formats=_read_choices("format", format, figure.FORMATS),
        width=_read_width(width),
    )
    out = Path(out).expanduser()
    _require_no_user_files(out, options.formats)
    if isinstance(folders, str | os.PathLike):
        folders = [folders]
    notes: list[str] = []
    results = read_results([Path(folder).expanduser() for folder in folders], notes, metric)
    if not results:
        raise InputError("\n".join(["there is no finished run", *notes]))
    arranged = arrange_groups(group_results(results, notes), groups)
    _note_missing_metric(arranged, metric, notes)
    summary = summarise(arranged, metric, notes)
    text = format_markdown(summary)

    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "report.tex", format_latex(summary))  # This marks the folder as a report's.
    write_text(out / "report.md", text)
    write_csv_tables(summary, out)
    figure.draw_curves(arranged, options, out)
    return text


def _require_no_user_files(out: Path, figure_formats: list[str]) -> None:
    """Refuse to replace files that no report wrote, such as a paper's own `report.tex`."""
    latex_path = out / "report.tex"
    if latex_path.exists():
        is_earlier_report = latex_path.read_bytes().startswith(SIGNATURE.encode())
    else:  # The user may have moved that file, and earlier releases wrote none.
        is_earlier_report = (out / "report.csv").exists() and (out / "comparisons.csv").exists()
    if is_earlier_report:
        return
    names = ["report.tex", "report.md", "report.csv", "seeds.csv", "comparisons.csv"]
    names += [f"curves.{extension}" for extension in figure_formats]
    for name in names:
        if (out / name).exists():
            raise InputError(
                f"{out / name} is not from an earlier report, and would be replaced: move it, or "
                "write the report to another folder"
            )


def _read_choices(name: str, value: str | Sequence[str], allowed: Iterable[str]) -> list[str]:
    """Check one or more choices, which a single text separates with commas."""
    words = value.split(",") if isinstance(value, str) else value
    choices = [str(word).strip().lower() for word in words]
    for choice in choices or [""]:
        check_choice(name, choice, allowed)
    return list(dict.fromkeys(choices))


def _read_width(width: float | str | None) -> float | None:
    if width is None:
        return None
    inches = parse_literal(width)
    if not isinstance(inches, int | float) or not _MIN_WIDTH <= inches <= _MAX_WIDTH:
        raise InputError(f"width must be from {_MIN_WIDTH} to {_MAX_WIDTH} inches, not {width!r}")
    return inches


def _note_missing_metric(groups: list[Group], metric: str, notes: list[str]) -> None:
    """Add a note on the groups and runs that did not log the metric, or raise if none did."""
    if not any(metric in run.final for group in groups for run in group.runs):
        names = dict.fromkeys(
            name for group in groups for name in list_metrics(group.runs[0].folder)
        )
        advice = suggestion(metric, names) or f" The metrics are {', '.join(names)}."
        raise InputError(f"no run has logged the metric {metric!r}.{advice}")

    consequence = "so it is left out of the figure and the verdicts"
    for group in groups:
        lacking = [run for run in group.runs if metric not in run.final]
        if len(lacking) == len(group.runs):
            notes.append(f"the group {group.name} has no {metric}, {consequence}")
            continue
        for folder in dict.fromkeys(run.folder for run in lacking):
            notes.append(f"{folder} has no {metric}, {consequence}")
