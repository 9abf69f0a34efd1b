"""The `Evaluator`: its levels, scores, intervals and videos, and `record`."""

import contextlib
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, ProbabilisticActor

import torchgrid
from tests.helpers import ROOM, SOKOBAN, decode, difference, eager
from torchgrid import Evaluator, InputError
from torchgrid.evaluation.videos import make_replay_env, replay_steps
from torchgrid.games.gridworlds import SingleRoom
from torchgrid.observe import sprites

OBSTACLES = "GridWorlds-DynamicObstaclesUndirected-v0"


def evaluator(env_id=ROOM, episodes=32, **options):
    return Evaluator(
        env_id, episodes, **({"compile": False, "max_steps": 20, "frame_size": 96} | options)
    )


def toward_the_goal(td):
    agent, _, goal = td["observation"].flatten(2).argmax(2).T
    down, across = goal // 8 - agent // 8, goal % 8 - agent % 8
    return td.set("action", torch.where(down != 0, (down > 0).long(), 2 + (across > 0).long()))


def test_each_level_counts_once_with_its_true_scores():
    scorer = evaluator(episodes=5000, metrics={"ups": lambda step: step["action"] == 0})
    report = scorer.run(toward_the_goal)
    assert (report.episodes, report.success_rate, report.mean_return) == (5000, 1, 1)
    assert len(report.per_episode["level_id"].unique()) == 5000

    first = eager(ROOM, 5000).reset(level_ids=report.per_episode["level_id"])
    agent, _, goal = first["observation"].flatten(2).argmax(2).T
    down, across = goal // 8 - agent // 8, goal % 8 - agent % 8
    assert torch.equal(report.per_episode["length"], down.abs() + across.abs())
    assert torch.equal(report.per_episode["ups"], (-down).clamp(min=0).float())
    assert scorer.episode(4999).actions.count(0) == report.per_episode["ups"][4999]


def test_intervals():
    report = evaluator(episodes=100).run(toward_the_goal)
    assert report.interval("success") == pytest.approx((0.963, 1), abs=1e-3)
    lengths = report.per_episode["length"].double()
    low, high = report.interval("length")
    assert low == pytest.approx(float(lengths.mean() - 0.196 * lengths.std()), abs=0.1)
    assert high > lengths.mean() + 0.025 * report.max_steps  # the next episode may time out


@pytest.mark.parametrize("wins", [0, 3, 10])
def test_ten_episodes_give_no_false_certainty(wins):
    success = torch.arange(10) < wins
    report = torchgrid.Report(TensorDict({"success": success, "return": success.float()}, [10]))
    exact = stats.binomtest(wins, 10).proportion_ci()
    assert report.interval("return") == pytest.approx((exact.low, exact.high))


def test_a_mean_of_some_episodes_says_of_how_many():
    scores = TensorDict({"regret": torch.tensor([1, torch.nan, 3]), "length": torch.ones(3)}, [3])
    summary = torchgrid.Report(scores).summary()
    assert (summary["mean_regret"], summary["regret_episodes"]) == (2, 2)
    assert "length_episodes" not in summary


def test_its_levels_and_random_numbers_are_its_own():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    scorer = evaluator(seed=0)
    first = scorer.run().per_episode
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert (scorer.run().per_episode == first).all()
    assert not torch.isin(first["level_id"], eager(ROOM, 32, seed=0).sim.state["level_id"]).any()


def test_stored_levels_are_never_played_twice():
    assert evaluator(SOKOBAN, 256).run().per_episode["level_id"].tolist() == list(range(32))


@pytest.mark.parametrize(
    "select", ["first", "random", "best", "worst", "failed", lambda s: s["length"].argsort()[-2:]]
)
def test_the_video_is_of_the_episode_that_was_scored(select, tmp_path):
    scorer = evaluator(OBSTACLES, 64, video_dir=tmp_path, videos=2, select=select, caption=False)
    report = scorer.run()
    scores = report.per_episode[report.filmed]
    returns = report.per_episode["return"]
    won = report.per_episode["success"]
    assert set(returns.tolist()) == {-1, 0, 1}
    expected = {
        "first": [0, 1],
        "random": random.Random(0).sample(range(64), 64)[:2],
        "best": (returns == 1).nonzero()[:2, 0].tolist(),
        "worst": (returns == -1).nonzero()[:2, 0].tolist(),
        "failed": (~won).nonzero()[:2, 0].tolist(),
    }
    if callable(select):
        assert scores["length"].tolist() == sorted(report.per_episode["length"].tolist())[-2:]
    else:
        assert report.filmed == expected[select]

    for index, score, path in zip(report.filmed, scores, report.videos, strict=True):
        episode = scorer.episode(index)
        env = make_replay_env(episode, frame_size=96)
        frames = [env.render() for _ in replay_steps(env, episode)]
        assert env.counters()["episode_reward"] == score["return"] and env.counters()["done"]
        assert len(frames) == score["length"] + 1
        assert all(difference(*pair) < 4 for pair in zip(frames, decode(path), strict=True))


