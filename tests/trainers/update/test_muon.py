"""`FlatAdam` with Muon, compared step by step with torch's Muon and AdamW."""

import copy

import pytest
import torch
from torch import nn

from tests.trainers.helpers import weights
from torchgrid.compiler.context import CompileContext
from torchgrid.errors import NoEffect
from torchgrid.trainers import load_policy, train
from torchgrid.trainers.update.adam import FlatAdam
from torchgrid.trainers.update.muon import orthogonalise

CPU = torch.device("cpu")
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.3


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_large_matrices_follow_torchs_muon_and_the_rest_adamw(compile):
    torch.manual_seed(0)
    sizes = [(16, 24), (24, 24), (24, 24), (24, 16), (16, 3)]  # tall, two square, wide, and a head
    ours = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    theirs = copy.deepcopy(ours)
    flat_adam = FlatAdam(ours, CompileContext(CPU, enabled=compile, strict=compile), use_muon=True)
    matrices = [layer.weight for layer in theirs[:-1]]
    others = [theirs[-1].weight, *(layer.bias for layer in theirs)]
    shared = {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}
    torch_muon = torch.optim.Muon(
        matrices, momentum=0.9, nesterov=False, adjust_lr_fn="match_rms_adamw", **shared
    )
    torch_adam = torch.optim.AdamW(others, eps=1e-5, **shared)

    start = [parameter.detach().clone() for parameter in theirs.parameters()]
    for constants in flat_adam.plan_steps(4, LEARNING_RATE, 1e9, WEIGHT_DECAY):
        for our_parameter, their_parameter in zip(
            ours.parameters(), theirs.parameters(), strict=True
        ):
            their_parameter.grad = torch.randn_like(their_parameter)
            our_parameter.grad.copy_(their_parameter.grad)
        flat_adam.step(constants)
        torch_muon.step()
        torch_adam.step()

    for first, actual, expected in zip(start, ours.parameters(), theirs.parameters(), strict=True):
        # Torch's Muon computes in bfloat16.
        assert (actual - expected).norm() < 0.03 * (expected - first).norm()


def test_orthogonalising_keeps_the_singular_vectors_and_leaves_zero_alone():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(16, 40), full_matrices=False)
    matrix = left @ torch.logspace(0, -2, 16).diag() @ right
    result, zero = orthogonalise(torch.stack([1000 * matrix, 0 * matrix]))
    in_that_basis = left.T @ result @ right.T
    singular_values = in_that_basis.diagonal()
    torch.testing.assert_close(in_that_basis, singular_values.diag(), atol=1e-3, rtol=0)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25
    assert not zero.any()


def test_a_frozen_matrix_stays_as_it_is():
    network = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    flat_adam = FlatAdam(network, CompileContext(CPU, enabled=False), use_muon=True)
    for is_frozen in (False, True, False):
        network[0].requires_grad_(not is_frozen)
        before = [layer.weight.detach().clone() for layer in network]
        flat_adam.prepare()
        network(torch.randn(5, 16)).square().sum().backward()
        (constants,) = flat_adam.plan_steps(1, LEARNING_RATE, 0.5)
        flat_adam.step(constants)
        assert torch.equal(network[0].weight, before[0]) == is_frozen
        assert not torch.equal(network[1].weight, before[1])


def test_it_warns_if_no_layer_is_large_enough():
    with pytest.warns(NoEffect, match="optimizer = muon has no effect"):
        FlatAdam(nn.Linear(15, 64), CompileContext(CPU, enabled=False), use_muon=True)


def test_a_run_uses_it_and_resumes_bit_for_bit(tmp_path):
    def run(folder, optimizer, total_steps, **arguments):
        settings = {"ppo.optimizer": optimizer, "train.total_steps": total_steps}
        settings |= {"env.compile": False, "env.num_envs": 8, "ppo.anneal": False}
        settings |= {"eval.episodes": 0, "eval.curve_episodes": 0}
        train("MiniGrid-Empty-5x5-v0", tmp_path / folder, settings=settings, **arguments)
        return weights(load_policy(tmp_path / folder).network)

    run("resumed", "muon", 512)
    whole = run("whole", "muon", 1024)
    assert torch.equal(run("resumed", "muon", 1024, resume=True), whole)
    assert not torch.equal(run("adam", "adam", 1024), whole)
