"""The games of GridWorlds.jl."""

from torchgrid.game import Game
from torchgrid.games.gridworlds.catcher import Catcher
from torchgrid.games.gridworlds.collect_gems import CollectGems
from torchgrid.games.gridworlds.collect_gems_multi_agent import CollectGemsMultiAgent
from torchgrid.games.gridworlds.door_key import DoorKey
from torchgrid.games.gridworlds.dynamic_obstacles import DynamicObstacles
from torchgrid.games.gridworlds.go_to_target import GoToTarget
from torchgrid.games.gridworlds.grid_rooms import GridRooms
from torchgrid.games.gridworlds.maze import Maze
from torchgrid.games.gridworlds.sequential_rooms import SequentialRooms
from torchgrid.games.gridworlds.single_room import SingleRoom
from torchgrid.games.gridworlds.snake import Snake
from torchgrid.games.gridworlds.sokoban import Sokoban
from torchgrid.games.gridworlds.transport import Transport

_IN_BOTH_FORMS = (
    SingleRoom,
    GridRooms,
    SequentialRooms,
    Maze,
    GoToTarget,
    DoorKey,
    CollectGems,
    DynamicObstacles,
    Sokoban,
    Transport,
)

GAMES: dict[str, Game] = {
    **{
        f"GridWorlds-{game.__name__}{form}-v0": game(directed=form == "Directed")
        for game in _IN_BOTH_FORMS
        for form in ("Undirected", "Directed")
    },
    "GridWorlds-CollectGemsMultiAgentUndirected-v0": CollectGemsMultiAgent(),
    "GridWorlds-Snake-v0": Snake(),
    "GridWorlds-Catcher-v0": Catcher(),
}
