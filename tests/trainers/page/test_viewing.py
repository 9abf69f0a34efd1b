import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.envs import CatFrames, Compose, DTypeCastTransform

from tests.trainers.helpers import Tempered
from tests.trainers.page.helpers import (
    TASK,
    actions_of,
    episodes_of,
    index_of,
    play_again,
    series_of,
    train_small,
    unpack,
)
from torchgrid import InputError, cli, trainers
from torchgrid.errors import NoEffect
from torchgrid.games import registry
from torchgrid.trainers.page.curves import MAX_POINTS, make_curves
from torchgrid.trainers.run_files import kept_checkpoint_path, kept_steps, read_metrics

FEW = {"episodes": 2, "pick_from": 2}


def test_the_command_writes_a_page_and_replaces_only_a_page(runs, tmp_path, capsys):
    out = tmp_path / "new" / "page.html"
    command = ["view", str(runs / "a"), "--out", str(out), "--level-ids", "3,3,9"]
    for _ in range(2):
        assert cli.main([*command, "--steps", "last", "--eval.greedy"]) == 0
    assert capsys.readouterr().out.endswith(f"the page is in {out}\n")
    page = trainers.Page(out.read_text(encoding="utf-8"), [])
    assert [summary["level_id"] for summary, _ in episodes_of(page)] == ["3", "3", "9"]
    for _, block in episodes_of(page):
        likeliest = unpack(block["agents"][0]["probabilities"]).argmax(1)
        assert actions_of(block).tolist() == likeliest.tolist()

    out.write_text("<p>my notes</p>")
    assert cli.main(command) == 2
    assert out.read_text() == "<p>my notes</p>"


def test_the_scores_are_those_of_evaluate_and_failures_are_picked_from_them(runs, tmp_path):
    run = shutil.copytree(runs / "b", tmp_path / "b")
    report = trainers.evaluate(run, settings={"eval.episodes": 40})["eval"]
    scores = report.per_episode
    page = trainers.view(run, episodes=8, pick_from=40)
    successes = dict(zip(scores["level_id"].tolist(), scores["success"].tolist(), strict=True))
    summaries = [summary for summary, _ in episodes_of(page)]
    outcomes = [summary["outcome"] == "succeeded" for summary in summaries]
    assert outcomes == [successes[int(summary["level_id"])] for summary in summaries]
    assert len(outcomes) == 8 and outcomes.count(False) >= 6
    selection = index_of(page)["policies"][0]["selection"]
    assert f"{int(scores['success'].sum())} succeeded" in selection
    assert f"{report.mean_return:.4g}" in selection


def test_runs_of_different_seeds_show_the_same_levels(runs):
    page = trainers.view(runs, episodes=4, pick_from=16)
    levels = [[summary["level"] for summary, _ in episodes_of(page, run)] for run in (0, 1)]
    assert levels[0] == levels[1]
    other_seed = trainers.view(runs / "a", episodes=4, pick_from=16, seed=9)
    assert {summary["level"] for summary, _ in episodes_of(other_seed)}.isdisjoint(levels[0])


def test_a_checkpoint_is_chosen_by_its_step_or_its_file(runs):
    step = kept_steps(runs / "a")[0]
    by_step = trainers.view(runs, steps=step, **FEW)
    by_file = trainers.view(kept_checkpoint_path(runs / "a", step), **FEW)
    assert [policy["name"] for policy in index_of(by_file)["policies"]] == [f"a at step {step:,}"]
    assert list(episodes_of(by_step)) == list(episodes_of(by_file))


def test_a_users_network_is_needed_only_for_its_own_run(runs, tmp_path):
    run = train_small(tmp_path / "own", network=Tempered)
    page = trainers.view([run, runs / "b"], **FEW)
    assert "--network" in page.notes[0] and len(index_of(page)["policies"]) == 1
    page = trainers.view([run, runs / "b"], network="tests.trainers.helpers:Tempered", **FEW)
    assert page.notes == [] and len(index_of(page)["policies"]) == 2


def test_a_game_that_was_only_evaluated_on_need_not_be_imported(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(registry._games, "OnlyEvaluated-v0", registry.find(TASK))
        settings = {"env.split": "train", "eval.tasks": "OnlyEvaluated-v0", "train.total_steps": 1}
        run = train_small(tmp_path / "run", "MiniGrid-DoorKey-6x6-v0", settings)
    assert trainers.view(run, **FEW).notes == []


def test_a_run_behind_a_transform_plays_behind_it(tmp_path):
    def stack_frames():
        to_float = DTypeCastTransform(torch.uint8, torch.float32, in_keys=["observation"])
        return Compose(to_float, CatFrames(2, dim=-1, in_keys=["observation"]))

    run = train_small(tmp_path / "run", transform=stack_frames)
    assert "transform=" in trainers.view(run, **FEW).notes[0]
    page = trainers.view(run, transform=stack_frames, **FEW)
    assert page.notes == [] and "Value" in series_of(next(episodes_of(page))[1])


def test_q_learning_on_a_mixture_shows_q_values_of_each_task(tmp_path):
    tasks = [TASK, "MiniGrid-LavaGapS5-v0"]
    run = train_small(tmp_path / "run", tasks, algo="pqn")
    page = trainers.view(run, **FEW)
    assert index_of(page)["policies"][0]["action_label"] == "Q-values"
    policy = trainers.load_policy(run)
    for task, (summary, block) in zip(tasks, episodes_of(page), strict=True):
        q_values, values, _ = play_again(policy, task, summary["level_id"], actions_of(block))
        np.testing.assert_allclose(unpack(block["agents"][0]["q_values"]), q_values, atol=1e-5)
        np.testing.assert_allclose(series_of(block)["Value"], values, atol=1e-5)


def test_a_value_that_was_never_trained_is_not_shown(tmp_path):
    settings = {"es.population": 8, "train.total_steps": 1}
    run = train_small(tmp_path / "run", settings=settings, algo="es")
    _, block = next(episodes_of(trainers.view(run, **FEW)))
    assert series_of(block).keys() == {"Reward"} and "no value" in block["note"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": "page.pt"}, "ends in .html"),
        ({"episodes": -1}, "episodes must be"),
        ({"episodes": 8, "pick_from": 4}, "are among them"),
        ({"steps": "first"}, "steps must be"),
        ({"steps": 7}, "step 7"),
        ({"level_ids": []}, "level_ids must be"),
        ({"settings": {"ppo.clip": 1}}, "does not take --ppo.clip"),
        ({"settings": {"eval.gready": True}}, "greedy"),
        ({"settings": {"env.colour": 1}}, "colour"),
        ({"network": "no_such_module:Net"}, "no_such_module"),
    ],
)
def test_a_bad_argument_is_refused(runs, arguments, message):
    with pytest.raises(InputError, match=message):
        trainers.view(runs, **arguments)


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="there is no run in"):
        trainers.view(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"settings": {"eval.fps": 3}},
        {"network": Tempered},
        {"algo": "pqn"},
        {"episodes": 0, "pick_from": 9},
    ],
)
def test_an_argument_without_effect_gets_a_warning(runs, arguments):
    with pytest.warns(NoEffect):
        trainers.view(runs / "b", **(FEW | arguments))


