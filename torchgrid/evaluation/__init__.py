"""Scoring and filming policies."""

import torchgrid.env  # noqa: F401 - before TorchRL
