"""The words for a game's actions, their usual spellings, and finding those in a text."""

import functools
import re
import unicodedata
from typing import NamedTuple

from torchgrid.game import Game
from torchgrid.games.babyai.task import BabyTask

Phrase = tuple[str, ...]

REASON_WORDS = frozenset({"to", "so", "because", "since", "as", "which", "for", "in"})
"""These start the reason for an action, as in "turn left to face the key"."""

# A word, or one symbol. Quotes, brackets and Markdown's marks are left out, and so is a hyphen
# inside a word.
_TOKEN = re.compile(r"""[^\W_]+|\n|(?<!\w)[-‐]|[-‐](?!\w)|[^\w\s*`"'“”‘’«»\[\]{}<>$#\\‐-]""")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")

_POINTS_OF_THE_COMPASS = {"up": "north", "down": "south", "left": "west", "right": "east"}
_MOVING_VERBS = ("go", "move", "walk", "step", "head")
_ONE_STEP = ("move one step", "move 1 step", "go one step", "go 1 step", "take a step")
_COMMON_WORDS = frozenset({"up", "down", "left", "right", "backward", "done"})
_WORDS_BEFORE_A_PLACE = frozenset({"the", "my", "your", "its", "step", "steps", "is", "way"})
_WORDS_BEFORE_ANOTHER_ACTION = frozenset({"or", "and", "then"})


class Spelling(NamedTuple):
    """What a phrase stands for."""

    action: str | None  # None for an action that this game lacks, such as "turn around"
    is_terse: bool  # such as "left", which has other uses, and so is a choice only by itself


class Mention(NamedTuple):
    """A place where a text names an action. It covers `tokens[start:stop]`."""

    action: str | None
    is_terse: bool
    start: int
    stop: int


def action_words(game: Game) -> dict[str, int]:
    """Return the index of each action that a model is offered, by its name in the prompt.

    These are BabyAI-Text's words, which lack "done" unless the task needs it.
    """
    indices = {name: index for index, name in words_by_action(game).items()}
    if isinstance(game, BabyTask) and not game.done_actions:
        indices.pop("done", None)
    return indices


def words_by_action(game: Game) -> dict[int, str]:
    """Return the words for every action, also for one that a model is not offered."""
    names = dict(enumerate(game.actions))
    if "forward" in game.actions and "go forward" not in game.actions:
        names[game.actions.index("forward")] = "go forward"
    return names


def normalised(text: str) -> str:
    """Replace Unicode's variants, such as full-width letters, and end every line with "\\n"."""
    if not text.isascii():
        # Normalising a whole text sorts each run of combining marks, which takes quadratic time.
        text = "".join(unicodedata.normalize("NFKD", character) for character in text)
        text = _INVISIBLE.sub(" ", text)
    return "\n".join(text.splitlines())


def tokens_of(text: str) -> list[str]:
    """Split a normalised text into lower-case words, punctuation and line ends."""
    return _TOKEN.findall(text.casefold())


class Spellings:
    """Every way to write one of a game's actions."""

    def __init__(self, actions: tuple[str, ...]) -> None:
        self._by_exact_name = {normalised(action): action for action in actions}
        # Later entries win, so a game's own names come last.
        self._by_phrase = _usual_spellings(actions) | _own_spellings(actions)
        self._first_tokens = {phrase[0] for phrase in self._by_phrase}
        self._longest_phrase = max(len(phrase) for phrase in self._by_phrase)

    def exact(self, text: str) -> str | None:
        """Return the action whose very name is `text`, apart from quotes and white space."""
        text = text.strip()
        return self._by_exact_name.get(text) or self._by_exact_name.get(text.strip("\"'`* "))

    def mentions(self, tokens: list[str]) -> list[Mention]:
        """Find every action that is named, in order. The longest phrase wins at each place."""
        mentions = []
        position = 0
        while position < len(tokens):
            mention = self._mention_at(tokens, position)
            if mention is None:
                position += 1
                continue
            if not _has_another_meaning(tokens, mention):
                mentions.append(mention)
            position = mention.stop
        return mentions

    def _mention_at(self, tokens: list[str], start: int) -> Mention | None:
        if tokens[start] not in self._first_tokens:
            return None
        for stop in range(min(start + self._longest_phrase, len(tokens)), start, -1):
            spelling = self._by_phrase.get(tuple(tokens[start:stop]))
            if spelling is not None:
                return Mention(spelling.action, spelling.is_terse, start, stop)
        return None


