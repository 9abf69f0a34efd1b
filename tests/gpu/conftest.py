"""These tests run on a GPU if there is one, and with `--stand-in` on the stand-in device."""

import contextlib
import functools
import warnings

import pytest
import torch

from tests.gpu import stand_in
from torchgrid.compiler import torch_compile, trial


@pytest.fixture
def gpu(pytestconfig, monkeypatch):
    """The device's name."""
    monkeypatch.setattr("torchgrid.compiler.reporting._warned", set())
    if pytestconfig.getoption("stand_in"):
        stand_in.install()
        # Inductor has no code for it. The trainers must still take the ways of compiled code.
        monkeypatch.setattr(
            torch_compile, "compile_for", lambda job, _: functools.partial(job.function)
        )
        # A real device's kernels are no Python, which a trial would take for the user's.
        monkeypatch.setattr(trial, "_UNSEEN", (*trial._UNSEEN, stand_in.__file__))
        return stand_in.NAME
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU: `make test-stand-in` runs this on a stand-in")
    return "cuda"


@pytest.fixture
def standing_in(gpu):
    if gpu != stand_in.NAME:
        pytest.skip("this tests the stand-in itself, or needs its counts")
    return gpu


@pytest.fixture
def waits(gpu):
    """A block in which the host waits for the device just so many times."""

    @contextlib.contextmanager
    def on_the_stand_in(count):
        with stand_in.watched() as log:
            yield
        assert len(log.waits) == count, f"the host waited: {log.waits}"

    @contextlib.contextmanager
    def on_cuda(count):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        seen = [f"{w.filename}:{w.lineno}" for w in caught if "called a sync" in str(w.message)]
        assert len(seen) == count, f"the host waited: {seen}"

    return on_cuda if gpu == "cuda" else on_the_stand_in
