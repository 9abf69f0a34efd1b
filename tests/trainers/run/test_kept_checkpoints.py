"""`[train] keep_checkpoints`: which checkpoints stay, and loading and scoring them."""

import itertools
import json
import shutil

import pytest
import torch

from tests.trainers.run.helpers import (
    saved_weights,
    torchrun,
    train_command,
    train_quickly,
    untimed_metrics,
)
from torchgrid import InputError, cli
from torchgrid.trainers import cross_play, evaluate, load_policy, train
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.kept_checkpoints import CheckpointKeeper
from torchgrid.trainers.run_files import kept_checkpoint_path, kept_steps

# Eight updates of 128 steps.
KEEP_THREE = {"train.total_steps": 1024, "train.keep_checkpoints": 3, "eval.curve_episodes": 0}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return train_quickly(tmp_path_factory.mktemp("kept") / "run", KEEP_THREE)


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy of the finished run, which a test may change."""
    return shutil.copytree(finished_run, tmp_path / "run")


def stop_at_step(step):
    return lambda metrics, policy: metrics["step"] >= step


@pytest.mark.quick
def test_the_kept_checkpoints_are_evenly_spaced_and_change_no_weight(finished_run, tmp_path):
    assert kept_steps(finished_run) == [256, 512, 768]
    weights_by_step = {}

    def note_weights(metrics, policy):
        weights_by_step[metrics["step"]] = torch.nn.utils.parameters_to_vector(policy.parameters())

    keep_none = KEEP_THREE | {"train.keep_checkpoints": 0}
    other_run = train_quickly(tmp_path, keep_none, callbacks=[note_weights])
    assert kept_steps(other_run) == []
    assert untimed_metrics(other_run) == untimed_metrics(finished_run)
    for step in (256, 512, 768, 1024):
        policy = load_policy(finished_run, step=step)
        loaded = torch.nn.utils.parameters_to_vector(policy.parameters())
        assert torch.equal(loaded, weights_by_step[step])


@pytest.mark.parametrize("count", [1, 3, 8])
def test_they_are_spread_over_a_run_wherever_it_stops(count, tmp_path, monkeypatch):
    written_steps = []

    def save_empty_file(folder, contents):
        written_steps.append(contents["step"])
        kept_checkpoint_path(folder, contents["step"]).touch()

    monkeypatch.setattr(checkpoint, "save_kept", save_empty_file)
    (tmp_path / "checkpoints").mkdir()
    keeper = CheckpointKeeper(tmp_path, count, total_steps=10_000)
    for step in range(7, 10_000, 7):
        if keeper.wants(step):
            keeper.keep({"step": step})
            keeper.delete_surplus()
        steps = kept_steps(tmp_path)
        assert len(steps) == min(count, step // 7)
        longest_gap = max(b - a for a, b in itertools.pairwise([0, *steps, step]))
        assert longest_gap <= 2 * step / (count + 1) + 7
    marks = [10_000 * (index + 1) / (count + 1) for index in range(count)]
    assert all(0 <= step - mark < 7 for step, mark in zip(steps, marks, strict=True))
    assert len(written_steps) <= 12 * count  # It grows with the logarithm of the 1,428 updates.


def test_a_run_that_stops_early_has_them_too(tmp_path):
    settings = KEEP_THREE | {"train.total_steps": 1e9}
    run = train_quickly(tmp_path, settings, callbacks=[stop_at_step(1280)])
    steps = kept_steps(run)
    assert len(steps) == 3 and steps[0] < 640 < steps[-1] < 1280


def test_a_lengthened_run_spreads_them_again_and_may_keep_its_former_end(run):
    former_weights = saved_weights(run)
    train(out=run, resume=True, settings={"train.total_steps": 2048})
    assert kept_steps(run) == [512, 1024, 1536]
    assert torch.equal(saved_weights(kept_checkpoint_path(run, 1024)), former_weights)


def test_a_resume_may_change_their_number(run):
    train(out=run, resume=True, settings={"train.keep_checkpoints": 1})
    assert kept_steps(run) == [512]
    train(out=run, resume=True, settings={"train.keep_checkpoints": 0})
    assert kept_steps(run) == [512]


@pytest.mark.parametrize("method", ["keep", "delete_surplus"])
def test_a_crash_while_keeping_one_loses_none(method, finished_run, tmp_path, monkeypatch):
    original = getattr(CheckpointKeeper, method)

    def crash_at_step_768(*arguments):
        if checkpoint.load(tmp_path)["progress"]["steps"] == 768:
            raise OSError("the disk is full")
        original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(CheckpointKeeper, method, crash_at_step_768)
        train_quickly(tmp_path, KEEP_THREE)
    assert len(kept_steps(tmp_path)) >= 3
    train(out=tmp_path, resume=True)
    assert kept_steps(tmp_path) == [256, 512, 768]
    assert torch.equal(saved_weights(tmp_path), saved_weights(finished_run))


def test_a_run_can_go_back_to_a_kept_checkpoint(run, finished_run):
    shutil.copy(kept_checkpoint_path(run, 256), run / "checkpoint.pt")
    train(out=run, resume=True, settings={"train.max_seconds": 1e-9})
    assert kept_steps(run) == [256]
    train(out=run, resume=True, settings={"train.max_seconds": None})
    assert kept_steps(run) == [256, 512, 768]
    assert torch.equal(saved_weights(run), saved_weights(finished_run))


def test_a_new_run_leaves_the_kept_checkpoints_of_another_alone(finished_run, tmp_path):
    shutil.copytree(finished_run / "checkpoints", tmp_path / "checkpoints")
    with pytest.raises(InputError, match="already holds a run"):
        train_quickly(tmp_path, KEEP_THREE)


def test_two_processes_keep_them_together(tmp_path):
    torchrun(*train_command(tmp_path, KEEP_THREE | {"train.keep_checkpoints": 1}))
    assert kept_steps(tmp_path) == [512]
    assert len(checkpoint.load(tmp_path, step=512)["ranks"]) == 2


def test_a_step_that_was_not_kept_is_refused_with_those_that_were(run):
    with pytest.raises(InputError, match="one of 256, 512, 768, or its last, 1024"):
        load_policy(run, step=300)
    with pytest.raises(InputError, match="whole number"):
        load_policy(run, step="best")
    with pytest.raises(InputError, match="name the run's folder"):
        load_policy(run / "checkpoint.pt", step=256)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(InputError, match=r"--train\.keep-checkpoints"):
        evaluate(run, step=256)


def test_the_scores_and_videos_of_a_kept_checkpoint_stay_apart_from_the_final_ones(run):
    settings = {"eval.episodes": 2, "eval.videos": 1, "eval.frame_size": 64}
    final_videos = evaluate(run, settings=settings, step=1024)["eval"].videos
    kept_videos = evaluate(run, settings=settings, step=256)["eval"].videos
    assert all(path.name.startswith("eval-step-256") for path in kept_videos)
    assert kept_videos and not set(kept_videos) & set(final_videos)

    flags = ["--episodes", "2", "--eval.videos", "0"]
    assert cli.main(["eval", str(run), "--step", "512", *flags]) == 0
    assert cli.main(["eval", str(kept_checkpoint_path(run, 512)), *flags]) == 0
    saved_steps = {
        path.parent.relative_to(run).as_posix(): json.loads(path.read_text())["step"]
        for path in run.rglob("scores.json")
    }
    assert saved_steps == {
        "evals/1": 1024,
        "evals/step-256/1": 256,
        "evals/step-512/1": 512,
        "evals/step-512/2": 512,
    }


def test_cross_play_takes_a_step(tmp_path):
    settings = KEEP_THREE | {"train.total_steps": 512, "train.keep_checkpoints": 1}
    first = train_quickly(tmp_path / "first", settings, env_id="Foraging-5x5-2p-1f-v3")
    second = shutil.copytree(first, tmp_path / "second")
    (step,) = kept_steps(first)
    cross_play([first, second], out=tmp_path, settings={"eval.episodes": 2}, step=step)
    assert json.loads((tmp_path / "scores.json").read_text())["checkpoint_steps"] == [step, step]
