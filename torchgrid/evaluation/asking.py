"""The user's function that asks a language model, and the check of what it returns."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from torchgrid.errors import InputError

Ask = Callable[[list[str]], Iterable[str | None]]


def checked_answers(returned: Any, count: int) -> list[str | None]:
    """Return what `ask` gave for `count` prompts as a list, or say what is wrong with it."""
    wanted = f"ask must return a list with a string for each of its {count} prompts"
    if inspect.iscoroutine(returned):
        returned.close()
        raise InputError(f"{wanted}, not a coroutine: call it with asyncio.run")
    if isinstance(returned, Mapping | Set):
        raise InputError(
            f"{wanted}, not a {type(returned).__name__}: list the answers in the prompts' order"
        )
    if isinstance(returned, str | bytes):
        raise InputError(f"{wanted}, not one string: {returned!r:.100}")
    try:
        iterator = iter(returned)
    except TypeError:
        raise InputError(f"{wanted}, not {returned!r:.100}") from None

    answers = list(itertools.islice(iterator, count + 1))  # an iterator may be endless
    if len(answers) != count:
        amount = "more" if len(answers) > count else len(answers)
        raise InputError(f"{wanted}, but it returned {amount}")
    for answer in answers:
        if not isinstance(answer, str | None):
            raise InputError(
                f"{wanted}, but one answer is {answer!r:.100}: return its text alone, or None for "
                "a call that failed"
            )
    return answers
