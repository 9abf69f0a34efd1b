"""Instructions, and their words.

An instruction is one or two groups of clauses, of which the first must be done before the second.
A group is one clause, or two that are joined by "and". Each number in one is the same for all rows,
or a tensor `[N]`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torchgrid.game.board import Board, Number
from torchgrid.game.parts import Missions
from torchgrid.game.tables import constant
from torchgrid.games.minigrid.cells import BALL, BOX, COLOURS, KEY, OPEN_DOOR

NOTHING, GO_TO, PICK_UP, OPEN, PUT_NEXT = range(5)
ANYWHERE, LEFT, RIGHT, FRONT, BEHIND = range(5)
ANY_KIND, DOOR, ANY_COLOUR = 0, OPEN_DOOR, len(COLOURS)

VERBS = ("", "go to", "pick up", "open", "put")
LOCATIONS = ("", "on your left", "on your right", "in front of you", "behind you")
NOUNS = {ANY_KIND: "object", DOOR: "door", KEY: "key", BALL: "ball", BOX: "box"}
_ARTICLES, _NEXT_TO, _AND, _SEQUELS = ("the", "a"), "next to", "and", ("then", "after you")
_PHRASES = *VERBS, _NEXT_TO, *_ARTICLES, *COLOURS, *NOUNS.values(), *LOCATIONS, _AND, *_SEQUELS
VOCABULARY = ("", *dict.fromkeys(" ".join(_PHRASES).split()))
"""Stored levels and trained networks depend on this order."""


class Description(NamedTuple):
    kind: Number = ANY_KIND
    colour: Number = ANY_COLOUR
    location: Number = ANYWHERE


class Clause(NamedTuple):
    verb: Number
    """`NOTHING` in the rows that lack this clause."""
    target: Description
    beside: Description | None = None
    """What the target is to be put next to."""
    strict: bool = False
    """Whether doing it to a wrong object loses."""


class Instruction(NamedTuple):
    first: tuple[Clause, ...]
    second: tuple[Clause, ...] = ()
    backwards: Number = 0
    """Whether it is worded "second after you first", and not "first, then second"."""

    def slots(self) -> dict[int, Clause]:
        """The state keeps a bit for each clause: 0 and 1 for the first group, 2 and 3 after."""
        return dict(enumerate(self.first)) | dict(enumerate(self.second, 2))


def tokens(board: Board, instruction: Instruction, many: Tensor, length: int) -> Tensor:
    """The words `[N, length]`. Bit `slot` of `many` `[N]` says that a clause's target fits several
    objects, and bit `4 + slot` that what it goes beside does.
    """

    def say(phrases: tuple[str, ...], which: Number) -> Tensor:
        """`[N, words]`, with zeros where a phrase is shorter than the longest."""
        rows = [[VOCABULARY.index(word) for word in phrase.split()] for phrase in phrases]
        width = max(map(len, rows))
        flat = tuple(word for row in rows for word in (*row, *[0] * (width - len(row))))
        return constant(many.device, flat, torch.uint8).view(-1, width)[board.each(which)]

    def noun(described: Description, bit: int) -> list[Tensor]:
        nouns = tuple(NOUNS.get(kind, "") for kind in range(BOX + 1))
        words = [say(_ARTICLES, many >> bit & 1), say((*COLOURS, ""), described.colour)]
        plain = isinstance(described.location, int) and described.location == ANYWHERE
        return [
            *words,
            say(nouns, described.kind),
            *([] if plain else [say(LOCATIONS, described.location)]),
        ]

    def group(clauses: tuple[Clause, ...], start: int) -> Tensor:
        parts = []
        for slot, clause in enumerate(clauses, start):
            verb = board.each(clause.verb)[:, None]
            words = [say((_AND,), 0)] if slot > start else []
            words += [say(VERBS, clause.verb), *noun(clause.target, slot)]
            parts.append(torch.cat(words, 1) * (verb != NOTHING))
            if clause.beside is not None:
                words = [say((_NEXT_TO,), 0), *noun(clause.beside, 4 + slot)]
                parts.append(torch.cat(words, 1) * (verb == PUT_NEXT))
        return torch.cat(parts, 1)

    spaced = group(instruction.first, 0)
    if instruction.second:
        second, backwards = group(instruction.second, 2), board.each(instruction.backwards)
        sequel = say(_SEQUELS, backwards) * (second[:, :1] != 0)
        orders = torch.cat([second, sequel, spaced], 1), torch.cat([spaced, sequel, second], 1)
        spaced = torch.where(backwards[:, None] == 1, *orders)
    places = torch.where(spaced != 0, (spaced != 0).cumsum(1), 0)  # the gaps all go to place 0
    closed = spaced.new_zeros(spaced.shape[0], length + 1).scatter(1, places, spaced)
    return closed[:, 1:].long()


def _any_of(phrases: Iterable[str]) -> str:
    return f"({'|'.join(filter(None, phrases))})"


_NOUN = f"(?:the|a) (?:{_any_of(COLOURS)} )?{_any_of(NOUNS.values())}(?: {_any_of(LOCATIONS)})?"
_CLAUSE = re.compile(f"{_any_of(VERBS)} {_NOUN}(?: {_NEXT_TO} {_NOUN})?")


def parse(text: str) -> Instruction:
    """The instruction that BabyAI words so. It raises a ValueError if there is none."""
    first, *rest = re.split(f" {_any_of(_SEQUELS)} ", " ".join(_words(text)))
    groups = [tuple(map(_clause, part.split(f" {_AND} "))) for part in (first, *rest[1:])]
    if len(groups) > 2 or max(map(len, groups)) > 2:
        raise ValueError(text)
    backwards = _SEQUELS.index(rest[0]) if rest else 0
    first_done, second_done = [*(groups[::-1] if backwards else groups), ()][:2]
    return Instruction(first_done, second_done, backwards)


def _clause(text: str) -> Clause:
    if not (found := _CLAUSE.fullmatch(text)):
        raise ValueError(text)
    verb, words = VERBS.index(found[1]), found.groups("")
    target, beside = (_description(*words[start : start + 3]) for start in (1, 4))
    movable = verb in (PICK_UP, PUT_NEXT)
    suits = target is not None and (verb == GO_TO or (target.kind == DOOR) != movable)
    if target is None or not suits or (beside is not None) != (verb == PUT_NEXT):
        raise ValueError(text)
    return Clause(verb, target, beside)


def _description(colour: str, noun: str, location: str) -> Description | None:
    kinds = {name: kind for kind, name in NOUNS.items()}
    colours = *COLOURS, ""
    return (
        Description(kinds[noun], colours.index(colour), LOCATIONS.index(location)) if noun else None
    )


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").rstrip(". ").split()


class Sentences(Missions):
    """A mission is up to `length` words, padded with 0."""

    mission_vocabulary = VOCABULARY

    def __init__(self, length: int) -> None:
        self._length = length

    def mission_sizes(self) -> tuple[int, ...]:
        return (len(VOCABULARY),) * self._length

    def mission_text(self, mission: list[int]) -> str:
        return " ".join(VOCABULARY[word] for word in mission if word).replace(" then", ", then")

    def mission_from_text(self, text: str) -> list[int]:
        parse(text)
        words = [VOCABULARY.index(word) for word in _words(text)]
        if len(words) > self._length:
            raise ValueError(text)
        return words + [0] * (self._length - len(words))
