"""A report's numbers as CSV files, at full precision. docs/statistics.md lists the columns."""

import math
from collections.abc import Sequence
from pathlib import Path

from torchgrid.files.spreadsheets import write_csv
from torchgrid.trainers.experiments.reports.results import RETURN_SCORE
from torchgrid.trainers.experiments.reports.statistics import (
    estimate_mean,
    interquartile_mean,
    mean_over,
    standard_error,
)
from torchgrid.trainers.experiments.reports.summary import Row, Summary
from torchgrid.trainers.run_files import SCORE_NAMES


def write_csv_tables(summary: Summary, out: Path) -> None:
    """Write `report.csv`, `seeds.csv` and `comparisons.csv` into the folder `out`."""
    _write_records(out / "report.csv", [_describe_row(row, summary.metric) for row in summary.rows])
    _write_records(out / "seeds.csv", _list_seeds(summary))

    rows: list[Sequence[object]] = [("first", "second", "difference", "low", "high", "differs")]
    for higher, lower, comparison in summary.pairs:
        rows.append((higher, lower, *comparison.difference, str(comparison.differs).lower()))
    write_csv(out / "comparisons.csv", rows)


def _describe_row(row: Row, metric: str) -> dict[str, object]:
    record: dict[str, object] = {"group": row.group.name, "task": row.task, "runs": row.num_runs()}
    for score in SCORE_NAMES:
        mean, low, high = estimate_mean(row.scores(score))
        record |= {score: mean, f"{score}_low": low, f"{score}_high": high}
    record["steps"] = row.median("steps")
    record["cpu_seconds"] = row.median("cpu_seconds")
    record["iqm_return"] = interquartile_mean(row.scores(RETURN_SCORE))
    record["iqm_success_rate"] = interquartile_mean(row.scores("success_rate"))
    for score in SCORE_NAMES:
        record[f"{score}_stderr"] = standard_error(row.scores(score))

    # A logged metric may have the name of another column, so its name is a value here.
    values = row.scores(metric)
    record["metric"] = metric
    record["metric_mean"] = mean_over(values, set(values)) if values else math.nan
    record["metric_stderr"] = standard_error(values) if values else math.nan
    return record | {"label": row.group.label} | row.group.method._asdict()


def _list_seeds(summary: Summary) -> list[dict[str, object]]:
    records = []
    for group in summary.groups:
        for run in group.runs:
            record: dict[str, object] = {"group": group.name, "task": run.task, "seed": run.seed}
            record |= {name: run.final[name] for name in (*SCORE_NAMES, "steps", "cpu_seconds")}
            record["metric"] = summary.metric
            record["metric_value"] = run.final.get(summary.metric, math.nan)
            record["folder"] = str(run.folder)
            records.append(record)
    return records


def _write_records(path: Path, records: list[dict[str, object]]) -> None:
    write_csv(path, [records[0].keys(), *(record.values() for record in records)])
