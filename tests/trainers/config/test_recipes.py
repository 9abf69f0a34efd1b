"""The recipes `plain`, `general` and `tuned`."""

import pytest
import torch
from torchrl.envs import RewardScaling

import torchgrid
from tests.trainers.helpers import weights
from torchgrid.errors import InputError, NoEffect
from torchgrid.trainers import Network, load_policy, train
from torchgrid.trainers.config import ini, layers
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.networks.rare_symbols import emphasise_rare_symbols
from torchgrid.trainers.run.factory import make_algorithm
from torchgrid.trainers.run.recipe_record import describe_recipe
from torchgrid.trainers.run.user_code import UserCode
from torchgrid.trainers.run_files import read_metrics

DOOR_KEY = "MiniGrid-DoorKey-8x8-v0"
ONE_OF_EACH_FAMILY = (
    DOOR_KEY,
    "BabyAI-GoToLocal-v0",
    "GridWorlds-Snake-v0",
    "XLand-MiniGrid-R1-9x9-v0",
    "Overcooked-cramped_room-v2",
)
SHORT = {
    "env.compile": False,
    "env.num_envs": 8,
    "train.total_steps": 256,
    "eval.episodes": 0,
    "eval.curve_episodes": 0,
}


def resolve(env_id, recipe, settings=None):
    flags = {"env.id": env_id, "train.recipe": recipe} | (settings or {})
    return resolve_with_defaults(layers.read_flags(flags))


@pytest.mark.quick
@pytest.mark.parametrize("env_id", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize(
    "settings", [{}, {"train.recurrent": True}, {"ppo.anneal": True}, {"train.total_steps": 1e9}]
)
def test_no_other_setting_brings_a_bonus_prior_barrier_or_restart_back_to_plain(env_id, settings):
    config = resolve(env_id, "plain", settings)
    assert not config.bonus_names()
    assert (config.train.object_prior, config.train.emphasise_rare) == (False, False)
    assert (config.train.encoder, config.train.grounding) == ("auto", False)
    assert (config.ppo.barrier, config.ppo.shaped_weight) == (0, 0)
    assert (config.ppo.anneal_steps, config.ppo.late_steps) == (None, None)


def test_plain_is_the_same_ppo_on_every_task():
    sections = [resolve(env_id, "plain").ppo for env_id in ONE_OF_EACH_FAMILY]
    assert all(section == sections[0] for section in sections)


@pytest.mark.parametrize("algo", ["ppo", "pqn", "es"])
@pytest.mark.parametrize("env_id", ONE_OF_EACH_FAMILY[:4])
def test_general_has_no_prior(env_id, algo):
    config = resolve(env_id, "general", {"train.algo": algo})
    assert "new_objects" not in config.bonus_names()
    assert config.train.object_prior is False
    assert config.train.encoder in ("auto", "mlp")


def test_general_leaves_out_a_games_shaped_reward():
    assert resolve("Overcooked-cramped_room-v2", "tuned").ppo.shaped_weight == 1
    assert resolve("Overcooked-cramped_room-v2", "general").ppo.shaped_weight == 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.recurrent": False},
        {"train.encoder": "conv"},
        {"env.encoding": "one_hot"},
        {"env.view_size": 17},
        {"env.view_size": 17, "train.encoder": "mlp"},
        {"env.id": "GridWorlds-Snake-v0"},
        {"env.id": "XLand-MiniGrid-R1-9x9-v0"},
    ],
)
def test_the_config_says_whether_the_network_has_the_object_prior(settings):
    settings = settings | {"env.compile": False, "env.num_envs": 4}
    config = resolve(DOOR_KEY, "tuned", settings)
    left_open = resolve(DOOR_KEY, "tuned", settings | {"train.object_prior": None})
    assert config.train.object_prior is make_algorithm(left_open).network.object_prior


@pytest.mark.parametrize(
    ("recipe", "bonuses"),
    [("plain", set()), ("general", {"first_visit", "new_events", "irreversible"})],
)
def test_a_runs_config_file_repeats_the_run(recipe, bonuses, tmp_path):
    first = train(DOOR_KEY, tmp_path / "first", recipe=recipe, settings=SHORT)
    again = train(None, tmp_path / "again", config=first / "config.ini")
    assert ini.read_file(first / "config.ini")["train", "recipe"].value == recipe
    logged = {key for key in read_metrics(again)[-1] if key.startswith("bonus/")}
    assert logged == {f"bonus/{name}" for name in bonuses}
    assert torch.equal(weights(load_policy(first)), weights(load_policy(again)))


def test_a_recipe_beside_a_whole_config_file_is_refused(tmp_path):
    tuned = train(DOOR_KEY, tmp_path / "tuned", settings=SHORT)
    with pytest.raises(InputError, match="sets every key that the recipe plain would"):
        train(None, tmp_path / "plain", config=tuned / "config.ini", recipe="plain")
    train(None, tmp_path / "same", config=tuned / "config.ini", recipe="tuned")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.algo": "pqn"}, "textbook PPO"),
        ({"train.algo": "es"}, "textbook PPO"),
        ({"train.format": 1}, "needs a later"),
    ],
)
def test_a_recipe_that_would_not_be_followed_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(DOOR_KEY, "plain", settings)


def test_only_rare_symbols_get_larger_weights():
    sim = torchgrid.make(DOOR_KEY, 4, compile=False).sim
    network = Network(sim)
    before = network.encoder.weight.detach().clone()
    emphasise_rare_symbols(network, sim, seed=0)
    after = network.encoder.weight.detach().unflatten(0, (49, -1))
    unseen, empty, wall, door, key, goal = 0, 1, 2, 4, 5, 8
    common = [unseen, empty, wall]
    assert torch.equal(after[:, common], before.view_as(after)[:, common])
    assert after[:, [door, key, goal]].std() > 7 * before.std()


def test_rare_symbols_depend_neither_on_a_reward_transform_nor_on_the_order_of_tasks():
    def first_layer(tasks, **user_code):
        config = resolve(tasks, "general", SHORT)
        return make_algorithm(config, UserCode.from_arguments(**user_code)).network.encoder.weight

    scaled = first_layer(DOOR_KEY, transform=lambda: RewardScaling(0.0, 2.0))
    assert torch.equal(scaled, first_layer(DOOR_KEY))
    lava = "MiniGrid-LavaCrossingS9N3-v0"
    assert torch.equal(first_layer(f"{DOOR_KEY},{lava}"), first_layer(f"{lava},{DOOR_KEY}"))


def test_emphasising_rare_symbols_in_a_convolution_gets_a_warning():
    sim = torchgrid.make(DOOR_KEY, 4, compile=False).sim
    with pytest.warns(NoEffect, match="emphasise_rare"):
        emphasise_rare_symbols(Network(sim, encoder="conv"), sim, seed=0)


@pytest.mark.parametrize("recipe", ["tuned", "general"])
def test_a_run_of_dagger_records_the_recipe_that_chose_its_network(recipe):
    config = resolve("BabyAI-BossLevel-v0", recipe, {"train.algo": "bc", "bc.dagger": True})
    entry = describe_recipe(config, torch.nn.Identity())
    assert entry["name"] == recipe
    assert entry["values"]["train.encoder"] == {"tuned": "maze", "general": "film"}[recipe]
