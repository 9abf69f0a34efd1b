"""What a game is made of: its rules, its declared state, and the parts that its family supplies."""

from torchgrid.game.board import Board
from torchgrid.game.kinds import Cell, Count, Declared, Flag, Position, Value
from torchgrid.game.parts import Sight, Thing
from torchgrid.game.rng import Rng
from torchgrid.game.rules import Game, Outcome
from torchgrid.game.state import Fields, Level, Shape, State

__all__ = [
    "Board",
    "Cell",
    "Count",
    "Declared",
    "Fields",
    "Flag",
    "Game",
    "Level",
    "Outcome",
    "Position",
    "Rng",
    "Shape",
    "Sight",
    "State",
    "Thing",
    "Value",
]
