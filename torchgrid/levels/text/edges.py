"""A wall around each map that has none, so that its edge is a wall."""

from typing import Any

import torch

from torchgrid.game import Fields, Game
from torchgrid.game.board import MAX_SIDE
from torchgrid.game.overrides import parts_of
from torchgrid.levels.text.maps import meaning_of, words_of
from torchgrid.levels.text.sheet import drawing_at


def barrier_codes(game: Game, meanings: list[str]) -> str:
    """The codes, as characters, of the meanings that the agent can't pass in `game`."""
    parts = parts_of(game)
    cells = {words_of(name): cell for name, cell in parts.notation.names().items()}
    things = (parts.looks.things().get(cells.get(meaning_of(m).words, -1), ()) for m in meanings)
    barriers = parts.notation.barriers
    return "".join(
        chr(code) for code, each in enumerate(things) if any(t.kind in barriers for t in each)
    )


def walled(game: Game, rows: Fields, shared: dict[str, Any]) -> Fields:
    """The drawn levels with a ring of wall around those whose agent could reach the edge. `margin`
    says how far each has moved down and to the right.
    """
    meanings, margin = shared["meanings"], torch.zeros(len(rows["size"]), dtype=torch.int64)
    if "wall" not in parts_of(game).notation.barriers or "wall" not in meanings:
        return rows | {"margin": margin}
    barriers = barrier_codes(game, meanings)
    ragged = {*shared.get("ragged", ())}
    agents = "".join(chr(n) for n, m in enumerate(meanings) if meaning_of(m).agent is not None)
    for index in (rows["origin"][:, 3] >= 0).nonzero().view(-1).tolist():
        drawing = drawing_at(rows, shared, index)
        gaps = (drawing.gap(start, barriers) for start in drawing.find(agents))
        if gap := next(filter(None, gaps), None):
            if int(rows["origin"][index, 3]) in ragged:
                raise drawing.error(
                    "the agent can walk off the map here: close the wall, or make all rows "
                    "equally long to have the edge as the wall",
                    *gap,
                )
            if rows["size"][index].max() > MAX_SIDE - 2:
                raise drawing.error(f"with its wall, a board is at most {MAX_SIDE} cells wide")
            margin[index] = 1
    if not margin.any():
        return rows | {"margin": margin}

    sizes = rows["size"] + 2 * margin[:, None]
    boards = rows["drawn"].new_zeros((len(margin), *sizes.amax(0).tolist()))
    boards[:, : rows["drawn"].shape[1], : rows["drawn"].shape[2]] = rows["drawn"]
    for index in margin.nonzero().view(-1).tolist():
        height, width = rows["size"][index].tolist()
        boards[index, : height + 2, : width + 2] = meanings.index("wall")
        boards[index, 1 : height + 1, 1 : width + 1] = rows["drawn"][index, :height, :width]
    return rows | {"drawn": boards, "size": sizes, "margin": margin}
