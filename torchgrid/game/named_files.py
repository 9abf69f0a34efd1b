"""The files that a game's parameters name, so that a run notices when one is replaced."""

import dataclasses
import hashlib
import os
from typing import Any


def named_files(game: Any) -> dict[str, str]:
    """Return a digest of the files that each parameter names, for those that name any."""
    digests = {}
    for field in dataclasses.fields(game):
        value = getattr(game, field.name)
        candidates = value if isinstance(value, tuple) else (value,)
        paths = [os.path.expanduser(x) for x in candidates if isinstance(x, str | os.PathLike)]
        if files := [path for path in paths if os.path.isfile(path)]:
            digests[field.name] = "".join(map(_digest_of_file, files))
    return digests


def _digest_of_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=8)).hexdigest()
