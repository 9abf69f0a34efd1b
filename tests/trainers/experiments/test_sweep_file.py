"""A sweep keeps the config that it began with, in `sweep.json`."""

import json

import pytest

from tests.helpers import ROOM
from torchgrid import InputError
from torchgrid.trainers import sweep
from torchgrid.trainers.config import ini, layers, recipe
from torchgrid.trainers.experiments.sweeps import sweep_file
from torchgrid.trainers.experiments.sweeps.ranges import Range

SETTINGS = layers.read_flags({"env.id": ROOM, "ppo.entropy": 0.02})
RANGES = {"ppo.clip": Range((0.1, 0.3), "float")}


@pytest.fixture
def path(tmp_path):
    """Begin a sweep in `tmp_path`, and return its file."""
    sweep_file.create_or_check(tmp_path, SETTINGS, RANGES)
    return tmp_path / sweep_file.SWEEP_FILE


def continue_sweep(path, settings=SETTINGS, ranges=RANGES):
    """Check the sweep as `sweep` does, and return the config that it goes on with."""
    settings = sweep_file.keep_original_defaults(path.parent, settings)
    sweep_file.create_or_check(path.parent, settings, ranges)
    return recipe.resolve_with_defaults(settings)


def test_the_file_has_a_version_and_every_key(path):
    contents = json.loads(path.read_text())
    assert (contents["format"], contents["version"]) == ("torchgrid sweep", 2)
    config = layers.from_config(recipe.resolve_with_defaults(SETTINGS))
    assert contents["config"].keys() == {f"{section}.{key}" for section, key in config}


def test_a_changed_recipe_does_not_change_a_sweep_that_has_begun(path, monkeypatch, capsys):
    original = continue_sweep(path)
    assert not capsys.readouterr().err
    monkeypatch.setitem(recipe._FOR_EVERY_TASK, "gamma", 0.5)
    monkeypatch.setitem(recipe._FOR_EVERY_TASK, "train.layer_norm", True)
    assert continue_sweep(path).values() == original.values()
    assert "as it began, with ppo.gamma = 0.98, train.layer_norm = false" in capsys.readouterr().err


def test_a_changed_default_of_the_schema_does_not_change_it_either(path):
    path.write_text(path.read_text().replace('"train.hidden": [', '"train.hidden": [3,'))
    assert continue_sweep(path).train.hidden[0] == 3


@pytest.mark.parametrize(
    "change",
    [{"ppo.entropy": 0.5}, {"env.width": 9}, {"train.algo": "es"}, {"env.id": "BabyAI-GoTo-v0"}],
)
def test_other_settings_are_refused(path, change):
    with pytest.raises(InputError, match="other settings or ranges"):
        continue_sweep(path, SETTINGS | layers.read_flags(change))


def test_other_ranges_are_refused(path):
    with pytest.raises(InputError, match="other settings or ranges"):
        continue_sweep(path, ranges={"ppo.clip": Range((0.1, 0.3), "float", log=True)})


@pytest.mark.parametrize("text", ["", "3", "[]", "[1, 2]", "{}", '{"format": "other"}'])
def test_a_damaged_file_is_named(path, text):
    path.write_text(text)
    with pytest.raises(InputError, match=r"sweep\.json is damaged"):
        continue_sweep(path)


def test_a_newer_file_is_refused(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    with pytest.raises(InputError, match="newer torchgrid"):
        continue_sweep(path)


def test_a_sweep_takes_no_resume(tmp_path):
    (tmp_path / "a.ini").write_text("[sweep]\nppo.clip = 0.1 .. 0.3")
    with pytest.raises(TypeError, match="resume"):
        sweep(ROOM, tmp_path / "a.ini", 1, tmp_path, resume=True)


def test_a_sweep_from_before_the_recipes_goes_on(path):
    contents = json.loads(path.read_text())
    contents["config"]["train.object_prior"] = None  # The network decided it then.
    del contents["config"]["train.recipe"], contents["config"]["train.emphasise_rare"]
    path.write_text(json.dumps(contents))
    config = continue_sweep(path)
    assert (config.train.recipe, config.train.object_prior) == ("tuned", None)


@pytest.mark.parametrize(
    ("range_line", "options"),
    [("train.recipe = plain, general", {}), ("ppo.clip = 0.1 .. 0.3", {"recipe": "plain"})],
)
def test_a_recipe_that_a_full_config_would_override_is_refused(tmp_path, range_line, options):
    file = tmp_path / "sweep.ini"
    full_config = ini.to_text(recipe.resolve_with_defaults(SETTINGS))
    file.write_text(f"{full_config}\n[sweep]\n{range_line}\n")
    with pytest.raises(InputError, match="sets every key"):
        sweep(ROOM, config=file, out=tmp_path / "out", trials=1, **options)


def test_a_given_bonus_is_added_to_those_of_the_file(tmp_path):
    file = tmp_path / "sweep.ini"
    file.write_text("[train]\nbonuses = rare_visit\n[sweep]\nppo.clip = 0.1 .. 0.3\n")
    settings = {"env.compile": False, "env.num_envs": 4, "env.max_steps": 5}
    settings |= {"train.total_steps": 128, "eval.episodes": 2}
    root = sweep(
        ROOM,
        config=file,
        out=tmp_path / "out",
        trials=1,
        confirm=0,
        jobs=1,
        settings=settings,
        bonus="e3b",
    )
    best = ini.read_file(root / "best.ini")
    assert layers.added_bonus_names(best) == ["rare_visit", "e3b"]
