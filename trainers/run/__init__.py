"""A training run: its loop, folder, checkpoint, log and evaluations."""

import torchgrid.env  # noqa: F401 - before TorchRL
