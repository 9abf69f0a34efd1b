"""The tags and labels with which an answer marks its action.

Every repetition in these patterns has a small bound, so a search takes linear time.
"""

import re
from typing import NamedTuple

from torchgrid.language.passages import marked_action
from torchgrid.language.spellings import Spellings, tokens_of
from torchgrid.language.statements import CONDITIONS, NEGATIONS

_MARK = re.compile(
    r"""
    (?P<tag>
        <\|?[ ]?(?:(?:final[_ ]|next[_ ])?(?:action|answer)|begin_of_box)
          (?:[ ]\w{1,16}=[^<>]{1,40})?[ ]?\|?>
        | \[(?:action|answer)\](?!:)
    )
    | (?P<box> \\(?:boxed|fbox)[ ]?\{ )
    | (?<![^\W_]) (?P<noun> action|answer|move|choice|decision )
      (?:[ ]\d{1,4} | [ ](?:to[ ]take|chosen|selected|I[ ]choose))? (?:[ ]is(?=:))?
      (?:
        \\? (?P<quote>["']) \s{0,8} :
        | [*_`\] \t]{0,8} (?: : | =>? | -> | → | [ ][-–—][ ] )
        | (?P<heading> [* \t]{0,8} \n )
      )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TAG_END = re.compile(r"</|<\||\[/|<end>|\[end\]", re.IGNORECASE)
_LATEX_COMMAND = re.compile(r"\\(?:text|math|operatorname)[a-z]{0,2}|\\[,;:! ]|~", re.IGNORECASE)
_QUOTED = re.compile(r"""\s{0,64}\\?(["'])""")
_CLAUSE_END = re.compile(r"[.,;:!?\n({>]")
_DISCLAIMER = re.compile(
    r"(?:\bnot|\bnever|n't|for example|e\.g\.|such as)[,: ]{0,2}\Z", re.IGNORECASE
)
_LOOK_BEHIND = 80  # characters

# The words that may stand before a label's noun. "Previous action:" marks nothing.
_QUALIFIERS = frozenset(
    {"my", "the", "your", "this", "following", "next", "final", "chosen", "selected", "best"}
    | {"correct", "optimal", "recommended", "suggested", "current", "so", "therefore", "thus"}
)


class Mark(NamedTuple):
    """A tag or a label, and what it says."""

    action: str | None
    is_decisive: bool  # a tag, a JSON key or a "final" label, which overrules earlier labels
    is_binding: bool  # if it has no action, the answer is unreadable whatever else it says
    may_be_for_later: bool  # "Next action:" can mean the one after this step's
    start: int
    end: int  # where the opening tag or the label ends in the answer


def find_marks(text: str, spellings: Spellings) -> list[Mark]:
    """Return the marks of an answer, in order."""
    matches = [match for match in _MARK.finditer(text) if _is_a_mark(text, match)]
    stops = [match.start() for match in matches[1:]] + [len(text)]
    marks = []
    for match, stop in zip(matches, stops, strict=False):
        marked_text = _marked_text(match, text[match.end() : stop])
        qualifiers = _words_before(text, match)
        is_final = qualifiers[-1:] == ["final"]
        is_decisive = is_final or not match["noun"] or bool(match["quote"])

        # "Answer:" and "Reason for this action:" may be followed by any remark.
        may_be_a_remark = match["noun"] and (qualifiers or match["noun"].lower() != "action")
        is_binding = (is_final or not may_be_a_remark) and not _is_placeholder(marked_text)
        action = marked_action(marked_text, spellings)
        may_be_for_later = not is_decisive and qualifiers[-1:] == ["next"]
        marks.append(Mark(action, is_decisive, is_binding, may_be_for_later, *match.span()))
    return marks


def _is_a_mark(text: str, match: re.Match[str]) -> bool:
    """Tell "Next action:" from "Previous action:", and a heading from a line's last word."""
    words = _words_before(text, match)
    if not match["noun"]:
        return not _DISCLAIMER.search(text, max(0, match.start() - _LOOK_BEHIND), match.start())
    if match["heading"]:
        line = text[max(0, match.start() - _LOOK_BEHIND) : match.start()].rpartition("\n")[2]
        return {*tokens_of(line)} <= _QUALIFIERS
    if not words:
        return True
    if match["noun"].isupper() and text[match.start() - 2 : match.start()].islower():
        return True  # "the key is not here ACTION: turn left" lacks only a full stop
    return words[-1] in _QUALIFIERS and not (NEGATIONS | CONDITIONS) & {*words}


def _words_before(text: str, match: re.Match[str]) -> list[str]:
    """Return the words between the start of the clause and a mark."""
    nearby = text[max(0, match.start() - _LOOK_BEHIND) : match.start()]
    clause = _CLAUSE_END.split(nearby)[-1]
    return [token for token in tokens_of(clause) if token.isalpha()]


def _marked_text(match: re.Match[str], following: str) -> str:
    """Return the part of the text after a mark that belongs to it."""
    following = _LATEX_COMMAND.sub(" ", following)
    if match["box"]:
        return _up_to_closing_brace(following)
    if match["quote"] and (opening := _QUOTED.match(following)):
        return following[opening.end() :].partition(opening[1])[0]
    return _TAG_END.split(following, maxsplit=1)[0]


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return text


def _is_placeholder(marked_text: str) -> bool:
    """Say whether a mark is empty, holds only another, or quotes a format: "YOUR_ACTION"."""
    words = {token for token in tokens_of(marked_text) if token.isalnum()}
    return words <= _QUALIFIERS | {"action", "answer", "name", "here", "json", "is"}
