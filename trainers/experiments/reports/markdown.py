"""A report as Markdown: the verdicts, the table, how each group trained, and the notes."""

import re

from torchgrid.trainers.experiments.reports.summary import Summary, title_of

_LEGEND = (
    "The table gives the mean ± the standard error of the seeds' final values. Each task weighs "
    "the same. Steps and CPU-seconds are medians, and leave out compiling and evaluation."
)
_ERROR_RATE = (
    "A gap of a few standard errors is no proof with few seeds, so go by the verdicts above. If "
    "all the groups are equal, at most 5% of reports say that any two differ."
)
# An underscore inside a word, as in `learning_rate`, has no meaning in Markdown.
_MARKDOWN_SYNTAX = re.compile(r"([\\`*|<>\[\]&$~]|\b_|_\b)")


def format_markdown(summary: Summary) -> str:
    """Return the text of `report.md`."""
    verdicts = summary.format_verdicts(lambda name: f"**{_escape(name)}**", _escape)
    paragraphs = [
        _format_list(verdicts),
        _format_table(_score_cells(summary)),
        f"{_LEGEND} {_ERROR_RATE}" if verdicts else _LEGEND,
        _format_table(_method_cells(summary)),
        _format_list([_escape(note) for note in summary.notes]),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _score_cells(summary: Summary) -> list[list[str]]:
    metric, *other_metrics = summary.shown_metrics
    header = ["group", "task", "runs", title_of(metric), "each seed"]
    header += [*map(title_of, other_metrics), "steps", "CPU-seconds"]
    table = [header]
    for row in summary.rows:
        cells = [row.group.name, row.task, str(row.num_runs())]
        cells += [row.format_mean(metric), row.format_seeds(metric)]
        cells += [row.format_mean(other) for other in other_metrics]
        cells += [f"{row.median('steps'):,.0f}", f"{row.median('cpu_seconds'):.1f}"]
        table.append(cells)
    return table


def _method_cells(summary: Summary) -> list[list[str]]:
    table = [["group", "recipe", "bonuses", "priors", "folder"]]
    for group in summary.groups:
        name = group.name if group.name == group.label else f"{group.name} ({group.label})"
        table.append([name, *group.method, group.folder])
    return table


def _format_table(cells: list[list[str]]) -> str:
    header, *rows = [f"| {' | '.join(map(_escape, row))} |" for row in cells]
    return "\n".join([header, "|" + "---|" * len(cells[0]), *rows])


def _format_list(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _escape(text: str) -> str:
    """Put text on one line, and keep Markdown from interpreting any of it."""
    return _MARKDOWN_SYNTAX.sub(r"\\\1", " ".join(text.split()))
