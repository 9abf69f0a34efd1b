"""DAgger, the maze network, and one policy for missions of any length."""

import pytest
import torch
from tensordict import TensorDict

import torchgrid
from tests.helpers import eager
from torchgrid.errors import InputError
from torchgrid.experts.policy import validate_parts_for_mapping
from torchgrid.games import registry
from torchgrid.games.babyai.language import VOCABULARY
from torchgrid.games.minigrid import cells as minigrid_cells
from torchgrid.trainers import MazeNetwork, evaluate, load_policy, train
from torchgrid.trainers.config import layers
from torchgrid.trainers.networks.maze import cell_classes, explored_map, features, phrases
from torchgrid.trainers.networks.previous_step import previous_step_fields
from torchgrid.trainers.run import checkpoint
from torchgrid.trainers.run.task_curriculum import TaskCurriculum
from torchgrid.trainers.run_files import read_metrics

BOSS, LOCAL = "BabyAI-BossLevel-v0", "BabyAI-GoToLocal-v0"
CLASSIC = "MiniGrid-DoorKey-5x5-v0,MiniGrid-Fetch-5x5-N2-v0"
TINY = {"env.compile": False, "env.num_envs": 16, "env.max_steps": 12, "ppo.rollout_steps": 8}
TINY |= {"ppo.minibatches": 2, "train.total_steps": 256, "train.hidden": 16, "log.progress": False}
TINY |= {"eval.episodes": 4, "eval.videos": 0, "eval.curve_episodes": 4}
DAGGER = {"train.algo": "bc", "bc.dagger": True}


def weights_of(run):
    return checkpoint.load(run)["network"]


