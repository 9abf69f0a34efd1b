"""Put the build of one job in the cache. `Deferred` runs this, and writes the job to its input."""

import pickle
import sys

import torch

from torchgrid.compiler.program import Program

if __name__ == "__main__":
    Program(pickle.load(sys.stdin.buffer), torch.device("cpu")).compile(strict=True)
