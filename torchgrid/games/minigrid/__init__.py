"""MiniGrid's tasks, under its ids."""

from torchgrid.game import Game
from torchgrid.games.minigrid.crossing import Crossing
from torchgrid.games.minigrid.dist_shift import DistShift
from torchgrid.games.minigrid.door_key import DoorKey
from torchgrid.games.minigrid.dynamic_obstacles import DynamicObstacles
from torchgrid.games.minigrid.empty import Empty
from torchgrid.games.minigrid.fetch import Fetch
from torchgrid.games.minigrid.four_rooms import FourRooms
from torchgrid.games.minigrid.go_to import GoToDoor, GoToObject
from torchgrid.games.minigrid.key_corridor import KeyCorridor
from torchgrid.games.minigrid.lava_gap import LavaGap
from torchgrid.games.minigrid.locked_room import LockedRoom
from torchgrid.games.minigrid.memory import Memory
from torchgrid.games.minigrid.multi_room import MultiRoom
from torchgrid.games.minigrid.obstructed_maze import (
    ObstructedMaze,
    ObstructedMazeFull,
    ObstructedMazeFullV1,
)
from torchgrid.games.minigrid.playground import Playground
from torchgrid.games.minigrid.put_near import PutNear
from torchgrid.games.minigrid.red_blue_doors import RedBlueDoors
from torchgrid.games.minigrid.unlock import BlockedUnlockPickup, Unlock, UnlockPickup

_TASKS: dict[str, Game] = {
    **{f"Empty-{n}x{n}-v0": Empty(n) for n in (5, 6, 8, 16)},
    **{f"Empty-Random-{n}x{n}-v0": Empty(n, agent_start_pos=None) for n in (5, 6)},
    **{f"DoorKey-{n}x{n}-v0": DoorKey(n) for n in (5, 6, 8, 16)},
    **{
        f"{name}CrossingS{size}N{rivers}-v0": Crossing(size, obstacle, rivers)
        for name, obstacle in (("Lava", "lava"), ("Simple", "wall"))
        for size, rivers in ((9, 1), (9, 2), (9, 3), (11, 5))
    },
    **{f"LavaGapS{n}-v0": LavaGap(n) for n in (5, 6, 7)},
    "DistShift1-v0": DistShift(strip2_row=2),
    "DistShift2-v0": DistShift(strip2_row=5),
    **{
        f"Dynamic-Obstacles-{n}x{n}-v0": DynamicObstacles(n, n_obstacles=n // 2)
        for n in (5, 6, 8, 16)
    },
    **{
        f"Dynamic-Obstacles-Random-{n}x{n}-v0": DynamicObstacles(n, None, n_obstacles=n // 2)
        for n in (5, 6)
    },
    **{f"Fetch-{n}x{n}-N{k}-v0": Fetch(n, k) for n, k in ((5, 2), (6, 2), (8, 3))},
    "FourRooms-v0": FourRooms(),
    **{f"GoToDoor-{n}x{n}-v0": GoToDoor(n) for n in (5, 6, 8)},
    **{f"GoToObject-{n}x{n}-N2-v0": GoToObject(n) for n in (6, 8)},
    **{f"PutNear-{n}x{n}-N{k}-v0": PutNear(n, k) for n, k in ((6, 2), (8, 3))},
    **{
        f"KeyCorridorS{size}R{rows}-v0": KeyCorridor(rows, room_size=size)
        for size, rows in ((3, 1), (3, 2), (3, 3), (4, 3), (5, 3), (6, 3))
    },
    "LockedRoom-v0": LockedRoom(),
    **{f"MemoryS{n}-v0": Memory(n) for n in (7, 9, 11, 13)},
    **{f"MemoryS{n}Random-v0": Memory(n, random_length=True) for n in (13, 17)},
    "MultiRoom-N2-S4-v0": MultiRoom(2, 2, 4),
    "MultiRoom-N4-S5-v0": MultiRoom(6, 6, 5),  # six rooms, as in MiniGrid; v1 has the four
    "MultiRoom-N4-S5-v1": MultiRoom(4, 4, 5),
    "MultiRoom-N6-v0": MultiRoom(6, 6),
    "ObstructedMaze-1Dl-v0": ObstructedMaze(key_in_box=False, blocked=False),
    "ObstructedMaze-1Dlh-v0": ObstructedMaze(blocked=False),
    "ObstructedMaze-1Dlhb-v0": ObstructedMaze(),
    "ObstructedMaze-2Dl-v0": ObstructedMazeFull(False, False, (2, 1), 1, 4),
    "ObstructedMaze-2Dlh-v0": ObstructedMazeFull(True, False, (2, 1), 1, 4),
    **{
        f"ObstructedMaze-{name}-v{version}": task(
            agent_room=room, num_quarters=quarters, num_rooms_visited=visited
        )
        for version, task in enumerate((ObstructedMazeFull, ObstructedMazeFullV1))
        for name, room, quarters, visited in (
            ("2Dlhb", (2, 1), 1, 4),
            ("1Q", (1, 1), 1, 5),
            ("2Q", (2, 1), 2, 11),
            ("Full", (1, 1), 4, 25),
        )
    },
    "Playground-v0": Playground(),
    **{f"RedBlueDoors-{n}x{n}-v0": RedBlueDoors(n) for n in (6, 8)},
    "Unlock-v0": Unlock(),
    "UnlockPickup-v0": UnlockPickup(),
    "BlockedUnlockPickup-v0": BlockedUnlockPickup(),
}

GAMES = {f"MiniGrid-{name}": task for name, task in _TASKS.items()}
