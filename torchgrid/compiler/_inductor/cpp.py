"""Compiling a function's C++ kernels into one shared library, with one call of the C++ compiler.

Inductor, the code generator of `torch.compile`, has written the kernels. Most of the C++ compiler's
time would go into reading the large header that they include. So integer kernels get a small header
instead (light.h). For the others, Inductor's header is precompiled once and kept in the disk cache.
binding.h and driver.h, which are put before the kernels, make them callable from Python and from C.
"""

import contextlib
import re
import shlex
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch._inductor import cpp_builder, cpu_vec_isa

from torchgrid.compiler import disk_cache, processes
from torchgrid.compiler._inductor import settings
from torchgrid.compiler._inductor.index_errors import make_errors_catchable

_SOURCE_FILE = "kernels.cpp"
_LIBRARY_FILE = "kernels.pyd" if sys.platform == "win32" else "kernels.so"
_HEADER_FILE = "all.h"
_INDUCTOR_HEADER = "torch/csrc/inductor/cpp_prefix.h"
_INCLUDE_INDUCTOR_HEADER = f"#include <{_INDUCTOR_HEADER}>\n"
_IN_LIGHT_HEADER = re.compile(r"std::(atomic<int>|make_(un)?signed_t|is_signed_v|numeric_limits)")
"""The names from C++'s standard library that a kernel can use with no further header."""
_INDEPENDENT_LOOP = re.compile(
    r"^(?P<indent> *)#pragma GCC ivdep\n(?=(?P<loop>(?s:.*?))^(?P=indent)\})", re.MULTILINE
)
"""The line that tells GCC that a loop's iterations don't depend on each other."""
_ADDS_TO_MEMORY = re.compile(r"\] \+= |atomic_add")


class CppCompiler:
    """The C++ compiler's commands, for Inductor's settings at the time of its creation.

    Any thread may use it afterwards.
    """

    def __init__(self) -> None:
        self._precompile_command: list[str] = []
        with settings.compiler_path_quoted() as is_quoted:
            self._compile_command = _command_line(_SOURCE_FILE, is_quoted)
            if sys.platform != "win32":
                self._precompile_command = _command_line(_HEADER_FILE, is_quoted, precompiling=True)
            self._precompiled_suffix = ".gch" if cpp_builder.is_gcc() else ".pch"
        description = repr((settings.describe_machine(), self._precompile_command))
        self._header_name = f"{disk_cache.hash_name(description.encode())}.h"

    def compile(self, kernels: Sequence[str], vectorised: bool, folder: Path) -> Path:
        """Compile kernels with the fastest header that works, and return the library's path.

        Args:
            kernels: The C++ source of each.
            vectorised: Whether they may use torch's vector types, which the light header lacks.
            folder: An empty folder for the source and the library.

        Raises:
            CommandFailedError: The compiler failed even with Inductor's plain header.
        """
        mended = [make_errors_catchable(keep_sums_in_order(kernel)) for kernel in kernels]
        code = _join_kernels(mended)
        if not vectorised:
            # Kernels that compile with the light header need none of torch's libraries.
            without_torch = [
                word for word in self._compile_command if not word.startswith("-ltorch")
            ]
            with contextlib.suppress(processes.CommandFailedError):
                return _run_compiler(without_torch, _with_light_header(code), folder)
        header = self.precompiled_header()
        if header is not None:
            with_header = [*self._compile_command, "-include", str(header)]
            # This can fail: clang refuses a precompiled header that is older than its sources.
            with contextlib.suppress(processes.CommandFailedError):
                return _run_compiler(with_header, code, folder)
        return _run_compiler(self._compile_command, _INCLUDE_INDUCTOR_HEADER + code, folder)

    def precompiled_header(self) -> Path | None:
        """Return the path of a header that has a precompiled form beside it, if there can be one.

        If the cache lacks the precompiled form, it is made now. That takes three times as long as
        the compiler needs to read the header once.
        """
        if not self._precompile_command:
            return None
        with (
            disk_cache.lock(self._header_name),
            contextlib.suppress(OSError, processes.CommandFailedError),
        ):
            header = disk_cache.find(self._header_name)
            if header is not None:
                if self._is_intact(header):
                    disk_cache.find(header.name + self._precompiled_suffix)  # Marks it as used.
                    return header
                disk_cache.discard(header)
            disk_cache.add_files(self._precompile_header)
            return disk_cache.find(self._header_name)
        return None

    def _is_intact(self, header: Path) -> bool:
        precompiled = Path(f"{header}{self._precompiled_suffix}")
        try:
            return header.read_bytes() == _header_with_checksum(precompiled)
        except OSError:
            return False

    def _precompile_header(self, folder: Path) -> dict[str, Path]:
        """Make the header and its precompiled form, and return them by their names in the cache."""
        # clang needs the source to stay where it was, so torch's own file is what is compiled.
        source = str(Path(torch.__file__).parent / "include" / _INDUCTOR_HEADER)
        command = [source if word == _HEADER_FILE else word for word in self._precompile_command]
        processes.run_command(command, folder)
        precompiled = folder / f"kernels{self._precompiled_suffix}"
        header = folder / _HEADER_FILE
        header.write_bytes(_header_with_checksum(precompiled))
        return {
            self._header_name + self._precompiled_suffix: precompiled,
            self._header_name: header,
        }


