"""A user's bonus: its settings, what it is given, what it returns, and its state."""

import collections
import csv
import multiprocessing
import re
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import get_args

import pytest
import torch
from torchrl.envs import Compose, DTypeCastTransform, ObservationNorm

from tests.helpers import ROOM, SMALL_DOOR_KEY, eager
from tests.trainers.helpers import learner_for
from tests.trainers.run.helpers import QUICK, saved_weights, train_quickly, untimed_metrics
from torchgrid import InputError, cli
from torchgrid.trainers import (
    Algorithm,
    Bonus,
    Collector,
    FirstVisit,
    Network,
    RolloutSettings,
    Settings,
    evaluate,
    load_policy,
    report,
    train,
    train_seeds,
)
from torchgrid.trainers.config import algorithms, bonuses, ini, layers
from torchgrid.trainers.config.effects import without_effect
from torchgrid.trainers.config.settings import UnusedKeys, _BonusName
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.run_files import read_metrics

PAGE = Path(__file__).parents[3] / "docs" / "bonuses.md"
ONE_UPDATE = {"train.total_steps": 128, "eval.curve_episodes": 0}


@pytest.fixture(autouse=True)
def no_registered_classes(monkeypatch):
    monkeypatch.setattr(bonuses, "_user_bonuses", {})
    monkeypatch.setattr(algorithms, "_user_algorithms", {})


class Counting(Bonus):
    """Pays less for an action the more often it was taken, with noise and a trained offset."""

    class Settings(Settings):
        weight: float = 0.5
        is_noisy: bool = True
        noise: float = 0.1

        def without_effect(self, config):
            if not self.is_noisy:
                yield UnusedKeys(("noise",), "there is no noise")

    def __init__(self, sim):
        self.weight = self.settings.weight
        super().__init__(sim)
        self.counts = collections.Counter()
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.offset = torch.nn.Parameter(torch.randn(()))
        self.optimizer = torch.optim.Adam(self.parameters(), 0.1)

    def forward(self, rollout):
        self.counts.update(rollout.action.flatten().tolist())
        self.calls += 1
        self.optimizer.zero_grad()
        self.offset.square().backward()
        self.optimizer.step()
        counts = torch.tensor([self.counts[action] for action in range(7)])
        noise = self.settings.noise * self.settings.is_noisy * torch.rand(rollout.done.shape)
        bonus = self.weight * (counts[rollout.action].rsqrt() + self.offset) + noise
        return bonus, {"calls": self.calls, "lr_scale": rollout.lr_scale}


class Recording(Bonus):
    reads_true_next = True

    def forward(self, rollout):
        self.rollout = rollout
        return torch.ones_like(rollout.done)


def stored_config(run):
    return layers.resolve(ini.read_file(run / "config.ini"))


@pytest.mark.quick
@pytest.mark.parametrize("algo", ["ppo", "pqn"])
def test_a_bonus_is_configured_logged_and_resumed(algo, tmp_path):
    settings = {"counting.weight": 0.25, "pqn.rollout_steps": 8}
    options = {"algo": algo, "bonus": Counting}
    whole = train_quickly(tmp_path / "whole", settings, **options)
    rows = read_metrics(whole)
    assert [row["bonus/counting/calls"] for row in rows] == [1, 2, 3, 4, 5]
    assert [row["bonus/counting/lr_scale"] for row in rows] == pytest.approx(
        [1, 0.8, 0.6, 0.4, 0.2]
    )
    config = stored_config(whole)
    assert config.counting.weight == 0.25
    assert config.bonus_names() == ["first_visit", "counting"]

    def crash(row, policy):
        if row["step"] == 384:
            raise ZeroDivisionError

    cut = tmp_path / "cut"
    with pytest.raises(ZeroDivisionError):
        train_quickly(cut, settings | {"train.checkpoint_seconds": 0}, callbacks=crash, **options)
    with pytest.raises(InputError, match="give --bonus module:Name"):
        train(out=cut, resume=True)
    with pytest.raises(InputError, match=r"\[counting\] weight was 0.25"):
        train(out=cut, resume=True, bonus=Counting, settings={"counting.weight": 1})
    with pytest.raises(InputError, match=r"\[train\] bonuses was counting"):
        train(out=cut, resume=True, bonus=[Counting, Recording])
    train(out=cut, resume=True, bonus=Counting)
    assert torch.equal(saved_weights(cut), saved_weights(whole))
    assert untimed_metrics(cut) == untimed_metrics(whole)


def test_a_run_is_scored_and_reported_without_its_bonus(tmp_path):
    settings = ONE_UPDATE | {"eval.episodes": 2, "eval.videos": 0}
    for weight in (1, 2):
        train_quickly(
            tmp_path / str(weight), settings | {"counting.weight": weight}, bonus=Counting
        )
    bonuses._user_bonuses.clear()
    assert evaluate(tmp_path / "1")["eval"].episodes == 2
    assert load_policy(tmp_path / "1") is not None
    text = str(report([tmp_path], tmp_path / "report"))
    assert "counting.weight = 1" in text and "counting.weight = 2" in text


