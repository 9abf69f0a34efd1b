from dataclasses import dataclass

from torchgrid.game import Rng, Shape
from torchgrid.games.minigrid.cells import BOX, CLOSED_DOOR, GREY_WALL, KEY, cell, item
from torchgrid.games.minigrid.task import Layout, MiniGridTask

_ROOM = 6


@dataclass(frozen=True)
class Playground(MiniGridTask):
    """Nine rooms with doors and twelve objects. There is no goal and no reward."""

    @property
    def shape(self) -> Shape:
        return 19, 19

    def time_limit(self, shape: Shape) -> int:
        return 100

    def generate(self, rng: Rng) -> Layout:
        level = Layout(rng, self.shape)
        rows, cols = level.board.coordinates()
        level.board.fill(GREY_WALL, (rows % _ROOM == 0) | (cols % _ROOM == 0))
        for wall in (_ROOM, 2 * _ROOM):
            for start in (0, _ROOM, 2 * _ROOM):
                row, col = (start + rng.integers(1, _ROOM - 1) for _ in range(2))
                level.put(cell(CLOSED_DOOR, rng.integers(0, 6)), row, wall)
                level.put(cell(CLOSED_DOOR, rng.integers(0, 6)), wall, col)
        level.scatter_with_agent(item(rng.integers(KEY, BOX + 1, 12), rng.integers(0, 6, 12)))
        return level
