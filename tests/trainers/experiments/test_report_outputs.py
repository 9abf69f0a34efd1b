"""What a report shows for a paper: its verdicts, tables and figure, and the user's choices."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import KINDS, Case
from tests.helpers import DOOR_KEY, ROOM, SMALL_DOOR_KEY
from tests.trainers.experiments.test_reports import (  # noqa: F401
    group,
    made_up,
    no_figure,
    one_task,
    reported,
    table,
)
from torchgrid import cli
from torchgrid.errors import InputError
from torchgrid.trainers import report
from torchgrid.trainers.experiments.reports import figure, statistics
from torchgrid.trainers.experiments.reports.groups import group_results
from torchgrid.trainers.experiments.reports.results import read_results

WINS = [0.76, 0.77, 0.78]
ERROR = "bonus/mine/error"


@pytest.fixture
def runs(tmp_path):
    """Three seeds that solve their task, and three that fail it."""
    group(tmp_path / "runs", "fails", [0.0] * 3)
    group(tmp_path / "runs", "wins", WINS)
    return tmp_path / "runs"


def log(run, metric, values):
    """Give a made-up run one update for each value of a metric. None logs nothing."""
    path = run / "metrics.jsonl"
    first, last = map(json.loads, path.read_text().splitlines())
    steps = np.linspace(0, last["step"], len(values) + 1)[1:].tolist()
    rows = [{"step": step, "cpu_seconds": step / 100} for step in steps]
    rows[-1] |= last
    rows = [row | {metric: value} for row, value in zip(rows, values, strict=True)]
    path.write_text("".join(json.dumps(row) + "\n" for row in [first, *rows]))


def draw(root, metric="mean_return", axes=("steps",), band="stderr", width=None):
    groups = group_results(read_results([root], [], metric), [])
    return figure.make_figure(groups, figure.FigureOptions(metric, [*axes], band, [], width))


def column(path, name):
    return [row[name] for row in table(path)]


@pytest.mark.quick
def test_a_sure_difference_leads_and_nothing_shown_overlaps(runs, tmp_path):
    text = report(runs, tmp_path)
    assert text.startswith(
        "- **train.label = wins** against **train.label = fails**: they differ. The mean return is "
        "0.770 against 0.000, a difference of 0.770 (95% interval: 0.745 to 0.795)."
    )
    assert "| 0.770 ± 0.006 | 0.760, 0.770, 0.780 |" in text
    assert "| 0.000 ± 0.000 | 0.000, 0.000, 0.000 |" in text
    latex = (tmp_path / "report.tex").read_text()
    assert r"0.770 $\pm$ 0.006" in latex and "0.760, 0.770, 0.780" in latex
    for shown in (text, latex):  # The only interval is that of the difference.
        assert re.findall(r"[\d.]+ to [\d.]+", shown) == ["0.745 to 0.795"]

    fails, wins = table(tmp_path / "report.csv")
    assert float(wins["mean_return_stderr"]) == pytest.approx(stats.sem(WINS))
    # These cautious intervals are the ones that overlap.
    assert float(wins["mean_return_low"]) < float(fails["mean_return_high"])
    assert [*map(float, column(tmp_path / "seeds.csv", "mean_return"))] == [0, 0, 0, *WINS]


@pytest.mark.parametrize("kind", KINDS)
def test_the_standard_errors_of_groups_that_differ_never_overlap(kind):
    num_verdicts = 0
    for first, second in Case(kind, seeds=4).simulate(300)[:, :, 0]:
        higher, lower = one_task(first + 0.2), one_task(second)
        comparison = statistics.compare(higher, lower)
        if comparison.differs:
            num_verdicts += 1
            errors = statistics.standard_error(higher) + statistics.standard_error(lower)
            assert abs(comparison.difference.mean) > errors
    assert num_verdicts


def test_each_seed_is_averaged_over_the_tasks_before_its_error_is_taken(tmp_path):
    group(tmp_path, "a", [0.2, 0.4, 0.9], SMALL_DOOR_KEY)
    group(tmp_path, "a", [0.0, 0.2, 0.1], DOOR_KEY)
    overall = reported(tmp_path)[0][0]
    assert float(overall["mean_return_stderr"]) == pytest.approx(stats.sem([0.1, 0.3, 0.5]))
    assert "| 0.100, 0.300, 0.500 |" in (tmp_path / "out" / "report.md").read_text()


def test_a_logged_metric_is_compared_by_its_last_value(runs, tmp_path):
    for seed in range(3):
        log(runs / "wins" / ROOM / str(seed), ERROR, [9.0, (seed + 1) * 1e-5, None])
    text = report(runs, tmp_path, metric=ERROR)
    assert "| 2e-05 ± 5.774e-06 | 1e-05, 2e-05, 3e-05 | 0.770 ± 0.006 |" in text
    assert f"the group train.label = fails has no {ERROR}" in text and "against" not in text
    assert column(tmp_path / "report.csv", "metric_mean")[0] == "nan"

    for seed in range(3):
        log(runs / "fails" / ROOM / str(seed), ERROR, [5.0 + seed / 10])
    assert "fails** against **train.label = wins**: they differ" in report(
        runs, tmp_path, metric=ERROR
    )
    with pytest.raises(InputError, match=f"Did you mean {ERROR}"):
        report(runs, tmp_path, metric="bonus/mine/eror")


def test_the_training_episodes_score_has_a_name_of_its_own(tmp_path):
    log(made_up(tmp_path / "run", 0.9), "mean_return", [0.1, 0.25])
    report(tmp_path, tmp_path, metric="train/mean_return")
    (row,) = table(tmp_path / "report.csv")
    assert (row["metric_mean"], row["mean_return"]) == ("0.25", "0.9")


def test_a_long_curve_is_averaged_and_not_sampled(tmp_path):
    log(made_up(tmp_path / "run", 0.5), "loss", [0, 0, 0, 4] * 200)
    (line,) = draw(tmp_path, "loss").axes[0].lines
    assert line.get_ydata() == pytest.approx(1)


@pytest.mark.parametrize(
    ("band", "edges", "caption"),
    [
        ("stderr", 0.77 + stats.sem(WINS) * np.array([-1, 1]), "standard error of 3 seeds"),
        ("std", (0.76, 0.78), "standard deviation of 3 seeds"),
        ("interval", stats.t.interval(0.95, 2, 0.77, stats.sem(WINS)), "95% t interval of 3 seeds"),
        ("range", (0.76, 0.78), "range of 3 seeds"),
    ],
)
def test_a_band_is_what_its_caption_says(runs, band, edges, caption):
    drawn = draw(runs, band=band)
    heights = drawn.axes[0].collections[1].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx(tuple(edges))
    assert caption in drawn.legends[0].get_title().get_text()


def test_each_seed_can_have_a_line_on_either_axis(runs):
    by_steps, by_seconds = draw(runs, axes=("steps", "seconds"), band="seeds").axes
    assert [line.get_ydata()[-1] for line in by_steps.lines[5:]] == pytest.approx(WINS)
    assert not by_steps.collections
    assert (by_steps.lines[0].get_xdata()[-1], by_seconds.lines[0].get_xdata()[-1]) == (100, 1)


def test_the_mean_of_many_tasks_is_over_those_that_all_groups_have(tmp_path, monkeypatch):
    monkeypatch.setattr(figure, "_MAX_TASKS", 2)
    for task, score in ((ROOM, 0.8), (SMALL_DOOR_KEY, 0.6)):
        group(tmp_path, "a", [score], task)
        group(tmp_path, "b", [score], task)
    group(tmp_path, "b", [0.0], DOOR_KEY)
    (panel,) = draw(tmp_path).axes
    assert [line.get_ydata()[-1] for line in panel.lines] == pytest.approx([0.7, 0.7])


@pytest.mark.draws
def test_the_command_writes_a_figure_of_a_columns_width_with_its_fonts(runs, tmp_path):
    import matplotlib

    flags = ["--format", "pdf,svg", "--metric", "success_rate", "--band", "range"]
    flags += ["--group", f"Ours={runs / 'wins'}", "--out", str(tmp_path / "out")]
    with matplotlib.rc_context({"pdf.use14corefonts": True, "text.usetex": True}):
        assert cli.main(["report", str(runs), *flags]) == 0
    pdf = (tmp_path / "out" / "curves.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert b"/MediaBox [ 0 0 234 " in pdf  # 3.25 inches, in points
    svg = (tmp_path / "out" / "curves.svg").read_text()
    assert svg.index("Ours") < svg.index("train.label = fails") and "success rate" in svg
    assert not (tmp_path / "out" / "curves.png").exists()


def test_a_long_legend_stays_inside_the_figure(tmp_path):
    for index in range(6):
        group(tmp_path, "a rather long name " * 5 + str(index), [0.1 * index])
    drawn = draw(tmp_path, width=3.25)
    drawn.draw_without_rendering()
    legend = drawn.legends[0].get_window_extent()
    panel = drawn.axes[0].get_window_extent()
    assert legend.x0 >= 0 and legend.x1 <= drawn.bbox.x1 and 0 <= legend.y0 < legend.y1 < panel.y0
    assert panel.height / drawn.dpi > 1


def test_groups_are_ordered_and_named_by_label_or_folder(runs, tmp_path):
    made_up(runs / "clip=0.3", 0.5, **{"ppo.clip": 0.3})

    def names(groups):
        report(runs, tmp_path, groups=groups)
        return column(tmp_path / "report.csv", "group")

    first, fails, wins = names(())
    assert names(["wins"]) == [wins, first, fails]
    assert names([fails, f"ε=0.3={runs / 'clip=0.3'}"]) == [fails, "ε=0.3", wins]
    assert names([f"Ours={wins}"])[0] == "Ours"
    assert names({"B": runs / "wins", "A": "fails"}) == ["B", "A", first]
    assert column(tmp_path / "comparisons.csv", "first") == ["B", "B"]
    assert f"| B ({wins}) |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "sem"}, "band must be one of 'stderr'"),
        ({"axis": "steps,hours"}, "axis must be one of 'steps'"),
        ({"format": []}, "format must be one of 'png'"),
        ({"width": "8cm"}, "from 2 to 20 inches"),
        ({"metric": "zzz"}, "The metrics are mean_return, success_rate"),
        ({"groups": ["A=draws"]}, "stands for no group(?s:.*)train.label = wins"),
        ({"groups": ["runs"]}, "stands for 2 groups"),
        ({"groups": ["A=wins", "B=runs/wins"]}, "chosen twice"),
        ({"groups": ["A=wins", "A=fails"]}, "2 groups would be named 'A'"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_written(runs, options, message, monkeypatch):
    monkeypatch.chdir(runs.parent)
    with pytest.raises(InputError, match=message):
        report("runs", "out", **options)
    assert not (runs.parent / "out").exists()


AWKWARD_NAMES = [r"[x] \input{no} %#&$", "*a<b>c|d--e", '"q" Q(λ) é', "a_b^c~d", "two\nlines"]


def test_a_name_stays_text_in_latex(runs, tmp_path):
    report(runs, tmp_path, groups={AWKWARD_NAMES[0]: "wins"})
    latex = (tmp_path / "report.tex").read_text()
    assert r"[x] \textbackslash{}input\{no\} \%\#\&\$" in latex and r"\input{no}" not in latex


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex with booktabs, and pdftotext",
)
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_latex_typesets_the_table_within_the_line(tmp_path, layout):
    for index in range(len(AWKWARD_NAMES)):
        group(tmp_path / "runs", str(index), [-0.5, 0.1 * index])
    names = {name: str(index) for index, name in enumerate(AWKWARD_NAMES)}
    report(tmp_path / "runs", tmp_path, groups=names)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{layout}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
        r"\begin{table}\centering\caption{Returns}\input{report.tex}\end{table}\end{document}"
    )
    typeset = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    output = subprocess.run(typeset, cwd=tmp_path, capture_output=True, text=True, input="")
    assert output.returncode == 0 and "Overfull" not in output.stdout, output.stdout
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    for expected in (*AWKWARD_NAMES[:2], '"q" Q(λ)', "two lines", "\N{MINUS SIGN}0.500"):
        assert expected in " ".join(text.split())


def test_a_report_imports_no_torch_even_for_a_bonus(runs, tmp_path):
    made_up(runs / "noveld", 0.5, **{"ppo.explore": "noveld"})
    program = (
        "import sys; from torchgrid import cli; "
        "assert cli.main(['report', 'runs', '--format', 'svg']) == 0; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert "noveld" in column(tmp_path / "report" / "report.csv", "bonuses")


@pytest.mark.parametrize("name", ["report.tex", "report.md", "seeds.csv", "curves.pdf"])
def test_a_report_replaces_an_earlier_one_but_no_file_of_the_users(runs, tmp_path, name):
    paper = tmp_path / "paper"
    paper.mkdir()
    (paper / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not from an earlier report"):
        report(runs, paper)
    assert [path.read_text() for path in paper.iterdir()] == ["mine"]

    (paper / name).unlink()
    report(runs, paper)
    report(runs, paper)
    (paper / "report.tex").unlink()  # as in a report of an earlier release
    report(runs, paper)
    (paper / "report.tex").write_text("mine")
    with pytest.raises(InputError, match="is not from an earlier report"):
        report(runs, paper)


def test_a_groups_name_may_start_with_a_tilde(runs, tmp_path):
    assert "Optimal" in report(runs, tmp_path, groups=[f"~Optimal={runs / 'wins'}"])


def test_a_mixture_shows_each_tasks_own_metric_or_says_that_it_has_none(tmp_path):
    scores = {ROOM: 0.5, DOOR_KEY: 0.5}
    run = made_up(tmp_path / "run", scores, **{"env.id": f"{ROOM},{DOOR_KEY}"})
    lengths = {"eval/mean_length": 20, "entropy": 1.5}
    lengths |= {f"eval/{ROOM}/mean_length": 10, f"eval/{DOOR_KEY}/mean_length": 30}
    for name, value in lengths.items():
        log(run, name, [value])

    text = report(run, tmp_path, metric="eval/mean_length")
    by_task = {row["task"]: float(row["metric_value"]) for row in table(tmp_path / "seeds.csv")}
    assert by_task == {ROOM: 10, DOOR_KEY: 30} and "for all of them" not in text
    assert report(run, tmp_path, metric="entropy").count("one entropy for all of them") == 1


def test_a_training_score_is_not_that_of_the_last_updates_few_episodes(tmp_path):
    run = made_up(tmp_path / "run", 0.5, **{"env.num_envs": 8})
    path = run / "metrics.jsonl"
    first, last = map(json.loads, path.read_text().splitlines())
    first |= {"episodes": 9, "mean_return": 0, "success_rate": 0}
    last |= {"episodes": 1, "mean_return": 1, "success_rate": 1}
    path.write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")
    report(run, tmp_path, metric="train/success_rate")
    assert column(tmp_path / "seeds.csv", "metric_value") == ["0.1"]
