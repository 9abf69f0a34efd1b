"""The patches of Inductor. A failure here means that it has changed under one of them."""

import pytest
from torch._inductor import codecache, cpp_builder, cpu_vec_isa

from torchgrid.compiler._inductor import patches


def command(tmp_path):
    options = cpp_builder.CppTorchOptions(vec_isa=cpu_vec_isa.invalid_vec_isa)
    return cpp_builder.CppBuilder("a", "a.cpp", options, str(tmp_path)).get_command_line()


def test_our_flags_reach_the_compilers_command_line_only_during_a_build(tmp_path):
    with patches.patched(["fwrapv"], []):
        assert "-fwrapv" in command(tmp_path)
    assert "-fwrapv" not in command(tmp_path)


def test_inductor_picks_only_the_vectors_that_we_allow():
    with patches.patched([], []):
        assert cpu_vec_isa.pick_vec_isa() is cpu_vec_isa.invalid_vec_isa


def test_inductor_writes_its_sources_through_our_check(monkeypatch):
    monkeypatch.setattr(patches, "checked_write", lambda *_, **__: 1 / 0)
    with patches.patched([], []), pytest.raises(ZeroDivisionError):
        codecache.PyCodeCache.write("pass")