def keep_sums_in_order(kernel: str) -> str:
    """Return a kernel's C++, without the claim that loops which add to memory are independent.

    Inductor makes that claim for the loop of `index_add` too. GCC may then run several iterations
    at once, and if two of them have the same index, one of their terms is lost.
    """

    def mend(pragma: re.Match[str]) -> str:
        return "" if _ADDS_TO_MEMORY.search(pragma["loop"]) else pragma[0]

    return _INDEPENDENT_LOOP.sub(mend, kernel)


def _run_compiler(command: list[str], code: str, folder: Path) -> Path:
    (folder / _SOURCE_FILE).write_text(code, encoding="utf-8")
    processes.run_command(command, folder)
    return folder / _LIBRARY_FILE


def _command_line(source: str, compiler_is_quoted: bool, precompiling: bool = False) -> list[str]:
    """Return the command with which Inductor would compile a file, with torchgrid's changes."""
    vector_sets = settings.cpu_vector_sets()
    vector_set = vector_sets[0] if vector_sets else cpu_vec_isa.invalid_vec_isa
    options = cpp_builder.CppTorchOptions(
        vec_isa=vector_set, shared=not precompiling, precompiling=precompiling
    )
    extra_flags = ["-fPIC"] if precompiling else []

    # Except on Windows, Inductor quotes neither the compiler's path nor the libraries' folders. So
    # those are kept out of the text that is split into words.
    compiler = options.get_compiler()
    if sys.platform != "win32":
        library_folders = options.get_libraries_dirs()
        if not precompiling:
            extra_flags += [f"-L{folder}" for folder in library_folders]
        library_folders.clear()
    line = cpp_builder.CppBuilder("kernels", source, options).get_command_line()
    words = shlex.split(line[len(compiler) :])

    # -fopenmp already links the compiler's own OpenMP library. If clang's code were linked with
    # GNU's library too, every thread would take itself for thread 0.
    words = [word for word in words if word != "-lgomp"]
    executable = shlex.split(compiler)[0] if compiler_is_quoted else compiler
    return [executable, *words, *extra_flags, *settings.cpp_flags(cpp_builder.is_gcc())]


def _join_kernels(kernels: Sequence[str]) -> str:
    """Return one source for all kernels, with the tables where binding.h and driver.h find them."""
    parts = [_read_header("binding.h"), _read_header("driver.h")]
    methods = []
    entries = []
    for index, code in enumerate(kernels):  # Inductor names every one `kernel`.
        body = code.replace(_INCLUDE_INDUCTOR_HEADER, "")
        parts.append(f"#define kernel kernel_{index}\n{body}\n#undef kernel\n")
        methods.append(f'{{"kernel", call<kernel_{index}>}}')
        entries.append(f"kernel_entry<kernel_{index}>")
    # Each table ends with a dummy, because C++ allows no empty array and there may be no kernel.
    parts.append(f"static Method methods[] = {{{', '.join([*methods, '{}'])}}};\n")
    parts.append(f"static Entry entries[] = {{{', '.join([*entries, '{}'])}}};\n")
    parts.append("static Method* method(int index) { return methods + index; }\n")
    parts.append("EXPORT Entry torchgrid_entry(int index) { return entries[index]; }\n")
    return "".join(parts)


def _with_light_header(code: str) -> str:
    header = _read_header("light.h")
    if "std::" in _IN_LIGHT_HEADER.sub("", code):
        header += "#include <algorithm>\n#include <cmath>\n"
    # The only atomic in a kernel is its flag for a division by zero, which is an int in light.h.
    return header + code.replace("std::atomic<int>", "int")


def _header_with_checksum(precompiled: Path) -> bytes:
    """Return the text of the header. Its comment shows whether the precompiled form is damaged."""
    return f"{_INCLUDE_INDUCTOR_HEADER}// {zlib.crc32(precompiled.read_bytes())}\n".encode()


def _read_header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
