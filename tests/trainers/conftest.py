import pytest


@pytest.fixture(autouse=True)
def no_curve(request, monkeypatch):
    """Drawing it takes longer than a short run."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("torchgrid.trainers.curve_picture.draw", lambda *_: None)
