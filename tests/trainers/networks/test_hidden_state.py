"""Hidden states that are declared as dicts of tensors."""

import pytest
import torch
from torch import nn

import torchgrid
from tests.helpers import SMALL_DOOR_KEY
from tests.trainers.helpers import learner_for
from tests.trainers.run.helpers import saved_weights, train_quickly
from tests.trainers.twins import Twins
from torchgrid.errors import InputError
from torchgrid.trainers import GRU, Memory, ObservationEncoder, load_policy
from torchgrid.trainers.networks.hidden_state import flat_size, join_state, split_state

SIZE = {"map": (2, 3), "inner": {"count": (), "cell": 4}}


class FastWeights(Memory):
    """Sums outer products of its inputs, and counts the episode's steps."""

    def __init__(self):
        super().__init__()
        self.size = {"matrix": (4, 2), "count": ()}
        self.key = nn.Linear(8, 4)
        self.value = nn.Linear(8, 2)

    def step(self, inputs, memory):
        product = self.key(inputs)[:, :, None] * self.value(inputs)[:, None]
        # The order differs from the declared one, which must not matter.
        return {"count": memory["count"] + 1, "matrix": memory["matrix"] + product}

    def output(self, memory):
        return memory["matrix"].flatten(1) / memory["count"][:, None]


class TwoCells(nn.Module):
    """A network whose hidden state is a dict that holds a dict and a tensor."""

    def __init__(self, sim):
        super().__init__()
        self.encoder = ObservationEncoder(sim, 8)
        self.first = FastWeights()
        self.second = GRU(8)
        self.head = nn.Linear(8, len(sim.game.actions) + 1)
        self.memory_size = {"first": self.first.size, "second": self.second.size}

    def forward(self, observed, memory, starts):
        features, first = self.first(self.encoder(observed).relu(), memory["first"], starts)
        features, second = self.second(features, memory["second"], starts)
        output = self.head(features)
        return output[:, :-1], output[:, -1], {"first": first, "second": second}


class FlatTwoCells(TwoCells):
    """The same network, which splits and joins one tensor by hand."""

    def __init__(self, sim):
        super().__init__(sim)
        self.memory_size = 17

    def forward(self, observed, memory, starts):
        first = {"matrix": memory[:, :8].view(-1, 4, 2), "count": memory[:, 8]}
        state = {"first": first, "second": memory[:, 9:]}
        logits, value, state = super().forward(observed, state, starts)
        parts = state["first"]["matrix"].flatten(1), state["first"]["count"][:, None]
        return logits, value, torch.cat([*parts, state["second"]], 1)


@pytest.mark.quick
def test_a_flat_state_holds_the_tensors_in_their_declared_order():
    flat = torch.arange(2.0 * flat_size(SIZE)).view(2, 11)
    state = split_state(SIZE, flat)
    assert state["map"][0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state["inner"]["count"].tolist() == [6, 17]
    assert torch.equal(join_state(SIZE, state), flat)
    assert split_state(SIZE, flat.expand(5, 2, 11))["map"].shape == (5, 2, 2, 3)


@pytest.mark.parametrize(
    "size", [{}, {"a": {}}, {0: 4}, {"a": 0}, {"a": 1.5}, {"a": (4, torch.int8)}]
)
def test_a_bad_declaration_is_refused(size):
    with pytest.raises(InputError, match="memory_size"):
        flat_size(size)


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        (torch.zeros(5, 7), r"is a tensor \[5, 7\]: return a dict with the keys \['a', 'b'\]"),
        ({"a": torch.zeros(5, 2, 3)}, r"has \['a'\]: return a dict"),
        ({"a": torch.zeros(5, 3, 2), "b": torch.zeros(5, 1)}, r"return a tensor \[N, 2, 3\]"),
        ({"a": torch.zeros(5, 2, 3), "b": torch.zeros(5, 1).long()}, r"\['b'\] has the dtype"),
        ({"a": torch.zeros(5, 2, 3), "b": torch.zeros(4, 1)}, r"lengths \[5, 4\]"),
    ],
)
def test_a_state_that_differs_from_its_declaration_is_refused(state, advice):
    with pytest.raises(InputError, match=advice):
        join_state({"a": (2, 3), "b": 1}, state)


def test_a_cell_with_a_dict_must_say_what_its_output_is(monkeypatch):
    monkeypatch.delattr(FastWeights, "output")
    with pytest.raises(InputError, match=r"needs a method output\(memory\)"):
        learner_for(SMALL_DOOR_KEY, {"network": TwoCells})[0].update(0)


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("algo", ["ppo", "pqn", "bc", "es"])
def test_a_dict_trains_and_plays_as_one_tensor_does(algo, tmp_path):
    runs = []
    lengths = []
    for network in (TwoCells, FlatTwoCells):
        settings = {"train.algo": algo}
        if algo == "bc":
            settings["bc.dagger"] = True
        run = train_quickly(tmp_path / network.__name__, settings, SMALL_DOOR_KEY, network=network)
        runs.append(run)
        policy = load_policy(run, network=network)
        evaluator = torchgrid.Evaluator(SMALL_DOOR_KEY, 8, compile=False, max_steps=60)
        lengths.append(evaluator.score(policy).per_episode["length"])
        env = torchgrid.make(SMALL_DOOR_KEY, 2, compile=False)
        assert env.rollout(3, policy)["memory"][0, :, 8].tolist() == [1, 2, 3]  # the count
    torch.testing.assert_close(saved_weights(runs[0]), saved_weights(runs[1]))
    assert torch.equal(*lengths)


def test_a_run_with_a_dict_resumes_exactly(tmp_path):
    class Interrupted(Exception):
        pass

    updates = []

    def interrupt_once(*arguments):
        updates.append(None)
        if len(updates) == 3:
            raise Interrupted

    settings = {"train.checkpoint_seconds": 0}
    whole = train_quickly(tmp_path / "whole", settings, network=TwoCells)
    with pytest.raises(Interrupted):
        train_quickly(tmp_path / "cut", settings, network=TwoCells, callbacks=[interrupt_once])
    resumed = train_quickly(tmp_path / "cut", settings, network=TwoCells, resume=True)
    assert torch.equal(saved_weights(resumed), saved_weights(whole))


@pytest.mark.compiled
def test_compiled_training_with_a_dict_equals_eager_training():
    twins = Twins({"network": TwoCells})
    for _ in range(2):
        assert twins.update() == (True, True)
