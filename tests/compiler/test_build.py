"""Builds for the CPU: their keys in the cache, their settings, and their check against eager."""

import platform
import sys
from dataclasses import dataclass

import pytest
import torch
from torch._inductor import config, cpp_builder, cpu_vec_isa

import torchgrid
from tests.compiler.helpers import (
    Pair,
    counters_function,
    function_of_pair,
    is_traced,
    reset_function,
    step_function,
    table_sum,
    view_function,
)
from tests.helpers import GRIDWORLDS_IDS, MINIGRID_IDS, ROOM, eager, random_actions
from torchgrid.compiler import build, disk_cache
from torchgrid.compiler._inductor import codegen, cpp, settings
from torchgrid.compiler.spec import ResultMismatchError
from torchgrid.game import Outcome
from torchgrid.games.gridworlds import SingleRoom

pytestmark = pytest.mark.compiled


def build_names(env_id, **options):
    """Return the names of the builds of a game's step, view, counters and reset."""
    sim = torchgrid.make(env_id, compile=False, **options).sim
    getters = (step_function, view_function, counters_function, reset_function)
    return [get_function(sim).build.name for get_function in getters]


def test_a_build_is_announced_once_and_then_read_from_disk(capsys):
    first = table_sum(factor=3)
    entry = disk_cache.location() / first.build.name
    entry.unlink(missing_ok=True)
    first.compile(strict=True)
    assert "compiling a sum" in capsys.readouterr().err

    build._loaded.clear()
    second = table_sum(table=(1, 9, 4), factor=3)
    second.compile(strict=True)
    assert capsys.readouterr().err == ""
    for batch_size in (1, 50):
        total = torch.ones(batch_size).long()
        (result,) = second.run(total, torch.ones(batch_size).long())
        assert result.tolist() == [30] * batch_size
        assert total.tolist() == [10] * batch_size

    entry.write_bytes(b"damaged")
    build._loaded.clear()
    third = table_sum(factor=3)
    third.compile(strict=True)
    assert third.run(torch.zeros(2).long(), torch.tensor([0, 1]))[0].tolist() == [15, 21]


def test_another_computation_never_gets_a_cached_build():
    def name_with_constant(value):
        return function_of_pair(lambda x, y: [x + torch.tensor([value])]).build.name

    assert table_sum().build.name == table_sum().build.name != table_sum(factor=4).build.name
    assert name_with_constant(1) == name_with_constant(1) != name_with_constant(2)


def test_a_function_that_reads_only_its_arguments_length_serves_every_batch_size():
    function = function_of_pair(lambda x, y: [torch.ones(x.shape[0], 2)])
    function.compile(strict=True)
    assert function(function.spec.example(19))[0].tolist() == [[1, 1]] * 19


def test_only_the_fields_that_are_not_fixed_have_a_variable_length():
    function = function_of_pair(lambda x, y: [x + y.sum()], fixed_shape=["y"])
    assert sorted(function.build.fingerprint.input_sizes, key=str) == [("rows_7",), (7,)]


def test_the_width_of_vectors_does_not_depend_on_what_was_built_before():
    best_width = {"AVX2": 256, "AVX512": 512}.get(torch.backends.cpu.get_cpu_capability(), 0)
    widths = []
    for float_heavy in (False, True, False, True):
        with codegen.inductor_configured(table_sum(float_heavy=float_heavy).spec):
            widths.append(cpu_vec_isa.pick_vec_isa().bit_width())
    assert widths == [0, best_width, 0, best_width]


def test_every_setting_is_in_the_key(monkeypatch):
    names = [
        table_sum().build.name,
        table_sum(multithreaded=True).build.name,
        table_sum(float_heavy=True).build.name,
    ]
    with config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        names.append(table_sum().build.name)
    with config.patch({"cpp.cxx": (None, "gcc")}):
        names.append(table_sum().build.name)
    monkeypatch.setattr(settings, "cpp_flags", lambda is_gcc: ["-O1"])
    names.append(table_sum().build.name)
    monkeypatch.setattr(settings, "_cpu_instructions", lambda: ["sse2"])
    names.append(table_sum().build.name)
    assert len(set(names)) == len(names)


def test_ids_that_differ_only_in_numbers_share_builds():
    door_key = build_names("MiniGrid-DoorKey-8x8-v0")
    assert build_names("MiniGrid-DoorKey-8x8-v0", max_steps=101) == door_key
    assert build_names("MiniGrid-DoorKey-16x16-v0")[:3] == door_key[:3]  # All but the reset.
    assert build_names("MiniGrid-DoorKey-5x5-v0") == build_names("MiniGrid-FourRooms-v0")
    assert build_names("MiniGrid-Fetch-8x8-N3-v0")[0] != door_key[0]
    all_names = {name for env_id in MINIGRID_IDS + GRIDWORLDS_IDS for name in build_names(env_id)}
    assert len(all_names) < 120
    assert build_names("BabyAI-PutNextS5N2-v0")[:3] == build_names("BabyAI-Unlock-v1")[:3]
    assert build_names("BabyAI-BossLevel-v0")[0] == build_names("BabyAI-GoToObj-v0")[0]


