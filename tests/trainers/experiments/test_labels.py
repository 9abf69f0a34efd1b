"""How a report names each group, and its recipe, bonuses and priors."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOM, SMALL_DOOR_KEY
from tests.trainers.experiments.test_reports import made_up, no_figure, reported  # noqa: F401
from tests.trainers.run.helpers import train_quickly
from torchgrid.trainers import Bonus, Settings, train
from torchgrid.trainers.experiments.reports.groups import differing_settings
from torchgrid.trainers.experiments.reports.results import read_setup
from torchgrid.trainers.run_files import read_metrics

RELEASE = Path(__file__).parents[2] / "release"
# None of these is an override of how a recipe learns. The run takes one update.
SHORT = {
    "env.compile": False,
    "env.max_steps": 4,
    "train.total_steps": 1,
    "eval.episodes": 0,
    "eval.curve_episodes": 2,
    "log.progress": False,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A real run of two recipes on two families of games, in `RECIPE/TASK`."""
    root = tmp_path_factory.mktemp("recipes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchgrid.trainers.curve_plot.draw", lambda *_: None)
        for recipe in ("plain", "tuned"):
            for task in (SMALL_DOOR_KEY, ROOM):
                train(task, root / recipe / task, settings=SHORT | {"train.recipe": recipe})
    return root


@pytest.fixture
def copy(trained, tmp_path):
    """Copy a run of a recipe on DoorKey, with other values of some keys in its config."""

    def copy_run(recipe, name, **values):
        run = shutil.copytree(trained / recipe / SMALL_DOOR_KEY, tmp_path / name)
        text = (run / "config.ini").read_text()
        for key, value in values.items():
            text, count = re.subn(rf"(?m)^{key} = .*", f"{key} = {value}", text)
            assert count == 1
        (run / "config.ini").write_text(text)
        return run

    return copy_run


def edit_record(run, edit):
    record = json.loads((run / "record.json").read_text())
    edit(record)
    (run / "record.json").write_text(json.dumps(record))


def by_group(root):
    """Return the first row of each group, which is on all its tasks."""
    rows = {}
    for row in reported(root)[0]:
        rows.setdefault(row["group"], row)
    return rows


@pytest.mark.quick
def test_recipes_go_by_their_names_although_their_values_depend_on_the_task(trained):
    rows = by_group(trained)
    assert {name: row["runs"] for name, row in rows.items()} == {
        "train.recipe = plain": "2",
        "train.recipe = tuned": "2",
    }
    plain, tuned = rows.values()
    assert (plain["bonuses"], plain["priors"]) == ("none", "none")
    assert plain["recipe"].startswith("plain, with train.total_steps = 1")
    assert f"first_visit, new_objects (on {SMALL_DOOR_KEY})" in tuned["bonuses"]
    assert f"object_prior, the bonus new_objects (on {SMALL_DOOR_KEY})" in tuned["priors"]


def test_a_recipes_name_comes_with_its_overrides_even_if_all_groups_share_them(copy, tmp_path):
    copy("plain", "a", clip=0.3)
    copy("plain", "b", clip=0.3, explore="first_visit", bonus=0.1)
    copy("tuned", "c", clip=0.3)
    rows = by_group(tmp_path)
    with_bonuses = (
        "train.recipe = plain; ppo.explore = first_visit; ppo.bonus = 0.1; ppo.clip = 0.3"
    )
    assert [*rows] == [
        "train.recipe = plain; ppo.clip = 0.3",
        with_bonuses,
        "train.recipe = tuned; ppo.clip = 0.3",
    ]
    assert rows[with_bonuses]["bonuses"] == "first_visit, new_cells (ppo.bonus = 0.1)"
    assert "ppo.bonus = 0.1; ppo.clip = 0.3" in rows[with_bonuses]["recipe"]


def test_groups_of_one_recipe_go_by_the_keys_that_differ(copy, tmp_path):
    copy("plain", "a", clip=0.3)
    copy("plain", "b", clip=0.3, gamma=0.5)
    assert [*by_group(tmp_path)] == ["ppo.gamma = 0.99", "ppo.gamma = 0.5"]


def test_a_recipe_that_a_release_changed_is_two_groups(copy, tmp_path):
    copy("tuned", "a")
    copy("plain", "b")
    later = copy("plain", "c", gamma=0.5, seed=1)
    edit_record(later, lambda record: record["recipe"]["values"].update({"ppo.gamma": "0.5"}))
    assert [*by_group(tmp_path)][1:] == [
        "train.recipe = plain; ppo.gamma = 0.99",
        "train.recipe = plain; ppo.gamma = 0.5",
    ]


