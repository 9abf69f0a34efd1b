"""`Learner`, against a plain network that `torch.optim.Adam` trains."""

import copy

import pytest
import torch
from torch import nn

import torchgrid
from tests.trainers.run.helpers import torchrun
from torchgrid import InputError
from torchgrid.trainers import Learner, ObservationEncoder


def sim_and_observations(compile=False):
    """Return environments, and their observations `[6, 50, ...]`, among which many are equal."""
    torch.manual_seed(0)
    env = torchgrid.make("MiniGrid-DoorKey-5x5-v0", 50, seed=0, compile=compile)
    rollout = env.rollout(6, break_when_any_done=False).transpose(0, 1)
    observed = {
        name: rollout[name].to(example.dtype).reshape(6, 50, *example.shape[1:])
        for name, example in env.sim.sample.items()
    }
    return env.sim, observed


def small_network(sim):
    return nn.Sequential(ObservationEncoder(sim, 8), nn.Tanh(), nn.Linear(8, 3))


class ChangeLoss(nn.Module):
    """A loss with weights of its own, which reads two sets of observations and a label."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 1)

    def forward(self, before, after, target):
        return (self.head(after - 2 * before)[:, 0] - target).square().mean()


def mean_square(outputs):
    return outputs.square().mean()


@pytest.mark.filterwarnings("error:torchgrid runs")  # It warns if it falls back to eager code.
@pytest.mark.parametrize(
    "compile",
    [pytest.param(False, marks=pytest.mark.quick), pytest.param(True, marks=pytest.mark.compiled)],
)
def test_it_computes_what_the_plain_network_and_adam_do(compile):
    sim, observed = sim_and_observations(compile)
    before = {name: value[:-1] for name, value in observed.items()}
    after = {name: value[1:] for name, value in observed.items()}
    target = torch.randn(5, 50)
    network, loss = small_network(sim), ChangeLoss()
    plain_network, plain_loss = copy.deepcopy((network, loss))
    parameters = [*plain_network.parameters(), *plain_loss.parameters()]
    adam = torch.optim.Adam(parameters, lr=0.01, eps=1e-5)
    learner = Learner(sim, network, loss, learning_rate=0.01, batch_size=20, steps=3)

    for seed in range(2):
        torch.manual_seed(seed)
        mean_loss = learner.fit(before, after, target=target)
        torch.manual_seed(seed)
        plain_losses = []
        for drawn in torch.randint(250, [3, 20]):
            outputs = [plain_network(fields).flatten(0, 1)[drawn] for fields in (before, after)]
            plain_losses.append(plain_loss(*outputs, target.flatten()[drawn]))
            adam.zero_grad()
            plain_losses[-1].backward()
            adam.step()
        torch.testing.assert_close(mean_loss, torch.stack(plain_losses).mean())
        torch.testing.assert_close(loss.head.weight, plain_loss.head.weight)
        expected = plain_network(observed)
        torch.testing.assert_close(learner.predict(observed), expected, rtol=1e-3, atol=1e-4)


def test_bad_arguments_are_refused():
    sim, observed = sim_and_observations()
    learner = Learner(sim, small_network(sim), mean_square)
    with pytest.raises(InputError, match="takes a dict with the fields"):
        learner.predict({"observation": observed["observation"]})
    with pytest.raises(InputError, match="takes a dict with the fields"):
        learner.predict(observed["observation"])
    with pytest.raises(InputError, match=r"'observation' must be torch\.uint8"):
        learner.predict(observed | {"observation": observed["observation"].float()})
    with pytest.raises(InputError, match=r"must start with the shape \[6, 50\]"):
        learner.fit(observed, action=torch.zeros(5, 50))
    with pytest.raises(InputError, match="one number"):
        Learner(sim, small_network(sim), torch.square).fit(observed)
    with pytest.raises(InputError, match="NaN"):
        Learner(sim, small_network(sim), lambda outputs: outputs.mean() / 0).fit(observed)


PROGRAM = """
import os, sys
import torch, torchgrid
from torchgrid.trainers import Learner, ObservationEncoder, RunningStd

torch.distributed.init_process_group("gloo")
rank = int(os.environ["RANK"])
torch.manual_seed(rank)
sim = torchgrid.make("MiniGrid-Empty-5x5-v0", 1, compile=False).sim
network = ObservationEncoder(sim, 4)
learner = Learner(sim, network, lambda outputs, slope: (outputs * slope).mean(), learning_rate=0.1)
before = network.context.bias.clone()
# The mean of the processes' slopes is [1, -1, 1, -1], whose signs neither has alone.
slope = torch.tensor([[3.0, 1, -1, -3] if rank else [-1.0, -3, 3, 1]])
learner.fit(sim.sample, slope=slope)
std = RunningStd()(torch.tensor([4.0 * rank]))
torch.save([network.state_dict(), network.context.bias - before, std], f"{sys.argv[1]}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_processes_share_their_weights_gradients_and_deviations(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    torchrun(str(tmp_path / "program.py"), str(tmp_path))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    _, change, std = first
    torch.testing.assert_close(change, torch.tensor([-0.1, 0.1, -0.1, 0.1]))
    assert std == 2
