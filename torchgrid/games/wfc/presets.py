"""The samples of the six registered tasks.

They are the pictures in `minigrid/envs/wfc/patterns/` of Farama-Foundation/Minigrid (Apache 2.0),
written as text. Garcin et al. added the tasks (DRED, ICML 2024).
"""

from typing import NamedTuple


class Preset(NamedTuple):
    pattern_width: int
    output_periodic: bool
    pattern: str


PRESETS = {
    "MazeSimple": Preset(
        2,
        False,
        """
        ....
        .###
        .#.#
        .###
        """,
    ),
    "DungeonMazeScaled": Preset(
        2,
        True,
        """
        ........
        ........
        ..######
        ..######
        ..##..##
        ..##..##
        ..######
        ..######
        """,
    ),
    "RoomsFabric": Preset(
        3,
        False,
        """
        ..#..
        ..o..
        #####
        ..o..
        ..#..
        """,
    ),
    "ObstaclesBlackdots": Preset(
        2,
        False,
        """
        ...
        .#.
        ...
        """,
    ),
    "ObstaclesAngular": Preset(
        3,
        True,
        """
        ...........
        .....#####.
        .....#####.
        .....#####.
        .....#####.
        .#########.
        .#########.
        .#########.
        .#########.
        .#########.
        ...........
        """,
    ),
    "ObstaclesHogs3": Preset(
        3,
        True,
        """
        .................
        .......#....#....
        ..#...###..###...
        .###...#....#....
        ..#..............
        .........#.......
        ....#...###...#..
        ...###...#...###.
        ....#.........#..
        .................
        .......#....#....
        ..#...###..###...
        .###...#....#....
        ..#..#...#....#..
        ....###.###..###.
        .....#...#....#..
        .................
        """,
    ),
}
