"""A state as the text that `parse_levels` reads."""

import itertools
import string
from collections.abc import Mapping
from typing import Any

import torch

from torchgrid.game import Fields, Game, Shape
from torchgrid.game.overrides import parts_of
from torchgrid.game.schema import schema_of
from torchgrid.levels.text import settings
from torchgrid.levels.text.maps import FACINGS, LEGEND, meaning_of, words_of

_SPARE = [
    s
    for s in "%&?!~" + string.ascii_uppercase + string.ascii_lowercase
    if s.upper() not in "".join(LEGEND).upper() and s not in "pP"
]


def state_text(game: Game, level: Fields, shape: Shape, own_legend: Mapping[str, str]) -> str:
    """`level` has one row and no padding. It is printed in `own_legend`'s symbols if any fit."""
    names = settings.cell_names(game)
    cells = {words_of(name): cell for name, cell in parts_of(game).notation.names().items()}

    def key(text: str) -> tuple[Any, ...]:
        meaning = meaning_of(text)
        return cells.get(meaning.words), cells.get(meaning.inside), *meaning[2:]

    legend = LEGEND | dict(own_legend)
    symbols = {key(text): symbol for symbol, text in reversed(legend.items())}
    spare = (
        s
        for s in itertools.chain(
            _SPARE, map(chr, range(0x3B1, 0x3C9)), map(chr, range(0x410, 0x450))
        )
        if s not in legend
    )
    texts = _cell_texts(game, level, names)
    for text in dict.fromkeys(texts):
        if key(text) not in symbols:
            symbols[key(text)] = symbol = next(spare)
            legend[symbol] = text

    drawn = {text: symbols[key(text)] for text in set(texts)}
    rows = ["".join(drawn[t] for t in texts[r * shape[1] :][: shape[1]]) for r in range(shape[0])]
    used = set("".join(rows))
    lines = [f"{s} = {text}" for s, text in legend.items() if s in used and LEGEND.get(s) != text]
    return "\n".join([*rows, *lines, *_settings(game, level, shape)]) + "\n"


def _cell_texts(game: Game, level: Fields, names: dict[int, str]) -> list[str]:
    texts = [names[cell] for cell in level["board"][0].tolist()]
    for position, cell in enumerate(level["contents"][0].tolist() if "contents" in level else ()):
        if names[cell] != "empty":
            texts[position] += f" holding {names[cell]}"
    agents = level["agent"].view(-1).tolist()
    for index, position in enumerate(agents):
        agent = f"agent {index + 1}" if len(agents) > 1 else "agent"
        if "direction" in level:
            heading = parts_of(game).vision.headings[int(level["direction"])]
            agent += " " + next(word for word, way in FACINGS.items() if way == heading)
        texts[position] = agent if texts[position] == "empty" else f"{agent} on {texts[position]}"
    return texts


def _settings(game: Game, level: Fields, shape: Shape) -> list[str]:
    """A line for each field that the map does not imply."""
    implied = parts_of(game).notation.implied(level, shape)
    unsaid = schema_of(game).blank(1, shape, level) | implied
    needed = set(settings.needed(game, level)) - implied.keys()
    return [
        f"{name} = {settings.write(game, name, value, shape[1])}"
        for name, value in sorted(level.items())
        if name not in settings.DRAWN
        and (name in needed or not torch.equal(value, unsaid[name].to(value.dtype)))
    ]