def test_it_never_overwrites_a_video(tmp_path):
    (tmp_path / "episode-0-full_sim_state.mp4").write_text("mine")
    report = evaluator(video_dir=tmp_path, views=[0, "agent_persp"]).run(toward_the_goal)
    assert (tmp_path / "episode-0-full_sim_state.mp4").read_text() == "mine"
    assert [len(decode(path)) for path in report.videos] == [
        report.per_episode["length"][0] + 1
    ] * 2


def test_a_torchrl_recurrent_policy_keeps_its_state_and_its_mode():
    outputs = []

    def head(features):
        outputs.append(features)
        return features

    policy = TensorDictSequential(
        TensorDictModule(lambda x: torch.ones(len(x), 2), ["observation"], ["input"]),
        GRUModule(2, 4, in_key="input", out_key="features"),
        TensorDictModule(dropout := nn.Dropout(), ["features"], ["features"]),
        ProbabilisticActor(
            TensorDictModule(head, ["features"], ["logits"]),
            ["logits"],
            distribution_class=torch.distributions.Categorical,
        ),
    )
    policy[0].eval()
    scorer = evaluator(greedy=True, max_steps=4)
    scorer.run(policy)
    assert dropout.training and not policy[0].training
    assert (outputs[0] == outputs[0][0]).all() and not torch.equal(outputs[0], outputs[1])
    assert {scorer.episode(i).actions[0] for i in range(32)} == {int(outputs[0][0].argmax())}


def test_regret_and_the_expert_beside_the_agent(tmp_path):
    options = {"max_steps": 40, "video_dir": tmp_path, "select": "regret", "frame_size": 240}
    report = evaluator("MiniGrid-Empty-5x5-v0", 16, **options).run()
    scores = report.per_episode
    assert scores["optimal_return"].tolist() == pytest.approx([1 - 0.9 * 5 / 40] * 16)
    assert scores["regret"][report.filmed[0]] == (scores["optimal_return"] - scores["return"]).max()
    on_the_goal = decode(report.videos[0])[-1][144:192, 388:436].astype(int)
    assert (np.abs(on_the_goal - sprites.PALETTE["pastel green"]).max(2) < 20).sum() > 80


@dataclass(frozen=True)
class Unregistered(SingleRoom):
    pass


def test_a_game_with_no_id_gets_a_video_and_its_episode_opens_with_the_game(tmp_path):
    game = Unregistered(5, 6)
    scorer = evaluator(game, 4, video_dir=tmp_path, regret=True)
    report = scorer.run()
    assert len(decode(report.videos[0])) == report.per_episode["length"][0] + 1
    assert len(decode(torchgrid.record(game, None, tmp_path / "a.mp4", max_steps=1))) == 2

    scorer.episode(0).save(tmp_path / "a.json")
    with pytest.raises(InputError, match=r"load\(path, game=Unregistered\(\)\)"):
        torchgrid.Episode.load(tmp_path / "a.json")
    episode = torchgrid.Episode.load(tmp_path / "a.json", game=Unregistered())
    torchgrid.film(episode, tmp_path / "b.mp4", frame_size=96, caption=True)
    assert len(decode(tmp_path / "b.mp4")) == len(episode.actions) + 1


def test_record_shows_the_live_policy(tmp_path):
    path = torchgrid.record(ROOM, toward_the_goal, tmp_path / "a b:c%d.mp4", seed=1)
    env = eager(ROOM, seed=1)
    frames = [env.render()]
    data = env.set_state(env.get_state())
    while not data["done"]:
        data = env.step(toward_the_goal(data))["next"]
        frames.append(env.render())
    assert all(difference(*pair) < 3 for pair in zip(frames, decode(path), strict=True))


class AlwaysUp:
    """A `LanguagePolicy` that is no `TextPolicy`. It notes what the evaluator tells it."""

    def __init__(self):
        self.answers = {}
        self.events = []

    def bind_env(self, env):
        self.events.append(env.id)

    @contextlib.contextmanager
    def evaluation(self, name):
        self.events.append("started")
        yield
        self.events.append("finished")

    def __call__(self, data):
        self.answers = dict.fromkeys(range(len(data)), "up")
        data["unreadable"] = torch.zeros(len(data), dtype=torch.bool)
        return data.set("action", torch.zeros(len(data), dtype=torch.int64))

    def record_outcome(self, outcome):
        self.events.append("outcome")


def test_any_policy_with_the_language_protocol_is_treated_as_a_language_model():
    policy = AlwaysUp()
    scorer = evaluator(episodes=2, max_steps=1)
    assert "unreadable" in scorer.score(policy).names
    assert policy.events == ["started", ROOM, "outcome", "finished"]
    assert scorer.episode(1).answers == ["up"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"episodes": 0}, "episodes"),
        ({"select": "funny"}, "select must be one of"),
        ({"views": [3]}, "no view 3"),
        ({"metrics": {"return": len}}, "built in"),
        ({"video_dir": "/dev/null/videos"}, "can't write"),
        ({"env_id": OBSTACLES, "regret": True}, "random"),
    ],
)
def test_bad_options_are_refused_before_the_run(options, cause):
    with pytest.raises(InputError, match=cause):
        evaluator(**options)
