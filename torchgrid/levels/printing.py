"""A state as the text that `parse_levels` reads."""

import itertools
import string
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchgrid.game import Fields, Game, Shape, blank_state
from torchgrid.levels.maps import FACINGS, LEGEND, meaning_of, words_of

_SPARE = [
    s
    for s in "%&?!~" + string.ascii_uppercase + string.ascii_lowercase
    if s.upper() not in "".join(LEGEND).upper() and s not in "pP"
]


def state_text(
    game: Game, level: Fields, shape: Shape, size: Shape, own_legend: Mapping[str, str]
) -> str:
    """`level` has one row. `size` of its board is printed, in `own_legend`'s symbols if any fit."""
    names: dict[int, str] = {}
    for name, cell in game.names().items():
        names.setdefault(cell, name)
    cells = {words_of(name): cell for name, cell in game.names().items()}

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
    rows = ["".join(drawn[t] for t in texts[r * shape[1] :][: size[1]]) for r in range(size[0])]
    used = set("".join(rows))
    lines = [f"{s} = {text}" for s, text in legend.items() if s in used and LEGEND.get(s) != text]
    return "\n".join([*rows, *lines, *_settings(game, level, shape, names)]) + "\n"


def _cell_texts(game: Game, level: Fields, names: dict[int, str]) -> list[str]:
    texts = [names[cell] for cell in level["board"][0].tolist()]
    for position, cell in enumerate(level["contents"][0].tolist() if "contents" in level else ()):
        if names[cell] != "empty":
            texts[position] += f" holding {names[cell]}"
    agents = level["agent"].view(-1).tolist()
    for index, position in enumerate(agents):
        agent = f"agent {index + 1}" if len(agents) > 1 else "agent"
        if "direction" in level:
            heading = game.headings[int(level["direction"])]
            agent += " " + next(word for word, way in FACINGS.items() if way == heading)
        texts[position] = agent if texts[position] == "empty" else f"{agent} on {texts[position]}"
    return texts


def _settings(game: Game, level: Fields, shape: Shape, names: dict[int, str]) -> list[str]:
    """A line for each field that the map does not imply."""
    resting = blank_state(game, 1, shape, optional=True)
    implied = game.implied(level, shape)
    lines = []
    for name in sorted(level.keys() - {"board", "agent", "direction", "contents"}):
        value = level[name]
        needed = name in ("mission", *game.positions) and name not in implied
        if needed or not torch.equal(value, implied.get(name, resting[name]).to(value.dtype)):
            lines.append(f"{name} = {_typed(game, name, value, shape[1], names)}")
    return lines


def _typed(game: Game, name: str, value: Tensor, width: int, names: dict[int, str]) -> str:
    numbers = value.view(-1).tolist()
    if name == "mission":
        return game.mission_text(numbers)
    if name in game.positions:
        return " ".join(str(divmod(position, width)) for position in numbers)
    if name in game.per_cell:
        return " ".join(str((*divmod(at, width), byte)) for at, byte in enumerate(numbers) if byte)
    if value.dtype == torch.bool:
        return "yes" if numbers[0] else "no"
    return (
        names[numbers[0]]
        if value.dtype == torch.uint8 and value.dim() == 1
        else " ".join(map(str, numbers))
    )
