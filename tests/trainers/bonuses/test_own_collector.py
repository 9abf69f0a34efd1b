"""A run's bonuses and a collector of the user's own."""

import pytest

from tests.helpers import ROOM
from torchgrid import InputError
from torchgrid.trainers import Collector, train
from torchgrid.trainers.ppo import Parts


class WithoutOptions(Collector):
    def __init__(self, sim, network, settings, random):
        super().__init__(sim, network, settings, random)


def test_a_collector_that_takes_no_bonuses_is_told_what_to_add(tmp_path):
    settings = {"env.compile": False, "env.num_envs": 4, "train.total_steps": 128}
    parts = Parts(collector=WithoutOptions)
    with pytest.raises(InputError, match=r"add \*\*options"):
        train(ROOM, tmp_path / "run", bonus="noveld", parts=parts, settings=settings)
