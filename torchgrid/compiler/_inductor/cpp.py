"""Compiling a build's kernels into one library, with one call of the C++ compiler."""

import contextlib
import hashlib
import re
import shlex
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch._inductor import cpp_builder, cpu_vec_isa

from torchgrid.compiler import processes, store
from torchgrid.compiler._inductor import settings
from torchgrid.compiler._inductor.index_errors import with_safe_errors

LIBRARY = "kernels.pyd" if sys.platform == "win32" else "kernels.so"
_PREFIX = "torch/csrc/inductor/cpp_prefix.h"
_FULL_HEADER = f"#include <{_PREFIX}>\n"
_IN_LIGHT_HEADER = re.compile(r"std::(atomic<int>|make_(un)?signed_t|is_signed_v|numeric_limits)")


class Compiler:
    """The commands for Inductor's settings as they are now. Any thread may run them."""

    def __init__(self) -> None:
        self._link = _command("kernels.cpp")
        self._precompile = [] if sys.platform == "win32" else _command("all.h", precompiling=True)
        key = hashlib.sha256(repr((settings.of_machine(), self._precompile)).encode())
        self._header = f"{key.hexdigest()[:32]}.h"
        self._suffix = ".gch" if cpp_builder.is_gcc() else ".pch"

    def compile(self, kernels: Sequence[str], vectorised: bool, work: Path) -> Path:
        """Return the library, which is in the folder `work`."""
        code = _joined([with_safe_errors(kernel) for kernel in kernels])
        if not vectorised:
            usual = "std::" not in _IN_LIGHT_HEADER.sub("", code)
            more = "" if usual else "".join(f"#include <{x}>\n" for x in ("algorithm", "cmath"))
            light = _own("light.h") + more + code.replace("std::atomic<int>", "int")
            alone = [word for word in self._link if not word.startswith("-ltorch")]
            with contextlib.suppress(processes.Failed):
                return self._run(alone, light, work)
        if header := self.header():
            with contextlib.suppress(processes.Failed):  # clang refuses it if any header is newer
                return self._run([*self._link, "-include", str(header)], code, work)
        return self._run(self._link, _FULL_HEADER + code, work)

    def header(self) -> Path | None:
        """Return Inductor's header, precompiled. That takes as long as reading it three times."""
        if not self._precompile:
            return None
        with store.lock(self._header), contextlib.suppress(OSError, processes.Failed):
            if found := store.find(self._header):
                with contextlib.suppress(OSError):
                    if found.read_bytes() == _with_checksum(Path(f"{found}{self._suffix}")):
                        store.find(found.name + self._suffix)
                        return found
                store.discard(found)
            store.make(self._make_header)
            return store.find(self._header)
        return None

    def _make_header(self, work: Path) -> dict[str, Path]:
        source, made = work / "all.h", work / f"kernels{self._suffix}"
        # clang wants the source to stay where it was, so that is torch's own file.
        own = str(Path(torch.__file__).parent / "include" / _PREFIX)
        processes.run([own if word == source.name else word for word in self._precompile], work)
        source.write_bytes(_with_checksum(made))
        return {self._header + self._suffix: made, self._header: source}

    def _run(self, command: list[str], code: str, work: Path) -> Path:
        (work / "kernels.cpp").write_text(code, encoding="utf-8")
        processes.run(command, work)
        return work / LIBRARY


def _command(source: str, precompiling: bool = False) -> list[str]:
    vectors = (*settings.vectors(), cpu_vec_isa.invalid_vec_isa)[0]
    chosen = cpp_builder.CppTorchOptions(
        vec_isa=vectors, shared=not precompiling, precompiling=precompiling
    )
    # Inductor quotes neither the compiler's path nor those of the libraries, except on Windows.
    compiler, listed = chosen.get_compiler(), chosen.get_libraries_dirs()
    extra = ["-fPIC"] * precompiling
    if sys.platform != "win32":
        extra += [f"-L{folder}" for folder in listed if not precompiling]
        listed.clear()
    line = cpp_builder.CppBuilder("kernels", source, chosen).get_command_line()
    # -fopenmp links the compiler's own library. With GNU's too, clang's threads are all number 0.
    words = [word for word in shlex.split(line[len(compiler) :]) if word != "-lgomp"]
    return [compiler, *words, *extra, *settings.flags(cpp_builder.is_gcc())]


def _joined(kernels: Sequence[str]) -> str:
    named = (
        f"#define kernel kernel_{index}\n{code.replace(_FULL_HEADER, '')}\n#undef kernel\n"
        for index, code in enumerate(kernels)
    )
    methods = "".join(f'{{"kernel", call<kernel_{index}>}}, ' for index in range(len(kernels)))
    table = f"static Method all[] = {{{methods}{{}}}}; return all + index;"
    return f"{_own('binding.h')}{''.join(named)}static Method* method(int index) {{ {table} }}\n"


def _with_checksum(precompiled: Path) -> bytes:
    return f"{_FULL_HEADER}// {zlib.crc32(precompiled.read_bytes())}\n".encode()


def _own(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
