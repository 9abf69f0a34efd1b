"""`NewObjects`, the bonus for seeing a kind of MiniGrid object that is new in the episode.

A rollout has `T` steps of `N` environments, and `sim.sample` is an example observation.
`materialize` only makes the compiler store a tensor. A function under `@cached_table` is called
with a device as an extra first argument.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchgrid.compiler.spec import FunctionSpec
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.game.fusion import materialize
from torchgrid.game.tables import cached_table
from torchgrid.games.minigrid.objects import FIRST_CUSTOM_TYPE, ObjectTable, object_table_of
from torchgrid.trainers.bonuses.observation_bonus import ObservationBonus
from torchgrid.trainers.bonuses.symbolic_steps import random_observations
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.config.settings import Settings as BaseSettings
from torchgrid.trainers.fast.codes import cell_ids
from torchgrid.trainers.networks.inputs import Inputs

# `NewObjects` represents a set of kinds of object as the bits of an int64. For MiniGrid's built-in
# objects, they are:
#   0 to 17    a key, a ball or a box in view, in each of six colours
#   18 to 35   a door in view, in each of three states and six colours
#   36         the goal in view
#   40 to 57   a key, a ball or a box that is carried, ordered as in bits 0 to 17
_NUM_COLOURS = 6
_NUM_CARRIABLE_KINDS = 3 * _NUM_COLOURS
_FIRST_DOOR_BIT = 18
_GOAL_BIT = 36
_FIRST_CARRIED_BIT = 40
# Cell types in MiniGrid's observations. The ball is 6, and the box 7.
_DOOR_TYPE = 4
_KEY_TYPE = 5
_GOAL_TYPE = 8


class _ViewInputs(NamedTuple):
    observation: Tensor  # `[B, width, depth, 3]`: each cell's type, colour and state.


class NewObjects(ObservationBonus):
    """Rewards each step that shows a kind of object for the first time in its episode.

    This is the novelty of width one in Lipovetzky and Geffner (2012). A kind is a type, a colour
    and a state, so an open red door is another kind than a locked one. An object that the agent
    carries is another kind than the same object on the floor.

    The bonus uses prior knowledge about MiniGrid: which cells are objects. Objects that a task
    defines for itself (*custom* objects) count too, in each colour and state.

    It is not annealed with the learning rate, but it is multiplied by the rollout's `late_share`.

    Args:
        sim: The environments, with MiniGrid's symbolic view.
        settings: The algorithm's settings, whose `object_weight` scales the bonus. None means
            `algorithm_settings`.
    """

    prior = "which of MiniGrid's cells are objects"
    not_saved = ("_sample", "_objects", "_find_kinds")

    class Settings(BaseSettings):
        """It has no keys of its own. Its weight is in the algorithm's section."""

        also_reads = ("object_weight",)

    def __init__(self, sim: Simulator, settings: RolloutSettings | None = None) -> None:
        super().__init__(sim)
        inputs = Inputs.of(sim)
        if inputs.kind != "cells" or not sim.game.has_object_table:
            raise InputError("explore = new_objects needs MiniGrid's symbolic observations")
        self._weight = (settings or self.algorithm_settings).object_weight
        self._sample = sim.sample["observation"]
        self._classes = inputs.classes  # The numbers of types, of colours and of states.
        self._objects = object_table_of(sim.game)
        spec = FunctionSpec("the kinds in view", self._kinds_in_view, self._examples)
        self._find_kinds = sim.compile_context.compile(spec)  # The examples are for tracing it.

        # The sets that each environment's episode has shown so far. Checkpoints hold these names.
        # The "own" sets are for the task's custom objects: those in view, and those carried.
        set_names = ["kinds"]
        if self._objects.custom_types:
            set_names += ["own kinds", "own kinds held"]
        self.state = {
            name: torch.zeros(sim.num_envs, dtype=torch.int64, device=sim.device)
            for name in set_names
        }

    def compute(
        self, observed: Fields, starts: Tensor, lr_scale: float, late_share: float
    ) -> Tensor:
        sets_in_view = self._find_kinds(_ViewInputs(observed["observation"].flatten(0, 1)))
        continuation_mask = starts.long() - 1  # All bits are set, except at an episode's start.
        counts = [
            _count_new_kinds(in_view.view_as(starts), known, continuation_mask)
            for in_view, known in zip(sets_in_view, self.state.values(), strict=True)
        ]
        return self._weight * functools.reduce(operator.add, counts) * late_share

    def _kinds_in_view(self, inputs: _ViewInputs) -> list[Tensor]:
        """Return the sets of kinds in each observation: an int64 `[B]` for each set of `state`."""
        observation = inputs.observation
        device = observation.device
        cells = cell_ids(observation, self._classes)  # One id for each type, colour and state.

        cell_bits = _built_in_kind_bits(device, self._classes)[cells]
        visible, carried = _visible_and_carried(cell_bits, observation)
        carried = carried & (2**_NUM_CARRIABLE_KINDS - 1)
        built_in = visible | (carried << _FIRST_CARRIED_BIT)
        if not self._objects.custom_types:
            return [built_in]

        cell_bits = _custom_kind_bits(device, self._classes, self._objects)[cells]
        visible, carried = _visible_and_carried(cell_bits, observation)
        return [built_in, visible, carried.clone()]

    def _examples(self, batch_size: int) -> Iterator[_ViewInputs]:
        yield _ViewInputs(random_observations(self._sample, self._classes, batch_size))


