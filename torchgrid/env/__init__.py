"""The TorchRL environment, and `make`."""
