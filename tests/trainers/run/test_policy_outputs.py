"""What the policies of trained runs report for a video's overlay."""

import pytest
import torch
from tensordict import TensorDict

import torchgrid
from tests.helpers import SMALL_DOOR_KEY, decode
from torchgrid.evaluation.videos import make_replay_env, replay_steps
from torchgrid.trainers import evaluate, film_runs, load_policy, train

FORAGING = "Foraging-8x8-2p-2f-v3"
TINY = {
    "env.compile": False,
    "env.max_steps": 4,
    "train.hidden": 8,
    "train.total_steps": 1,
    "eval.episodes": 2,
    "eval.curve_episodes": 0,
    "eval.frame_size": 64,
    "eval.overlay": True,
    "log.progress": False,
}
TINY_BY_ALGO = {
    "ppo": {"env.num_envs": 8, "ppo.rollout_steps": 4},
    "pqn": {"env.num_envs": 8, "pqn.rollout_steps": 4, "pqn.minibatches": 2},
    "es": {"env.num_envs": 8, "es.population": 8},
}


@pytest.mark.parametrize(
    ("algo", "kind", "has_value"),
    [("ppo", "probability", True), ("pqn", "Q-value", True), ("es", "probability", False)],
)
def test_train_eval_and_film_show_what_the_algorithm_has(tmp_path, shown, algo, kind, has_value):
    run = train(SMALL_DOOR_KEY, tmp_path / "run", algo=algo, settings=TINY | TINY_BY_ALGO[algo])
    during_training = shown.copy()
    assert shown[0].kind == kind and (shown[0].value is not None) == has_value
    if kind == "Q-value":
        assert shown[0].value == max(shown[0].numbers) == shown[0].numbers[shown[0].taken]

    shown.clear()
    evaluate(run)
    assert shown == during_training

    shown.clear()
    film_runs([run], tmp_path / "a.mp4")
    assert shown[0].numbers == pytest.approx(during_training[0].numbers, abs=1e-6)
    assert len(decode(tmp_path / "a.mp4")) == len(shown)


@pytest.mark.parametrize("env_id", [SMALL_DOOR_KEY, FORAGING])
def test_the_outputs_are_those_of_the_network_along_the_episode(tmp_path, shown, env_id):
    settings = TINY | TINY_BY_ALGO["ppo"] | {"train.recurrent": True}
    options = {"compile": False, "max_steps": 4}
    if env_id == FORAGING:
        settings["ppo.critic"] = "central"
        options["global_state"] = True
    policy = load_policy(train(env_id, tmp_path / "run", settings=settings))
    assert shown[0].value is not None
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():  # Large weights make the hidden state matter.
        parameter.data.normal_(std=0.5, generator=generator)
    evaluator = torchgrid.Evaluator(env_id, 3, keep_outputs=True, **options)
    evaluator.score(policy)
    episode = evaluator.episode(1)

    env = make_replay_env(episode)
    states = [env.set_state(env.get_state()) for _ in replay_steps(env, episode)]
    rollout = TensorDict.stack(states[:-1], 1).refine_names(None, "time")
    rollout["is_init"] = torch.arange(4).view(1, 4, 1) == 0
    with torch.no_grad():
        logits, values = policy.logits_and_value(rollout)
    agent_count = len(episode.policy_outputs)
    probabilities = logits.softmax(-1).reshape(4, agent_count, -1)
    for agent, outputs in enumerate(episode.policy_outputs):
        assert torch.allclose(outputs.per_action, probabilities[:, agent], atol=1e-5)
        assert torch.allclose(outputs.values, values.reshape(4, agent_count)[:, agent], atol=1e-5)

    if env_id == FORAGING:  # Without the global state, a centralised critic has no true value.
        blind = torchgrid.Evaluator(env_id, 1, keep_outputs=True, compile=False, max_steps=2)
        blind.score(policy)
        assert blind.episode(0).policy_outputs[0].values is None
