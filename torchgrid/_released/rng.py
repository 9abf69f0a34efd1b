"""The released path of `torchgrid.game.rng`."""

from torchgrid.game.rng import Rng, mix

__all__ = ["Rng", "mix"]
