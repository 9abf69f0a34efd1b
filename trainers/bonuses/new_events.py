"""`NewEvents`, the bonus for anything that happens for the first time in an episode.

A rollout has `T` steps of `N` environments. A cell's *code* is one number for all of its integers.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgrid.compiler.spec import FunctionSpec
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game.rng import fold_in
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.bonuses.symbolic_steps import Steps, flatten_steps, random_observations
from torchgrid.trainers.config.settings import Settings as BaseSettings
from torchgrid.trainers.fast.codes import cell_ids
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.rollout.rollout import Rollout

_MAX_CHANGED_CELLS = 2  # A step that changes more cells has no local effect.
_NUM_EFFECTS = 256  # Local effects are hashed to this many events.


class NewEvents(Bonus):
    """Rewards each event that is new in its episode, with no knowledge of what the cells mean.

    There are two kinds of event:

    - A cell with a certain code is in view. This is the novelty of width one in Lipovetzky and
      Geffner (2012).
    - A certain action has a certain *local effect*: it changes only one or two cells of the view,
      from certain codes to certain others. Where those cells lie does not matter. Two effects are
      taken for the same with a chance of 1 in 256.

    Each pays the algorithm's `object_weight`. That is not annealed with the learning rate, but it
    is multiplied by the rollout's `late_share`.

    Args:
        sim: The environments. Their observation must be a grid of cells that hold integer codes.
    """

    name = "new_events"
    not_saved = ("_classes", "_sample", "_find_events")
    has_happened: Tensor  # `[N, events]`: 1 for each event of the current episode, and otherwise 0.

    class Settings(BaseSettings):
        """It has no keys of its own. Its weight is in the algorithm's section."""

        also_reads = ("object_weight",)

    def __init__(self, sim: Simulator) -> None:
        super().__init__(sim)
        inputs = Inputs.of(sim)
        if inputs.kind != "cells":
            raise InputError("explore = new_events needs symbolic cells, as in MiniGrid")
        self._classes = inputs.classes  # How many values each of a cell's integers can take.
        self._sample = sim.sample["observation"]
        spec = FunctionSpec("the events of a step", self._events_of_steps, self._examples)
        self._find_events = sim.compile_context.compile(spec)

        num_events = math.prod(self._classes) + _NUM_EFFECTS
        self.register_buffer(
            "has_happened", torch.zeros(sim.num_envs, num_events, dtype=torch.uint8)
        )

    def forward(self, rollout: Rollout) -> Tensor:
        (events,) = self._find_events(flatten_steps(rollout))

        # The first observation is new to this bonus if the environments have just been reset.
        first_events = cell_ids(rollout.all_observed["observation"][0], self._classes).long()
        events_by_time = [first_events, *events.unflatten(0, rollout.done.shape)]
        continues = (~rollout.all_starts).to(torch.uint8)[:, :, None]
        counts = []
        for events_now, continues_now in zip(events_by_time, continues, strict=True):
            self.has_happened.mul_(continues_now).scatter_(1, events_now, 1)
            # The sum may wrap around at 256. Its rise in one step is right all the same.
            counts.append(self.has_happened.sum(1, dtype=torch.uint8))
        num_new_events = torch.stack(counts).diff(dim=0) * continues[1:, :, 0]
        return self.algorithm_settings.object_weight * rollout.late_share * num_new_events

    def _events_of_steps(self, steps: Steps) -> list[Tensor]:
        """Return the events `[B, cells + 1]` of each step: the codes in view, and its effect."""
        num_codes = math.prod(self._classes)
        before = cell_ids(steps.before, self._classes).long()
        after = cell_ids(steps.after, self._classes).long()
        is_changed = before != after
        num_changed = is_changed.sum(1)
        is_local = (num_changed > 0) & (num_changed <= _MAX_CHANGED_CELLS) & ~steps.done

        # The hashes of the changes are summed, so that the cells' order does not matter.
        change_hash = (fold_in(before, after) * is_changed).sum(1)
        effect = (fold_in(change_hash, steps.action) >> 32) & (_NUM_EFFECTS - 1)
        # A step with no local effect repeats one of the codes, which adds no event.
        effect_event = torch.where(is_local, num_codes + effect, after[:, 0])
        return [torch.cat([after, effect_event[:, None]], 1)]

    def _examples(self, batch_size: int) -> Iterator[Steps]:
        before = random_observations(self._sample, self._classes, batch_size)
        after = before.clone()
        after[::2, 0, 0] = 0  # a local effect
        after[::3] = 0
        action = torch.arange(batch_size, device=before.device) % 7
        yield Steps(before, after, action, done=action == 4)
