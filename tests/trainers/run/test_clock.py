"""A run says where its time went."""

import time

from tests.trainers.run.helpers import train_quickly
from torchgrid.compiler.scope import compiling
from torchgrid.trainers.run.clock import RunClock
from torchgrid.trainers.run_files import read_metrics


def test_each_second_counts_for_exactly_one_activity(monkeypatch):
    now = 100.0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    clock = RunClock(start_time=99)
    clock.switch_to("other")
    with clock.timing("evaluation"):
        now += 2
        with clock.timing("videos"):
            now += 4
            with compiling(), compiling():
                now += 8
    now += 16
    assert clock.describe() == (
        "31.0 s by the clock:\n  start-up 1.0, compiling 8.0, updates 0.0, evaluation 2.0, "
        "videos 4.0, other 16.0"
    )


def test_a_run_prints_its_times_and_logs_them_in_its_last_row(tmp_path, capsys):
    run = train_quickly(tmp_path, {"eval.episodes": 1, "eval.frame_size": 64})
    *earlier_rows, last_row = read_metrics(run)
    for activity in ("start_up", "updates", "evaluation", "videos", "other"):
        assert last_row[f"clock/{activity}"] > 0
    assert not any("clock/updates" in row for row in earlier_rows)
    assert "s by the clock:\n  start-up" in capsys.readouterr().err
