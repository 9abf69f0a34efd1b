"""Drawn levels, whose line `mission = ...` says all that the verifier needs."""

import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.game import Board, Fields, Shape
from torchgrid.games.babyai.language import DOOR, VOCABULARY, parse
from torchgrid.games.babyai.marking import bearings, marked, needed_steps, nouns_of
from torchgrid.games.minigrid.cells import WALL
from torchgrid.games.minigrid.objects import ObjectTable
from torchgrid.games.minigrid.parts import ObjectNotation


class InstructedNotation(ObjectNotation):
    def __init__(self, objects: ObjectTable, steps_each_way: int) -> None:
        super().__init__(objects)
        self._steps_each_way = steps_each_way

    def complete_drawn(self, row: Fields, shape: Shape, given: set[str], faces: bool) -> None:
        if "verbs" in given:  # as `state_text` writes it, perhaps in mid-episode
            return
        instruction = parse(" ".join(VOCABULARY[word] for word in row["mission"].tolist()))
        nouns = {
            slot + 4 * index: noun
            for slot, clause in instruction.slots().items()
            for index, noun in enumerate(clause[1:3])
            if noun is not None
        }
        if not faces and any(noun.location for noun in nouns.values()):
            raise InputError("its mission has a location, so draw the agent as one of > v < ^")
        board, agent = Board(row["board"][None], shape), row["agent"][None]
        bearing = bearings(board, agent, row["direction"][None], _room_around(board, agent))
        fields, counts = marked(board, instruction, bearing)
        if not counts[0, [*nouns]].all():
            raise InputError("its mission names an object that is not on the map")
        fields["step_limit"] = needed_steps(fields["verbs"], self._steps_each_way)
        for name in fields.keys() - given:
            row[name].copy_(fields[name][0])


def _room_around(board: Board, agent: Tensor) -> Tensor:
    """The rectangle up to the first wall or door in each direction."""
    nouns = nouns_of(board.cells).view(board.height, board.width)
    stops = (nouns == WALL) | (nouns == DOOR)
    row, col = divmod(int(agent), board.width)

    def ends(line: Tensor, start: int) -> tuple[int, int]:
        places = torch.where(line)[0].tolist()
        before = max((at for at in places if at < start), default=0)
        return before, min((at for at in places if at > start), default=len(line))

    (top, bottom), (left, right) = ends(stops[:, col], row), ends(stops[row], col)
    return board.rect(top, left, bottom, right)
