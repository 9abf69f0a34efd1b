"""Reading and writing a config as an .ini file.

A file is read into a `Layer`, which is a dict of unvalidated `Setting`s by (section, key).
"""

import configparser
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchgrid.errors import InputError
from torchgrid.trainers.config.layers import (
    SWEEP_SECTION,
    Layer,
    Setting,
    normalise_name,
    require_run_section,
)
from torchgrid.trainers.config.schema import Config

MAX_FILE_BYTES = 2**20

_ESCAPES = {"#": r"\u0023", ";": r"\u003b", "\n": r"\u000a"}
"""The characters that would start a comment or end the line, as they are written inside quotes."""

_NEEDS_QUOTES = re.compile(r"""[#;\n]|^[\s"']|\s$""")
"""Matches text that has a character of `_ESCAPES`, starts with a quote, or has space at an end."""

LAST_KEY = ("log", "wandb_mode")
"""The key that ends a run's `config.ini`, which has every key."""


def has_every_key(layer: Layer) -> bool:
    """Return whether a file's settings are a run's `config.ini`, or a copy of one."""
    return LAST_KEY in layer and ("train", "format") in layer


def read_file(path: str | os.PathLike[str], with_sweep: bool = False) -> Layer:
    """Read the settings in an .ini file, without checking their names or values.

    Args:
        path: The file.
        with_sweep: Whether it may have a `[sweep]` section, with a hyperparameter search's ranges.

    Raises:
        InputError: The file is too large or malformed, or it gives a key twice.
    """
    path = Path(path).expanduser()
    parser = _parse(path)
    layer: Layer = {}
    for section_as_typed in parser.sections():
        section = normalise_name(section_as_typed)
        if not with_sweep or section != SWEEP_SECTION:
            require_run_section(section, origin=str(path))  # This refuses only `[sweep]`.
        for key, value in parser[section_as_typed].items():
            if (section, key) in layer:  # as under both [PPO] and [ppo]
                raise InputError(f"{path}: [{section}] {key} is given twice")
            layer[section, key] = Setting(_unquote(value), origin=str(path))
    return layer


def to_text(config: Config, comments: Iterable[str] = ()) -> str:
    """Return the text of an .ini file with every key of `config`, and `comments` at its top."""
    lines = []
    for comment in comments:
        on_one_line = " ".join(comment.split())
        lines.append(f"; {on_one_line}")
    for section, values in config.values().items():
        lines.append(f"[{section}]")
        for key, value in values.items():
            lines.append(f"{key} = {format_value(value)}")
        lines.append("")
    return "\n".join(lines)


def format_value(value: Any) -> str:
    """Return a value as it is written in an .ini file."""
    if isinstance(value, tuple | list):
        return ", ".join(format_value(item) for item in value) or "none"
    if not isinstance(value, str):
        return str(value).lower()
    if _NEEDS_QUOTES.search(value):
        escaped = value.translate(str.maketrans(_ESCAPES))
        return f'"{escaped}"'
    return value


def _unquote(value: str) -> str:
    """Undo the quoting of `format_value`. Single quotes are accepted too."""
    is_quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'"
    if not is_quoted:
        return value
    for character, escape in _ESCAPES.items():
        value = value.replace(escape, character)
    return value[1:-1]


def _parse(path: Path) -> configparser.ConfigParser:
    """Run configparser on a file, and turn its errors into messages that say what to change."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it again as UTF-8") from None

    # No header can name the section "", so `[DEFAULT]` does not pass its keys to the others.
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), default_section=""
    )
    parser.optionxform = normalise_name  # type: ignore[method-assign, assignment]
    # configparser would read an indented key as a continuation of the value above it.
    lines = (line.strip() for line in text.split("\n"))
    try:
        parser.read_file(lines, str(path))
    except configparser.DuplicateOptionError as error:
        raise InputError(
            f"{path}, line {error.lineno}: [{error.section}] {error.option} is given twice"
        ) from None
    except configparser.MissingSectionHeaderError as error:
        raise InputError(
            f"{path}, line {error.lineno}: {error.line!r} is above the first [section]: "
            "move it under one, or start it with ; if it is a comment"
        ) from None
    except configparser.Error as error:
        raise InputError(" ".join(str(error).split())) from None
    return parser
