"""The games of GridWorlds.jl."""

from torchgrid.game import Game
from torchgrid.games.gridworlds.single_room import SingleRoom

_IN_BOTH_FORMS = (SingleRoom,)

GAMES: dict[str, Game] = {
    f"GridWorlds-{game.__name__}{form}-v0": game(directed=form == "Directed")
    for game in _IN_BOTH_FORMS
    for form in ("Undirected", "Directed")
}
