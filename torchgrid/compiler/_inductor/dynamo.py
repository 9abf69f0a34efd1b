"""Asking about Dynamo, the front end of `torch.compile`, without its slow import."""

import sys


def is_dynamo_loaded() -> bool:
    """Return whether it is imported. Until then, `torch.compile` has wrapped nothing."""
    return "torch._dynamo" in sys.modules
