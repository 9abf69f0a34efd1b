import json

import pytest

from tests.helpers import DOOR_KEY, IDS, MULTI_AGENT_IDS, ROOM, decode
from torchgrid.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_list(capsys):
    assert main(["list"]) == 0
    listed = capsys.readouterr().out.split()
    built_in = sorted(IDS + MULTI_AGENT_IDS)
    # Another test in this process may have registered a game of its own.
    assert [env_id for env_id in listed if env_id in built_in] == built_in


def test_train_on_a_drawn_map_then_eval(tmp_path, capsys):
    (tmp_path / "map.txt").write_text("#####\n#A.G#\n#####")
    (tmp_path / "my.ini").write_text("[env]\nlevels = map.txt\ncompile = no\nnum_envs = 32")
    flags = [
        "--config",
        "my.ini",
        "--train.total-steps",
        "1e4",
        "--env.render-mode=1",
        "--seed",
        "3",
    ]
    assert main(["train", ROOM, *flags]) == 0
    (run,) = (tmp_path / "runs").iterdir()
    assert {f.name for f in run.iterdir()} == {
        "config.ini",
        "checkpoint.pt",
        "metrics.jsonl",
        "record.json",
        "curve.png",
        "videos",
    }
    assert "success 100.0%" in capsys.readouterr().out

    assert main(["eval", str(run), "--json", "--view", "agent_persp", "--eval.greedy"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["mean_return"], scores["success_rate"], scores["episodes"]) == (1, 1, 1)
    assert len(decode(scores["videos"][0])) == 3


def test_solve(capsys):
    assert (
        main(["solve", "GridWorlds-SokobanUndirected-v0", "--level", "31", "--video", "a.gif"]) == 0
    )
    assert "solved in 42 steps" in capsys.readouterr().out and len(decode("a.gif")) == 43


@pytest.mark.parametrize(("env_id", "batches"), [(ROOM, "1,8"), (f"{ROOM},{ROOM}", "4,8")])
def test_bench_measures_every_layer(env_id, batches, tmp_path, capsys):
    flags = f"--batch {batches} --layer sim,env,collector,ppo,es --mode eager"
    flags += " --seconds 0.01 --repeats 2 --env.max-steps 5"
    assert main(["bench", env_id, *flags.split(), "--out", "out"]) == 0
    results = json.loads((tmp_path / "out" / "bench.json").read_text())["results"]
    assert len({(row["layer"], row["batch"]) for row in results}) == 10
    assert all(0 < row["lowest"] <= row["steps_per_second"] <= row["highest"] for row in results)
    assert (tmp_path / "out" / "bench.png").exists() and "collector" in capsys.readouterr().out


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train DoorKey-8x8", f"Did you mean {DOOR_KEY}"),
        ("train", "name a game"),
        (f"train {DOOR_KEY} --config nowhere.ini", "nowhere.ini"),
        (f"train {DOOR_KEY} --ppo.gama 1", "--ppo.gama: [ppo] has no key 'gama'"),
        (f"train {DOOR_KEY} --algo pqm", "Did you mean pqn"),
        (f"train {DOOR_KEY} --env.size 2", "size must be"),
        (f"train {DOOR_KEY} --env.device tpu", "not available"),
        (f"train {DOOR_KEY} --algo bc", "needs --bc.data"),
        (f"train {DOOR_KEY} --seeds 4-0", "like 0-4"),
        (f"train {DOOR_KEY} --seeds 0-1e9", "like 0-4"),
        (f"train {DOOR_KEY} --seeds 0-999999999", "number of seeds"),
        (f"train {DOOR_KEY} --init nowhere", "no checkpoint.pt"),
        (f"train {DOOR_KEY},{ROOM}", "'action' is"),
        (f"train {DOOR_KEY},{DOOR_KEY} --env.weights 1", "weights must be 2"),
        ("train nowhere:Mine-v0", "importing nowhere failed"),
        (f"solve {DOOR_KEY},{DOOR_KEY} --video a.mp4", "one task"),
        ("report nowhere", "no run in nowhere"),
        ("demos GridWorlds-Snake-v0 --out d --env.compile no", "random"),
        (f"train {DOOR_KEY} --out /dev/null/run", "/dev/null/run"),
        (f"train {DOOR_KEY} --resume", "needs --out"),
        ("eval nowhere", "no checkpoint.pt"),
        ("list --env.size 3", "does not take"),
        (f"play {ROOM}", "needs a Unix terminal"),
        ("replay /dev/null", "not a whole torchgrid episode"),
        ("solve GridWorlds-Snake-v0", "random"),
        ("bench --batch 0", "--batch"),
        ("bench --device cuda:99", "not available"),
        ("bench --layer gpu", "--layer"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(words, cause, tmp_path, capsys):
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_video_flags_without_a_video_get_a_warning(capsys, recwarn):
    assert main(["solve", ROOM, "--fps", "3"]) == 0
    assert "--fps has no effect" in capsys.readouterr().err + str([w.message for w in recwarn])
