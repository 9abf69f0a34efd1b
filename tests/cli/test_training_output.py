"""What `torchgrid train` prints: its first lines, its progress bar and its last lines."""

import io
import shlex
import sys

import pytest

from tests.helpers import SMALL_DOOR_KEY
from torchgrid.cli import main
from torchgrid.cli.parser import parse

TINY = shlex.split(
    "--env.compile false --env.num-envs 8 --env.max-steps 4 --ppo.rollout-steps 4 "
    "--train.total-steps 64 --eval.episodes 2 --eval.videos 0 --eval.curve-episodes 2"
)
USER_GAME = """
import torchgrid
from torchgrid.games.minigrid import Empty

torchgrid.register("PrintedRoom-v0", Empty(size=5))
"""
USER_ALGORITHM = """
from torchgrid.trainers.ppo import PPO


class Printed(PPO):
    pass
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


def unwrap(text):
    return " ".join(text.split())


@pytest.mark.quick
def test_a_run_discloses_its_recipe_bonuses_priors_and_changes_in_short_lines(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["train", SMALL_DOOR_KEY, *TINY, "--ppo.gamma", "0.9", "--out", "my run"]) == 0
    out, err = capsys.readouterr()
    assert max(map(len, (out + err).splitlines())) < 100 and "\r" not in err

    first_lines = unwrap(err.partition("all settings: my run/config.ini\n")[0])
    for fact in (SMALL_DOOR_KEY, "PPO with the tuned recipe", "ppo.gamma=0.9", "env.max_steps=4"):
        assert fact in first_lines
    assert "ppo.barrier" not in first_lines  # The recipe sets that, and not the user.
    for name in ("first_visit", "new_objects", "object_prior"):
        assert name in first_lines and name in out
    assert out.startswith("success ") and "recipe: tuned, with" in out and "ppo.gamma=0.9" in out
    assert out.endswith("view it with: torchgrid view 'my run'\n")


def test_the_bar_on_a_terminal_says_when_the_run_evaluates(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    main(["train", SMALL_DOOR_KEY, *TINY, "--recipe", "plain", "--out", str(tmp_path / "run")])
    first_lines, *bars = sys.stderr.getvalue().split("\r")
    assert "bonuses: none\n  priors in the network: none\n" in first_lines
    labels = [bar.split()[0] for bar in bars]
    first_evaluation = labels.index("evaluating")
    assert labels[first_evaluation + 1] == "training" and labels[-1] == "trained"


def test_the_command_to_view_names_an_algorithm_that_was_given_as_a_setting(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "printed_algo.py").write_text(USER_ALGORITHM)
    flags = ["--train.algo", "printed_algo:Printed", "--out", "run"]
    assert main(["train", SMALL_DOOR_KEY, *TINY, *flags]) == 0
    assert capsys.readouterr().out.endswith("torchgrid view run --algo printed_algo:Printed\n")


def test_several_seeds_get_one_summary_and_a_command_that_imports_the_users_code(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "printed_room.py").write_text(USER_GAME)
    game, network = "printed_room:PrintedRoom-v0", "tests.trainers.helpers:Tempered"
    flags = ["--network", network, "--seeds", "100-101", "--jobs", "1", "--out=-it's"]
    assert main(["train", game, *TINY, *flags]) == 0
    out, err = capsys.readouterr()
    assert err.count("all settings:") == out.count("recipe: tuned") == 1
    assert out.startswith("success ") and " over 2 seeds, from " in out

    _, *words = shlex.split(out.partition("view them with: ")[2])
    arguments = parse(words)
    assert (arguments.folders, arguments.id, arguments.network) == (["./-it's"], game, [network])