def test_the_bonus_of_the_manual_is_swept_killed_resumed_and_compared_with_plain(
    tmp_path, monkeypatch
):
    source = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    (tmp_path / "surprise.py").write_text(source)
    (tmp_path / "sweep.ini").write_text("[sweep]\nsurprise.weight = 0.001 .. 0.1 log\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    settings = QUICK | {"eval.episodes": 2, "eval.videos": 0, "train.checkpoint_seconds": 0}
    del settings["es.population"]
    flags = ["--recipe", "plain", *(f"--{name}={value}" for name, value in settings.items())]
    bonus = ["--bonus", "surprise:Surprise"]
    search = ["--config", "sweep.ini", "--trials", "2", "--confirm", "0", "--jobs", "1"]
    assert not cli.main(["sweep", ROOM, *search, "--out", "tuning", *bonus, *flags])
    with Path("tuning/trials.csv").open() as table:
        assert len({row["surprise.weight"] for row in csv.DictReader(table)}) == 2

    program = (
        "import os, signal; from torchgrid.trainers import train\n"
        "def kill(row, policy):\n"
        "    if row['step'] == 384: os.kill(os.getpid(), signal.SIGKILL)\n"
        "train(None, 'killed', config='tuning/best.ini', bonus='surprise:Surprise', callbacks=kill)"
    )
    monkeypatch.setenv("PYTHONPATH", str(PAGE.parents[1]))
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not cli.main(["train", "--out", "killed", "--resume", *bonus])
    seeds = ["--seeds", "0-1", "--jobs", "1"]
    best = ["--config", "tuning/best.ini"]
    assert not cli.main(["train", *best, *seeds, "--out", "both/surprise", *bonus])
    assert not cli.main(["train", ROOM, *seeds, "--out", "both/plain", *flags])
    killed, whole, plain = map(Path, ["killed", "both/surprise/seed-0", "both/plain/seed-0"])
    assert torch.equal(saved_weights(killed), saved_weights(whole))
    assert untimed_metrics(killed) == untimed_metrics(whole)
    assert not torch.equal(saved_weights(plain), saved_weights(whole))

    bonuses._user_bonuses.clear()
    assert not cli.main(["export", "killed", "--out", "policy.pt2"])
    assert not cli.main(["view", "both", "--out", "page.html"])
    assert not cli.main(["report", "both", "--out", "report"])
    text = Path("report/report.md").read_text()
    assert re.search(r"\| plain[^|]*\| surprise \|", text)
    assert re.search(r"\| plain[^|]*\| none \|", text)


def test_worker_processes_train_a_bonus_that_they_cant_import(tmp_path):
    class Local(Bonus):
        class Settings(Settings):
            weight: float = 1.0

        def forward(self, rollout):
            return torch.full(rollout.done.shape, self.settings.weight)

    settings = QUICK | ONE_UPDATE | {"local.weight": 3}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        train_seeds(ROOM, [0], tmp_path, bonus=Local, settings=settings, executor=executor)
    assert read_metrics(tmp_path / "seed-0")[-1]["bonus/local"] == 3


# Settings.


def test_the_help_lists_a_bonuss_settings(capsys):
    with pytest.raises(SystemExit):
        cli.parse(["train", "--bonus", f"{__name__}:Counting", "--bonus", "rnd", "--help"])
    text = capsys.readouterr().out
    assert "--counting.is-noisy true" in text and "--rnd.weight" in text


def test_a_key_without_effect_gets_a_warning(tmp_path):
    settings = ONE_UPDATE | {"counting.is_noisy": False, "counting.noise": 1, "rnd.weight": 1}
    with pytest.warns(UserWarning) as caught:
        train_quickly(tmp_path, settings, bonus=Counting)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "--counting.noise has no effect, as there is no noise" in messages
    assert "--rnd.weight has no effect, as the run does not have the bonus rnd" in messages


def test_a_subclass_of_a_built_in_bonus_reads_the_algorithms_weight():
    class Visits(FirstVisit):
        pass

    settings = {"train.bonuses": bonuses.register(Visits), "ppo.explore_weight": 0.5}
    learner, _ = learner_for(ROOM, **settings)
    assert learner.collector.collect().bonuses["visits"].max() == 0.5
    assert ("ppo", "explore_weight") not in without_effect(learner.config)


def test_explore_takes_the_name_of_each_built_in_bonus():
    assert get_args(get_args(_BonusName)[0]) == tuple(bonuses.BUILT_IN)
    for name, entry in bonuses.BUILT_IN.items():
        bonus_class = bonuses.find(name)
        assert bonuses.name_of(bonus_class) == name
        assert bool(bonus_class.Settings.model_fields) == entry.has_keys


def test_names_of_algorithms_and_bonuses_do_not_clash(tmp_path):
    class RND(Algorithm):
        class Settings(Settings):
            depth: int = 1

        def update(self, progress):
            return 128, {}

    run = train_quickly(tmp_path / "a", ONE_UPDATE | {"rnd.depth": 2}, algo=RND)
    assert stored_config(run).algorithm.depth == 2
    algorithms._user_algorithms.clear()
    assert stored_config(run).algorithm.depth == 2

    assert bonuses.name_of(type("RND", (Recording,), {})) == "own_rnd"
    with pytest.raises(InputError, match="both called counting"):
        train_quickly(tmp_path / "b", algo=type("Counting", (RND,), {}), bonus=Counting)


# What a bonus is given.


@pytest.mark.parametrize("has_transform", [False, True])
def test_a_bonus_sees_the_games_own_last_observations(has_transform):
    sim = eager(SMALL_DOOR_KEY, 4, max_steps=5).sim
    if has_transform:
        keys = {"in_keys": ["observation"]}
        to_float = DTypeCastTransform(torch.uint8, torch.float32, **keys)
        sim = TransformedSim(sim, Compose(to_float, ObservationNorm(1.0, 2.0, **keys)))
        sim.reset()
    twin = eager(SMALL_DOOR_KEY, 4, max_steps=5).sim
    twin.set_state(sim.untransformed.get_state())
    bonus = Recording.create(sim)
    settings = RolloutSettings(rollout_steps=12)
    rollout = Collector(sim, Network(sim), settings, bonuses=[bonus]).collect()
    assert torch.equal(rollout.reward, bonus.rollout.reward + 1)

    assert rollout.done.any()
    for t, action in enumerate(rollout.action):
        twin.step(action)
        for name, value in twin.last_observation().items():
            assert torch.equal(bonus.rollout.true_next_observed[name][t], value)
        assert torch.equal(
            bonus.rollout.next_observed["observation"][t], twin.observe()["observation"]
        )


def test_a_collectors_state_has_all_of_its_bonuses_state():
    def make_collector():
        sim = eager(SMALL_DOOR_KEY, 4).sim
        bonus = Counting.create(sim, Counting.Settings(is_noisy=False))
        torch.manual_seed(0)
        settings = RolloutSettings(rollout_steps=3, explore="rare_visit")
        return Collector(sim, Network(sim), settings, bonuses=[bonus])

    first, second = make_collector(), make_collector()
    first.collect()
    second.load_state_dict(first.state_dict())
    rewards = []
    for collector in (first, second):
        torch.manual_seed(1)
        rewards.append(collector.collect().reward)
    assert torch.equal(*rewards) and list(second.bonuses) == ["rare_visit", "counting"]


# What is refused.


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda ones: ones.T, r"shape \[8, 12\]: return \[T, N\], here \[12, 8\]"),
        (lambda ones: ones.sum(), r"shape \[\]"),
        (lambda ones: None, "must return a tensor"),
        (lambda ones: (ones, 1.0), "must return a tensor"),
        (lambda ones: ones / 0, "NaN or infinite"),
        (lambda ones: (ones, {"error": ones}), "one number as 'error'"),
        (lambda ones: (ones, {0: 1}), "with text"),
    ],
)
def test_a_wrong_result_is_refused(output, message):
    class Wrong(Bonus):
        def forward(self, rollout):
            return output(torch.ones(rollout.done.shape))

    learner, _ = learner_for(ROOM, **{"train.bonuses": bonuses.register(Wrong)})
    with pytest.raises(InputError, match=f"Wrong.forward .*{message}"):
        learner.update(0)


