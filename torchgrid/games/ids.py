"""Every built-in id, with its class and parameters. Listing them imports no game, and no torch."""

from typing import Any, NamedTuple

from torchgrid.games.babyai.ids import BABYAI


class Entry(NamedTuple):
    family: str
    """The package beside this file that exports the class."""
    name: str
    parameters: dict[str, Any]


def _task(name: str, **parameters: Any) -> Entry:
    return Entry("minigrid", name, parameters)


def _world(name: str, **parameters: Any) -> Entry:
    return Entry("gridworlds", name, parameters)


def _obstacles(size: int, **more: Any) -> Entry:
    return _task("DynamicObstacles", size=size, n_obstacles=size // 2, **more)


def _chain(rooms: int, size: int) -> Entry:
    return _task("MultiRoom", minNumRooms=rooms, maxNumRooms=rooms, maxRoomSize=size)


def _maze(name: str, room: tuple[int, int], quarters: int, visited: int, **more: Any) -> Entry:
    return _task(name, agent_room=room, num_quarters=quarters, num_rooms_visited=visited, **more)


_MINIGRID = {
    **{f"Empty-{n}x{n}-v0": _task("Empty", size=n) for n in (5, 6, 8, 16)},
    **{f"Empty-Random-{n}x{n}-v0": _task("Empty", size=n, agent_start_pos=None) for n in (5, 6)},
    **{f"DoorKey-{n}x{n}-v0": _task("DoorKey", size=n) for n in (5, 6, 8, 16)},
    **{
        f"{name}CrossingS{n}N{k}-v0": _task("Crossing", size=n, obstacle_type=kind, num_crossings=k)
        for name, kind in (("Lava", "lava"), ("Simple", "wall"))
        for n, k in ((9, 1), (9, 2), (9, 3), (11, 5))
    },
    **{f"LavaGapS{n}-v0": _task("LavaGap", size=n) for n in (5, 6, 7)},
    "DistShift1-v0": _task("DistShift", strip2_row=2),
    "DistShift2-v0": _task("DistShift", strip2_row=5),
    **{f"Dynamic-Obstacles-{n}x{n}-v0": _obstacles(n) for n in (5, 6, 8, 16)},
    **{f"Dynamic-Obstacles-Random-{n}x{n}-v0": _obstacles(n, agent_start_pos=None) for n in (5, 6)},
    **{
        f"Fetch-{n}x{n}-N{k}-v0": _task("Fetch", size=n, numObjs=k)
        for n, k in ((5, 2), (6, 2), (8, 3))
    },
    "FourRooms-v0": _task("FourRooms"),
    **{f"GoToDoor-{n}x{n}-v0": _task("GoToDoor", size=n) for n in (5, 6, 8)},
    **{f"GoToObject-{n}x{n}-N2-v0": _task("GoToObject", size=n) for n in (6, 8)},
    **{f"GoToObject-{n}x{n}-N2-v1": _task("GoToObjectV1", size=n) for n in (6, 8)},
    **{
        f"PutNear-{n}x{n}-N{k}-v{version}": _task(task, size=n, numObjs=k)
        for version, task in enumerate(("PutNear", "PutNearV1"))
        for n, k in ((6, 2), (8, 3))
    },
    **{
        f"KeyCorridorS{size}R{rows}-v0": _task("KeyCorridor", num_rows=rows, room_size=size)
        for size, rows in ((3, 1), (3, 2), (3, 3), (4, 3), (5, 3), (6, 3))
    },
    "LockedRoom-v0": _task("LockedRoom"),
    **{f"MazeS{n}-v0": _task("Maze", size=n, obstacle_type="wall") for n in (9, 11, 15)},
    **{f"MazeLavaS{n}-v0": _task("Maze", size=n, obstacle_type="lava") for n in (9, 11, 15)},
    **{f"MemoryS{n}-v0": _task("Memory", size=n) for n in (7, 9, 11, 13)},
    **{f"MemoryS{n}Random-v0": _task("Memory", size=n, random_length=True) for n in (13, 17)},
    "MultiRoom-N2-S4-v0": _chain(2, 4),
    "MultiRoom-N4-S5-v0": _chain(6, 5),  # six rooms, as in MiniGrid; v1 has the four
    "MultiRoom-N4-S5-v1": _chain(4, 5),
    "MultiRoom-N6-v0": _chain(6, 10),
    "ObstructedMaze-1Dl-v0": _task("ObstructedMaze", key_in_box=False, blocked=False),
    "ObstructedMaze-1Dlh-v0": _task("ObstructedMaze", blocked=False),
    "ObstructedMaze-1Dlhb-v0": _task("ObstructedMaze"),
    **{
        f"ObstructedMaze-{name}-v0": _maze(
            "ObstructedMazeFull", (2, 1), 1, 4, key_in_box=boxed, blocked=False
        )
        for name, boxed in (("2Dl", False), ("2Dlh", True))
    },
    **{
        f"ObstructedMaze-{name}-v{version}": _maze(task, room, quarters, visited)
        for version, task in enumerate(("ObstructedMazeFull", "ObstructedMazeFullV1"))
        for name, room, quarters, visited in (
            ("2Dlhb", (2, 1), 1, 4),
            ("1Q", (1, 1), 1, 5),
            ("2Q", (2, 1), 2, 11),
            ("Full", (1, 1), 4, 25),
        )
    },
    "ObstructedMaze-2Q-v2": _maze("ObstructedMazeFullV1", (1, 1), 2, 11),
    "Playground-v0": _task("Playground"),
    **{f"RedBlueDoors-{n}x{n}-v0": _task("RedBlueDoors", size=n) for n in (6, 8)},
    **{f"{name}-v0": _task(name) for name in ("Unlock", "UnlockPickup", "BlockedUnlockPickup")},
}

_WFC = (
    *("MazeSimple", "DungeonMazeScaled", "RoomsFabric"),
    *("ObstaclesBlackdots", "ObstaclesAngular", "ObstaclesHogs3"),
)

_IN_BOTH_FORMS = (
    "SingleRoom",
    "GridRooms",
    "SequentialRooms",
    "Maze",
    "GoToTarget",
    "DoorKey",
    "CollectGems",
    "DynamicObstacles",
    "Sokoban",
    "Transport",
)
_GRIDWORLDS = {
    **{
        f"{name}{form}-v0": _world(name, directed=form == "Directed")
        for name in _IN_BOTH_FORMS
        for form in ("Undirected", "Directed")
    },
    "CollectGemsMultiAgentUndirected-v0": _world("CollectGemsMultiAgent"),
    "Snake-v0": _world("Snake"),
    "Catcher-v0": _world("Catcher"),
}

_XLAND_SIDES = {
    **dict.fromkeys(("R1", "R2", "R4"), (9, 11, 13, 15, 17)),
    "R6": (13, 17, 19),
    "R9": (16, 19, 25),
}

IDS = {
    **{f"GridWorlds-{name}": entry for name, entry in _GRIDWORLDS.items()},
    **{f"MiniGrid-{name}": entry for name, entry in _MINIGRID.items()},
    **{f"MiniGrid-WFC-{name}-v0": Entry("wfc", "WFC", {"wfc_config": name}) for name in _WFC},
    **{f"BabyAI-{name}": Entry("babyai", *entry) for name, entry in BABYAI.items()},
    **{
        f"XLand-MiniGrid-{rooms}-{n}x{n}-v0": Entry(
            "xland", "XLand", {"grid_type": rooms, "height": n, "width": n}
        )
        for rooms, sides in _XLAND_SIDES.items()
        for n in sides
    },
}
