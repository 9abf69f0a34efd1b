"""Using a multi-agent run's weights again: as a policy, on other tasks, and as initial weights."""

import copy

import pytest
import torch
from torchrl.envs.utils import ExplorationType, set_exploration_type

import torchgrid
from tests.helpers import DOOR_KEY
from tests.trainers.test_multi_agent import TINY, Own
from torchgrid import InputError, cli
from torchgrid.errors import NoEffect
from torchgrid.trainers import AgentBatch, curve_plot, evaluate, load_policy, sweep, train
from torchgrid.trainers.run import checkpoint

FORAGING = "Foraging-8x8-2p-2f-v3"
RWARE = "rware-tiny-2ag-v2"
SHORT = TINY | {"env.max_steps": 8, "train.total_steps": 512, "eval.curve_episodes": 0}
SEPARATE = SHORT | {"train.share_weights": False}


@pytest.fixture(scope="module")
def recurrent_run(tmp_path_factory):
    settings = SHORT | {"train.recurrent": True, "ppo.critic": "central"}
    return train(FORAGING, tmp_path_factory.mktemp("recurrent") / "run", settings=settings)


@pytest.fixture(scope="module")
def separate_run(tmp_path_factory):
    return train(RWARE, tmp_path_factory.mktemp("separate") / "run", network=Own, settings=SEPARATE)


@pytest.fixture
def recurrent_policy(recurrent_run):
    """Its weights are large, so that its actions depend on its hidden state."""
    policy = load_policy(recurrent_run)
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter.data.normal_(generator=generator)
    return policy


def new_own_network():
    return Own(AgentBatch(torchgrid.make(RWARE, compile=False).sim))


def test_a_recurrent_policy_acts_the_same_alone_and_in_a_list(recurrent_policy):
    evaluator = torchgrid.Evaluator(FORAGING, 8, greedy=True, max_steps=8, compile=False)

    def actions_of(policy):
        evaluator.run(policy)
        return [evaluator.episode(index).actions for index in range(8)]

    def for_one_agent(td):
        return recurrent_policy(td)

    expected = actions_of(recurrent_policy)
    assert actions_of([recurrent_policy, copy.deepcopy(recurrent_policy)]) == expected
    assert actions_of([for_one_agent, recurrent_policy]) == expected


def test_a_recurrent_policy_runs_along_a_stored_rollout(recurrent_policy):
    env = torchgrid.make(FORAGING, 4, seed=0, max_steps=5, global_state=True, compile=False)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(12, recurrent_policy, break_when_any_done=False)
        replayed = recurrent_policy(steps.clone())
    torch.testing.assert_close(
        replayed["agents"].to_dict(), steps["agents"].to_dict(), atol=1e-3, rtol=0
    )

    each_step_alone = recurrent_policy.logits_and_value(steps.clone().rename(None))
    without_hidden_states = steps.exclude(("agents", "earlier_memory"))
    along_time = recurrent_policy.logits_and_value(without_hidden_states)
    torch.testing.assert_close(along_time, each_step_alone, atol=1e-3, rtol=0)


def test_a_policy_refuses_observations_of_another_shape(recurrent_policy):
    env = torchgrid.make("Foraging-8x8-2p-3f-v3", 2, compile=False)
    with pytest.raises(InputError, match=r"shape \[12\], not \[15\]"):
        env.rollout(1, recurrent_policy)
    with pytest.raises(InputError, match=r"shape \[12\], not \[15\]"):
        recurrent_policy.make_player(env.sim, greedy=False)


def test_a_users_network_refuses_another_number_of_agents(separate_run):
    with pytest.raises(InputError, match="a team of 2, not a team of 4"):
        evaluate(separate_run, "rware-tiny-4ag-v2", network=Own)
    sim = torchgrid.make("rware-tiny-4ag-v2", compile=False).sim
    with pytest.raises(InputError, match="trained with 2 agents, not 4"):
        load_policy(separate_run, Own).make_player(sim, greedy=False)


