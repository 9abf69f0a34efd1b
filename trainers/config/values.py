"""Reading a setting's value as people type it, and the kinds of value that keys share."""

import ast
import contextlib
import re
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def as_whole(value: Any) -> Any:
    """Read a whole number as people type it, such as 1e6 or 1_000_000."""
    if isinstance(value, str):
        with contextlib.suppress(InvalidOperation):
            number = Decimal(value)
            if number.is_finite() and abs(number) < 2**64 and number == int(number):
                return int(number)
    return value


def as_list(value: Any) -> Any:
    if isinstance(value, str):
        return re.findall(r"""[^\s,"']+""", value.strip().strip("[](){}"))
    return value if isinstance(value, list | tuple) else [value]


def listed_or_none(value: Any) -> Any:
    return [each for each in dict.fromkeys(as_list(value)) if str(each).lower() != "none"]


def _word(value: Any) -> Any:
    return value.lower().replace("-", "_") if isinstance(value, str) else value


def literal(value: Any) -> Any:
    """A game's parameter as typed: a number, a pair, a truth value, none, or a word."""
    if not isinstance(value, str):
        return value
    words = {"none": None, "true": True, "yes": True, "on": True}
    words |= {"false": False, "no": False, "off": False}
    if value.lower() in words:
        return words[value.lower()]
    try:
        return ast.literal_eval(str(as_whole(value)))
    except (ValueError, SyntaxError):
        return value


Whole = Annotated[int, BeforeValidator(as_whole)]
Count = Annotated[Whole, Field(ge=1, le=2**62)]
Share = Annotated[float, Field(ge=0, le=1)]
Word = BeforeValidator(_word)
# Absolute, so that a run can be resumed or scored from any folder.
FullPath = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]


def key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
