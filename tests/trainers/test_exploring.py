import collections

import pytest
import torch

from tests.helpers import DOOR_KEY
from tests.trainers.helpers import learner_for
from torchgrid.game.rng import mix
from torchgrid.trainers.ppo.exploring import EXPLORERS

ROWS, STEPS = 5, 7


@pytest.mark.parametrize("name", EXPLORERS)
def test_a_bonus_equals_its_plain_form_across_rollouts(name):
    random, explorer = torch.Generator().manual_seed(0), EXPLORERS[name](ROWS, 500, "cpu")
    keys = mix(torch.randint(9, (10 * STEPS + 1, ROWS), generator=random), 1)
    starts = torch.rand(keys.shape, generator=random) < 0.1
    seen, counts = [{key} for key in keys[0].tolist()], collections.Counter()
    for first in range(0, 10 * STEPS, STEPS):
        window, new = slice(first, first + STEPS + 1), []
        for step in range(first + 1, window.stop):
            for row, key in enumerate(keys[step].tolist()):
                seen[row] = {key} if starts[step, row] else seen[row]
                new.append((key, key not in seen[row]))
                seen[row].add(key)
        counts.update(key for key, is_new in new if is_new)
        rarity = 0.5 if name == "rare_visit" else 0
        expected = torch.tensor([is_new / max(counts[key], 1) ** rarity for key, is_new in new])
        torch.testing.assert_close(explorer(keys[window], starts[window]).flatten(), expected)


def test_the_bonus_is_in_the_rewards_and_never_in_the_returns():
    settings = {"ppo.explore": "first_visit", "ppo.explore_weight": 0.25}
    rollout = learner_for(DOOR_KEY, **settings)[0].collector.collect(left=0.5)
    assert set(rollout.reward.unique().tolist()) == {0, 0.125}
    assert not rollout.results["episode_reward"].any()
