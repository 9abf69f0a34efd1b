"""Reports on made-up runs: their groups, their statistics and their files."""

import csv
import json
import shutil

import numpy as np
import pytest
from scipy import stats

from benchmarks import verdicts
from benchmarks.verdicts import KINDS, Case
from tests.helpers import DOOR_KEY, ROOM, SMALL_DOOR_KEY
from torchgrid.trainers import report
from torchgrid.trainers.config import layers
from torchgrid.trainers.experiments.reports import statistics
from torchgrid.trainers.run import folder

SCORES = ("mean_return", "success_rate")


@pytest.fixture(autouse=True)
def no_figure(request, monkeypatch):
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(
            "torchgrid.trainers.experiments.reports.figure.draw_curves", lambda *_: None
        )


def made_up(run, score, steps=100, **settings):
    """Write the folder of a run that never trained. For a mixture, `score` is a dict by task."""
    run.mkdir(parents=True)
    config = layers.resolve(
        layers.read_flags({"env.id": ROOM, "train.total_steps": 100} | settings)
    )
    folder.write_config(run, config)
    if isinstance(score, dict):
        by_prefix = {f"{task}/": value for task, value in score.items()} | {"": 0}
    else:
        by_prefix = {"": score}
    scores = {
        f"{source}/{prefix}{name}": value
        for source in ("curve", "eval")
        for name in SCORES
        for prefix, value in by_prefix.items()
    }
    rows = [{"step": step, "curve/step": step, "cpu_seconds": 1, **scores} for step in (0, steps)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run


def group(root, label, scores, task=ROOM):
    for seed, score in enumerate(scores):
        settings = {"train.seed": seed, "train.label": label, "env.id": task}
        made_up(root / label / task / str(seed), score, **settings)


def table(path):
    with path.open() as file:
        return [*csv.DictReader(file)]


def reported(root):
    report(root, root / "out")
    return table(root / "out" / "report.csv"), table(root / "out" / "comparisons.csv")


def one_task(scores):
    return {ROOM: dict(enumerate(scores))}


@pytest.mark.draws
def test_a_report_groups_runs_and_names_those_with_a_fault(tmp_path):
    for seed in range(8):
        made_up(tmp_path / f"a/{seed}", seed**2 / 100, **{"train.seed": seed})
        made_up(tmp_path / f"b/{seed}", 0.9 + seed / 100, **{"train.seed": seed, "ppo.clip": 0.3})
    made_up(tmp_path / "c", 0.1, **{"ppo.clip": 0.4})
    made_up(tmp_path / "crashed", 9, steps=50, **{"train.seed": 9})
    shutil.copytree(tmp_path / "a/0", tmp_path / "twin")
    with (tmp_path / "a/1/metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    rows, (apart, unsure) = reported(tmp_path)

    assert [row["runs"] for row in rows] == ["8", "8", "1"] and rows[0]["group"] == "ppo.clip = 0.2"
    assert float(rows[0]["mean_return"]) == pytest.approx(140 / 800)
    assert float(rows[0]["iqm_return"]) == pytest.approx((4 + 9 + 16 + 25) / 400)
    assert [*apart] == ["first", "second", "difference", "low", "high", "differs"]
    assert (apart["first"], apart["differs"], unsure["differs"]) == (
        "ppo.clip = 0.3",
        "true",
        "false",
    )
    text = (tmp_path / "out" / "report.md").read_text()
    assert "crashed is left out" in text and "twin is left out" in text and "a/1: the last" in text
    assert (tmp_path / "out" / "curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.draws
def test_a_name_stays_text(tmp_path):
    run = made_up(tmp_path / "run", 1)
    name = "=HYPERLINK($a$|<b>)"
    (run / "config.ini").write_text((run / "config.ini").read_text().replace(ROOM, name))
    assert r"\$a\$\|\<b\>" in report(run, tmp_path)
    assert f"'{name}" in (tmp_path / "report.csv").read_text()


def test_a_mixtures_run_counts_once(tmp_path):
    tasks = SMALL_DOOR_KEY, DOOR_KEY
    for label, scores in (("a", (0.9, 0.8)), ("b", (0.2, 0.1))):
        group(tmp_path, label, [dict.fromkeys(tasks, x) for x in scores], ",".join(tasks))
    rows, (pair,) = reported(tmp_path)
    assert {row["runs"] for row in rows} == {"2"} and pair["differs"] == "false"
    assert float(rows[0]["mean_return_low"]) == pytest.approx(float(rows[1]["mean_return_low"]))


def test_each_task_weighs_the_same(tmp_path):
    group(tmp_path, "a", [0.84] * 8, SMALL_DOOR_KEY)
    group(tmp_path, "a", [0.0] * 2, DOOR_KEY)
    group(tmp_path, "b", [0.91] * 5, SMALL_DOOR_KEY)
    group(tmp_path, "b", [0.13] * 5, DOOR_KEY)
    rows, (pair,) = reported(tmp_path)
    assert float(rows[0]["mean_return"]) == pytest.approx(0.42)
    assert (pair["first"], float(pair["difference"])) == ("train.label = b", pytest.approx(0.1))


def test_a_group_does_not_win_by_leaving_out_the_hard_task(tmp_path):
    group(tmp_path, "a", [0.8, 0.81, 0.82], SMALL_DOOR_KEY)
    group(tmp_path, "b", [0.9, 0.91, 0.92], SMALL_DOOR_KEY)
    group(tmp_path, "b", [0] * 3, DOOR_KEY)
    assert reported(tmp_path)[1][0]["first"] == "train.label = b"
    assert f"on {SMALL_DOOR_KEY} alone" in (tmp_path / "out" / "report.md").read_text()


def test_three_seeds_can_give_a_verdict_and_two_cannot():
    wins, failures = [0.97, 0.96, 0.975], [0.0] * 3
    found = statistics.compare(one_task(wins), one_task(failures))
    welch = stats.ttest_ind_from_stats(np.mean(wins), np.std(wins, ddof=1), 3, 0, 0, 3, False)
    assert found.differs and welch.pvalue < 0.05
    assert statistics.compare(one_task([0.97] * 3), one_task(failures)).differs
    two = statistics.compare(one_task(wins[:2]), one_task(failures[:2]))
    assert not two.differs and np.isnan(two.difference.low) and "luck" in two.reason


def test_the_interval_of_a_difference_is_scipys():
    first, second = np.random.default_rng(0).normal([[2], [0]], [[1], [3]], (2, 8))
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    found = statistics.compare(one_task(first), one_task(second)).difference
    assert found[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("kind", KINDS)
def test_equal_groups_seldom_differ_and_a_large_shift_is_found(kind):
    for case in ((2, 2), (3, 2, 5, 0.8), (4, 3), (5, 10, 2, 0.0), (8, 10)):
        assert verdicts.false_verdicts(Case(kind, *case), 500) <= 0.06
    assert min(verdicts.power(Case(kind, 6, groups), 300).reports for groups in (2, 10)) >= 0.9
    assert min(verdicts.coverage(Case(kind, seeds, 1), 500) for seeds in (2, 3, 10)) >= 0.94


def test_the_simulation_notices_a_plain_t_test(monkeypatch):
    monkeypatch.setattr(statistics, "_p_value_of_split", lambda *_: 0)
    assert verdicts.false_verdicts(Case("all or nothing", 2), 500) > 0.1


def test_unequal_numbers_of_seeds_give_no_more_false_verdicts():
    for to_score in KINDS.values():
        scores = to_score(np.random.default_rng(0).normal(size=(1000, 12)))
        found = [statistics.compare(one_task(x[:2]), one_task(x[2:])).differs for x in scores]
        assert np.mean(found) <= 0.06


def test_linked_folders_are_read_once(tmp_path):
    group(tmp_path, "elsewhere", [0.1, 0.2])
    (root := tmp_path / "root").mkdir()
    for name, target in (
        ("a", "../elsewhere"),
        ("b", "../elsewhere"),
        ("loop", "."),
        ("x", "gone"),
    ):
        (root / name).symlink_to(target)
    assert [row["runs"] for row in reported(root)[0]] == ["2"]
    assert "x is left out: it is a link" in (root / "out" / "report.md").read_text()


def test_a_key_with_no_effect_does_not_split_a_group(tmp_path):
    for seed in range(2):
        made_up(tmp_path / str(seed), 0.5, **{"train.seed": seed, "es.sigma": 1 + seed})
    assert [row["group"] for row in reported(tmp_path)[0]] == ["all runs"]


@pytest.mark.parametrize(
    ("curve_episodes", "reason"), [(0, "curve_episodes is 0"), (8, "holds no point of one")]
)
def test_a_report_gives_the_true_reason_why_a_mixture_has_no_curve(
    tmp_path, curve_episodes, reason
):
    settings = {"env.id": f"{DOOR_KEY},{SMALL_DOOR_KEY}", "eval.curve_episodes": curve_episodes}
    run = made_up(tmp_path / "run", {DOOR_KEY: 0.5, SMALL_DOOR_KEY: 0.5}, **settings)
    metrics = run / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("curve/", "other/"))
    reported(tmp_path)
    assert reason in (tmp_path / "out" / "report.md").read_text()
