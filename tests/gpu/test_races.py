"""Scatters with repeated indices give on a GPU what they give on the CPU."""

import pytest
import torch

from tests.gpu.helpers import assert_identical, gpu_and_cpu_envs
from tests.helpers import DOOR_KEY
from torchgrid.trainers import FirstVisit
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.networks.maze import cell_classes, explored_map

pytestmark = pytest.mark.cuda


def test_the_map_lists_the_same_one_of_two_like_objects(gpu):
    inputs = torch.full(
        (2, cell_classes.PADDED_VIEW_SIZE + 2), cell_classes.FREE, dtype=torch.int32
    )
    inputs[:, [1, 9, 40]] = cell_classes.NUM_CLASSES - 1
    memory = torch.zeros(2, explored_map.ExploredMap.size)
    step = explored_map.ExploredMap().step
    assert_identical(step(inputs.to(gpu), memory.to(gpu)), step(inputs, memory))


def test_first_visit_keeps_the_same_one_of_the_observations_that_share_a_slot(gpu, short_periods):
    on_gpu, on_cpu = (
        FirstVisit(env.sim, RolloutSettings()) for env in gpu_and_cpu_envs(gpu, DOOR_KEY)
    )
    steps = 2 * on_cpu.state["seen"].shape[1]  # so that some must share
    random = torch.Generator().manual_seed(0)
    starts = torch.zeros(steps, 7, dtype=torch.bool)
    for _ in range(2):
        keys = torch.randint(steps, starts.shape, generator=random)
        assert_identical(on_gpu.novelty(keys.to(gpu), starts.to(gpu)), on_cpu.novelty(keys, starts))
        assert_identical(on_gpu.state, on_cpu.state)
