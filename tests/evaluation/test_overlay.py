"""Recording a policy's probabilities and values, and showing them in videos."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchrl.envs import Transform

import torchgrid
from tests.helpers import SMALL_DOOR_KEY, decode
from torchgrid import InputError
from torchgrid.render import policy_panel

FORAGING = "Foraging-8x8-2p-2f-v3"
OPTIONS = {"compile": False, "max_steps": 4, "frame_size": 240}


class Noisy:
    """A policy with new random outputs at every call, so that only a true record can match."""

    def __init__(self, key="logits", action_count=7, has_value=True):
        self.key, self.action_count, self.has_value = key, action_count, has_value
        self.numbers, self.values = [], []

    def __call__(self, td):
        agents = td.get("agents", td)
        self.numbers.append(torch.randn(*agents.shape, self.action_count))
        self.values.append(torch.rand(agents.shape))
        agents[self.key] = self.numbers[-1]
        agents["action"] = self.numbers[-1].argmax(-1)
        if self.has_value:
            agents["state_value"] = self.values[-1]
        return td


def has_colour(frame, colour):
    return (np.abs(frame.astype(int) - colour) < 24).all(2)


def read_bars(frame):
    """Measure the seven bars of a frame 240 pixels wide, which lie in two columns of boxes."""
    first_top = len(frame) - 100  # Four rows of boxes, the level's id and a gap lie below it.
    fractions = []
    for action in range(7):
        row, column = divmod(action, 2)
        top, left = first_top + 20 * row, 6 + 116 * column
        # This line of pixels runs between a box's outline and its text.
        line = frame[top + 2, left : left + 112].astype(int)
        fractions.append((line[:, 0] < 195).mean())
    return torch.tensor(fractions, dtype=torch.float32)


@pytest.mark.quick
def test_a_decoded_video_has_the_probabilities_that_the_policy_acted_on(tmp_path):
    policy = Noisy()
    evaluator = torchgrid.Evaluator(
        SMALL_DOOR_KEY, 3, overlay=True, video_dir=tmp_path, select=lambda _: [2], **OPTIONS
    )
    *frames, last_frame = decode(evaluator.run(policy).videos[0])
    for frame, logits in zip(frames, policy.numbers, strict=True):
        assert torch.allclose(read_bars(frame), logits[2].softmax(0), atol=0.04)
    assert not read_bars(last_frame).any()

    (outputs,) = evaluator.episode(2).policy_outputs
    assert torch.equal(outputs.values, torch.stack(policy.values)[:, 2])


def test_record_shows_each_states_numbers_before_its_action(tmp_path, shown):
    policy = Noisy()
    path = torchgrid.record(SMALL_DOOR_KEY, policy, tmp_path / "a.mp4", overlay=True, **OPTIONS)
    assert len(decode(path)) == len(shown) == 5
    for step, logits, value in zip(shown, policy.numbers, policy.values, strict=False):
        assert step.numbers == pytest.approx(logits[0].softmax(0).tolist())
        assert (step.value, step.taken) == (value.item(), logits.argmax().item())
    assert shown[-1].numbers is shown[-1].value is None


def test_q_values_get_no_bars_and_a_missing_value_is_not_shown(tmp_path, shown):
    policy = Noisy("action_value", has_value=False)
    path = torchgrid.record(SMALL_DOOR_KEY, policy, tmp_path / "a.gif", overlay=True, **OPTIONS)
    assert shown[0].kind == "Q-value" and shown[0].value is None
    assert shown[0].numbers == policy.numbers[0][0].tolist()
    panel = decode(path)[0][240:]
    assert has_colour(panel, policy_panel.BAR_COLOUR).sum() < 20
    assert has_colour(panel, policy_panel.TAKEN_COLOUR).sum() > 200


def test_a_multi_agent_video_shows_the_followed_agent(tmp_path, shown):
    team = Noisy(action_count=6)
    evaluator = torchgrid.Evaluator(
        FORAGING, 2, overlay=True, agent_id=1, video_dir=tmp_path, **OPTIONS
    )
    evaluator.run(team)
    assert shown[3].numbers == pytest.approx(team.numbers[3][0, 1].softmax(0).tolist())
    assert shown[3].taken == evaluator.episode(0).actions[3][1]

    evaluator.score([None, Noisy("action_value", action_count=6)])
    random_agent, learner = evaluator.episode(1).policy_outputs
    assert (random_agent.per_action == 1 / 6).all() and random_agent.values is None
    assert learner.kind == "Q-value" and learner.values.shape == (4,)


def test_side_by_side_each_episode_has_its_own_numbers(tmp_path, shown):
    evaluator = torchgrid.Evaluator(SMALL_DOOR_KEY, 1, keep_outputs=True, **OPTIONS)
    episodes = {}
    for name, policy in {"a": Noisy(), "b": Noisy("action_value", 3)}.items():
        evaluator.score(policy)
        episodes[name] = evaluator.episode(0)
    episodes["saved"] = replace(episodes["a"], policy_outputs=None)
    torchgrid.film_together(episodes, tmp_path / "a.mp4", overlay=True, frame_size=64)
    assert [step.kind for step in shown] == ["probability", "Q-value"] * 5
    assert shown[1].action_names == ("turn left", "turn right", "forward")

    with pytest.raises(InputError, match="keep_outputs=True"):
        torchgrid.film(episodes["saved"], tmp_path / "b.mp4", overlay=True)


def test_actions_that_a_transform_rewrites_are_not_named_as_the_games(tmp_path, shown):
    class Reversed(Transform):
        def _inv_apply_transform(self, action):
            return 6 - action

    transform = Reversed(in_keys_inv=["action"], out_keys_inv=["action"])
    options = OPTIONS | {"transform": transform, "overlay": True}
    torchgrid.record(SMALL_DOOR_KEY, Noisy(), tmp_path / "a.mp4", **options)
    assert shown[0].action_names[0] == "action 0" and shown[0].taken is None


def test_a_policy_that_reports_nothing_shows_no_numbers(tmp_path, shown):
    def forward(td):
        return td.set("action", torch.full(td.shape, 2))

    torchgrid.record(SMALL_DOOR_KEY, forward, tmp_path / "a.mp4", overlay=True, **OPTIONS)
    assert shown[0].kind is shown[0].numbers is shown[0].value is None


def test_logits_that_the_policy_did_not_sample_from_are_refused():
    def sharpened(td):
        td["logits"] = torch.arange(7.0).expand(len(td), 7)
        distribution = torch.distributions.Categorical(logits=10 * td["logits"])
        td["action"] = distribution.sample()
        return td.set("action_log_prob", distribution.log_prob(td["action"]))

    with pytest.raises(InputError, match="disagree with its 'action_log_prob'"):
        torchgrid.Evaluator(SMALL_DOOR_KEY, 2, overlay=True, **OPTIONS).score(sharpened)
