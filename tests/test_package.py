"""The package as users install it: outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import torchgrid
from tests.helpers import ROOM, decode

ROOT = Path(__file__).parents[1]
PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "-q",
    "--no-deps",
    "--no-build-isolation",
    "--no-index",
]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_trains_and_films(tmp_path):
    run(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT
    )  # by way of the sdist
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"torchgrid"}
    assert "torchgrid/py.typed" in names and any(name.endswith(".es.ini") for name in names)
    page_sources = (ROOT / "trainers" / "page" / "web").iterdir()
    assert {f"torchgrid/trainers/page/web/{path.name}" for path in page_sources} <= set(names)

    run(*PIP, "--target", tmp_path / "site", wheel)
    code = "import sys, torchgrid.cli as c; print(c.__file__); c.main(); print(*sys.modules)"
    flags = ["--env.compile=no", "--env.max-steps=9", "--train.total-steps=1", "--out", "run"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    shown = run(sys.executable, "-c", code, "train", ROOM, *flags, cwd=tmp_path, env=variables)
    assert shown.startswith(str(tmp_path / "site"))
    assert not {"pygame", "wandb", "minigrid"} & set(shown.split())
    assert len(decode(next((tmp_path / "run" / "videos").iterdir()))) > 1


@pytest.mark.skipif(
    not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git checkout"
)
def test_a_git_url_installs_the_trainers_too(tmp_path):
    run(*PIP, "--target", tmp_path, f"git+{ROOT.as_uri()}")
    assert (tmp_path / "torchgrid" / "trainers" / "pqn.py").is_file()
    assert not (tmp_path / "trainers").exists()


def test_an_editable_install_copies_no_source(tmp_path):
    run(*PIP, "--prefix", tmp_path, "--ignore-installed", "--editable", ROOT)
    (path_file,) = tmp_path.rglob("*.pth")
    assert path_file.read_text().strip() == str(ROOT)
    assert not list(tmp_path.rglob("*.py"))


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("import torchgrid.cli as c; c.parse(['train', 'x']); c.main(['list'])", "torch"),
        ("from torchgrid.trainers import report", "torch"),
        ("import torchgrid.samplers, torchgrid.game, torchgrid.trainers", "torchrl"),
    ],
)
def test_what_is_not_used_is_not_loaded(code, unloaded):
    modules = run(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split()
    assert unloaded not in modules and "torchgrid.compiler.build" not in modules


def test_every_exported_name_exists():
    for module in (torchgrid, torchgrid.trainers, torchgrid.game):
        assert all(getattr(module, name) and name in dir(module) for name in module.__all__)
    env = torchgrid.make(ROOM, compile=False)
    assert isinstance(env, torchgrid.GridEnv) and isinstance(env.sim, torchgrid.Sim)
    assert isinstance(env.sim.game, torchgrid.Game)


@pytest.mark.quick
def test_importing_the_package_registers_its_ids_with_gymnasium_and_loads_no_torch():
    code = (
        "import sys, gymnasium, torchgrid\n"
        "print('torchgrid/MiniGrid-DoorKey-8x8-v0' in gymnasium.registry, 'torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", code).split() == ["True", "False"]
