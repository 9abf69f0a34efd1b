"""Which objects an instruction means, as the fields of the state that the verifier reads."""

import torch
from torch import Tensor

from torchgrid.game import Board, Fields
from torchgrid.game.tables import lookup
from torchgrid.games.babyai.language import (
    ANY_COLOUR,
    ANY_KIND,
    ANYWHERE,
    BEHIND,
    DOOR,
    FRONT,
    LEFT,
    NOTHING,
    PUT_NEXT,
    RIGHT,
    Description,
    Instruction,
)
from torchgrid.games.minigrid.cells import CLOSED_DOOR, EMPTY, WALL, colour_of, kind_of
from torchgrid.games.minigrid.view import HEADINGS


def nouns_of(cells: Tensor) -> Tensor:
    """The kinds, with every door a `DOOR`."""
    return torch.where(kind_of(cells) >= CLOSED_DOOR, DOOR, kind_of(cells))


def bearings(board: Board, agent: Tensor, direction: Tensor, room: Tensor) -> Tensor:
    """For each cell, a bit for each location that it has from this pose, within `room`."""
    rows, cols = board.coordinates()
    down, across = (
        rows - board.row_of(agent).short()[:, None],
        cols - board.col_of(agent).short()[:, None],
    )
    step_down, step_across = (
        lookup(axis, direction).short()[:, None] for axis in zip(*HEADINGS, strict=True)
    )
    ahead, right = down * step_down + across * step_across, down * step_across - across * step_down
    holds = {LEFT: right < 0, RIGHT: right > 0, FRONT: ahead > 0, BEHIND: ahead < 0}
    bits = sum(region.byte() << location for location, region in holds.items())
    return bits * room.byte() | 1 << ANYWHERE


def marked(board: Board, instruction: Instruction, bearing: Tensor | None) -> tuple[Fields, Tensor]:
    """The fields `marks`, `verbs` and `strict`, and `[N, 8]` how many objects each bit of `marks`
    stands for. `bearing` may be None if no description has a location.
    """
    nouns, colours = nouns_of(board.cells), colour_of(board.cells)

    def fitting(described: Description, wanted: Tensor) -> Tensor:
        kind, colour, location = (board.each(part, torch.uint8)[:, None] for part in described)
        kind = torch.where(wanted[:, None], kind, 255)
        fits = ((nouns == kind) | ((kind == ANY_KIND) & (nouns != EMPTY))) & (
            (colours == colour) | (colour == ANY_COLOUR)
        )
        return fits.byte() if bearing is None else fits.byte() & (bearing >> location)

    marks, none = torch.zeros_like(board.cells), board.each(0, torch.int16)
    counts, verbs, strict = [none] * 8, [board.each(NOTHING, torch.uint8)] * 4, none.byte()
    for slot, clause in instruction.slots().items():
        verbs[slot] = verb = board.each(clause.verb, torch.uint8)
        strict = strict | (verb != NOTHING).byte() << slot if clause.strict else strict
        parts = {
            slot: (clause.target, verb != NOTHING),
            4 + slot: (clause.beside, verb == PUT_NEXT),
        }
        for bit, (described, wanted) in parts.items():
            if described is not None:
                fits = fitting(described, wanted)
                marks, counts[bit] = marks | fits << bit, fits.sum(1, dtype=torch.int16)
    fields = {
        "marks": (
            marks * (nouns != WALL)
        ).int(),  # "a grey object" counts walls, to no other effect
        "verbs": torch.stack(verbs, 1),
        "strict": strict,
    }
    return fields, torch.stack(counts, 1)


def needed_steps(verbs: Tensor, each_way: int) -> Tensor:
    """The time limit: `each_way` for every object that the agent must walk to."""
    return ((verbs != NOTHING).sum(1) + (verbs == PUT_NEXT).sum(1)).int() * each_way
