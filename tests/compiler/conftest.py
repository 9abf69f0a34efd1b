import pytest


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr("torchgrid.compiler.reporting._warned", set())
