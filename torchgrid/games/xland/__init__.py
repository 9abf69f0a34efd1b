"""XLand-MiniGrid (Nikulin et al., 2024): each row has rules and a goal of its own."""

from torchgrid.games.xland.task import XLand

__all__ = ["XLand"]
