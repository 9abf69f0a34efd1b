"""The action that a passage chooses: the text of a mark, or prose that has no mark."""

import re

from torchgrid.language.spellings import Spellings, tokens_of
from torchgrid.language.statements import (
    CONDITIONS,
    NEGATIONS,
    bare_action,
    from_correction,
    is_choosing_lead,
    is_chosen,
    is_plain_choice,
    leading_step,
    rest_of_clause,
    split_sentences,
    without_list_marker,
)

_POSSIBLE_AIM = re.compile(r"\bshould pick up\b", re.IGNORECASE)
_CONCLUSION = re.compile(r"\b(?:the|my) (?:\w{1,12} )?(?:action|answer) is\b", re.IGNORECASE)


def marked_action(text: str, spellings: Spellings) -> str | None:
    """Read the text of a tag or a label. Its first sentence must choose one action.

    A reason may follow and name others, as in "turn left, so that I can pick up the key".
    """
    if action := spellings.exact(text):
        return action
    sentences = [without_list_marker(sentence) for sentence in split_sentences(tokens_of(text))]
    sentences = [sentence for sentence in sentences if sentence]
    if not sentences:
        return None
    tokens = sentences[0]
    mentions = spellings.mentions(tokens)
    if not mentions:
        return None

    first = mentions[0]
    for mention in mentions[1:]:
        if tokens[mention.start - 1] in ("not", "of", "than"):  # "turn left, not turn right"
            tokens = tokens[: mention.start - 1]
            break
    is_in_a_list = tokens[: first.start][-1:] == [","]
    if is_in_a_list or not is_chosen(tokens, first):
        return None

    # Another action is a rival up to the first word of the reason, as in "drop -> toggle".
    reason_start = first.stop + len(rest_of_clause(tokens[first.stop :]))
    if tokens[reason_start : reason_start + 1] in (["-"], ["("]):
        reason_start += 2
    reason_start = min(reason_start, len(tokens))
    named = {mention.action for mention in mentions if mention.start < reason_start}
    if len(sentences) > 1:
        named.add(bare_action(sentences[1], spellings) or first.action)
    return first.action if len(named) == 1 else None


def unmarked_action(text: str, spellings: Spellings) -> str | None:
    """Read a text that has no tag and no label."""
    return (
        spellings.exact(text)
        or last_line_action(text, spellings)
        or _concluded_action(text, spellings)
        or _only_action(text, spellings)
    )


def last_line_action(text: str, spellings: Spellings) -> str | None:
    """Return the action that is alone on the last line, unless that line ends a list or a plan."""
    lines = [tokens for line in text.split("\n") if (tokens := tokens_of(line))]
    if not lines:
        return None
    *earlier_lines, last_line = lines
    action = bare_action(last_line, spellings)
    if action is None or not earlier_lines:
        return action

    # The line before may lead up to it, as "I must not:" or "and then" does.
    line_before = earlier_lines[-1]
    if line_before[-1] == ":" and not is_choosing_lead(split_sentences(line_before)[-1]):
        return None
    if line_before[-1] in NEGATIONS | CONDITIONS | {",", "and", "can", "could"}:
        return None
    if firm_choice(text.rstrip().rpartition("\n")[0], spellings) not in (None, action):
        return None
    steps = {step.action for line in earlier_lines if (step := leading_step(line, spellings))}
    return action if steps <= {action} else None


def first_line_action(text: str, spellings: Spellings) -> str | None:
    """Return the action that is alone on the first line."""
    return bare_action(tokens_of(text.lstrip().partition("\n")[0]), spellings)


def firm_choice(text: str, spellings: Spellings) -> str | None:
    """Return the action that prose chooses, unless it may only repeat the mission."""
    if _POSSIBLE_AIM.search(text):
        return None
    return _only_action(text, spellings)


def starts_with_an_action(text: str, spellings: Spellings) -> bool:
    """Say whether the first words of a text name an action."""
    sentences = split_sentences(tokens_of(text))
    step = leading_step(sentences[0], spellings) if sentences else None
    return step is not None and step.action is not None


def is_taken_back(action: str, later_text: str, spellings: Spellings, *, by_but: bool) -> bool:
    """Say whether the text from a mark on corrects its action, as "No, wait: turn right" does.

    With `by_but`, a contrast is enough, in the mark's own sentence or at the start of another.
    """
    if last_line_action(later_text.strip().partition("\n")[2], spellings) not in (None, action):
        return True
    correction = from_correction(tokens_of(later_text), by_but=by_but)
    return any(mention.action != action for mention in spellings.mentions(correction))


def _concluded_action(text: str, spellings: Spellings) -> str | None:
    """Read "the best action is to turn left", in the last sentence that names an action."""
    conclusions = list(_CONCLUSION.finditer(text))
    if not conclusions:
        return None
    end = conclusions[-1].end()
    lead = split_sentences(tokens_of(text[:end]))[-1]
    rest = text[end:].removeprefix(" to ")
    if not is_choosing_lead(lead) or from_correction(tokens_of(rest), by_but=True):
        return None

    action = marked_action(rest, spellings)
    for sentence in split_sentences(tokens_of(rest))[1:]:
        if any(mention.action != action for mention in spellings.mentions(sentence)):
            return None
    return action


def _only_action(text: str, spellings: Spellings) -> str | None:
    """Return the one action that a text names, if the last sentence to name it chooses it."""
    named: set[str | None] = set()
    is_choice = False
    for sentence in split_sentences(tokens_of(text)):
        sentence = without_list_marker(sentence)
        mentions = spellings.mentions(sentence)
        named |= {mention.action for mention in mentions}
        if step := leading_step(sentence, spellings):
            named.add(step.action)
        if mentions:
            is_choice = is_plain_choice(sentence, mentions)
        elif sentence and from_correction(sentence, by_but=True) == sentence:  # "No, ..."
            is_choice = False
    return named.pop() if is_choice and len(named) == 1 else None
