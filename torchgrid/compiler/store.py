"""The cache's folder: where it is, how files get into it, and its size limit."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock
import platformdirs

from torchgrid.compiler._inductor.settings import temporary_cache
from torchgrid.compiler.processes import Failed

MAX_BYTES = 2**30
_OURS = re.compile(r"[0-9a-f]{32}\.(pt|so|pyd|h|h\.gch|h\.pch)|building-\w+")
_ABANDONED_S = 3600
_damaged: set[Path] = set()
_spare: list[tempfile.TemporaryDirectory[str]] = []


def folder() -> Path:
    """Importing torch's compiler sets the variable to a default, which is no choice of the user."""
    named = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if named and (path := Path(named).absolute()) != temporary_cache():
        return path / "torchgrid"
    return platformdirs.user_cache_path("torchgrid", appauthor=False)


def spare_folder() -> Path:
    """Where this process keeps its builds if the cache is read-only or full."""
    if not _spare:
        _spare.append(tempfile.TemporaryDirectory(prefix="torchgrid-", ignore_cleanup_errors=True))
    return Path(_spare[0].name)


def is_writable() -> bool:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder()).close()
        return True
    return False


def find(name: str) -> Path | None:
    """Return a file of the cache, and mark it as used."""
    for path in (folder() / name, *(Path(each.name, name) for each in _spare)):
        if os.path.isfile(path) and path not in _damaged:
            with contextlib.suppress(OSError):
                os.utime(path)
            return path
    return None


def discard(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        _damaged.add(path)


def make(files: Callable[[Path], Mapping[str, Path]]) -> None:
    """Add files to the cache, each whole or not at all. The function makes them in a folder that
    it is given, and returns them by their names in the cache.
    """

    def make_in(home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=home) as work:
            for name, path in files(Path(work)).items():
                path.replace(home / name)

    for _ in range(2):
        with contextlib.suppress(OSError, Failed):  # a compiler may be killed, or the disk full
            make_in(folder())
            return trim(MAX_BYTES)
    make_in(spare_folder())


def lock(name: str) -> filelock.BaseFileLock:
    """Whoever makes a file holds this, so that no other process on this machine makes it too."""
    key = hashlib.sha256(os.fsencode(folder() / name)).hexdigest()[:32]
    return filelock.FileLock(temporary_cache() / "torchgrid-locks" / key, thread_local=False)


def contents() -> dict[Path, os.stat_result]:
    """Return what torchgrid has put in the cache, from the latest used."""
    found = {}
    for path in folder().glob("*"):
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another process has just removed it
                found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime))


def trim(limit: int) -> None:
    """Remove the files that were used longest ago, and what a killed build left behind."""
    total = 0
    for path, status in contents().items():
        if path.is_dir():
            if not limit or status.st_mtime < time.time() - _ABANDONED_S:
                shutil.rmtree(path, ignore_errors=True)
        elif (total := total + status.st_size) >= limit:
            with contextlib.suppress(OSError):
                path.unlink()