@functools.lru_cache(maxsize=16)
def spellings_of(actions: tuple[str, ...]) -> Spellings:
    """Return the spellings of these actions, which are worked out once."""
    return Spellings(actions)


def _has_another_meaning(tokens: list[str], mention: Mention) -> bool:
    """Tell "1 step forward", "on my left" and "right in front" from actions."""
    before = tokens[mention.start - 1] if mention.start else ""
    after = tokens[mention.stop] if mention.stop < len(tokens) else ""
    if tokens[mention.start] == "step":
        return before.isdigit() or before in ("a", "one")
    if tokens[mention.stop - 1] == "ahead" and after == "and":  # "let me go ahead and look"
        return True
    if not mention.is_terse or mention.stop - mention.start > 1:
        return False
    if before in _WORDS_BEFORE_A_PLACE or after == "in":
        return True
    return after.isalnum() and after not in REASON_WORDS | _WORDS_BEFORE_ANOTHER_ACTION


def _own_spellings(actions: tuple[str, ...]) -> dict[Phrase, Spelling]:
    """Spell each name with and without its spaces. A spelling that two names share is neither's."""
    joined: dict[Phrase, Spelling] = {}
    spaced: dict[Phrase, Spelling] = {}
    for action in actions:
        phrase = tuple(tokens_of(normalised(action)))
        if not phrase:
            continue
        is_terse = action.casefold() in _COMMON_WORDS or len(action) <= 2
        for table, key in ((spaced, phrase), (joined, ("".join(phrase),))):
            table[key] = Spelling(None if key in table else action, is_terse)
    return joined | spaced


def _usual_spellings(actions: tuple[str, ...]) -> dict[Phrase, Spelling]:
    """Spell the built-in games' actions. Those that `actions` lacks are known as no action, so
    that "turn left" is never taken for the move "left".
    """
    offered = {" ".join(tokens_of(action)): action for action in actions}
    lacking: dict[Phrase, Spelling] = {}
    present: dict[Phrase, Spelling] = {}
    for name, (full_forms, terse_forms) in _synonyms().items():
        action = offered.get(name)
        table = lacking if action is None else present
        for form in full_forms:
            table[tuple(form.split())] = Spelling(action, is_terse=False)
            table[(form.replace(" ", ""),)] = Spelling(action, is_terse=False)
        if action is None:
            continue
        for form in terse_forms:
            # Beside "turn left" and "jump left", the word "left" is neither.
            if not any(f" {form} " in f" {other} " for other in offered if other != name):
                table[tuple(form.split())] = Spelling(action, is_terse=True)
    return lacking | present


def _synonyms() -> dict[str, tuple[list[str], list[str]]]:
    """Return the full and the terse forms of each of the usual actions."""
    synonyms = {
        "go forward": (
            _moves("forward", "forwards", "ahead", "straight", "straight ahead"),
            ["forward", "forwards", "going forward", "moving forward"],
        ),
        "backward": (_moves("backward", "backwards", "back"), ["backwards"]),
        "pick up": (["pick up", "pick it up"], ["pick", "picking up", "picking it up"]),
        "drop": (["drop", "put down", "put it down"], ["dropping"]),
        "toggle": (["toggle"], ["toggling"]),
        "turn around": (["turn around", "turn back"], []),
    }
    for side in ("left", "right"):
        ways = (side, f"to the {side}", f"to my {side}", f"to your {side}")
        turns = [f"{verb} {way}" for verb in ("turn", "rotate") for way in ways]
        synonyms[f"turn {side}"] = (turns, [side, f"{side} turn", f"turning {side}"])
    for way, point in _POINTS_OF_THE_COMPASS.items():
        moves = _moves(way, f"{way}ward", f"{way}wards", f"to the {way}", point)
        synonyms[way] = (moves, [point, f"going {way}", f"moving {way}"])
    return synonyms


def _moves(*ways: str) -> list[str]:
    return [f"{verb} {way}" for verb in (*_MOVING_VERBS, *_ONE_STEP) for way in ways]
