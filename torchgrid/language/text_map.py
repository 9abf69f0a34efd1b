"""A view as a small map of characters, with a legend."""

import itertools
import string

from torchgrid.game.parts import YOU

_FIXED = {"empty": ".", "wall": "#", "unseen": "?"}
_FACING = {(0, 1): (">", "right"), (1, 0): ("v", "down"), (0, -1): ("<", "left")}
_FACING[-1, 0] = "^", "up"


def text_map(names: list[list[str]], heading: tuple[int, int] | None) -> str:
    """`names` has what each cell holds. A symbol is the initial of that, if it is still free."""
    symbols, legend = dict[str, str](), []
    own, way = _FACING[heading] if heading else ("@", "")
    for name in dict.fromkeys(itertools.chain(*names)):
        is_you = name.split()[0] == YOU
        taken = {*symbols.values(), own, "v"}
        initials = (word[0] for word in reversed(name.split()) if word[0] in string.ascii_letters)
        wished = (form for letter in initials for form in (letter.upper(), letter))
        spare = itertools.chain(wished, string.ascii_letters, map(chr, range(0x410, 0x4FF)))
        symbols[name] = (
            own if is_you else _FIXED.get(name) or next(s for s in spare if s not in taken)
        )
        meaning = f"{name}, facing {way}" if is_you and way else name
        legend.append(f"{symbols[name]} = {meaning}")
    return "\n".join([*("".join(symbols[name] for name in row) for row in names), *sorted(legend)])
