"""Whether a sentence chooses the action that it names.

There is no end to the ways of denying an action, so the words before it must be one of the known
ways to choose one. "I will turn left" is one, and "it is unwise to turn left" is not.
"""

from torchgrid.language.spellings import REASON_WORDS, Mention, Spellings


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A contraction is two tokens: "don't" ends in "t", "I'll" in "ll" and "let's" in "s".
NEGATIONS = _words(
    "not t no never cannot cant dont wont neither nor unable impossible avoid without instead "
    "rather wrong bad worst mistake blocked invalid doubt"
)
CONDITIONS = _words(
    "if unless whether when once until after afterwards before then later eventually previous "
    "previously earlier already last either or otherwise example why"
)

_SENTENCE_ENDS = _words(". ! ?") | {"\n"}
_ASIDES = _words("( - – —")
_MODAL_VERBS = _words("will shall should would can could may might")
_WORDS_OF_APPROVAL = _words("best correct optimal")

# Before an action, as in "so I will now ...", "I am going to ..." and "the best move is ...".
_CONCLUDING_WORDS = _words("so therefore thus hence")
_SUBJECTS = _words("i we you")
_FILLERS = _words("now just simply first next please probably definitely again also the action")
_CHOOSING_WORDS = _SUBJECTS | _words(
    "will ll shall should must would d s me us choose chooses select pick say think suggest "
    "recommend try ok okay sure yes"
)
_CHOOSING_WORDS_BEFORE_TO = _words(
    "need needs want have going like choose chooses chose decide decided best time try sense"
)
_CHOICE_NOUNS = _words("action answer move step choice decision")
_WORDS_BEFORE_A_COLON = _words("do following will to choose")
_SPEAKERS = _words("assistant response output a")
_WORDS_OF_AN_AIM = _words("need needs want have must")

# After an action, as in "... would hit the wall" and "... but wait".
_VERBS_OF_A_REMARK = _MODAL_VERBS | _words(
    "is was does did has had seems means fails failed hits leads gets takes"
)
_HARMLESS_AFTER_AN_ACTION = _words("instead rather then before until")
_CONTRASTS = _words("but yet however although though")
_CORRECTIONS = _words("wait actually instead correction oops sorry hmm nope scratch")

# At the start of a step of a plan, which may be no action of the game.
_VERBS_OF_A_COMMAND = _words("go move walk turn open close unlock use take grab put push")


def is_plain_choice(sentence: list[str], mentions: list[Mention]) -> bool:
    """Prose must be plainer than a mark: "I need to pick up the key" may be an aim for later."""
    last = mentions[-1]
    rest = sentence[last.stop :]
    if last.is_terse and any(token.isalnum() for token in rest):
        return False
    if _CONTRASTS & {*rest}:
        return False
    if rest[:1] in (["the"], ["a"]) and _WORDS_OF_AN_AIM & {*sentence[: last.start][-2:]}:
        return False
    return is_chosen(sentence, last) or (len(mentions) > 1 and is_chosen(sentence, mentions[0]))


def is_chosen(sentence: list[str], mention: Mention) -> bool:
    """Say whether the words around an action choose it."""
    if not is_choosing_lead(sentence[: mention.start]):
        return False
    rest = sentence[mention.stop :]
    first_word = next((token for token in rest if token.isalnum()), "")
    if {"?", "else", "otherwise"} & {*rest} or first_word in ("or", "not", "blocked"):
        return False
    clause = rest_of_clause(rest)
    if "," in clause:  # in "turn left, the key is not here" the denial is another clause's
        clause = clause[: clause.index(",") + 2]
    if (NEGATIONS | CONDITIONS) & ({*clause} - _HARMLESS_AFTER_AN_ACTION):
        return False
    if clause and clause[0] in _VERBS_OF_A_REMARK:  # such as "go forward would hit the wall"
        return bool(_WORDS_OF_APPROVAL & {*clause})
    return rest[:1] != [":"]  # "go forward: hits the wall" weighs an option


