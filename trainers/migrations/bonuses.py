"""Reading the bonuses' state from a `Collector.state_dict` of an earlier release.

It had an entry `explored`, with tensors by names such as `first_visit.seen`. The three bonuses of
that release still keep those tensors in their attribute `state`.
"""

from collections.abc import Mapping
from typing import Any


def load_explored(bonuses: Mapping[str, Any], collector_state: Mapping[str, Any]) -> None:
    """Copy the stored tensors into the bonuses, which are given by name."""
    for bonus_name, bonus in bonuses.items():
        for name, tensor in bonus.state.items():
            tensor.copy_(collector_state["explored"][f"{bonus_name}.{name}"])
