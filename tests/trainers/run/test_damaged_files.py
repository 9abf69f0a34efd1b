"""Full disks, damaged files and concurrent processes never lose data or mislead in silence."""

import concurrent.futures
import contextlib
import random
import shutil

import pytest
import torch

import torchgrid
from benchmarks import faults
from tests.helpers import DOOR_KEY, ROOM, SMALL_DOOR_KEY, eager
from tests.release.cases import FILES
from tests.trainers.run.helpers import saved_weights, train_quickly
from torchgrid import InputError
from torchgrid.cli import main
from torchgrid.files import numbered, tensors
from torchgrid.trainers import train
from torchgrid.trainers.run_files import read_metrics


@contextlib.contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_curve_of_a_policy_that_does_not_learn_is_that_of_random_play(tmp_path, capsys):
    settings = {"env.max_steps": 100, "env.num_envs": 256, "ppo.rollout_steps": 48}
    settings |= {"ppo.learning_rate": 1e-9, "train.total_steps": 24_000, "eval.curve_episodes": 512}
    rows = read_metrics(train_quickly(tmp_path, settings, SMALL_DOOR_KEY))
    random_play = torchgrid.Evaluator(SMALL_DOOR_KEY, 2048, max_steps=100, compile=False).run()
    assert [row["curve/step"] for row in rows] == [0, 24576]
    assert max(row.get("mean_return", 0) for row in rows) > 0.3  # only the lucky ones have ended
    for row in rows:
        assert (
            row["curve/mean_return_low"] < row["curve/mean_return"] < row["curve/mean_return_high"]
        )
        assert row["curve/mean_return"] == pytest.approx(random_play.mean_return, abs=0.01)
    printed = capsys.readouterr().err
    assert "PPO with the tuned recipe" in printed
    assert "ppo.learning_rate=1e-09" in printed
    assert "clip" not in printed
    assert "bonuses: first_visit" in printed


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"torchgrid {torchgrid.__version__}\n"


def test_injected_faults_end_in_a_message_or_the_same_weights(tmp_path):
    results = faults.inject_faults(70, tmp_path)
    assert {outcome for _, outcome in results} - {faults.EDITED} == {faults.SAME, faults.REFUSED}
    assert len({kind for kind, _ in results}) == 7


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("run-ppo/checkpoint.pt", lambda path: tensors.load_tensors(path, "checkpoint")["network"]),
        ("bank-generated.pt", lambda path: torchgrid.load_levels(path)._per_level),
        ("snapshot-fetch.pt", lambda path: torchgrid.load_snapshot(path).to_dict()),
        ("episode-padded.json", torchgrid.Episode.load),
    ],
)
def test_a_flipped_bit_gives_the_same_contents_or_a_refusal(name, load, tmp_path, thorough):
    path, expected = tmp_path / "file", load(FILES / name)
    if name.endswith("json"):
        expected.save(path)
    else:
        shutil.copy(FILES / name, path)
    whole, refused = path.read_bytes(), 0
    bits = range(8 * len(whole))
    for bit in bits if thorough else random.Random(0).sample(bits, 300):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            found = load(path)
        except InputError:
            refused += 1
            continue
        if name.endswith("json"):
            assert found == expected
        else:
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert refused > 100


def test_a_full_disk_names_the_file_and_leaves_the_last_good_one(tmp_path):
    levels = torchgrid.generate_levels(DOOR_KEY, 1000)
    levels[:2].save(tmp_path / "bank.pt")
    before = read_files(tmp_path)
    with file_size_limit(9000), pytest.raises(OSError, match=r"too large.*bank\.pt'"):
        levels.save(tmp_path / "bank.pt")
    with file_size_limit(900), pytest.raises(OSError, match=r"too large.*demos'"):
        torchgrid.write_demos(ROOM, 8, tmp_path / "demos", compile=False)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("write", ["write_demos", "write_chats"])
def test_a_dataset_that_fails_to_be_written_leaves_gradients_on(write, tmp_path):
    random_state = torch.get_rng_state()
    with file_size_limit(900), pytest.raises(OSError) as failure:
        getattr(torchgrid, write)("BabyAI-GoToObjS4-v0", 64, tmp_path / "data", compile=False)
    assert failure.value.__traceback__  # It keeps the writer's frames alive, as a notebook does.
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("suffix", ["mp4", "gif", "webm"])
def test_a_video_that_failed_fails_again(suffix, tmp_path):
    env = eager(DOOR_KEY, video_path=tmp_path / f"a.{suffix}", frame_size=128)
    env.render()
    with file_size_limit(1), pytest.raises(OSError):
        for _ in range(400):
            env.reset()
            env.render()
    with pytest.raises(OSError, match="can't write the video"):
        env.render()
    env.close()


def test_a_resume_goes_on_from_the_last_whole_row_and_needs_its_checkpoint(tmp_path):
    run = train_quickly(tmp_path, callbacks=[lambda row, _: row["step"] == 384])
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    train(out=run, resume=True)
    assert [row["step"] for row in read_metrics(run)] == [128, 256, 512, 640]
    assert (run / "metrics.jsonl").read_text().count("\n") == 4

    (run / "checkpoint.pt").unlink()
    before = read_files(run)
    with pytest.raises(InputError, match="has metrics but no checkpoint"):
        train(out=run, resume=True)
    assert read_files(run) == before


def test_a_second_process_is_kept_out_and_home_is_one_place(tmp_path, monkeypatch):
    def intrude(row, policy):
        with pytest.raises(InputError, match="another process"):
            train(out="~/r", resume=True)
        row["intruded"] = 1

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run = train_quickly("~/r", {"eval.episodes": 1, "eval.frame_size": 64}, callbacks=[intrude])
    assert read_metrics(run)[-1]["intruded"]
    assert len(saved_weights("~/r"))
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert (run / "videos").exists()


def test_runs_that_start_together_each_get_a_folder(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        made = pool.map(numbered.make_numbered_folder, [lambda n: tmp_path / "runs" / str(n)] * 64)
    assert len({*made}) == 64


@pytest.mark.parametrize("line", ["#", "a", "#@", "1", "# a", "(", " "])
@pytest.mark.parametrize("before", ["", "#@$.#\n"])
def test_one_endless_line_is_refused(line, before):
    """At this length a pass for each character would take hours."""
    with pytest.raises(InputError):
        torchgrid.parse_levels(before + line * 300_000 + "#")
