from dataclasses import dataclass

from torchgrid.game import Rng
from torchgrid.games.minigrid.cells import EMPTY
from torchgrid.games.minigrid.crossing import ObstacleTask
from torchgrid.games.minigrid.task import Layout


@dataclass(frozen=True)
class LavaGap(ObstacleTask):
    """Reach the goal through the one gap in a strip of lava."""

    def generate(self, rng: Rng) -> Layout:
        level = self.room_with_goal(rng)
        level.put_agent(row=1, col=1)

        strip = rng.integers(2, self.size - 2)
        level.board.fill(self.obstacle, level.board.rect(1, strip, self.size - 2, strip))
        level.put(EMPTY, row=rng.integers(1, self.size - 1), col=strip)
        return level
