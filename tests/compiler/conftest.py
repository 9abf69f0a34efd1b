import pytest

from torchgrid.compiler import program


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(program, "_warned", set())
