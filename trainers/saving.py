"""Saving the state of a user's object, also where it lies outside the object's `state_dict`."""

import warnings
from typing import Any

import torch
from torch import nn


def state_of_attributes(owner: object) -> dict[str, Any]:
    return {
        name: part.get_state() if isinstance(part, torch.Generator) else part.state_dict()
        for name, part in _attributes(owner).items()
    }


def load_attributes(owner: object, state: dict[str, Any]) -> None:
    for name, part in _attributes(owner).items():
        if name not in state:
            warnings.warn(
                f"the checkpoint lacks {type(owner).__name__}.{name}, so that starts afresh",
                stacklevel=2,
            )
        elif isinstance(part, torch.Generator):
            part.set_state(state[name])
        else:
            part.load_state_dict(state[name])


def _attributes(owner: object) -> dict[str, Any]:
    """Optimisers, generators and all else with a `state_dict`, also in a list or a dict. A module
    saves its own layers, but none of these.
    """
    holders = owner.named_modules() if isinstance(owner, nn.Module) else [("", owner)]
    found = {}
    for prefix, holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            members = value.items() if type(value) is dict else [("", value)]
            for key, part in enumerate(value) if type(value) in (list, tuple) else members:
                saves = hasattr(part, "state_dict") and not isinstance(part, type)
                if name != "_modules" and (saves or isinstance(part, torch.Generator)):
                    found[f"{prefix}.{name}.{key}".strip(".")] = part
    return found
