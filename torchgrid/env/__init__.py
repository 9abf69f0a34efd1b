"""The TorchRL environment, and `make`. Import this before TorchRL."""

import multiprocessing

# Importing TorchRL makes "spawn" the start method of the whole process if none is chosen yet, which
# breaks a DataLoader with a lambda.
_chosen = multiprocessing.get_start_method(allow_none=True)
import torchrl  # noqa: E402, F401

multiprocessing.set_start_method(_chosen, force=True)
