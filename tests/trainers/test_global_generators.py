"""A run's seed fixes every global generator, and nothing else draws from the training's."""

import random

import numpy as np
import pytest
import torch

import torchgrid
from tests.trainers.test_resuming import EMPTY, Net, assert_resumes_exactly, run
from tests.trainers.test_runs import untimed, weights
from torchgrid import global_generators
from torchgrid.trainers import load_policy

CPU = torch.device("cpu")


def draws():
    return random.gauss(), np.random.randn(), torch.randn(()).item()


def perturb(row, policy):
    row["noise"] = noise = sum(draws())
    for weight in policy.parameters():
        weight.data += noise / 100


class Noisy(Net):
    def __init__(self, sim):
        super().__init__(sim)
        self.generator = np.random.default_rng(0)

    def forward(self, observed):
        logits, value = super().forward(observed)
        noise = torch.tensor([0, 0, 0, 0, *draws()]).flip(0)
        return logits + 3 * noise, value + self.generator.random()


def test_the_seed_fixes_a_callbacks_draws_and_the_callers_stay_as_they_were(tmp_path):
    noise = []
    for name, seed in enumerate([0, 0, 1]):
        with global_generators.preserved(CPU):
            expected = draws()
        folder = run(tmp_path / str(name), seed=seed, callbacks=[perturb])
        assert draws() == expected
        noise.append([row["noise"] for row in untimed(folder)])
    assert noise[0] == noise[1] != noise[2]
    assert len({*noise[0]}) == 4


def test_the_generators_do_not_give_the_same_numbers():
    with global_generators.preserved(CPU):
        global_generators.seed_all(2**62 - 1, CPU)
        assert random.random() != np.random.rand()


def test_a_resume_goes_on_with_every_generator(tmp_path):
    settings = {"eval.curve_episodes": 2}
    code = {"network": Noisy, "callbacks": [perturb], "settings": settings}
    assert_resumes_exactly(tmp_path, lambda: code)


def test_evaluation_does_not_change_the_weights(tmp_path):
    looking = {"eval.episodes": 2, "eval.interval": 16, "eval.curve_episodes": 2}
    looking |= {"eval.videos": 1, "eval.frame_size": 64, "train.total_steps": 32}
    watched = run(tmp_path / "watched", looking, network=Noisy)
    unwatched = run(tmp_path / "unwatched", {"train.total_steps": 32}, network=Noisy)
    assert torch.equal(weights(watched), weights(unwatched))


def test_the_seed_fixes_the_scores_of_a_policy_that_draws(tmp_path):
    policy = load_policy(run(tmp_path, {"train.total_steps": 16}, network=Noisy), Noisy)
    evaluator = torchgrid.Evaluator(EMPTY, 16, seed=3, max_steps=40, compile=False)
    lengths = []
    for _ in range(2):
        with global_generators.preserved(CPU):
            expected = draws()
        lengths.append(evaluator.score(policy).per_episode["length"].tolist())
        assert draws() == pytest.approx(expected, abs=0)
    assert lengths[0] == lengths[1] and len({*lengths[0]}) > 1
