"""BabyAI's tasks. Each class loads at its first use, so that listing the ids needs no torch."""

import importlib
from typing import Any

from torchgrid.games.babyai.ids import BABYAI

_MODULES = ("go_to", "mixed", "opening", "picking_up", "putting", "synthetic", "unlocking")
__all__ = sorted({name for name, _ in BABYAI.values()})


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
