"""The docs' examples run, and their generated parts are current."""

import importlib.util
import inspect
import re
import runpy
import shlex
import sys
import tomllib
import types
from pathlib import Path

import pytest

import torchgrid
from benchmarks import atlas, baselines, catalogue, drop_in, q_learning, readme, reference
from benchmarks.__main__ import SUITES
from benchmarks.plain_room import PlainRoom
from tests.helpers import ROOM, decode, drawn, random_actions
from torchgrid import InputError, cli, trainers
from torchgrid.games import registry
from torchgrid.trainers import ppo
from torchgrid.trainers.config import layers

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_games", dict(registry._games))
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), vars(module))


def shell_commands(page):
    """Yield the words of each command in the page's shell examples."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    for command in re.split(r"\n|&&", text):
        words = shlex.split(command, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):  # an environment variable
            words.pop(0)
        if words:
            yield words


def check_torchgrid(arguments):
    parsed = cli.parse(arguments)
    if parsed.id and ":" not in parsed.id:
        layers.resolve(layers.read_flags(parsed.settings | {"env.id": parsed.id}))


def check_make(arguments):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for word in arguments:
        variable, is_assignment, value = word.partition("=")
        if not is_assignment:
            assert word in targets
        elif variable == "SUITES":
            check_benchmarks(value.split())
        elif variable == "TESTS":
            check_pytest(value.split())
        else:
            assert f"$({variable})" in (ROOT / "Makefile").read_text()


def check_benchmarks(arguments):
    assert {word for word in arguments if word != "--write"} <= SUITES.keys()


def check_pytest(arguments):
    for word in arguments:
        if word.startswith("tests"):
            assert (ROOT / word.partition("::")[0]).exists()
    if "-m" in arguments:
        markers = PROJECT["tool"]["pytest"]["ini_options"]["markers"]
        assert arguments[arguments.index("-m") + 1].split()[-1] in {
            m.split(":")[0] for m in markers
        }


def check_pip(arguments):
    for extras in re.findall(r"\.\[(.*?)\]", " ".join(arguments)):
        assert set(extras.split(",")) <= PROJECT["project"]["optional-dependencies"].keys()


def check_command(words):
    """Fail unless the command is of a known kind, and all that it names exists."""
    if words[0] in ("python", "torchrun") and "-m" in words:
        words = words[words.index("-m") + 1 :]
    program, *arguments = words
    checks = {
        "torchgrid": check_torchgrid,
        "make": check_make,
        "benchmarks": check_benchmarks,
        "pytest": check_pytest,
        "pip": check_pip,
    }
    if program in checks:
        checks[program](arguments)
    elif program == "python":
        assert (ROOT / arguments[0]).is_file()
    elif program.startswith("benchmarks."):
        assert importlib.util.find_spec(program)
    else:
        assert words == ["source", ".venv/bin/activate"], f"no check for {program}"


@pytest.mark.quick
@pytest.mark.parametrize("page", pages_with("sh"))
def test_a_pages_commands_are_valid(page):
    commands = list(shell_commands(page))
    assert commands
    for words in commands:
        check_command(words)


@pytest.mark.parametrize(
    "command",
    [
        "torchgrid train MiniGrid-DoorKey-8x8-v0 --ppo.entropi 0",
        "torchrun --nproc-per-node 2 -m torchgrid train MiniGrid-Nothing-v0",
        "make tests",
        "make bench SUITES=nothing",
        "pytest tests/nothing.py",
        "pytest -m nothing",
        "pip install .[nothing]",
        "python docs/nothing.py",
        "nothing",
    ],
)
def test_a_wrong_command_is_noticed(command):
    with pytest.raises((AssertionError, InputError)):
        check_command(command.split())


def anchors(page):
    """Return the anchors that GitHub makes for the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.quick
def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page, target)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())
    ]
    assert len(links) > len(PAGES)
    broken = []
    for page, target in links:
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{page.name}: {target}")
    assert not broken


@pytest.mark.quick
def test_the_readme_leads_to_every_page():
    readme_and_architecture = PAGES[0].read_text() + (ROOT / "docs" / "architecture.md").read_text()
    assert [page.name for page in PAGES[1:] if page.name not in readme_and_architecture] == []


def test_the_tutorial_runs_at_a_small_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_game = ["--env.compile=no", "--env.max-steps=4"]
    small_run = ["--env.num-envs=8", "--eval.episodes=4", "--train.total-steps=256"]
    smaller = {"train": small_game + small_run, "film": ["--frame-size", "64"]}
    for program, *arguments in shell_commands(ROOT / "docs" / "tutorial.md"):
        if program == "torchgrid":
            if "--seeds" in arguments:
                arguments += ["--seeds", "0-1", "--jobs", "1"]
            assert cli.main(arguments + smaller.get(arguments[0], [])) == 0
    assert len(decode(tmp_path / "first.gif")) > 1
    assert (tmp_path / "report" / "curves.png").exists()
    assert "ppo.explore = none" in (tmp_path / "report" / "report.md").read_text()