class NeedsArguments(Recording):
    def __init__(self, sim, weight):
        super().__init__(sim)


class SkipsItsParent(Recording):
    def __init__(self, sim):
        pass


class IgnoresBonuses(Algorithm):
    Settings = RolloutSettings

    def update(self, progress):
        return 128, {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bonus": Bonus}, "needs a method forward"),
        ({"bonus": Recording(None)}, "takes the class Recording itself"),
        ({"bonus": print}, "must be a subclass"),
        ({"bonus": "curious"}, "is none of first_visit"),
        ({"bonus": NeedsArguments}, "must take sim alone"),
        ({"bonus": SkipsItsParent}, "must call super"),
        ({"bonus": [Counting, Counting]}, "two bonuses are called counting"),
        ({"bonus": Counting, "settings": {"counting.wieght": 1}}, "Did you mean weight"),
        ({"settings": {"counting.weight": 1}}, "there is no section"),
        ({"settings": {"train.bonuses": "counting"}}, "give --bonus"),
        ({"settings": {"train.bonuses": "os:system"}}, "never causes an import"),
        ({"bonus": Counting, "algo": "es"}, "es can't use the bonus counting"),
        ({"algo": IgnoresBonuses, "settings": {"ignoresbonuses.explore": "rnd"}}, "make_bonuses"),
        ({"algo": "pqn", "recipe": "plain"}, "textbook PPO"),
    ],
)
def test_a_bonus_that_cant_be_used_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_quickly(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
