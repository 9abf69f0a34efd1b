"""The ways to fill rooms that several tasks share."""

import torch
from torch import Tensor

from torchgrid.game import Rng
from torchgrid.games.babyai.rooms import Rooms
from torchgrid.games.minigrid.cells import COLOURS, KEY, cell


def furnished_room(level: Rooms, things: Tensor, room: int = 0) -> Tensor:
    """The agent and `things` `[N, k]`, which it can all walk up to. Returns them."""
    level.start_in(room)
    level.scatter(things, room)
    level.require_reachable()
    return things


def furnished_maze(level: Rooms, count: int, reachable: bool = True) -> Tensor:
    """Rooms joined by closed doors, with the agent and so many objects anywhere. Returns those."""
    level.start_in(level.any_room())
    level.connect_all()
    level.scatter(things := level.items(count))
    level.require_reachable(reachable)
    return things


def doors_all_round(level: Rooms, rng: Rng, may_lock: bool) -> Tensor:
    """A door of any colour in each wall of the middle room. Returns their cells `[N, 4]`."""
    colours = rng.integers(0, len(COLOURS), 4).unbind(1)
    doors = (
        level.door(level.middle, *each, may_lock and rng.coin()) for each in enumerate(colours)
    )
    return torch.stack([*doors], 1)


def locked_maze(
    level: Rooms, rng: Rng, rooms: int, each: int, own_colour: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One room is locked and empty. The others have its key, the agent, and `each` objects each.

    Where `own_colour` holds, no other door has that one's. Returns the room and its door's cell.
    """
    room, colour = level.any_room(), rng.integers(0, len(COLOURS))
    door = level.door(room, level.any_side(room), colour, locked=True)
    level.add(cell(KEY, colour), level.any_room(but=room))
    level.connect_all(None if own_colour is None else torch.where(own_colour, colour, -1))
    others = torch.arange(each * (rooms - 1), device=rng.device) // each
    level.scatter(level.items(others.shape[0]), others + (others >= room[:, None]))
    level.start_in(level.any_room(but=room))
    level.require_reachable()
    return room, door
