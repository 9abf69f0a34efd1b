"""MiniGrid's tasks, under its ids."""

from torchgrid.game import Game
from torchgrid.games.minigrid.door_key import DoorKey
from torchgrid.games.minigrid.empty import Empty

_TASKS: dict[str, Game] = {
    **{f"Empty-{n}x{n}-v0": Empty(n) for n in (5, 6, 8, 16)},
    **{f"Empty-Random-{n}x{n}-v0": Empty(n, agent_start_pos=None) for n in (5, 6)},
    **{f"DoorKey-{n}x{n}-v0": DoorKey(n) for n in (5, 6, 8, 16)},
}

GAMES = {f"MiniGrid-{name}": task for name, task in _TASKS.items()}