def _visible_and_carried(cell_bits: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
    """Return the union `[B]` of all cells' sets of kinds, and the set `[B]` of the agent's cell.

    `cell_bits` `[B, cells]` has each cell's set. MiniGrid's view shows what the agent carries in
    the agent's own cell, in the middle of the nearest row.
    """
    width, depth = observation.shape[1:3]
    cell_bits = materialize(cell_bits)
    # Torch has no reduction by bitwise or. Two short chains compile better than one long one.
    columns = cell_bits.view(-1, width, depth).unbind(1)
    by_row = materialize(functools.reduce(operator.or_, columns))
    visible = functools.reduce(operator.or_, by_row.unbind(1))
    agent_cell = (width // 2) * depth + (depth - 1)
    return visible, cell_bits[:, agent_cell]


def _count_new_kinds(in_view: Tensor, known: Tensor, continuation_mask: Tensor) -> Tensor:
    """Return how many kinds each step `[T, N]` adds to those that its episode has shown.

    Args:
        in_view: The set of kinds in each observation, `[T + 1, N]`.
        known: The sets `[N]` that the episodes had shown before. They are updated in place.
        continuation_mask: `[T + 1, N]`, with no bit set at an episode's start, and all elsewhere.
    """
    shown_so_far = in_view.clone()
    earlier = known
    for shown, mask in zip(shown_so_far.unbind(), continuation_mask.unbind(), strict=True):
        shown |= earlier & mask
        earlier = shown
    known.copy_(earlier)
    return count_bits(in_view[1:] & ~shown_so_far[:-1] & continuation_mask[1:])


@cached_table
def _built_in_kind_bits(classes: tuple[int, ...]) -> Tensor:
    """Return each cell id's set: one bit if the cell is a built-in object, and otherwise none."""
    cell_type, colour, state = torch.unravel_index(torch.arange(math.prod(classes)), classes)
    carriable_bit = _NUM_COLOURS * (cell_type - _KEY_TYPE) + colour
    door_bit = _FIRST_DOOR_BIT + _NUM_COLOURS * state.clamp(max=2) + colour
    bit = torch.where(cell_type == _DOOR_TYPE, door_bit, carriable_bit)
    bit = torch.where(cell_type == _GOAL_TYPE, _GOAL_BIT, bit)
    is_object = (cell_type >= _DOOR_TYPE) & (cell_type <= _GOAL_TYPE)
    return is_object.long() << bit.clamp(0, 63)


@cached_table
def _custom_kind_bits(classes: tuple[int, ...], objects: ObjectTable) -> Tensor:
    """Return each cell id's set: one bit if the cell is a custom object, and otherwise none."""
    all_codes = [entry.codes for entry in objects.entries.values()]
    custom_codes = [codes for codes in all_codes if codes[0] >= FIRST_CUSTOM_TYPE]
    bits = torch.zeros(classes, dtype=torch.int64)
    for bit, codes in enumerate(custom_codes):
        bits[codes] = torch.tensor(1) << bit
    return bits.flatten()


def count_bits(words: Tensor) -> Tensor:
    """Count the set bits of each int64. Torch has no population count of its own."""
    in_two_bits = words - ((words >> 1) & 0x5555555555555555)
    in_four_bits = (in_two_bits & 0x3333333333333333) + ((in_two_bits >> 2) & 0x3333333333333333)
    in_each_byte = (in_four_bits + (in_four_bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return (in_each_byte * 0x0101010101010101) >> 56  # The product sums all bytes into the top one.
