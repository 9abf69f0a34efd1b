"""The released path of `torchgrid.game.board`."""

from torchgrid.game.board import MAX_SIDE, Board, Number, along, positions_of

__all__ = ["MAX_SIDE", "Board", "Number", "along", "positions_of"]
