"""Reading the action that a language model chose. Where its answer leaves doubt, none is read.

Reading takes time in proportion to the length of the answer and the prompt.
"""

import re
from collections.abc import Sequence

from torchgrid.language.marks import Mark, find_marks
from torchgrid.language.passages import (
    firm_choice,
    first_line_action,
    is_taken_back,
    last_line_action,
    starts_with_an_action,
    unmarked_action,
)
from torchgrid.language.spellings import Spellings, normalised, spellings_of

_WORD = re.compile(r"[^\W_]+")
_FEWEST_WORDS_OF_AN_ECHO = 5
_ASSISTANTS_TURN = re.compile(
    r"(?:[\s:]|<[^<>\s]{1,24}>){0,32}(?:(?:assistant|model)\b:?|\[/INST\])", re.IGNORECASE
)
_REASONING_TAG = re.compile(
    r"[<\[◁]\|?(?:(?P<closes>/|end_of_)|begin_of_)?"
    r"(?P<name>think|thinking|thoughts?|reason|reasoning|reflection|analysis|scratchpad)"
    r"\|? ?[>\]▷]",
    re.IGNORECASE,
)
# The "harmony" format has channels in place of tags.
_ANALYSIS_CHANNEL = "<|channel|>analysis<|message|>"
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_END_OF_TURN = re.compile(r"<\|(?:im_end|eot_id|endoftext|return)\|>|</s>|<end_of_turn>|<sep>")
_SPECIAL_TOKEN = re.compile(r"<(?:pad|s|bos|eos|\|end_header_id\|)>")
_NEXT_TURN = re.compile(
    r"(?:\bobservation|^[#* ]{0,8}(?:user|human|goal|possible actions))(?: \d{1,4})?[* ]{0,4}:",
    re.IGNORECASE | re.MULTILINE,
)
_STRUCK_OUT = re.compile(r"~~[^~]{1,200}~~")


def read_answer(answer: str, actions: Sequence[str], prompt: str = "") -> str | None:
    """Return the action that an answer chooses, or None if it is unreadable.

    Args:
        answer: What the model wrote.
        actions: The names of the actions that it was offered.
        prompt: What it was asked, which is skipped if the answer repeats it.
    """
    if answer in actions:
        return answer
    spellings = spellings_of(tuple(actions))
    prompt = normalised(prompt)
    text = _without_echo(normalised(answer), prompt)
    text = _without_reasoning(_reasoning_opened_by(prompt) + text)
    text = _END_OF_TURN.split(text, maxsplit=1)[0]
    text = _STRUCK_OUT.sub(" ", _SPECIAL_TOKEN.sub(" ", text))

    next_turn = _NEXT_TURN.search(text)
    if next_turn is None:
        return _read_turn(text, spellings)
    return _read_around_turn(text, next_turn.start(), spellings)


def _read_turn(text: str, spellings: Spellings) -> str | None:
    """Read a text by its marks, which must agree, or else by its sentences."""
    marks = find_marks(text, spellings)
    if not marks:
        return unmarked_action(text, spellings)
    choices = _choices(marks)
    if not choices:  # as in "Answer: The key is near. I will turn left."
        return unmarked_action(text[marks[-1].end :], spellings)

    first, last = choices[0], choices[-1]
    action = last.action
    if action is None or any(mark.action != action for mark in choices):
        return None
    if is_taken_back(action, text[last.end :], spellings, by_but=not last.is_decisive):
        return None

    # The prompt ends with a label, so the answer's opening may be the choice for this step.
    opening = text[: first.start]
    rivals = set()
    if not first.is_decisive:
        rivals.add(first_line_action(opening, spellings))
    if first.may_be_for_later:
        rivals.add(firm_choice(opening, spellings))
    return action if rivals <= {None, action} else None


def _choices(marks: list[Mark]) -> list[Mark]:
    """Return the marks that count. Labels before a decisive mark are part of the reasoning."""
    choices = [mark for mark in marks if mark.action is not None or mark.is_binding]
    for index, mark in enumerate(choices):
        if mark.is_decisive:
            return [later for later in choices[index:] if later.is_decisive or later.action]
    return choices


def _read_around_turn(text: str, turn_start: int, spellings: Spellings) -> str | None:
    """Read a text that has a heading of the prompt, such as "Observation:", at `turn_start`.

    After a choice, the heading starts a turn that the model made up. Before one, it is part of
    the reasoning. Where it could be either, both readings must agree.
    """
    opening = text[:turn_start]
    opening_action = _read_turn(opening, spellings)
    whole_action = _read_turn(text, spellings)
    opening_choices = _choices(find_marks(opening, spellings))
    later_choices = _choices(find_marks(text[turn_start:], spellings))
    is_decided_later = any(mark.is_decisive for mark in later_choices)

    if any(mark.is_decisive for mark in opening_choices):
        return opening_action
    if opening_choices or last_line_action(opening, spellings):
        could_be_either = is_decided_later and whole_action != opening_action
        return None if could_be_either else opening_action
    if is_decided_later:
        return whole_action

    if firm_choice(opening, spellings) or starts_with_an_action(opening, spellings):
        return opening_action if whole_action == opening_action else None
    return whole_action


def _without_echo(text: str, prompt: str) -> str:
    """Remove a copy of the prompt. Only words are compared, since decoding may change the rest."""
    prompt_words = [word.casefold() for word in _WORD.findall(prompt)]
    if len(prompt_words) < _FEWEST_WORDS_OF_AN_ECHO:
        return text
    words = [*_WORD.finditer(text)]
    spaced_text = f" {' '.join(word[0].casefold() for word in words)} "
    offset = spaced_text.find(f" {' '.join(prompt_words)} ")
    if offset < 0:
        return text

    first_word = spaced_text.count(" ", 0, offset)
    before = text[: words[first_word].start()]
    after = text[words[first_word + len(prompt_words) - 1].end() :]
    prompt_ending = prompt[[*_WORD.finditer(prompt)][-1].end() :]
    after = after.removeprefix(prompt_ending.rstrip())
    if turn := _ASSISTANTS_TURN.match(after):  # all before it is the chat's template
        return after[turn.end() :]
    return f"{before}\n{after}"


def _reasoning_opened_by(prompt: str) -> str:
    """Return the tag, such as "<think>", with which a prompt starts the model's reasoning."""
    prompt = prompt.rstrip()
    for tag in _REASONING_TAG.finditer(prompt):
        if tag.end() == len(prompt) and not tag["closes"]:
            return tag[0]
    return ""


def _without_reasoning(text: str) -> str:
    """Remove reasoning blocks. One that is never closed was cut off, and runs to the end."""
    text = text.replace(_ANALYSIS_CHANNEL, "<analysis>").replace(_FINAL_CHANNEL, "</analysis>")
    kept: list[str] = []
    kept_from = 0
    open_block = None
    for tag in _REASONING_TAG.finditer(text):
        name = tag["name"].lower()
        if open_block is None and tag["closes"]:  # the chat's template opened it
            kept.clear()
            kept_from = tag.end()
        elif open_block is None:
            kept.append(text[kept_from : tag.start()])
            open_block = name
        elif tag["closes"] and name == open_block:
            kept_from = tag.end()
            open_block = None
    if open_block is None:
        kept.append(text[kept_from:])
    return "\n".join(kept)
