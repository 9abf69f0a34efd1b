"""Cloning on XLand learns only from the rulesets of the run's split."""

import pytest
import torch

import torchgrid
from tests.trainers.helpers import learner_for
from torchgrid import InputError
from torchgrid.games.xland import rulesets

XLAND = "XLand-MiniGrid-R1-9x9-v0"
EPISODES = 40


def written(folder, **options):
    options |= {"policy": "random", "keep": "all", "max_steps": 2, "compile": False}
    return torchgrid.write_demos(XLAND, EPISODES, folder, **options)


def cloned(folder, **options):
    """Return the demonstrations that a run on the train split chooses."""
    settings = {"train.algo": "bc", "bc.data": folder, "env.split": "train"}
    settings |= {f"env.{name}": value for name, value in options.items()}
    return learner_for(XLAND, **settings)[0].demos


@pytest.mark.parametrize("options", [{}, {"trials": 2}])
def test_demonstrations_of_the_train_split_are_all_kept(options, tmp_path):
    demos = cloned(written(tmp_path, split="train", **options), **options)
    assert len(demos.steps) == len(demos.data) and len(demos.levels) == EPISODES


def test_those_of_all_rulesets_lose_just_the_held_out_ones(tmp_path):
    demos = cloned(written(tmp_path))
    level_ids = demos.data["level_id"].view(-1)
    levels = torchgrid.make(XLAND, compile=False).sim.source(level_ids)
    held_out = rulesets.is_held_out(levels, 0.2)
    assert held_out.any() and demos.steps.equal(torch.nonzero(~held_out).view(-1))


def test_those_of_the_test_split_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"give `torchgrid demos` the run's --env\.split train"):
        cloned(written(tmp_path, split="test"))


def test_a_rollout_of_unknown_rulesets_is_refused(tmp_path):
    torchgrid.make(XLAND, 2, seed=0, compile=False).rollout(2).memmap(str(tmp_path))
    with pytest.warns(UserWarning), pytest.raises(InputError, match="does not say which levels"):
        cloned(tmp_path)
