"""Files that a crash leaves either old or new, and versioned ones that run no code."""

import base64
import contextlib
import csv
import html
import io
import itertools
import os
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from torchgrid.errors import InputError, check_choice

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def unused_path(name: Callable[[int], Path], numbers: Iterable[int] | None = None) -> Path:
    """The first of `name(1)`, `name(2)` and so on that does not exist."""
    return next(
        path for path in map(name, numbers or itertools.count(1)) if not os.path.lexists(path)
    )


def new_folder(name: Callable[[int], Path]) -> Path:
    """Make the first of those that does not exist. Two processes never get the same."""
    while True:
        folder = unused_path(name)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Have a failure, such as a full disk, name the file."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # as torch.save has it
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    path = path.expanduser()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(path):
        try:
            with partial.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    lines = io.StringIO()
    csv.writer(lines).writerows(
        [f"'{c}" if isinstance(c, str) and c.lstrip(" ").startswith(_FORMULA) else c for c in row]
        for row in rows
    )
    write_text(path, lines.getvalue())


def level_id_text(level_id: int) -> str:
    """Spreadsheets round a number of twelve digits or more, but keep one with underscores as text.
    Python's `int` reads that form.
    """
    return f"{level_id:_}" if level_id >= 10**11 else str(level_id)


def read_level_id(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InputError(
            f"a level id is a whole number, not {text!r}: if a spreadsheet has rounded it, "
            "take it from levels.csv again"
        ) from None


def figure_html(caption: str, picture: bytes = b"", kind: str = "png") -> str:
    """A picture inside its HTML, for a notebook."""
    image = f'<img src="data:image/{kind};base64,{base64.b64encode(picture).decode()}">'
    return (
        f"<figure>{image * bool(picture)}<figcaption>{html.escape(caption)}</figcaption></figure>"
    )


def save_figure(figure: Any, path: Path, dpi: int = 130) -> None:
    kind = path.suffix[1:].lower()
    check_choice("a picture's extension", kind, ("png", "pdf", "svg", "jpg"))
    write_atomically(path, lambda file: figure.savefig(file, format=kind, dpi=dpi))


def save_tensors(path: Path, contents: dict[str, Any]) -> None:
    import torch
    from torch.utils.serialization import config

    with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        write_atomically(path, lambda file: torch.save(contents, file))


def save_versioned(path: Path, kind: str, version: int, contents: dict[str, Any]) -> None:
    save_tensors(path, {"format": f"torchgrid {kind}", "version": version, **contents})


def load_tensors(path: Path, kind: str) -> Any:
    """Read tensors and plain values. A file that asks for anything else is refused, not run."""
    import torch

    with path.expanduser().open("rb") as file:
        try:
            _check_archive(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # the zip readers and the unpickler raise many kinds
            raise InputError(
                f"{path} can't be read: it is cut off, damaged, or not a torchgrid {kind}"
            ) from None


def _check_archive(file: BinaryIO) -> None:
    """torch never reads the zip's checksums, and it skips an entry that is marked as a folder."""
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
            raise zipfile.BadZipFile


def load_versioned(path: Path, kind: str, version: int, keys: Iterable[str]) -> dict[str, Any]:
    contents = load_tensors(path, kind)
    if not isinstance(contents, dict) or contents.get("format") != f"torchgrid {kind}":
        raise InputError(f"{path} is not a torchgrid {kind}")
    if contents.get("version") not in range(1, version + 1):
        raise InputError(f"{path} comes from a newer torchgrid: upgrade to open it")
    for key in keys:
        if key not in contents:
            raise InputError(f"{path} is damaged: it lacks {key!r}")
    return contents