def test_the_explored_map_agrees_with_the_board():
    board_side, room_side = 22, 7
    env = eager(BOSS, 16, seed=4)
    sim = env.sim
    expert = torchgrid.expert(env, explore=True)
    explored = explored_map.ExploredMap()
    observed = sim.reset()
    action = torch.full((16,), -1)
    start = sim.world["agent"].clone()[:, None]
    memory = torch.zeros(16, explored.size)
    generator = torch.Generator().manual_seed(0)
    for _ in range(150):
        view = cell_classes.classify_view(observed["observation"])
        direction_and_action = torch.stack([observed["direction"].view(-1), action], 1).int()
        memory = explored.step(torch.cat([view, direction_and_action], 1), memory)
        board = sim.world["board"].clone()
        is_playing = sim.state["ending"] == 0
        # Seven times in 24, take a random action in place of the expert's.
        random_action = torch.randint(24, (16,), generator=generator)
        action = torch.where(random_action < 7, random_action, expert(TensorDict())["action"])
        observed = sim.advance(action)

    cells = torch.arange(board_side**2)
    rows, columns = cells // board_side, cells % board_side
    start_row, start_column = start // board_side, start % board_side
    entries = memory.gather(1, explored_map.grid_index(rows - start_row, columns - start_column))
    mapped_classes = entries.int() & explored_map.CLASS_MASK
    true_classes = cell_classes.classify_cells(*minigrid_cells.symbolic(board).long().unbind(-1))
    is_known = (mapped_classes != cell_classes.UNSEEN) & is_playing[:, None]
    assert is_known.sum() > 600
    assert torch.equal(mapped_classes[is_known], true_classes[is_known])

    in_start_room = ((entries.int() >> explored_map.START_ROOM_BIT) & 1 == 1) & is_known
    assert in_start_room.sum() > 100
    for coordinates, start_coordinate in ((rows, start_row), (columns, start_column)):
        from_corner = (coordinates - start_coordinate // room_side * room_side)[in_start_room]
        assert ((from_corner >= 0) & (from_corner <= room_side)).all()


def test_the_multiplications_that_stand_for_divisions_are_exact():
    classes = torch.arange(explored_map.CLASS_MASK + 1)
    kinds = (classes - cell_classes.FIRST_OBJECT) // cell_classes.NUM_COLOURS
    assert torch.equal(cell_classes.kind_of(classes), kinds)

    side = explored_map.GRID_SIDE
    rows = torch.arange(-112, 144)
    columns = rows.flip(0)
    assert torch.equal(explored_map.grid_index(rows, columns), rows % side * side + columns % side)


def test_a_mission_is_split_into_phrases_in_order_and_a_locked_door_adds_its_key():
    sentence = "put the red ball next to a key then open a door"
    mission = torch.tensor([[VOCABULARY.index(word) for word in sentence.split()] + [0, 0]])
    locked_doors = cell_classes.FIRST_OBJECT + cell_classes.LOCKED_DOOR * cell_classes.NUM_COLOURS
    is_listed = torch.zeros(1, explored_map.NUM_SLOTS, dtype=torch.bool)
    is_listed[0, locked_doors + minigrid_cells.BLUE] = True

    (bags,), (is_present,) = phrases._bags_of_words(mission, is_listed, torch.float32)
    names = [*VOCABULARY, "<then", ">then", "<after", ">after"]
    found = [{name for name, count in zip(names, bag, strict=False) if count} for bag in bags]
    assert found[0] == {"put", "the", "red", "ball", "<then"}
    assert found[1] == {"next", "to", "a", "key", "then", "<then"}
    assert found[2] == {"open", "a", "door", ">then"}
    assert found[-1] == {"blue", "key"}
    assert is_present[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 0, 1]


def test_the_situation_flags_hold_the_previous_action_and_the_carried_kind():
    memory = torch.zeros(2, explored_map.ExploredMap.size)
    surroundings = explored_map.read_surroundings(memory, torch.zeros(2, dtype=torch.int32))
    box = cell_classes.NUM_CLASSES - 1
    carried = torch.tensor([cell_classes.FREE, box], dtype=torch.int32)
    previous_action = torch.tensor([-1, 6], dtype=torch.int32)
    flags = features.situation_flags(surroundings, carried, previous_action)
    assert [row.nonzero()[:, 0].tolist() for row in flags] == [[0, 8, 15], [7, 8, 21]]


def test_the_maze_network_reads_a_padded_mission_alike():
    sims = [eager(LOCAL, 8, mission_length=length).sim for length in (10, 72)]
    network, starts = MazeNetwork(sims[0]), torch.ones(1, 8, dtype=torch.bool)
    before = previous_step_fields(torch.zeros(8).long(), torch.zeros(8), starts[0])
    memory = torch.zeros(8, network.memory_size)
    short, long = (network(sim.reset() | before, memory, starts)[0] for sim in sims)
    assert torch.equal(short, long) and short.std(0).min() > 0


def test_the_maze_network_names_what_it_needs():
    with pytest.raises(InputError, match="BabyAI's instructions"):
        MazeNetwork(eager("MiniGrid-DoorKey-5x5-v0", 1).sim)


@pytest.mark.parametrize("tasks", [LOCAL, f"{LOCAL},{BOSS}"])
def test_the_maze_network_refuses_actions_that_slip(tasks, tmp_path):
    settings = TINY | {"train.encoder": "maze", "env.slip": 0.1}
    with pytest.raises(InputError, match=r"leave out \[env\] slip"):
        train(tasks, tmp_path, settings=settings)


@pytest.mark.compiled
def test_compiled_dagger_learns_with_the_maze_network_and_ppo_goes_on(tmp_path):
    settings = DAGGER | {"train.total_steps": 1e5, "env.num_envs": 128, "eval.videos": 0}
    settings |= {"eval.curve_episodes": 32, "eval.episodes": 128, "log.progress": False}
    run = train(LOCAL, tmp_path / "dagger", settings=settings | {"train.hidden": 64})
    rows = read_metrics(run)
    assert rows[0]["curve/success_rate"] < 0.5 and rows[-1]["eval/success_rate"] > 0.7
    assert evaluate(run, BOSS, settings={"eval.episodes": 2, "env.max_steps": 9})["eval"]

    more = {k: v for k, v in TINY.items() if k not in ("train.hidden", "env.max_steps")}
    more |= {"eval.episodes": 128, "ppo.learning_rate": 1e-4, "eval.interval": 1e6}
    after = read_metrics(train(LOCAL, tmp_path / "ppo", init=run, settings=more))
    assert after[-1]["eval/success_rate"] > 0.65


@pytest.mark.parametrize(
    ("env_id", "more"),
    [
        (BOSS, DAGGER | {"bc.patience": 9}),
        (CLASSIC, DAGGER | {"env.final_weights": "1,7"}),
        (CLASSIC, {"train.follow_progress": True}),
        (CLASSIC, {"ppo.level_replay": True, "ppo.replay_levels": 20}),
    ],
)
def test_a_resumed_run_equals_one_left_alone(env_id, more, tmp_path):
    settings = TINY | more | {"train.total_steps": 768}
    alone = train(env_id, tmp_path / "alone", settings=settings)

    def interrupt(row, policy):
        if row["step"] == 512:
            raise RuntimeError("interrupted")

    settings["train.checkpoint_seconds"] = 0
    with pytest.raises(RuntimeError, match="interrupted"):
        train(env_id, tmp_path / "cut", settings=settings, callbacks=[interrupt])
    resumed = train(out=tmp_path / "cut", resume=True)
    torch.testing.assert_close(weights_of(resumed), weights_of(alone), rtol=0, atol=0)


def test_a_mixtures_environments_follow_the_schedule(tmp_path):
    settings = TINY | {"env.final_weights": "1,7", "train.total_steps": 512}
    rows = read_metrics(train(CLASSIC, tmp_path, settings=settings))
    assert [row["rows/MiniGrid-Fetch-5x5-N2-v0"] for row in rows] == [9, 11, 12, 14]


def test_the_environments_go_to_the_task_that_is_being_learnt():
    config = layers.resolve(layers.read_flags({"env.id": CLASSIC, "train.follow_progress": True}))
    sim, tasks = eager(CLASSIC, 100).sim, CLASSIC.split(",")
    weights = TaskCurriculum(config, sim, 0)
    for step, success in enumerate((0.1, 0.4)):
        point = {f"curve/{k}/success_rate": x for k, x in zip(tasks, (1, success), strict=True)}
        weights.resize_tasks(point, step, 0)
    assert [part.num_envs for part in sim.parts] == [15, 85]


def test_weights_carry_over_to_longer_missions_and_back(tmp_path):
    short = train(LOCAL, tmp_path / "short", settings=TINY)
    still = TINY | {"ppo.learning_rate": 1e-30, "train.total_steps": 1}
    long = train(BOSS, tmp_path / "long", init=short, settings=still)
    back = train(LOCAL, tmp_path / "back", init=long, settings=still)
    data = eager(LOCAL, 8).reset()
    first, *others = (load_policy(run).logits_and_value(data)[0] for run in (short, long, back))
    for logits in others:
        torch.testing.assert_close(logits, first)
    torch.testing.assert_close(weights_of(back), weights_of(long))

    with pytest.warns(UserWarning, match="reads the first 10 words"):
        assert len(evaluate(short, BOSS)["eval"].per_episode) == 4
    assert len(evaluate(long, LOCAL)["eval"].per_episode) == 4


@pytest.mark.parametrize("tasks", [f"{LOCAL},{BOSS}", CLASSIC])
def test_tasks_with_other_missions_mix_and_each_is_scored_alone(tasks, tmp_path):
    run = train(tasks, tmp_path, settings=TINY)
    for task in tasks.split(","):
        assert len(evaluate(run, task)["eval"].per_episode) == 4
    mixed = eager(tasks, 4)
    data = mixed.reset()
    assert mixed.observation_spec.is_in(data.select(*mixed.observation_spec.keys()))
    assert data["mission"][:2, -1].eq(0).all() and len({*mixed.mission_text(data)}) > 1


def test_a_mission_is_padded_and_never_cut():
    plain, padded = (eager(LOCAL, 4, mission_length=n).reset()["mission"] for n in (None, 30))
    assert (
        torch.equal(padded[:, :10], plain) and padded.shape == (4, 30) and not padded[:, 10:].any()
    )
    with pytest.raises(InputError, match="mission_length must be a whole number from 72"):
        eager(BOSS, 1, mission_length=24)


def test_skipping_the_episodes_that_have_ended_changes_no_score(tmp_path, monkeypatch):
    policy = load_policy(train(LOCAL, tmp_path, settings=TINY))
    evaluator = torchgrid.Evaluator("BabyAI-GoToObjS4-v0", 64, max_steps=70, compile=False)
    skipping = evaluator.score(policy).per_episode
    assert 32 < skipping["success"].sum() < 64
    monkeypatch.setattr(type(policy), "skips_ended", False)
    assert (evaluator.score(policy).per_episode == skipping).all()


def test_pqn_trains_the_maze_network_and_the_run_names_its_priors(tmp_path, capsys):
    own = {k.replace("ppo.", "pqn."): v for k, v in TINY.items()} | {"train.encoder": "maze"}
    rows = read_metrics(train(LOCAL, tmp_path, algo="pqn", settings=own))
    assert rows[0]["loss"] != rows[-1]["loss"] and "eval/success_rate" in rows[-1]
    assert "priors in the network: the maze network maps its views" in capsys.readouterr().err


def test_dagger_refuses_a_task_that_decides_for_itself_who_wins():
    class Strict(type(registry.find(LOCAL))):
        def goal(self, state, move):
            return super().goal(state, move)[0], move.action == 0

    with pytest.raises(InputError, match="the expert takes the tasks of BabyAI and MiniGrid"):
        validate_parts_for_mapping(eager(Strict()).sim)
