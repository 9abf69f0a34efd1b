r"""A report's table as LaTeX, with its verdicts and each group's recipe in notes below it.

The file is meant for `\input` inside a `table` environment, and needs only the package booktabs.
"""

import re

from torchgrid.trainers.experiments.reports.groups import ALL_TASKS, Group
from torchgrid.trainers.experiments.reports.summary import Row, Summary, title_of

SIGNATURE = "% Written by `torchgrid report`."
"""How the file starts, which tells it from a user's own file of that name."""

_PREAMBLE = rf"""{SIGNATURE} It needs \usepackage{{booktabs}}.
% Use it as \begin{{table}} \caption{{...}} \input{{report.tex}} \end{{table}}."""

# In LaTeX's default font encoding, the characters that print as themselves are few.
_COMMANDS = {
    "\\": r"\textbackslash{}",
    "{": r"\{",
    "}": r"\}",
    "$": r"\$",
    "&": r"\&",
    "#": r"\#",
    "%": r"\%",
    "_": r"\_",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "/": r"/\allowbreak{}",  # A path may be wider than its column.
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}
# pdfLaTeX refuses Greek letters in text, yet the names of methods often have one, as in Q(λ).
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Pi Sigma Phi Psi Omega"
)
_GREEK_COMMANDS = {
    letter: f"$\\{name}$"
    for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΠΣΦΨΩ", _GREEK_NAMES.split(), strict=True)
}
_TRANSLATION = str.maketrans(_COMMANDS | _GREEK_COMMANDS)
_LIGATURE_START = re.compile(r"([-,])(?=\1)")  # Two hyphens would be joined into a dash.
_MINUS_SIGN = re.compile(r"(?<![\w-])-(?=\d)")

# The columns of names and of seeds share the width that the means and the gaps leave.
_MEAN_WIDTH = "7.5em"
_FREE_WIDTH = rf"\dimexpr\linewidth-{_MEAN_WIDTH}-4\tabcolsep\relax"
_NAME_WIDTH = f"0.5{_FREE_WIDTH}"
_SEEDS_WIDTH = f"0.48{_FREE_WIDTH}"


def format_latex(summary: Summary) -> str:
    """Return the text of `report.tex`.

    The table has a section for each task. To fit in a paper's column it shows only the report's
    metric, and the notes have the other scores.
    """
    rows_by_task: dict[str, list[Row]] = {ALL_TASKS: []}
    for row in summary.rows:
        rows_by_task.setdefault(row.task, []).append(row)

    metric = summary.metric
    heading = _wrap(_escape(_heading(metric)), _MEAN_WIDTH, alignment="centering")
    lines = [_PREAMBLE, r"\begin{tabular}{@{}lcl@{}}", r"\toprule"]
    lines.append(_format_row(["Group", heading, "Each seed"]))
    for task, rows in rows_by_task.items():
        if rows:
            title = _wrap(rf"\itshape {_escape(task)}", r"0.98\linewidth")
            lines += [r"\midrule", _format_row([rf"\multicolumn{{3}}{{@{{}}l@{{}}}}{{{title}}}"])]
            lines += [_format_row(_score_cells(row, metric)) for row in rows]
    lines += [r"\bottomrule", r"\end{tabular}", _format_notes(summary)]
    return "\n".join(lines) + "\n"


def _heading(metric: str) -> str:
    title = title_of(metric)
    return metric if title == metric else title.capitalize()


def _score_cells(row: Row, metric: str) -> list[str]:
    return [
        _wrap(_escape(row.group.name), _NAME_WIDTH),
        _format_numbers(row.format_mean(metric)),
        _wrap(rf"\footnotesize {_format_numbers(row.format_seeds(metric))}", _SEEDS_WIDTH),
    ]


def _wrap(cell: str, width: str, alignment: str = "raggedright") -> str:
    """Let LaTeX break a cell into lines."""
    return rf"\parbox[t]{{{width}}}{{\{alignment} {cell}\strut}}"


def _format_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_notes(summary: Summary) -> str:
    notes = [_escape("Mean ± standard error of the final values of the seeds.")]
    notes += summary.format_verdicts(_emphasise, _format_numbers)
    notes += [_describe_method(group, summary) for group in summary.groups]
    return "\n".join([r"\par\smallskip{\footnotesize\raggedright", *notes, r"\par}"])


def _describe_method(group: Group, summary: Summary) -> str:
    first_row = next(row for row in summary.rows if row.group is group)  # It has all its tasks.
    sentences = [f"{field.capitalize()}: {text}." for field, text in group.method._asdict().items()]
    for score in summary.shown_metrics[1:]:
        sentences.append(f"{_heading(score)}: {first_row.format_mean(score)}.")
    steps = first_row.median("steps")
    seconds = first_row.median("cpu_seconds")
    sentences.append(f"Median cost: {steps:,.0f} steps and {seconds:.1f} CPU-seconds.")
    description = " ".join(sentences)
    return rf"\par {_emphasise(group.name)}. {_escape(description)}"


def _emphasise(name: str) -> str:
    return rf"\textbf{{{_escape(name)}}}"


def _format_numbers(text: str) -> str:
    return _MINUS_SIGN.sub("$-$", _escape(text))


def _escape(text: str) -> str:
    """Put text on one line, and keep LaTeX from interpreting any of it."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    escaped = " ".join(printable.split()).translate(_TRANSLATION)
    return _LIGATURE_START.sub(r"\1{}", escaped)
