"""SingleRoomUndirected in plain Python, one environment at a time: the non-batch baseline."""

import random

_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


class PlainRoom:
    """The observation is a new `bytearray` of the three layers at each step."""

    def __init__(self, size: int = 8, seed: int = 0) -> None:
        self._size, self._random = size, random.Random(seed)
        self._inside = [(row, col) for row in range(1, size - 1) for col in range(1, size - 1)]
        cells = [(row, col) for row in range(size) for col in range(size)]
        self._walls = bytes(size**2) + bytes(c not in self._inside for c in cells) + bytes(size**2)
        self.reset()

    def reset(self) -> bytearray:
        self.agent, self.goal = self._random.sample(self._inside, 2)
        self._steps = 0
        return self.observe()

    def step(self, action: int) -> tuple[bytearray, float, bool]:
        """The observation, the reward, and whether the episode is over."""
        row, col = self.agent[0] + _MOVES[action][0], self.agent[1] + _MOVES[action][1]
        if 0 < row < self._size - 1 and 0 < col < self._size - 1:
            self.agent = row, col
        self._steps += 1
        won = self.agent == self.goal
        return self.observe(), float(won), won or self._steps >= 4 * self._size**2

    def observe(self) -> bytearray:
        layers, size = bytearray(self._walls), self._size
        layers[self.agent[0] * size + self.agent[1]] = 1
        layers[2 * size**2 + self.goal[0] * size + self.goal[1]] = 1
        return layers
