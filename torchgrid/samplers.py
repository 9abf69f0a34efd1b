"""Ways to choose the level of each new episode, for the `sampler` option of `make`."""

from torchgrid.levels.samplers import InOrder, LevelReplay, OwnRow, Uniform

__all__ = ["InOrder", "LevelReplay", "OwnRow", "Uniform"]
