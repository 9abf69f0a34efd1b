"""Each shortcut through a network gives what its plain form does."""

import pytest
import torch
from torch.nn import functional

from tests.helpers import DOOR_KEY, ROOM, eager, random_actions
from torchgrid import InputError
from torchgrid.trainers import Network
from torchgrid.trainers.networks.centring import centred
from torchgrid.trainers.networks.fast import first_layers, repeats
from torchgrid.trainers.networks.fast.bags import Bags, traced_bag
from torchgrid.trainers.networks.sampling import draw, sample


def played(env_id, **options):
    env = eager(env_id, 70, **options)
    for action in random_actions(env, 9):
        env.sim.step(action)
    return env.sim


@pytest.mark.parametrize(
    ("env_id", "options", "encoder", "way"),
    [
        (DOOR_KEY, {}, "auto", "Lookups"),
        ("MiniGrid-PutNear-6x6-N2-v0", {"view": "full"}, "auto", "Lookups"),
        ("MiniGrid-Fetch-5x5-N2-v0", {"encoding": "one_hot"}, "auto", "Lookups"),
        (ROOM, {}, "auto", "Lookups"),
        ("GridWorlds-DoorKeyDirected-v0", {"view": "agent", "view_size": (4, 5)}, "mlp", "Lookups"),
        ("GridWorlds-DoorKeyDirected-v0", {}, "centred", "Lookups"),
        (DOOR_KEY, {}, "conv", "CellConvolutions"),
        ("MiniGrid-DistShift1-v0", {"view": "full"}, "conv", "CellConvolutions"),
        ("MiniGrid-FourRooms-v0", {"view": "full"}, "auto", "CellConvolutions"),
        (DOOR_KEY, {"encoding": "rgb", "tile_size": 2}, "auto", "FirstLayer"),
    ],
)
def test_a_first_layer_gives_the_networks_features_and_gradients(env_id, options, encoder, way):
    torch.manual_seed(0)
    sim = played(env_id, **options)
    network, observed = Network(sim, (8,), encoder), sim.observe()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    first = first_layers.first_layer(sim, network)
    first.compile(gradients=True)
    assert type(first).__name__ == way

    rows, weights = torch.randperm(70)[:67], torch.randn(67, 8)
    plain, fast = network.encode(observed), first.over(observed)(rows)
    with torch.no_grad():
        torch.testing.assert_close(first.frozen()(observed), plain)
        torch.testing.assert_close(network.encode(observed), plain)
    torch.testing.assert_close(fast, plain[rows])
    read = [p for name, p in network.named_parameters() if not name.startswith("head")]
    gradients = (torch.autograd.grad((x * weights).sum(), read) for x in (fast, plain[rows]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [("DoorKeyUndirected", {"width": 11}), ("CollectGemsMultiAgentUndirected", {})],
)
def test_a_centred_board_is_the_games_own_window(name, options):
    sim = played(f"GridWorlds-{name}-v0", **options)
    own = played(f"GridWorlds-{name}-v0", view="agent", view_size=15, **options).observe()
    # The game's window starts at the top left, and this one behind and to the right.
    assert torch.equal(centred(sim.observe()).flip(3).mT, own["observation"])


def test_a_centred_board_turns_with_the_agent():
    whole = played("GridWorlds-MazeDirected-v0").observe()
    ahead = played("GridWorlds-MazeDirected-v0", view="agent", view_size=(8, 15)).observe()
    assert len(whole["direction"].unique()) == 4
    assert torch.equal(centred(whole)[:, :, 7:], ahead["observation"])


def test_a_centred_board_shows_catchers_gem_from_the_far_corner():
    observed = eager("GridWorlds-Catcher-v0", 512).sim.observe()
    agent, gem = observed["observation"].unbind(1)
    assert (agent[:, -1, 0] & gem[:, 0, -1]).any()
    assert centred(observed)[:, 1].flatten(1).any(1).all()


def test_only_layers_are_centred():
    with pytest.raises(InputError, match="centred needs layers"):
        Network(eager(DOOR_KEY).sim, encoder="centred")


@pytest.mark.parametrize(("size", "width"), [(1, 16), (5, 3)])
@pytest.mark.parametrize("way", ["compiled", "sorted", "traced"])
def test_a_bags_backward_pass_equals_autograds(way, size, width):
    torch.manual_seed(0)
    sim = eager(ROOM, compile=way == "compiled").sim
    bags = traced_bag if way == "traced" else Bags(sim, size, width)
    rows, table = torch.randint(9, (300, size)).int(), torch.randn(11, width, requires_grad=True)
    sums, weights = (bags(rows, table), table[rows].sum(1)), torch.randn(300, width)
    torch.testing.assert_close(*sums)
    gradients = (torch.autograd.grad((each * weights).sum(), table) for each in sums)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_observations_are_alike_only_if_every_byte_is():
    sim = eager().sim
    observation = sim.sample["observation"].repeat(2 + 147, 1, 1, 1)
    observation.view(-1, 147)[2:] ^= torch.eye(147).byte() * 128
    direction = torch.full((149,), 3)
    direction[1] = 259
    twice = {"observation": observation.repeat(2, 1, 1, 1), "direction": direction.repeat(2)}
    firsts, group = repeats.first_alike(repeats.Keys(sim)(twice))
    assert firsts[group].tolist() == [*range(149)] * 2


def test_the_distinct_of_each_minibatch_are_those_of_unique():
    torch.manual_seed(0)
    indices, choices = torch.randint(20, (50,)), torch.randperm(50).tensor_split(4)
    found = repeats.distinct_in_each(indices, 20, choices)
    for chosen, ours in zip(choices, found, strict=True):
        theirs = indices[chosen].unique(return_inverse=True)
        torch.testing.assert_close(ours, theirs, check_dtype=False)


def test_the_minimal_gru_is_its_formula():
    torch.manual_seed(0)
    cell = Network(eager().sim, (4,), recurrent=True, memory="min_gru").gru
    inputs, memory, starts = torch.randn(5, 3, 4), torch.randn(3, 4), torch.rand(5, 3) < 0.3
    states = cell(cell.read(inputs.flatten(0, 1)), memory, starts)
    for state, given, start in zip(states, inputs, starts, strict=True):
        keep = torch.sigmoid(cell.keep(given))
        memory = keep * torch.where(start[:, None], 0, memory) + (1 - keep) * cell.new(given)
        torch.testing.assert_close(state, memory)


def test_sampling_follows_the_softmax():
    logits = torch.tensor([0.1, 0.0, 0.6, 0.3]).log().expand(1000, 4) + 50
    uniform = (torch.arange(1000) + 0.5) / 1000
    actions, log_probs = draw(logits.T, uniform)
    assert torch.bincount(actions).tolist() == [100, 0, 600, 300]
    assert torch.equal(actions, sample(logits, uniform))
    expected = -functional.cross_entropy(logits, actions, reduction="none")
    torch.testing.assert_close(log_probs, expected)
