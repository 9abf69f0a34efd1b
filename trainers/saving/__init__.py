"""Saving any Python objects as tensors and plain values, and restoring them in a new process.

A resume runs the user's code again, which makes the objects that the run had at its start. So a
`Saver` notes those objects (`graph.py`), and a snapshot tells the present state in terms of them
(`packing.py`). They are filled in place, which keeps every reference to them true, and only what
the run made later is made anew (`restoring.py`). `kinds.py` knows how to do both for each type.
"""

from torchgrid.trainers.saving.graph import Roots
from torchgrid.trainers.saving.saver import ObjectSaver, Saver, load

__all__ = ["ObjectSaver", "Roots", "Saver", "load"]