def test_keys_that_change_no_weight_and_an_older_record_split_no_group(copy, tmp_path):
    edit_record(copy("tuned", "a"), lambda record: record.pop("recipe"))
    copy("tuned", "b", seed=1, episodes=4, keep_checkpoints=3, overlay="true")
    copy("tuned", "c", seed=2, episodes=4)
    config = tmp_path / "a" / "config.ini"
    config.write_text(config.read_text().replace("\nepisodes = 0", "\nepisodes = 4"))
    (row,) = by_group(tmp_path).values()
    assert row["runs"] == "3" and row["recipe"].startswith("tuned")


@pytest.mark.parametrize(
    ("run", "recipe"), [("files/run-ppo", "none"), ("second/recipe", "not recorded")]
)
def test_no_recipe_is_claimed_for_a_run_of_an_earlier_release(copy, tmp_path, run, recipe):
    copy("plain", "new")
    earlier = shutil.copytree(RELEASE / run, tmp_path / "old")
    last_row = read_metrics(earlier)[-1] | {"finished": 1}
    last_row |= {"eval/mean_return": 0, "eval/success_rate": 0}
    (earlier / "metrics.jsonl").write_text(json.dumps(last_row))
    new, old = by_group(tmp_path).values()
    assert new["group"].startswith("train.recipe = plain") and "recipe" not in old["group"]
    assert (old["recipe"], old["priors"]) == (recipe, "not recorded")


@pytest.mark.parametrize(
    ("algo", "task", "recipe"),
    [
        ("es", "MiniGrid-LavaGapS7-v0", "none"),
        ("es", ROOM, "tuned"),  # That recipe has a preset for this task.
        ("pqn", ROOM, "tuned"),
    ],
)
def test_only_an_algorithm_that_reads_a_recipe_has_one(tmp_path, algo, task, recipe):
    train_quickly(tmp_path, {"train.total_steps": 1}, task, algo=algo)
    assert reported(tmp_path)[0][0]["recipe"].partition(",")[0] == recipe


def test_a_shaped_reward_is_named_only_where_the_game_has_one(copy, tmp_path):
    copy("tuned", "a", explore="none")
    assert by_group(tmp_path)["all runs"]["bonuses"] == "none"
    train_quickly(tmp_path / "b", {"train.total_steps": 1}, "Overcooked-cramped_room-v2")
    assert by_group(tmp_path / "b")["all runs"]["bonuses"] == "the game's shaped reward"


def test_unfinished_runs_have_differing_settings_too(copy):
    runs = [copy("plain", "a"), copy("tuned", "b", gamma=0.5, seed=1)]
    (runs[0] / "metrics.jsonl").unlink()
    assert differing_settings([read_setup(run, []) for run in runs]) == [
        {"train.recipe": "plain"},
        {"train.recipe": "tuned", "ppo.gamma": "0.5"},
    ]


class Constant(Bonus):
    class Settings(Settings):
        weight: float = 0.01
        unchanged: int = 3

    def forward(self, rollout):
        return 0 * rollout.reward + self.settings.weight, {"weight": self.settings.weight}


def test_a_users_bonus_goes_by_its_name_and_its_differing_keys(tmp_path):
    plain = {"train.total_steps": 1, "train.recipe": "plain"}
    train_quickly(tmp_path / "a", plain)
    for weight in (0.1, 0.2):
        settings = plain | {"constant.weight": weight}
        train_quickly(tmp_path / f"b/{weight}", settings, bonus=Constant)
    assert {name: row["bonuses"] for name, row in by_group(tmp_path).items()} == {
        "train.bonuses = none": "none",
        "train.bonuses = constant; constant.weight = 0.1": "constant",
        "train.bonuses = constant; constant.weight = 0.2": "constant",
    }


def test_code_that_differs_is_numbered_and_never_shown_as_a_hash(tmp_path):
    rewards = [
        lambda rollout: rollout.reward.abs(),
        lambda rollout: rollout.reward.neg(),
    ]
    for index, reward in enumerate(rewards):
        train_quickly(tmp_path / str(index), {"train.total_steps": 1}, reward=reward)
    assert [*by_group(tmp_path)] == [
        f"reward = <lambda> (<lambda>:code = version {number})" for number in (1, 2)
    ]
    assert f"| {tmp_path / '1'} |" in (tmp_path / "out" / "report.md").read_text().replace("\\", "")