def test_separate_weights_load_into_copies_of_an_instance(separate_run):
    network = load_policy(separate_run, new_own_network()).module.network
    torch.testing.assert_close(
        dict(network.state_dict()), dict(checkpoint.load(separate_run)["network"])
    )


def test_separate_weights_refuse_one_network_for_all_agents(tmp_path):
    network = new_own_network()
    with pytest.raises(InputError, match="a network of its own"):
        train(RWARE, tmp_path / "run", network=lambda: network, settings=SEPARATE)


def test_a_sweep_of_separate_networks_can_be_continued(tmp_path):
    config = tmp_path / "sweep.ini"
    config.write_text("[sweep]\nppo.epochs = 1, 2\n")
    options = {"network": Own, "settings": SEPARATE, "confirm": 0, "jobs": 1}
    for trials in (1, 2):
        folder = sweep(RWARE, config, trials, tmp_path / "sweep", **options)
    assert len((folder / "trials.csv").read_text().splitlines()) == 1 + 2


def test_initial_weights_bring_their_central_critic(tmp_path, recurrent_run):
    settings = SHORT | {"train.init": str(recurrent_run)}
    run = train(FORAGING, tmp_path / "run", settings=settings)
    assert checkpoint.load(run)["config"]["ppo"]["critic"] == "central"
    with pytest.raises(InputError, match=r"the same \[ppo\] critic"):
        train(FORAGING, tmp_path / "own", settings=settings | {"ppo.critic": "own"})
    with pytest.warns(UserWarning, match="other ranges"):
        train("Foraging-10x10-2p-2f-v3", tmp_path / "larger", settings=settings)


def test_another_kitchen_of_the_same_size_is_not_misread_in_silence(tmp_path):
    # As many entries vary in the one as in the other, so the weights have the same shapes.
    other = "Overcooked-test_time_simple-v2"
    run = train("Overcooked-fun_symmetries1-v2", tmp_path / "run", settings=SHORT)
    with pytest.raises(InputError, match="here those are other ones"):
        train(other, tmp_path / "other", settings=SHORT | {"train.init": str(run)})
    with pytest.warns(UserWarning, match=r"can't see \d+ entries"):
        evaluate(run, other)


def test_ppo_says_that_its_critic_overrides_global_state(tmp_path):
    with pytest.warns(NoEffect, match="critic decides whether the global state is used"):
        train(FORAGING, tmp_path / "run", settings=SHORT | {"env.global_state": True})


@pytest.mark.draws
@pytest.mark.parametrize(
    ("env_id", "has_success"), [(DOOR_KEY, True), (FORAGING, True), (RWARE, False)]
)
def test_only_a_game_without_success_hides_a_success_rate_of_0(
    tmp_path, capsys, monkeypatch, env_id, has_success
):
    figures = []
    monkeypatch.setattr(curve_plot, "save_figure", lambda figure, path: figures.append(figure))
    settings = SHORT | {"log.progress": True, "env.max_steps": 1}  # too few steps to succeed
    train(env_id, tmp_path / "run", settings=settings)
    assert ("success 0%" in capsys.readouterr().err) == has_success
    assert len(figures[0].axes) == (2 if has_success else 1)


@pytest.mark.draws
@pytest.mark.parametrize(("env_id", "has_success"), [(FORAGING, True), (RWARE, False)])
def test_the_final_scores_and_the_report_show_a_success_rate_of_0(
    tmp_path, capsys, env_id, has_success
):
    run = tmp_path / "run"
    settings = SHORT | {"env.max_steps": 1, "eval.episodes": 4, "eval.videos": 0}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    cli.main(["train", env_id, "--out", str(run), *flags])
    assert ("success 0.0%" in capsys.readouterr().out) == has_success

    cli.main(["report", str(run), "--out", str(tmp_path / "report")])
    table = (tmp_path / "report" / "report.md").read_text()
    assert ("| success rate" in table) == has_success
