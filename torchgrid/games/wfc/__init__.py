"""MiniGrid's tasks whose walls come from wave function collapse."""

from torchgrid.games.wfc.task import WFC

__all__ = ["WFC"]