def is_choosing_lead(lead: list[str]) -> bool:
    """Say whether the words of a sentence before an action lead up to a choice."""
    lead = _after_last(lead, _CONCLUDING_WORDS)
    clause = _after_last(lead, _ASIDES | {",", ";", ":", "but"})
    # A clause with its own subject is not denied by an earlier one: "I see no key, I will turn".
    has_subject = bool(_SUBJECTS & {*clause})
    if CONDITIONS & {*lead} or NEGATIONS & {*(clause if has_subject else lead)}:
        return False

    words = [token for token in clause if token.isalnum() and token not in _FILLERS]
    if not words:
        return _introduces_a_command(lead[: len(lead) - len(clause)])
    if words[-1] in _SUBJECTS and _MODAL_VERBS & {*words[-2:]}:  # "shall I" is a question
        return False
    if words[-1] == "to":
        words.pop()
        if words and words[-1] in _CHOOSING_WORDS_BEFORE_TO:
            return True
    elif words[-1] in _CHOOSING_WORDS:
        return True
    is_an_equation = words[-1:] in (["is"], ["be"])
    is_about_the_choice = bool((_CHOICE_NOUNS | _WORDS_OF_APPROVAL) & {*clause})
    return is_an_equation and is_about_the_choice and not {"one", "another", "an", "a"} & {*clause}


def _introduces_a_command(lead: list[str]) -> bool:
    """Tell "To get there," and "I will:" from "Goal:" and "anything but"."""
    if lead[-1:] == ["but"]:
        return False
    if lead[-1:] != [":"] or len(lead) == 1:
        return True
    if len(lead) == 2:
        return lead[0] in _SPEAKERS
    return lead[-2] in _WORDS_BEFORE_A_COLON and bool(_SUBJECTS & {*lead})


def bare_action(tokens: list[str], spellings: Spellings) -> str | None:
    """Return the action that a line or a sentence consists of."""
    mentions = spellings.mentions(tokens)
    if len(mentions) != 1 or mentions[0].start != 0:
        return None
    is_alone = {*tokens[mentions[0].stop :]} <= {".", "!", ",", "\n"}
    return mentions[0].action if is_alone else None


def leading_step(line: list[str], spellings: Spellings) -> Mention | None:
    """Return the step of a plan that a line starts with. "Open the door" is one with no action."""
    for start, token in enumerate(line):
        if token.isalpha() and token not in ("first", "step"):
            for mention in spellings.mentions(line):
                if mention.start <= start:
                    return mention
            if token in _VERBS_OF_A_COMMAND:
                return Mention(action=None, is_terse=False, start=start, stop=start + 1)
            return None
    return None


def from_correction(tokens: list[str], *, by_but: bool) -> list[str]:
    """Return the tokens from the first clause on that takes something back, if there is one."""
    is_first_sentence = True
    previous = "\n"
    for index, token in enumerate(tokens):
        if not previous.isalnum() and _is_a_correction(tokens, index):
            return tokens[index:]
        if by_but and token in _CONTRASTS and (is_first_sentence or previous in _SENTENCE_ENDS):
            return tokens[index:]
        if token in _SENTENCE_ENDS and previous.isalnum():
            is_first_sentence = False
        previous = token
    return []


def _is_a_correction(tokens: list[str], index: int) -> bool:
    """Tell "No, ..." from "No key is here", and "Instead, ..." from "instead of"."""
    word = tokens[index]
    following = tokens[index + 1 : index + 3]
    if word == "no":
        return not following or not following[0].isalnum() or following[0] == "wait"
    if word == "on":
        return following == ["second", "thought"]
    return word in _CORRECTIONS and following[:1] != ["of"]


def split_sentences(tokens: list[str]) -> list[list[str]]:
    """Split tokens after each sentence's end. A sentence goes on past a colon and a line end."""
    sentences: list[list[str]] = [[]]
    for token in tokens:
        sentence = sentences[-1]
        if token in _SENTENCE_ENDS and not sentence:
            continue
        if token == "\n" and sentence[-1] == ":":
            continue
        sentence.append(token)
        if token in _SENTENCE_ENDS:
            sentences.append([])
    return [sentence for sentence in sentences if sentence]


def without_list_marker(sentence: list[str]) -> list[str]:
    """Drop a leading "-" or "1)". A list's "1." is a sentence by itself, and leaves nothing."""
    if sentence[0].isdigit() and sentence[1:2] in (["."], [")"]):
        return sentence[2:]
    if sentence[0] in ("-", "•"):
        return sentence[1:]
    return sentence


def rest_of_clause(tokens: list[str]) -> list[str]:
    """Return the tokens before a reason or an aside."""
    for index, token in enumerate(tokens):
        if token in REASON_WORDS or token in _ASIDES:
            return tokens[:index]
    return tokens


def _after_last(tokens: list[str], separators: frozenset[str]) -> list[str]:
    """Return the tokens after the last separator, or all of them if there is none."""
    for index in reversed(range(len(tokens))):
        if tokens[index] in separators:
            return tokens[index + 1 :]
    return tokens