def test_an_argument_that_fits_no_input_gets_a_warning(runs, transcript):
    with pytest.warns(NoEffect, match="only one step"):
        trainers.view(runs / "a" / "checkpoint.pt", steps="all", **FEW)
    with pytest.warns(NoEffect, match="played already"):
        trainers.view(transcript[0], settings={"eval.greedy": True})


def test_a_setting_that_all_runs_share_is_not_among_those_that_differ(runs, tmp_path):
    plain = train_small(tmp_path / "plain", settings={"train.recipe": "plain"})
    differing = index_of(trainers.view([runs / "a", plain], episodes=0))["differing_settings"]
    assert differing == ["train.total_steps"]  # Both override `env.num_envs` and `train.hidden`.


def test_a_game_without_success_has_no_success_rate_between_its_evaluations(tmp_path):
    run = train_small(tmp_path / "run", "rware-tiny-2ag-v2", {"train.total_steps": 1})
    curve_point = {"step": 999, "curve/step": 999, "curve/mean_return": 2, "curve/success_rate": 0}
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(curve_point) + "\n")
    (row,) = index_of(trainers.view(run, episodes=0))["runs"]
    assert (row["mean_return"], row["success_rate"]) == (2, None)


def test_the_evaluation_curve_is_the_logged_one(runs):
    points = [row for row in read_metrics(runs / "a") if "curve/step" in row]
    curve = index_of(trainers.view(runs / "a", episodes=0))["runs"][0]["curves"][
        "curve/mean_return"
    ]
    assert curve["steps"] == [row["curve/step"] for row in points]
    assert curve["values"] == pytest.approx([row["curve/mean_return"] for row in points], 1e-5)


def test_a_long_curve_is_averaged_and_a_nan_leaves_a_gap():
    rows = [{"step": step, "loss": 2.0 * step, "text": "a"} for step in range(3 * MAX_POINTS - 1)]
    rows[0]["loss"] = float("nan")
    curves = make_curves(rows, window_episodes=1)
    assert curves.keys() == {"loss"} and curves["loss"]["averaged"] == 3
    assert curves["loss"]["values"][:3] == [None, 8, 14]
    assert curves["loss"]["steps"][-1] == 3 * MAX_POINTS - 2.5
    json.dumps(curves, allow_nan=False)


def test_curves_alone_need_no_torch(runs):
    code = f"from torchgrid.trainers import view; view({str(runs)!r}, episodes=0); import sys; "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_runs_of_the_last_release_are_shown_with_a_warning_on_their_split():
    with pytest.warns(UserWarning, match="not held out"):
        page = trainers.view(Path(__file__).parents[2] / "release", **FEW)
    notes = [note for policy in index_of(page)["policies"] for note in policy["notes"]]
    assert any("not held out" in note for note in notes)
    assert not [note for note in page.notes if "Error" in note]


def test_wandb_logs_the_page_unchanged(runs, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    page = trainers.view(runs / "b", **FEW)
    with wandb.init(mode="offline", dir=tmp_path) as run:
        run.log({"page": wandb.Html(page.html, inject=False)})
    (logged,) = tmp_path.glob("wandb/offline-*/files/media/html/*.html")
    assert logged.read_text(encoding="utf-8") == page.html


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("GridWorlds-SokobanUndirected-v0", {}),  # Its levels are stored, and differ in size.
        (TASK, {"env.encoding": "rgb", "env.tile_size": 2}),
        (TASK, {"train.recurrent": True, "train.memory": "attention", "train.previous": True}),
        ("rware-tiny-2ag-v2", {"train.share_weights": False}),
    ],
)
def test_other_kinds_of_run_are_shown_in_full(tmp_path, task, settings):
    run = train_small(tmp_path / "run", task, settings | {"train.total_steps": 1})
    page = trainers.view(run, **FEW)
    assert page.notes == []
    assert not [note for note in index_of(page)["policies"][0]["notes"] if "not plotted" in note]
    for summary, block in episodes_of(page):
        assert len(series_of(block)["Value"]) == summary["length"]
