"""Grid worlds for reinforcement learning, written as PyTorch tensor programs."""

from torchgrid.episode import Episode
from torchgrid.errors import InputError
from torchgrid.evaluate import Evaluator, Report
from torchgrid.factory import make
from torchgrid.filming import film, record
from torchgrid.registry import list_envs, register
from torchgrid.render.viewer import RenderView

__all__ = [
    "Episode",
    "Evaluator",
    "InputError",
    "RenderView",
    "Report",
    "film",
    "list_envs",
    "make",
    "record",
    "register",
]
