from pathlib import Path

import pytest

from tests.helpers import DOOR_KEY, IDS
from torchgrid import InputError
from torchgrid.trainers.config import ini, layers
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.es.algorithm import PRESETS

CLEAN = f"""[env]
id = {DOOR_KEY}
size = 6
[train]
total_steps = 1000000
hidden = 32, 16
recurrent = true
[log]
wandb_project = 100% mine
"""


def read(tmp_path, content):
    path = tmp_path / "my.ini"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return layers.resolve(ini.read_file(path))


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "  ; why\n\n# more\n"),
        CLEAN.replace("\n", "\n    "),
        CLEAN.replace("[train]", "[ Train ]")
        .replace("total_steps", "Total-Steps")
        .replace("size", "SIZE"),
        CLEAN.replace("1000000", "1e6").replace("true", "Yes").replace("32, 16", "[32 16]"),
        CLEAN.replace("1000000", "1_000_000")
        .replace(" = ", ": ")
        .replace("100% mine", '"100% mine"'),
    ],
)
def test_a_file_as_people_type_it_gives_the_same_config(typed, tmp_path):
    config = read(tmp_path, typed)
    assert config == read(tmp_path, CLEAN)
    assert (config.train.total_steps, config.train.hidden, config.env.size) == (10**6, (32, 16), 6)
    assert config.log.wandb_project == "100% mine"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (
            "[ppo]\nlearning_rat = 1",
            r"\[ppo\] has no key 'learning_rat'. Did you mean learning_rate",
        ),
        ("[ppo]\nseed = 1", r"belongs under \[train\]"),
        ("[ppo]\nclip = 1\nClip = 2", r"line 12: \[ppo\] clip is given twice"),
        ("[TRAIN]\nhidden = 8", r"\[train\] hidden is given twice"),
        ("[ppo]\ngamma = 1.5", r"\[ppo\] gamma = 1.5: it must be less than or equal to 1"),
        ("[ppo]\ngamma = 0,9", r"\[ppo\] gamma = 0,9"),
        ("[ppo]\nclip = nan", r"\[ppo\] clip = nan"),
        ("[ppo]\nepochs = 2.5", r"\[ppo\] epochs = 2.5"),
        ("[es]\npopulation = 7", "multiple of 2"),
        ("[eval]\nviews = side", "no view 'side'"),
        ("[DEFAULT]\nseed = 1", r"no section \[default\]"),
        ("just words", "just words"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_section_and_key(more, cause, tmp_path):
    with pytest.raises(InputError, match=rf"my\.ini.*{cause}"):
        read(tmp_path, CLEAN + more)


def test_flags_override_the_file_which_overrides_the_recipe(tmp_path):
    (tmp_path / "my.ini").write_text(CLEAN + "[ppo]\nepochs = 7\nclip = 0.5")
    layer = ini.read_file(tmp_path / "my.ini") | layers.read_flags(
        {"ppo.clip": "0.1", "env.render-mode": "1"}
    )
    config = resolve_with_defaults(layer)
    assert (config.ppo.epochs, config.ppo.clip, config.env.render_mode) == (7, 0.1, "headless")
    assert config.ppo.explore == ("first_visit", "new_objects") and config.ppo.bonus == 0


def test_a_written_config_reads_back_the_same(tmp_path):
    settings = {
        "env.id": "MiniGrid-Empty-8x8-v0",
        "env.agent_start_pos": "2, 3",
        "env.levels": " a #1 ;b.txt",
    }
    config = layers.resolve(layers.read_flags(settings))
    assert read(tmp_path, ini.to_text(config)) == config


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.ini")), ids=lambda path: path.stem)
def test_every_preset_is_valid_and_found(path):
    env_id, algo = path.stem.split(".")
    assert env_id in IDS
    task = layers.read_flags({"env.id": env_id, "train.algo": algo, "train.object_prior": False})
    assert resolve_with_defaults(task) == layers.resolve(ini.read_file(path) | task)


@pytest.mark.parametrize(
    ("flags", "encoder"),
    [({}, "centred"), ({"env.view": "agent"}, "auto"), ({"env.encoding": "rgb"}, "auto")],
)
def test_the_recipe_centres_a_whole_board_of_layers(flags, encoder):
    given = layers.read_flags({"env.id": "GridWorlds-MazeDirected-v0"} | flags)
    train = resolve_with_defaults(given).train
    assert (train.encoder, train.stop_at) == (encoder, 0.98 if encoder == "centred" else None)


def test_the_recipe_does_not_depend_on_the_id_and_leaves_a_released_config_alone():
    def settings(env_id):
        return resolve_with_defaults(layers.read_flags({"env.id": env_id})).values() | {"env": None}

    assert settings("MiniGrid-Empty-5x5-v0") == settings("MiniGrid-KeyCorridorS6R3-v0")
    released = ini.read_file(Path(__file__).parents[2] / "release/files/run-ppo/config.ini")
    assert (
        resolve_with_defaults(released) == layers.resolve(released)
        and not resolve_with_defaults(released).ppo.explore
    )


@pytest.mark.parametrize(
    ("lines", "cell"),
    [("", "min_gru"), ("format = 1", "gru"), ("format = 1\nMemory = Min-GRU", "min_gru")],
)
def test_a_config_of_format_1_keeps_the_gru(lines, cell, tmp_path):
    (tmp_path / "a.ini").write_text(f"[env]\nid = MiniGrid-MemoryS7-v0\n[train]\n{lines}")
    assert resolve_with_defaults(ini.read_file(tmp_path / "a.ini")).train.memory == cell


@pytest.mark.parametrize(
    "typed",
    [
        '["full_sim_state", "agent_persp"]',
        "('full_sim_state','agent_persp',)",
        '"0", "2"',
        "[0, 2]",
    ],
)
def test_a_list_may_be_typed_as_in_python(typed, tmp_path):
    (tmp_path / "a.ini").write_text(f"[env]\nid = MiniGrid-Unlock-v0\n[eval]\nviews = {typed}")
    views = layers.resolve(ini.read_file(tmp_path / "a.ini")).eval.views
    assert views == ("full_sim_state", "agent_persp")