@pytest.mark.parametrize(
    ("system", "machine"), [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")]
)
def test_multiplication_wraps_on_every_platform(system, machine, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert "-fwrapv" in settings.cpp_flags(is_gcc=system == "linux")


def test_our_flags_reach_the_compiler_and_leave_inductors_alone():
    assert "-fwrapv" in cpp.CppCompiler()._compile_command
    assert "fwrapv" not in cpp_builder._get_optimization_cflags("g++")[0]


def test_the_light_header_divides_as_torch_does():
    def divide(x, y):
        return [
            operation(x.to(dtype), y.to(dtype))
            for dtype in (torch.int64, torch.uint8, torch.int16)
            for operation in (torch.floor_divide, torch.remainder, torch.fmod)
        ]

    all_pairs = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-4, -1, 1, 3, 9]))
    x, y = all_pairs.T.contiguous()
    function = function_of_pair(divide, examples=lambda size: [Pair(x[:size], y[:size])])
    function.compile(strict=True)
    torch.testing.assert_close(list(function.run(x, y)), divide(x, y))
    if torch.__version__ >= "2.13":  # In earlier versions, Inductor's own code ends the process.
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function.run(x, y * 0)


def test_a_read_after_a_write_to_one_cell_sees_it():
    """This generator's goal was lost when Inductor fused the loops on either side of its write."""
    env_id = "MiniGrid-LavaCrossingS9N1-v0"
    eager_source = torchgrid.make(env_id, compile=False).sim.source
    compiled_source = torchgrid.make(env_id, compile=True).sim.source
    compiled_source.compile()
    assert all(function.compiled for function in compiled_source.functions)
    torch.testing.assert_close(compiled_source(torch.arange(100)), eager_source(torch.arange(100)))


FAULTS = {
    "in one environment": lambda action, won, state: torch.arange(won.shape[0]) == 40,
    "for the last action": lambda action, won, state: action == 3,
    "where an episode ends": lambda action, won, state: won,
    "where two environments differ": lambda action, won, state: state.agent != state.agent.flip(0),
}


@dataclass(frozen=True)
class Faulty(SingleRoom):
    """Adds 1 to the reward wherever one of the `FAULTS` applies."""

    fault: str = ""

    def step(self, state, action, rng):
        reward, ended, won = super().step(state, action, rng)
        return Outcome(reward + FAULTS[self.fault](action, won, state), ended, won)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_sees_code_that_is_wrong_only_sometimes(fault):
    right = step_function(eager(ROOM).sim).spec
    wrong = step_function(eager(Faulty(fault=fault)).sim).spec
    right.check(right.flat_function, right.check_batch_size)
    with pytest.raises(ResultMismatchError, match="the step of SingleRoom is wrong"):
        right.check(wrong.flat_function, right.check_batch_size)


def test_the_check_sees_a_wrong_change_to_an_argument():
    spec = reset_function(eager(ROOM).sim).spec

    def leave_first_unchanged(first, *others):
        return spec.flat_function(first.clone(), *others)

    with pytest.raises(ResultMismatchError, match="is wrong"):
        spec.check(leave_first_unchanged, spec.check_batch_size)


def test_a_build_that_differs_from_eager_is_not_used():
    wrong = function_of_pair(lambda x, y: [x + 100 + is_traced(x)], "a trick")
    with pytest.warns(UserWarning, match="a trick is wrong"):
        wrong.compile(strict=False)
    assert not wrong.compiled
    assert not wrong.build.exists()


def test_code_that_fixes_the_batch_size_is_refused():
    function = function_of_pair(lambda x, y: [x + torch.arange(len(x))])
    with pytest.raises(torchgrid.InputError, match="depends on the batch size"):
        function.compile(strict=True)


def test_compiling_is_the_default_and_leaves_the_global_config_alone():
    assert eager(ROOM, compile=None).sim.compiled
    assert config.cpp.simdlen is None
    assert config.assert_indirect_indexing


def test_two_threads_give_what_eager_does():
    torch.set_num_threads(2)
    try:
        compiled_env = eager(ROOM, 3001, compile=True, max_steps=5)
        eager_env = eager(ROOM, 3001, max_steps=5)
        for action in random_actions(eager_env, 12):
            torch.testing.assert_close(compiled_env.sim.step(action), eager_env.sim.step(action))
    finally:
        torch.set_num_threads(1)


def test_only_a_loop_that_adds_to_memory_loses_its_claim_to_be_independent():
    def loop(statement):
        return f"    for(int64_t x0=0; x0<ks0; x0+=1)\n    {{\n        {statement}\n    }}\n"

    pragma = "    #pragma GCC ivdep\n"
    copying = loop("out_ptr0[x0] = in_ptr0[x0];")
    adding = loop("out_ptr1[in_ptr1[x0]] += in_ptr0[x0];")
    mended = cpp.keep_sums_in_order(pragma + copying + pragma + adding + pragma + copying)
    assert mended == pragma + copying + adding + pragma + copying
