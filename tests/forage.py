"""Games whose objects, layers and words a test can edit, as a user does between two commands."""

from dataclasses import dataclass

from torchgrid.game import Outcome
from torchgrid.games.gridworlds.world import Room, layers
from torchgrid.games.minigrid import ObjectType, SquareTask
from torchgrid.games.minigrid.task import ACTIONS

APPLE = ObjectType("apple", walkable=True, colours=["red"])
POISON = ObjectType("poison", walkable=True, colours=["red"])
HEDGE = ObjectType("hedge", opaque=True, colours=["green"])


def forage(*types, words=("eat", "avoid"), action_names=ACTIONS):
    """Return a MiniGrid task that declares `types`, and places an apple if it has one."""
    placed = next((kind for kind in types if kind.name == "apple"), types[0])

    @dataclass(frozen=True)
    class Forage(SquareTask):
        size: int = 5
        objects = types
        actions = action_names
        mission = "{} it"
        mission_words = (words,)

        def generate(self, rng):
            level = self.room_with_goal(rng)
            level.place(self.cell(placed))
            level.place_agent()
            level.mission = level.board.each(0)[:, None]
            return level

    return Forage()


def orchard(*names):
    """Return a GridWorlds game with a wall and these layers, whose first lies on the board."""
    all_layers = layers("WALL", *names)

    @dataclass(frozen=True)
    class Orchard(Room):
        layers = all_layers

        def generate(self, rng):
            return self.room_with(rng, all_layers[1])

        def step(self, state, action, rng):
            self.walk(state, action)
            return Outcome.of(state.board.has(all_layers[1], state.agent))

    return Orchard()
