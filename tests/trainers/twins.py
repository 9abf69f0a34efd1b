"""Comparing compiled training with eager."""

import random

import numpy as np
import pytest
import torch

from tests.helpers import SMALL_DOOR_KEY
from tests.trainers.helpers import is_compiled, learner_for


class Twins:
    """A compiled run and an eager one, which draw the same numbers."""

    def __init__(self, own, **settings):
        self.both, self.updates = [], 0
        for compile in (settings.pop("env.compile", True), False):
            torch.manual_seed(0)
            given = {"env.compile": compile} | settings
            self.both.append(learner_for(SMALL_DOOR_KEY, own, **given)[0])
        self.networks = [learner.network for learner in self.both]

    def update(self):
        """Returns whether the first acted compiled, and learnt compiled."""
        self.updates, logged = self.updates + 1, []
        for learner in self.both:
            torch.manual_seed(self.updates), random.seed(0), np.random.seed(0)
            logged.append({k: v for k, v in learner.update(0)[1].items() if "seconds" not in k})
        assert logged[0] == pytest.approx(logged[1], abs=1e-3, rel=1e-3)
        states = (network.state_dict() for network in self.networks)
        torch.testing.assert_close(*states, atol=2e-4, rtol=1e-3)
        return is_compiled(self.both[0].collector, self.both[0].updater)
