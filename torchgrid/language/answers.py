"""The words for a game's actions, and finding one of them in a model's answer."""

import re
import unicodedata

from torchgrid.game import Game
from torchgrid.games.babyai.task import BabyTask

_ALSO = {
    "go forward": ("move forward", "walk forward", "step forward", "go ahead", "go straight"),
    "pick up": ("pickup", "pick it up"),
    "drop": ("put down",),
}
_ALONE = {"go forward": "forward", "turn left": "left", "turn right": "right", "pick up": "pick"}
"""These are too common in reasoning to count unless they are all that is said."""
_THOUGHTS = re.compile(r"^.*</think(ing)?>|<think(ing)?>.*", re.DOTALL)
_CONTINUED = re.compile(r"\n\W*observation\b.*", re.DOTALL)
_LABEL = re.compile(r"\b(?:action|answer)(?: \d+)?[\s*_\"']*(?:[:=>]|is\b)(?=\W*\w)")
_DENIED = re.compile(r"\b(?:not|never|cannot|t|of|than) (?:to )?$")
_DISTANCE = re.compile(r"\b(?:\d+|one|a) steps? (?:forward|left|right)\b")
_READ_FROM_THE_END = 20_000  # characters


def action_words(game: Game) -> dict[str, int]:
    """BabyAI-Text's words, which lack "done" unless the task needs it."""
    needless = isinstance(game, BabyTask) and not game.done_actions
    names = {"go forward" if name == "forward" else name: n for n, name in enumerate(game.actions)}
    return {name: n for name, n in names.items() if name != "done" or not needless}


def words_by_action(game: Game) -> dict[int, str]:
    """The words for every action, also for one that a model is not offered."""
    return dict(enumerate(game.actions)) | {n: name for name, n in action_words(game).items()}


def read_answer(answer: str, actions: list[str]) -> str | None:
    """Return the action that an answer ends on, or None if it names none.

    The first one after a last label such as "Action:" counts most. Then a last or first sentence
    that is only an action, and then the last one that is named and not denied.
    """
    text = unicodedata.normalize("NFKC", answer[-_READ_FROM_THE_END:]).casefold()
    text = _CONTINUED.sub("", _THOUGHTS.sub("", text))
    forms = {_words(form): a for a in actions for form in (*_ALSO.get(a, ()), a)}
    alone = {_ALONE[a]: a for a in actions if a in _ALONE} | forms
    labels = [*_LABEL.finditer(text)]
    rest = text[labels[-1].end() :] if labels else text
    parts = [words for part in re.split(r"[.!?\n;]", rest) if (words := _words(part))]
    named = _named(rest, forms)
    if labels and parts and (first := alone.get(parts[0]) or next(iter(named), None)):
        return first
    plain = (alone[part] for part in parts[-1:] + parts[:1] if part in alone)
    return next(plain, None) or next(reversed(_named(text, forms)), None)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def _named(text: str, forms: dict[str, str]) -> list[str]:
    words = _DISTANCE.sub("", _words(text))
    any_form = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
    found = re.finditer(rf"\b(?:{any_form})\b", words)
    return [
        forms[m[0]] for m in found if not _DENIED.search(words, max(0, m.start() - 12), m.start())
    ]
