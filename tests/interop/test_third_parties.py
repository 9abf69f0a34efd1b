"""Other people's code, with only the id changed."""

import re
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest
from minigrid.envs.wfc.config import WFC_PRESETS, WFC_PRESETS_INCONSISTENT
from minigrid.utils.baby_ai_bot import BabyAIBot

import torchgrid
from torchgrid import InputError, from_minigrid
from torchgrid.interop.gymnasium import TorchgridEnv

BOSS, LOCAL = "BabyAI-BossLevel-v0", "BabyAI-GoToLocal-v0"
TORCH_AC = """
import gymnasium, numpy, torch, torch_ac, torchgrid

def preprocess(observations, device=None):  # it reads what rl-starter-files does
    words = [len(each["mission"].lower().split()) for each in observations]
    images = numpy.array([each["image"] for each in observations])
    return torch_ac.DictList({"image": torch.tensor(images).float(), "text": torch.tensor(words)})

class Model(torch.nn.Module, torch_ac.ACModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(147, 8)

    def forward(self, seen):
        output = self.layer(seen.image.flatten(1)) / seen.text[:, None]
        return torch.distributions.Categorical(logits=output[:, :7]), output[:, 7]

envs = [gymnasium.make("torchgrid-text/MiniGrid-DoorKey-5x5-v0", compile=False) for _ in range(2)]
assert "image" in envs[0].observation_space.spaces
algorithm = torch_ac.PPOAlgo(envs, Model(), None, 16, recurrence=1, preprocess_obss=preprocess)
experiences, logs = algorithm.collect_experiences()
assert logs["num_frames"] == 32 and algorithm.update_parameters(experiences)["grad_norm"] > 0
"""


def make(env_id, namespace="torchgrid", **options):
    return gymnasium.make(f"{namespace}/{env_id}", compile=False, **options)


def test_torch_ac_trains_on_a_text_id():
    subprocess.run([sys.executable, "-c", TORCH_AC], check=True)  # it sets the start method


def test_what_balrog_reads():
    """It is not on PyPI, so this does what its factory and its wrapper do."""
    for _ in range(200):
        env = make("BabyAI-MixedTrainLocal-v0", "torchgrid-text", num_dists=0)
        if env.unwrapped.action_kinds[0].replace(" ", "_") == "pick_up_seq_go_to":
            break
    for seed in range(3):
        observed, info = env.reset(seed=seed)
        assert re.search("then go to|after you pick up", observed["mission"])
    assert env.get_wrapper_attr("max_steps") == 128 and info["descriptions"][0].startswith(
        "You see"
    )
    assert env.unwrapped.get_pov_render(tile_size=16).shape == (112, 112, 3)
    assert env.unwrapped.get_full_render(True, 4).shape == (32, 32, 3)
    assert env.step(0)[-1]["descriptions"] != info["descriptions"]


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*eval_env")
def test_minari_records_the_infos(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(make(LOCAL, max_steps=3), record_infos=True)
    _, info = env.reset(seed=0)
    for _ in range(3):
        env.step(6)
    infos = env.create_dataset("own/local-v0")[0].infos
    assert [*infos["level_id"]] == [info["level_id"]] * 4 and len(infos["success"]) == 4


def steps_of(env, act):
    for step in range(1, 600):
        _, reward, terminated, truncated, _ = env.step(act())
        if terminated or truncated:
            return step if reward > 0 else None


@pytest.mark.parametrize("env_id", [BOSS, "BabyAI-UnlockPickup-v0", "BabyAI-PutNextLocal-v0"])
def test_minigrids_bot_plays_as_it_does_on_the_original(env_id):
    for seed in range(3):
        real = gymnasium.make(env_id)
        real.reset(seed=seed)
        batch = from_minigrid([real], compile=False)
        env = TorchgridEnv(batch.sim.game, levels=batch.levels, compile=False)
        env.reset()
        assert env.instrs.surface(env) == real.unwrapped.mission
        vars(env)["_parameter"] = lambda name, real=real: getattr(real.unwrapped, name)
        assert steps_of(env, BabyAIBot(env).replan) == steps_of(real, BabyAIBot(real).replan) > 0


def test_the_bot_and_the_expert_play_a_gymnasium_environment():
    env = make("BabyAI-MiniBossLevel-v0")
    for seed in range(3):
        env.reset(seed=seed)
        assert steps_of(env, BabyAIBot(env).replan)
        env.reset(seed=seed)
        assert steps_of(env, torchgrid.expert(env))
    with pytest.raises(InputError, match="from_minigrid carries over"):
        torchgrid.expert(gymnasium.make(LOCAL))


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_the_expert_plays_a_vector(mode):
    envs = gymnasium.make_vec(f"torchgrid-text/{LOCAL}", 3, mode, compile=False)
    (observed, info), expert, wins = envs.reset(seed=0), torchgrid.expert(envs), np.zeros(3)
    for _ in range(30):
        observed, reward, *_, info = envs.step(expert(observed))
        wins += reward > 0
    assert wins.min() > 1 and [type(each) for each in info["descriptions"]] == [list] * 3


def test_wfc_takes_minigrids_config():
    env = make("MiniGrid-WFC-MazeSimple-v0", wfc_config=WFC_PRESETS["ObstaclesBlackdots"], size=6)
    assert env.unwrapped.wfc_config == "ObstaclesBlackdots"
    with pytest.raises(InputError, match="write its sample as text in pattern="):
        make("MiniGrid-WFC-MazeSimple-v0", wfc_config=WFC_PRESETS_INCONSISTENT["MazeKnot"])


@pytest.mark.parametrize("namespace", ["torchgrid", "torchgrid-text"])
@pytest.mark.parametrize("tasks", [[LOCAL, BOSS], "MiniGrid-Empty-5x5-v0,MiniGrid-Fetch-5x5-N2-v0"])
def test_a_mixture_is_a_vector_environment(namespace, tasks):
    options = {"tasks": tasks, "compile": False, "max_episode_steps": 2}
    envs = gymnasium.make_vec(f"{namespace}/Mixture-v0", 4, **options)
    observed, _ = envs.reset(seed=[1, 2, 3, 4])
    assert observed in envs.observation_space and len({*envs.get_attr("mission")}) > 2
    cut = [envs.step(np.zeros(4, int))[3].tolist() for _ in range(3)]
    assert cut == [[False] * 4, [True] * 4, [False] * 4] and envs.get_attr("step_count") == (0,) * 4


@pytest.mark.parametrize("env_id", [BOSS, "MiniGrid-Empty-5x5-v0"])
def test_each_public_member_works_or_names_its_replacement(env_id):
    real, ours = gymnasium.make(env_id).unwrapped, make(env_id).unwrapped
    real.reset(seed=0), ours.reset(seed=0)
    for name in (name for name in dir(real) if not name.startswith("_")):
        try:
            own, theirs = getattr(ours, name), getattr(real, name)
        except AttributeError as error:
            assert re.match(rf"torchgrid has no {name}: \w+", str(error))
        else:
            assert callable(own) == callable(theirs), name
    if env_id == BOSS:
        room = ours.room_from_pos(*ours.agent_pos)
        assert room.pos_inside(*ours.agent_pos) and any(room.doors)
        assert (ours.room_size, ours.num_rows, len(ours.room_grid[0])) == (8, 3, 3)
        assert ours.num_navs_needed(ours.instrs) * 576 == ours.max_steps
        assert sum(len(each.objs) for row in ours.room_grid for each in row) >= 18
