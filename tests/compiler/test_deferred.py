import pytest
import torch

import torchgrid
from tests.compiler.helpers import CPU, adding, is_traced, numbers
from tests.helpers import ROOM
from torchgrid.compiler import cache
from torchgrid.compiler._inductor import build
from torchgrid.compiler.background import BackgroundProgram
from torchgrid.compiler.job import Job


def call(program):
    return program(torch.tensor([1, 1]), torch.tensor([0, 1]))[0].tolist()


@pytest.fixture
def nothing_builds_here(monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(build, "build", lambda *arguments: pytest.fail("the caller waited"))


def test_a_busy_program_is_built_by_another_process(nothing_builds_here):
    deferred = BackgroundProgram(adding(factor=11).job, CPU, compile=True)
    deferred.program.cached.path.unlink(missing_ok=True)
    assert call(deferred) == [66, 88] and deferred._worker is None

    deferred._spent = 60
    assert call(deferred) == [66, 88] and not deferred.program.compiled
    assert deferred._worker.wait() == 0
    call(deferred)
    assert deferred.program.compiled and call(deferred) == [66, 88]

    later = BackgroundProgram(adding(factor=11).job, CPU, compile=True)
    later._spent = 0.3
    call(later)
    assert later.program.compiled and later._worker is None


def test_a_worker_that_fails_gives_one_warning(nothing_builds_here):
    job = Job("a trick", lambda x, y: [x + 200 + is_traced(x)], numbers)
    deferred = BackgroundProgram(job, CPU, compile=True)
    deferred._spent = 60
    call(deferred)
    deferred._worker.wait()
    with pytest.warns(UserWarning, match="leaves a trick eager.*a trick is wrong") as warned:
        assert call(deferred) == call(deferred) == [201, 201]
    assert len(warned) == 1


def test_a_worker_ends_with_its_program(nothing_builds_here):
    deferred = BackgroundProgram(adding(factor=13).job, CPU, compile=True)
    deferred._spent = 60
    call(deferred)
    worker = deferred._worker
    del deferred
    assert worker.returncode < 0


def test_the_first_frame_does_not_wait_for_the_compiler(monkeypatch):
    env = torchgrid.make(ROOM, compile=True, view="agent", view_size=3)
    env.reset()
    with monkeypatch.context() as patched:
        patched.setattr(cache.CachedBuild, "load", lambda self: pytest.fail("the caller waited"))
        frame = env.render()
    env.sim.sight.compile()
    assert env.sim.sight.program.compiled and (env.render() == frame).all()
