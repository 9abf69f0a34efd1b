"""Users store level ids. A change that gives an id other levels needs a new version of the id."""

import hashlib
import json
from pathlib import Path

import pytest

from tests.helpers import IDS, eager, random_actions

DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())


def digest(env_id):
    env, hashed = eager(env_id, 8, view="full", max_steps=2), hashlib.sha256()
    for action in random_actions(env, 3):
        hashed.update(env.sim.step(action)["observation"].numpy().tobytes())
    return hashed.hexdigest()[:16]


@pytest.mark.parametrize("env_id", IDS)
def test_a_seed_gives_the_levels_that_it_always_has(env_id):
    assert digest(env_id) == DIGESTS.get(env_id)
