import os
from pathlib import Path

import pytest
import torch

from torchgrid.render import policy_panel, viewer

SHARED = Path(__file__).parents[2] / "shared"

torch.set_num_threads(1)  # the tests run in parallel processes


def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compare compiled with eager for every id, not one of each game",
    )
    parser.addoption("--every-id", action="store_true", help="test every id, and at more length")
    parser.addoption("--stand-in", action="store_true", help="run tests/gpu with no GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out the cases that only `--every-id` asks for."""
    if not config.getoption("every_id"):
        items[:] = [item for item in items if not item.get_closest_marker("every_id")]


@pytest.fixture
def thorough(pytestconfig):
    return pytestconfig.getoption("every_id")


@pytest.fixture
def shown(monkeypatch):
    """The `PolicyStep` of each panel that is drawn."""
    steps = []

    def note_and_draw(step, *arguments, **options):
        steps.append(step)
        return policy_panel.draw_panel(step, *arguments, **options)

    monkeypatch.setattr(viewer, "draw_panel", note_and_draw)
    return steps


@pytest.fixture
def wfc_samples():
    return _folder(SHARED / "wfc")


def _folder(path):
    if not path.is_dir():
        pytest.skip(f"the test data in {path} is not there")
    return path


@pytest.fixture
def recordings():
    named = os.environ.get("TORCHGRID_REFERENCE")
    if named and not Path(named).is_dir():
        pytest.fail(f"TORCHGRID_REFERENCE names {named}, which is not a folder")
    return _folder(Path(named or SHARED / "gridworlds" / "recordings"))


@pytest.fixture
def collections():
    return _folder(SHARED / "levels")
