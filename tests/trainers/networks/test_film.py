"""The encoder "film", in which each cell attends to the words of the mission."""

import pytest
import torch
from torch.nn import functional

from tests.helpers import SMALL_DOOR_KEY, eager
from tests.trainers.helpers import learner_for, weights
from tests.trainers.twins import Twins
from torchgrid import InputError
from torchgrid.trainers import Network, ObservationEncoder, threads
from torchgrid.trainers.config import layers
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.fast.tracing import NetworkTrace
from torchgrid.trainers.networks.film import WordEncoder
from torchgrid.trainers.networks.traits import network_traits

BOSS = "BabyAI-BossLevel-v0"
GO_TO = "BabyAI-GoToLocalS5N2-v0"
FILM = {"train.encoder": "film"}


@pytest.fixture(scope="module")
def boss():
    return eager(BOSS, 12).sim


@pytest.fixture
def encoder(boss):
    torch.manual_seed(0)
    return ObservationEncoder(boss, 16, "film")


@pytest.mark.quick
def test_padding_changes_nothing_so_any_mission_length_fits(boss, encoder):
    observed = boss.observe()
    longest = int((observed["mission"] != 0).sum(1).max())
    for length in (longest, 200):
        mission = functional.pad(observed["mission"], (0, length - observed["mission"].shape[1]))
        torch.testing.assert_close(encoder(observed | {"mission": mission}), encoder(observed))
    short = ObservationEncoder(eager(GO_TO, 2).sim, 16, "film")
    short.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(short(observed), encoder(observed))
    assert network_traits(short).reads_any_mission_length


def test_the_keys_are_a_convolution_over_the_words():
    torch.manual_seed(0)
    words = WordEncoder(num_words=7, key_width=5, value_width=4)
    missions = torch.randint(7, (3, 12))
    embedded = words.embedding[functional.pad(missions, (4, 4))]
    kernel = words.key_kernel.weight.unflatten(0, (9, 5)).permute(1, 2, 0)
    keys, _ = words(missions)
    torch.testing.assert_close(keys, functional.conv1d(embedded.mT, kernel).mT / 3)


def test_a_word_knows_on_which_side_a_distant_word_lies():
    torch.manual_seed(0)
    words = WordEncoder(num_words=3, key_width=5, value_width=4)
    missions = torch.tensor([[2] + [1] * 20, [1] * 20 + [2]])
    _, values = words(missions)
    assert (values[0, 10] - values[1, 10]).abs().max() > 1e-2


@pytest.mark.parametrize("batch", ["varied", "one mission", "no words", "one kind of cell"])
def test_distinct_missions_and_cells_give_the_plain_values_and_gradients(boss, encoder, batch):
    observed = boss.observe()
    view = observed["observation"]
    mission = observed["mission"][torch.arange(12) % 5]
    if batch == "one mission":
        mission = mission[:1].repeat(12, 1)
    elif batch == "no words":
        mission = torch.zeros_like(mission)
    elif batch == "one kind of cell":
        view = torch.ones_like(view)

    film = encoder.grounding
    expected = film(view, mission)
    with NetworkTrace(), torch.profiler.profile() as profile:
        actual = film(view, mission)
    assert "torchgrid::distinct_pairs" in {event.name for event in profile.events()}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, list(film.parameters()), output_gradient),
        torch.autograd.grad(expected, list(film.parameters()), output_gradient),
        atol=1e-3,
        rtol=1e-3,
    )


def test_a_hook_sees_the_whole_batch_in_a_trace(boss, encoder):
    shapes = []
    encoder.grounding.modulation.register_forward_hook(lambda *call: shapes.append(call[2].shape))
    with NetworkTrace():
        encoder(boss.observe())
    assert [shape[:2] for shape in shapes] == [(12, 49)]


def test_it_exports_for_any_batch_size(boss, encoder):
    observed = dict(boss.observe())
    batch = torch.export.Dim("batch")
    shapes = ({name: {0: batch} for name in observed},)
    exported = torch.export.export(encoder, (observed,), dynamic_shapes=shapes).module()
    for size in (1, 5, 300):
        resized = {name: value[torch.arange(size) % 12] for name, value in observed.items()}
        torch.testing.assert_close(exported(resized), encoder(resized), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        (SMALL_DOOR_KEY, {}, "a mission that is a sentence"),
        ("MiniGrid-Fetch-5x5-N2-v0", {}, "a mission that is a sentence"),
        (GO_TO, {"encoding": "rgb"}, "symbolic cells, and not pixels"),
        (GO_TO, {"encoding": "one_hot"}, "symbolic cells, and not bits"),
    ],
)
def test_it_refuses_what_it_cannot_read(env_id, options, message):
    with pytest.raises(InputError, match=message):
        Network(eager(env_id, 2, **options).sim, encoder="film")


@pytest.mark.parametrize(
    "settings",
    [
        {"train.algo": "ppo", "env.view": "full"},
        {"train.algo": "ppo", "env.view_size": 3, "train.recurrent": True, "train.memory": "lstm"},
        {"train.algo": "pqn"},
    ],
)
def test_ppo_and_pqn_train_it(settings):
    learner, _ = learner_for(GO_TO, **FILM | settings)
    words = learner.network.grounding.modulation.words
    before = weights(words).clone()
    learner.update(0)
    assert (weights(words) != before).any()
    assert not network_traits(learner.network).object_prior


def test_evolution_strategies_refuse_it():
    with pytest.raises(InputError, match=r"choose another \[train\] encoder"):
        learner_for(GO_TO, **FILM | {"train.algo": "es"})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "maze"),
        ({"train.recipe": "general"}, "film"),
        (FILM, "film"),
        ({"train.recipe": "general", "train.encoder": "mlp"}, "mlp"),
        ({"train.recipe": "general", "env.encoding": "rgb"}, "auto"),
        ({"train.recipe": "general", "env.id": SMALL_DOOR_KEY}, "auto"),
    ],
)
def test_daggers_general_recipe_chooses_it_where_it_applies(settings, expected):
    flags = {"env.id": BOSS, "train.algo": "bc", "bc.dagger": True} | settings
    config = resolve_with_defaults(layers.read_flags(flags))
    assert config.train.encoder == expected
    assert config.train.previous == (expected == "film")


def test_dagger_learns_which_object_the_mission_names():
    settings = {"train.algo": "bc", "bc.dagger": True, "ppo.learning_rate": 3e-3}
    settings |= {"env.num_envs": 128, "env.max_steps": 8, "train.hidden": 64}
    settings |= {"ppo.rollout_steps": 8, "ppo.minibatches": 8}
    learner, _ = learner_for("BabyAI-GoToLocalS6N4-v0", **FILM | settings)
    for update in range(40):
        _, logged = learner.update(update / 40)
    assert logged["success_rate"] > 0.8


@pytest.mark.compiled
def test_it_trains_compiled_in_two_threads_as_it_does_eager():
    with threads.using(2, by_slices=True):
        twins = Twins({}, **FILM | {"env.id": GO_TO})
        assert twins.update() == twins.update() == twins.update() == (True, True)
