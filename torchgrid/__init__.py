"""Grid worlds for reinforcement learning, written as PyTorch tensor programs."""

import importlib
from types import ModuleType

from torchgrid.episode import Episode
from torchgrid.errors import InputError
from torchgrid.evaluate import Evaluator, Report
from torchgrid.factory import make
from torchgrid.filming import film, record
from torchgrid.generating import generate_levels
from torchgrid.interop.minigrid import from_minigrid
from torchgrid.levels import samplers
from torchgrid.levels.bank import Levels
from torchgrid.levels.loading import load_levels, parse_levels
from torchgrid.registry import list_envs, register
from torchgrid.render.viewer import RenderView
from torchgrid.solving import Solution, solve

__all__ = [
    "Episode",
    "Evaluator",
    "InputError",
    "Levels",
    "RenderView",
    "Report",
    "Solution",
    "film",
    "from_minigrid",
    "generate_levels",
    "list_envs",
    "load_levels",
    "make",
    "parse_levels",
    "record",
    "register",
    "samplers",
    "solve",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("trainers", "testing"):
        raise AttributeError(f"module 'torchgrid' has no attribute {name!r}")
    return importlib.import_module(f"torchgrid.{name}")
