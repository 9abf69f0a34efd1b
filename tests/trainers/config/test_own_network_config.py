"""A run with a user's network does not claim the settings of the built-in one."""

import json

import pytest

from tests.trainers.run.test_stored_meaning import EMPTY, TINY, AnyCodes
from torchgrid import InputError
from torchgrid.errors import NoEffect
from torchgrid.trainers import evaluate, load_policy, run_files, train
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.schema import NETWORK_KEYS
from torchgrid.trainers.run import checkpoint


@pytest.fixture
def run(tmp_path, capsys):
    settings = TINY | {"train.encoder": "maze"}
    return train(EMPTY, tmp_path / "run", settings=settings, network=AnyCodes)


def network_keys_in(run):
    return {key for _, key in ini.read_file(run / "config.ini")} & {*NETWORK_KEYS}


def test_nothing_that_it_writes_or_prints_has_those_keys(run, capsys):
    evaluate(run, network=AnyCodes)
    scored_with = json.loads((run / "evals" / "1" / "scores.json").read_text())["settings"]
    saved, printed = checkpoint.load(run)["config"]["train"], capsys.readouterr().err
    assert not network_keys_in(run) and saved["own_network"]
    assert "your own code: network" in printed and "maze" not in printed
    for key in NETWORK_KEYS:
        assert key not in saved and f"train.{key}" not in [*scored_with, *printed.split()]


def test_it_resumes_with_its_network_and_not_without(run):
    longer = TINY | {"train.total_steps": 64}
    with pytest.raises(InputError, match="without the run's own network"):
        train(out=run, resume=True, settings=longer)
    train(out=run, resume=True, settings=longer, network=AnyCodes)
    assert checkpoint.load(run)["progress"]["steps"] == 64 and not network_keys_in(run)


def test_it_needs_its_network_even_if_it_was_killed_before_its_first_checkpoint(run):
    (run / run_files.CHECKPOINT_FILE).unlink()
    (run / "metrics.jsonl").write_text("")
    with pytest.raises(InputError, match="without the run's own network"):
        train(out=run, resume=True)


@pytest.mark.filterwarnings("error::torchgrid.errors.NoEffect")
def test_its_config_repeats_it(tmp_path):
    settings = {
        key: value for key, value in TINY.items() if key not in ("train.hidden", "eval.videos")
    }
    run = train(EMPTY, tmp_path / "run", settings=settings, network=AnyCodes)
    again = train(out=tmp_path / "again", config=run / "config.ini", network=AnyCodes)
    assert (again / "config.ini").read_text() == (run / "config.ini").read_text()
    first, second = (checkpoint.load(each)["network"]["layer.weight"] for each in (run, again))
    assert first.equal(second)


def test_its_config_with_no_network_gives_the_recipes_and_says_so(run, tmp_path):
    with pytest.warns(NoEffect, match="no network= or --network is given"):
        built_in = train(out=tmp_path / "built-in", config=run / "config.ini")
    assert network_keys_in(built_in) == {*NETWORK_KEYS}
    assert load_policy(built_in).module.network.memory_size > 0


def test_another_run_starts_from_it(run, tmp_path):
    later = train(EMPTY, tmp_path / "later", init=run, settings=TINY, network=AnyCodes)
    assert not network_keys_in(later)
