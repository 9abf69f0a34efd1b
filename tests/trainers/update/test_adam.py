"""`FlatAdam`, compared step by step with torch's Adam."""

import copy

import pytest
import torch
from torch import nn

from tests.trainers.helpers import weights
from torchgrid.compiler.context import CompileContext
from torchgrid.trainers.update.adam import FlatAdam

LEARNING_RATE = 0.01
MAX_NORM = 0.5


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.compiled)])
def context(request):
    return CompileContext(torch.device("cpu"), enabled=request.param, strict=request.param)


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))


def take_step(optimizer):
    (constants,) = optimizer.plan_steps(1, LEARNING_RATE, MAX_NORM)
    return optimizer.step(constants)


def test_it_equals_torchs_adam_after_clipping(context):
    ours = make_network()
    theirs = copy.deepcopy(ours)
    flat_adam = FlatAdam(ours, context)
    torch_adam = torch.optim.Adam(theirs.parameters(), LEARNING_RATE, eps=1e-5)
    for step, loss_scale in enumerate((1, 1e-4, 30, 1)):
        if step == 2:  # Resume from a checkpoint of torch's Adam.
            flat_adam = FlatAdam(ours, context)
            flat_adam.load_state_dict(torch_adam.state_dict())
        inputs = torch.randn(7, 3)
        for network in (ours, theirs):
            (loss_scale * network(inputs).square().mean()).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), MAX_NORM)
        torch_adam.step()
        torch_adam.zero_grad()
        torch.testing.assert_close(take_step(flat_adam), norm)
        torch.testing.assert_close(weights(ours), weights(theirs))


def test_weight_decay_and_warm_up_equal_torchs_adamw_with_a_linear_schedule(context):
    ours = make_network()
    theirs = copy.deepcopy(ours)
    flat_adam = FlatAdam(ours, context)
    torch_adam = torch.optim.AdamW(theirs.parameters(), LEARNING_RATE, eps=1e-5, weight_decay=0.3)
    warm_up = torch.optim.lr_scheduler.LinearLR(torch_adam, start_factor=1 / 5, total_iters=4)
    for _ in range(3):
        plan = flat_adam.plan_steps(3, LEARNING_RATE, 1e9, weight_decay=0.3, warmup_steps=5)
        for constants in plan:
            inputs = torch.randn(7, 3)
            for network in (ours, theirs):
                network(inputs).square().mean().backward()
            flat_adam.step(constants)
            torch_adam.step()
            torch_adam.zero_grad()
            warm_up.step()
            torch.testing.assert_close(weights(ours), weights(theirs))


def test_it_follows_frozen_and_replaced_layers_as_torchs_adam_does(context):
    ours = make_network()
    theirs = copy.deepcopy(ours)
    flat_adam = FlatAdam(ours, context)
    torch_adam = torch.optim.Adam(theirs.parameters(), LEARNING_RATE, eps=1e-5)
    for step in range(10):
        if step in (2, 4):  # Freeze the first layer, and later unfreeze it.
            for network in (ours, theirs):
                network[0].requires_grad_(step == 4)
        if step == 6:  # Replace the last layer.
            ours[1] = nn.Linear(5, 4)
            theirs[1] = copy.deepcopy(ours[1])
            torch_adam.add_param_group({"params": theirs[1].parameters()})
        if step in (3, 8):  # Resume from a checkpoint.
            state = copy.deepcopy(flat_adam.state_dict())
            flat_adam = FlatAdam(ours, context)
            flat_adam.load_state_dict(state)
        flat_adam.prepare()
        torch_adam.zero_grad()
        inputs = torch.randn(7, 3)
        for network in (ours, theirs):
            network(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), MAX_NORM)
        torch_adam.step()
        take_step(flat_adam)
        torch.testing.assert_close(weights(ours), weights(theirs))
