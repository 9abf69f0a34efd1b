"""Repairing Inductor's cache, which would trust even a file that a full disk has cut off."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._inductor import codecache
from torch.utils._filelock import FileLock


def checked_write(
    write: Callable[..., tuple[str, str]], content: str | bytes, *arguments: Any, **options: Any
) -> tuple[str, str]:
    """Call Inductor's `write`, and rewrite or remove a damaged source, library or header."""
    key, name = write(content, *arguments, **options)
    path, wanted = Path(name), content.encode() if isinstance(content, str) else content
    if path.stat().st_size < len(wanted.strip()):
        codecache.write_atomic(name, content)
    header = Path(f"{name}.gch")  # the C++ compiler would pass over an empty one, slowly
    if header.exists() and not header.stat().st_size:
        header.unlink(missing_ok=True)
    if path.suffix == ".cpp":
        # Another process may be writing the library, and holds this lock until it is whole.
        with FileLock(os.path.join(codecache.get_lock_dir(), f"{key}.lock")):
            library = path.with_suffix(".so")
            if library.exists() and not _is_whole(library):
                library.unlink()
    return key, name


def remove_headers(error: Exception) -> bool:
    """Remove the precompiled headers that a failed compile used. Returns whether it had any."""
    command = getattr(error, "cmd", None) or ()
    headers = [Path(f"{word}.gch") for word in command if str(word).endswith(".h")]
    found = [header for header in headers if header.exists()]
    for header in found:
        header.unlink(missing_ok=True)
    codecache._precompile_header.cache_clear()
    return bool(found)


def _is_whole(library: Path) -> bool:
    """Check that a library is not cut off, as loading one that is kills the process. An ELF file
    ends with its table of sections.
    """
    with library.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02"):
        return len(header) == 64 and any(header)
    table, entry_size, entries = struct.unpack_from("=Q10xHH", header, 40)
    return library.stat().st_size >= table + entry_size * entries
