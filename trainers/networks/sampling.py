"""Drawing actions from logits."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgrid.compiler.job import Job
from torchgrid.engine.sim import Sim


def sample(logits: Tensor, uniform: Tensor) -> Tensor:
    """The actions `[B]` that the numbers `uniform` `[B]` pick from the logits `[B, actions]`."""
    # With the batch last, each op runs along whole vectors instead of rows of a few actions.
    below = logits.T.contiguous().softmax(0)[:-1].cumsum(0)
    return (below <= uniform).sum(0)


def sampling_job(sim: Sim) -> Job:
    """`choose` with the outputs flattened, since a program's free size is the first."""
    function = functools.partial(_from_flat, len(sim.game.actions))
    return Job("the choice of actions", function, functools.partial(_examples, sim), floats=True)


def choose(outputs: Tensor, uniform: Tensor) -> list[Tensor]:
    """From outputs `[actions + 1, B]`: the actions, their log-probabilities and the values."""
    return [*draw(outputs[:-1], uniform), outputs[-1].clone()]


def draw(rows: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """`sample` for compiled code, from logits `[actions, B]`, with the log-probabilities.

    The running sum is spelt out, since Inductor has none of its own on the CPU.
    """
    logits = rows.unbind()
    highest = functools.reduce(torch.maximum, logits)
    sums = [(logits[0] - highest).exp()]
    for logit in logits[1:]:
        sums.append(sums[-1] + (logit - highest).exp())
    action, taken = torch.zeros_like(uniform), logits[0]
    for below, logit in zip(sums, logits[1:], strict=False):
        passed = below <= uniform * sums[-1]
        action, taken = action + passed, torch.where(passed, logit, taken)
    return action.long(), taken - highest - sums[-1].log()


def _from_flat(actions: int, outputs: Tensor, uniform: Tensor) -> list[Tensor]:
    rows = uniform.shape[0]
    return choose(outputs.as_strided((actions + 1, rows), (rows, 1)), uniform)


def _examples(sim: Sim, rows: int) -> Iterator[list[Tensor]]:
    random = torch.Generator().manual_seed(0)
    outputs = torch.randn(rows * (len(sim.game.actions) + 1), generator=random)
    yield [outputs.to(sim.device), torch.rand(rows, generator=random).to(sim.device)]
