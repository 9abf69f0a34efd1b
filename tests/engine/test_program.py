import functools

import pytest
import torch

import torchgrid
from tests.helpers import DOOR_KEY, ROOM, eager, random_actions
from torchgrid.engine import inductor, program
from torchgrid.engine.program import Program
from torchgrid.tables import lookup


def adding(table):
    def add(total, index):
        total += lookup(table, index)
        return [total * 2]

    return Program("a sum", add, lambda: [torch.zeros(3).long() for _ in range(2)], threads=False)


def test_a_build_is_announced_once_and_then_read_from_disk(capsys):
    first = adding((5, 7))
    first._path.unlink(missing_ok=True)
    first.compile(strict=True)
    assert "compiling a sum" in capsys.readouterr().err

    program._loaded.clear()
    second = adding((5, 7))
    second.compile(strict=True)
    assert capsys.readouterr().err == ""
    for rows in (1, 50):
        total = torch.ones(rows).long()
        assert second.run(total, torch.ones(rows).long())[0].tolist() == [16] * rows
        assert total.tolist() == [8] * rows

    first._path.write_bytes(b"damaged")
    program._loaded.clear()
    first.compile(strict=True)
    assert first.run(torch.zeros(2).long(), torch.tensor([0, 1]))[0].tolist() == [10, 14]


def test_another_computation_never_gets_a_cached_build():
    assert adding((5, 7))._path == adding((5, 7))._path != adding((5, 8))._path


def test_a_read_after_a_point_write_sees_it():
    """This generator's goal was lost when Inductor fused the loops on either side of its write."""
    eager_levels, fast = (
        torchgrid.make("MiniGrid-LavaCrossingS9N1-v0", compile=choice).sim.source
        for choice in (False, True)
    )
    fast.compile()
    assert fast._builder.compiled
    torch.testing.assert_close(fast(torch.arange(100)), eager_levels(torch.arange(100)))


def test_a_build_that_differs_from_eager_is_not_used():
    def two_faced(x):
        return [x + (1 if type(x) is torch.Tensor and isinstance(x.shape[0], int) else 2)]

    wrong = Program("a trick", two_faced, lambda: [torch.arange(3)], threads=False)
    with pytest.warns(UserWarning, match="a trick is wrong"):
        wrong.compile(strict=False)
    assert not wrong.compiled and not wrong.cached()


def test_code_that_fixes_the_batch_size_is_refused():
    fixed = Program("", lambda x: [x + torch.arange(len(x))], lambda: [torch.arange(3)], False)
    with pytest.raises(torchgrid.InputError, match="depends on the batch size"):
        fixed.compile(strict=True)


def test_compiling_is_the_default_and_leaves_the_global_config_alone():
    from torch._inductor import config

    assert eager(ROOM, compile=None).sim.compiled
    assert config.cpp.simdlen is None and config.assert_indirect_indexing


def test_two_threads_give_what_eager_does():
    torch.set_num_threads(2)
    try:
        fast, slow = (eager(ROOM, 3001, compile=choice, max_steps=5) for choice in (True, False))
        for action in random_actions(slow, 12):
            torch.testing.assert_close(fast.sim.step(action), slow.sim.step(action))
    finally:
        torch.set_num_threads(1)


def test_with_no_compiler_it_warns_once_and_runs_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="no C.. compiler") as warned:
        envs = [eager(ROOM, compile=None) for _ in range(2)]
    assert len(warned) == 1
    assert not envs[0].sim.compiled and envs[0].sim.step([0])["step_count"] == 1
    with pytest.raises(torchgrid.InputError, match="no-such-compiler"):
        torchgrid.make(ROOM, compile=True)


def test_a_failure_inside_torch_compile_falls_back_and_changes_nothing_twice(monkeypatch):
    def failing(constant, total, index):
        total += 100
        raise RuntimeError("no backend for this device")

    monkeypatch.setattr(torch, "compile", lambda graph, **options: failing)
    lenient, total = adding((5, 7)), torch.zeros(2).long()
    lenient.run = lenient._through_torch_compile(strict=False)
    with pytest.warns(UserWarning, match="no backend"):
        assert lenient.run(total, torch.tensor([0, 1]))[0].tolist() == [10, 14]
    assert not lenient.compiled
    with pytest.raises(RuntimeError, match="no backend"):
        adding((5, 7))._through_torch_compile(strict=True)(total, torch.tensor([0, 1]))
    assert total.tolist() == [5, 7]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("GridWorlds-Snake-v0", {}),
        ("GridWorlds-CollectGemsMultiAgentUndirected-v0", {"view": "agent"}),
        ("MiniGrid-ObstructedMaze-1Dlh-v0", {}),
        (DOOR_KEY, {"view": "full", "encoding": "one_hot"}),
        (DOOR_KEY, {"view_size": 9, "encoding": "rgb", "tile_size": 2}),
        ("GridWorlds-DoorKeyDirected-v0", {"view": "agent"}),
    ],
)
def test_torch_compile_captures_each_kind_of_view_whole(env_id, options, monkeypatch):
    """A GPU's way of compiling, short of generating its code. Only that code keeps the traced
    strides, so values are not compared here.
    """
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    stages = eager(env_id, **options).sim._stages
    for each in (stages.advance, stages.observe):
        captured = inductor.through_torch_compile(each.run, each._example())
        ours, theirs = (function(*each._example()) for function in (captured, each.run))
        assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in theirs]


def test_a_generator_is_compiled_once_it_has_cost_as_much_as_compiling_would(monkeypatch):
    monkeypatch.setattr(Program, "cached", lambda self: False)
    source = torchgrid.make(ROOM, compile=True).sim.source
    source._eager_s = 0.5
    source(torch.arange(4))
    assert not source._builder.compiled
    source._eager_s = 60
    source(torch.arange(4))
    assert source._builder.compiled