def test_the_experiments_page_runs_at_a_small_size(tmp_path, monkeypatch):
    page = ROOT / "docs" / "experiments.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchgrid.trainers.curve_plot.draw", lambda *_: None)  # which is slow
    (tmp_path / "sweep.ini").write_text(blocks(page, "ini")[0])
    game = "--env.compile=no --env.max-steps=4"
    run = f"{game} --jobs 1 --env.num-envs=8 --eval.episodes=4 --eval.videos=0"
    smaller = {
        "train": f"{run} --train.total-steps=256",
        "sweep": f"{run} --train.total-steps=256 --trials 2 --confirm 1",
        "demos": "--env.compile=no --episodes 8",
        "eval": f"{game} --eval.videos=1 --frame-size 64",
    }
    for line in "".join(blocks(page, "sh")).replace("0-4", "0-1").splitlines():
        words = line.split()[1:]
        words += smaller.get(words[0], "").split() + ["--train.total-steps=512"] * (
            "--resume" in line
        )
        assert cli.main(words) == 0, line
    assert "ppo.explore = none" in (tmp_path / "report" / "report.md").read_text()
    assert (tmp_path / "report" / "curves.png").exists() and (tmp_path / "both.mp4").exists()
    assert any((tmp_path / "q/plain/seed-0/videos").glob("*maps*.png"))


def test_the_torchrl_example_learns():
    assert runpy.run_path(str(ROOT / "docs" / "torchrl_ppo.py"))["report"].mean_return > 0.9


def test_the_dqn_example_learns():
    assert runpy.run_path(str(ROOT / "docs" / "torchrl_dqn.py"))["report"].mean_return > 0.9


@pytest.mark.parametrize("name", drop_in.SCRIPTS)
def test_a_minigrid_script_runs_with_two_lines_changed(name):
    ours, theirs = (drop_in.source(name, on_minigrid) for on_minigrid in (False, True))
    lines = zip(ours.splitlines(), theirs.splitlines(), strict=True)
    assert sum(a != b for a, b in lines) == 2 and "torchgrid" not in theirs
    exec(ours, results := {})
    assert results["mean_return"] > 0.85 if "sb3" in name else results["observation"].size == 2835
    exec(re.sub(r"\d0_000", "100", theirs).replace("64, deterministic", "1, deterministic"), {})


def test_sb3_trains_on_the_gymnasium_adapter_behind_minigrids_wrapper():
    script = drop_in.source("sb3_ppo.py", on_minigrid=True).replace(
        "MiniGrid-", "torchgrid/MiniGrid-"
    )
    script = script.replace("ENV_ID, 64,", "ENV_ID, 4,").replace("n_steps=32", "n_steps=256")
    exec(
        script.replace("50_000", "25_000")
        .replace(', "normalize_images": False', "")
        .replace("/ 10", "* 25"),
        results := {},
    )
    assert results["mean_return"] > 0.8


@pytest.mark.quick
def test_the_generated_pages_are_current():
    assert catalogue.games(draw=False) in (ROOT / "docs" / "games.md").read_text()
    assert reference.reference() in (ROOT / "docs" / "reference.md").read_text()
    assert atlas.written(draw=False) in (ROOT / "docs" / "results.md").read_text()
    assert all(part() in PAGES[0].read_text() for part in (readme.headlines, readme.learnt))
    assert baselines.written() in (ROOT / "docs" / "baselines.md").read_text()
    assert q_learning.written() in (ROOT / "docs" / "results.md").read_text()
    assert catalogue.config_keys() in (ROOT / "docs" / "config.md").read_text()


@pytest.mark.parametrize(
    ("name", "value"), reference.public(), ids=[n for n, _ in reference.public()]
)
def test_a_public_docstring_gives_each_argument_and_the_result(name, value):
    docstring = inspect.getdoc(value)
    arguments = re.search(r"Args:\n(.*?)(\n\n|$)", docstring, re.DOTALL)
    documented = re.findall(r"^    \**(\w+): ", arguments[1], re.MULTILINE) if arguments else []
    assert documented == [parameter.name for parameter in reference.parameters(value) or ()]
    if inspect.isfunction(value) or inspect.ismethod(value):
        returns = inspect.signature(value).return_annotation not in (None, "None")
        assert ("Returns:" in docstring) == returns


def test_the_reference_lists_every_exported_name():
    listed = {value for _, value in reference.public()}
    for module in (torchgrid, trainers, ppo):
        exported = {name: getattr(module, name) for name in module.__all__}
        missing = [name for name, value in exported.items() if value not in listed]
        assert missing == (["samplers"] if module is torchgrid else [])


def test_the_architecture_page_names_every_folder_in_the_order_of_imports():
    page = (ROOT / "docs" / "architecture.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    layers = [
        {name.strip("/").removesuffix(".py") for name in re.findall("`(.*?)`", row)} for row in rows
    ]
    contract = PROJECT["tool"]["importlinter"]["contracts"][0]
    assert layers == [set(layer.split(" | ")) for layer in contract["layers"]]


def test_the_benchmarks_plain_room_is_the_same_game():
    plain = PlainRoom()
    rows = [["#" if {row, col} & {0, 7} else "." for col in range(8)] for row in range(8)]
    for (row, col), symbol in ((plain.agent, "A"), (plain.goal, "G")):
        rows[row][col] = symbol
    env = drawn(ROOM, "\n".join(map("".join, rows)))
    for action in random_actions(env, 256):
        ours, (seen, reward, done) = env.sim.advance(action), plain.step(int(action))
        assert (ours["observation"].numpy().tobytes(), ours["reward"], ours["done"]) == (
            seen,
            reward,
            done,
        )
        if done:
            break
    assert done
