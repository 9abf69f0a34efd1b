"""`Irreversible`, the bonus for a change to the world that no action is known to undo.

A rollout has `T` steps of `N` environments, and `B` is their product. A cell's *code* is one number
for all of its integers.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from torchgrid.compiler.spec import FunctionSpec
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.bonuses.symbolic_steps import Steps, flatten_steps, random_observations
from torchgrid.trainers.bonuses.visits import FirstVisit
from torchgrid.trainers.config.settings import Settings as BaseSettings
from torchgrid.trainers.fast.codes import cell_ids
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.rollout.rollout import Rollout

_MAX_CODES = 2**12  # The table of changes has an entry for each pair of codes.


class _Inputs(NamedTuple):
    steps: Steps
    is_target: Tensor  # This and the next are the bonus's buffers, which are updated in place.
    has_seen_change: Tensor


class Irreversible(Bonus):
    """Rewards each step that changes a cell in a way whose reverse has never been seen.

    In MiniGrid it ends up paying for unlocking a door or opening a box, though it knows nothing of
    what the cells or the actions mean. It learns two things from the agent's own steps:

    - An action's *targets* are the cells of the view that it has changed whenever it changed any.
      An action on the cell ahead has that cell as a target. Turning and walking soon have none.
    - A *change* takes a target from one code to another. Dropping a key is the reverse of picking
      it up, so neither pays once both have been seen.

    Each kind of change pays once in an episode. So a change that is undone only by a detour, such
    as three more turns in a tiny room, can't be repeated for an endless reward. The bonus is not
    annealed with the learning rate, but it is multiplied by the rollout's `late_share`.

    Args:
        sim: The environments. Their observation must be a grid of cells that hold integer codes.
    """

    not_saved = ("_classes", "_sample", "_find_irreversible")
    is_target: Tensor  # `[actions, cells]`
    has_seen_change: Tensor  # `[codes, codes]`: from the first code to the second.

    class Settings(BaseSettings):
        """The hyperparameters, which form the section `[irreversible]` of a run's config."""

        weight: float = Field(0.2, ge=0, description="what an irreversible step earns")

    def __init__(self, sim: Simulator) -> None:
        super().__init__(sim)
        inputs = Inputs.of(sim)
        if inputs.kind != "cells":
            raise InputError("explore = irreversible needs symbolic cells, as in MiniGrid")
        num_codes = math.prod(inputs.classes)
        if num_codes > _MAX_CODES:
            raise InputError(
                f"explore = irreversible takes at most {_MAX_CODES} kinds of cell, and this game "
                f"has {num_codes}: choose another bonus"
            )
        self._classes = inputs.classes  # How many values each of a cell's integers can take.
        self._sample = sim.sample["observation"]
        num_cells = inputs.rows * inputs.columns
        self.register_buffer("is_target", torch.ones(inputs.actions, num_cells, dtype=torch.bool))
        self.register_buffer("has_seen_change", torch.zeros(num_codes, num_codes, dtype=torch.bool))

        spec = FunctionSpec(
            "the irreversible steps",
            self._irreversible_steps,
            self._examples,
            fixed_shape=["is_target", "has_seen_change"],
        )
        self._find_irreversible = sim.compile_context.compile(spec)
        self.visits = FirstVisit(sim)  # Its table holds the changes of each environment's episode.

    def forward(self, rollout: Rollout) -> Tensor:
        inputs = _Inputs(flatten_steps(rollout), self.is_target, self.has_seen_change)
        (change,) = self._find_irreversible(inputs)
        change = change.view_as(rollout.done)

        # `novelty` takes a key for each observation. No step of this rollout led to the first one.
        keys = torch.cat([torch.zeros_like(change[:1]), change])
        is_new = self.visits.novelty(keys, rollout.all_starts)
        return self.settings.weight * rollout.late_share * is_new * (change != 0)

    def _irreversible_steps(self, inputs: _Inputs) -> list[Tensor]:
        """Learn from the steps, and return an id `[B]` of each one's irreversible change, or 0."""
        steps = inputs.steps
        before = cell_ids(steps.before, self._classes)  # `[B, cells]`
        after = cell_ids(steps.after, self._classes)
        # After an episode's last step comes the next episode's first view, which is no effect.
        is_changed = (before != after) & ~steps.done[:, None]

        is_ruled_out = inputs.is_target & _find_spared_cells(inputs, is_changed)
        is_target = inputs.is_target & ~is_ruled_out
        is_changed_target = is_changed & is_target[steps.action]

        # Ruling out a cell clears the record, since some of its changes may come from that cell.
        has_seen = (inputs.has_seen_change & ~is_ruled_out.any()).flatten()
        num_codes = len(inputs.has_seen_change)
        # Any other cell records a change from code 0 to code 0, which is never looked up.
        change = (before * num_codes + after) * is_changed_target
        has_seen = has_seen.index_fill(0, change.flatten().long(), True)
        reverse = (after * num_codes + before) * is_changed_target
        is_irreversible = is_changed_target & ~has_seen[reverse]

        inputs.is_target.copy_(is_target)
        inputs.has_seen_change.copy_(has_seen.view(num_codes, num_codes))
        return [(change * is_irreversible).amax(1).long()]

    def _examples(self, batch_size: int) -> Iterator[_Inputs]:
        before = random_observations(self._sample, self._classes, batch_size)
        action = torch.arange(batch_size, device=before.device) % len(self.is_target)
        after = before.clone()
        after[:, 0, 0] = before[:, 0, 0].flip(0)  # Each action changes one cell, with reverses.
        after[action == 1] = 0  # This action changes many.
        steps = Steps(before, after, action, done=action == 2)
        is_target = torch.ones_like(self.is_target, device=before.device)
        has_seen_change = torch.zeros_like(self.has_seen_change, device=before.device)
        has_seen_change[::2] = True
        yield _Inputs(steps, is_target, has_seen_change)

        no_more_to_rule_out = torch.zeros_like(is_target)
        no_more_to_rule_out[0, 0] = True
        yield _Inputs(steps, no_more_to_rule_out, has_seen_change)


def _find_spared_cells(inputs: _Inputs, is_changed: Tensor) -> Tensor:
    """Return `[actions, cells]`: whether the action has changed another cell but not this one."""
    is_spared = is_changed.any(1, keepdim=True) & ~is_changed
    times_spared = torch.zeros_like(inputs.is_target, dtype=torch.int32)
    return times_spared.index_add(0, inputs.steps.action, is_spared.int()) > 0
