"""`--device` is short for `--env.device`."""

import pytest

from tests.helpers import ROOM
from torchgrid.cli import main
from torchgrid.cli.parser import parse


@pytest.mark.parametrize(
    "command",
    [
        "train ID",
        "train ID --seeds 0-3",
        "train ID --env.device cuda:1",
        "sweep ID --config sweep.ini",
        "eval RUN",
        "film RUN --video a.mp4",
        "demos ID --out demos",
        "solve ID",
        "play ID",
        "cache fill ID",
    ],
)
def test_the_flag_sets_the_device(command):
    assert parse([*command.split(), "--device", "cuda:1"]).settings == {"env.device": "cuda:1"}


def test_bench_keeps_its_list_of_devices():
    arguments = parse(["bench", "--device", "cpu,cuda"])
    assert (arguments.device, arguments.settings) == ("cpu,cuda", {})


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--device cuda:99", "device 'cuda:99' is not available"),
        ("--device cuda --env.device cpu", "--device cuda and --env.device cpu differ"),
    ],
)
def test_a_wrong_device_says_what_to_change(flags, said, tmp_path, capsys):
    assert main(["train", ROOM, "--out", str(tmp_path), *flags.split()]) == 2
    assert said in capsys.readouterr().err
