"""Checking that a GPU plays a game exactly as the CPU does."""

import itertools
from typing import Any

import torch

from torchgrid.cli.measuring import random_actions
from torchgrid.env.factory import make
from torchgrid.errors import InputError

STEPS = 200


def check_against_cpu(env_id: str, device: str, rows: int, compile: bool, **options: Any) -> None:
    """Episodes are short, so that many levels are made and started."""
    options = {"max_steps": 19} | options
    gpu = make(env_id, rows, device, seed=0, compile=compile, **options).sim
    cpu = make(env_id, rows, "cpu", seed=0, compile=False, **options).sim
    results = [gpu.reset(), cpu.reset()]
    for step, action in enumerate(itertools.islice(random_actions(cpu), STEPS)):
        for name, value in results[0].items():
            if not torch.equal(value.cpu(), results[1][name]):
                raise InputError(
                    f"{device} differs from the CPU in {name!r} after {step} steps, so nothing "
                    "was timed: try --mode eager, and report this with your torch version"
                )
        results = [
            sim.step(action.to(sim.device))
            | {f"last {name}": value for name, value in sim.last_observation().items()}
            for sim in (gpu, cpu)
        ]
