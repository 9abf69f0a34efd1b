"""Level replay for any algorithm, as the `replay_` keys of its settings ask for."""

from torch import Tensor

from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.levels.samplers import LevelReplay
from torchgrid.trainers import ranks
from torchgrid.trainers.acting.level_buffer import LevelBuffer
from torchgrid.trainers.acting.rollout import Rollout
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.seeding import derived_seed


class Curriculum:
    """Chooses the levels by how much there is to learn from each, if `level_replay` is set.

    Args:
        sim: The environments, not yet reset.
        settings: Of which it reads `level_replay` and the `replay_` keys.
        seed: Fixes its draws.

    Attributes:
        sim: The environments to play, which may be other ones. A run saves their sampler.

    Raises:
        InputError: The environments are a mixture, or have a sampler or a transform.
    """

    def __init__(self, sim: Sim, settings: RolloutSettings, seed: int) -> None:
        self.sim, self._settings = sim, settings
        if not settings.level_replay:
            return
        if not isinstance(sim, Sim) or sim.sampler is not None:
            raise InputError("level_replay takes one task: no mixture, sampler= or transform=")
        seed, count = derived_seed(seed, ranks.rank(), 2), sim.source.count
        if count is not None and settings.plain_replay:  # all are scored, so none need be dropped
            sim.sampler = LevelReplay(
                count, settings.replay_temperature, settings.replay_staleness, seed
            )
        else:
            self.sim = LevelBuffer(sim, settings, seed).sim

    def note(self, rollout: Rollout, error: Tensor) -> tuple[Rollout, Tensor]:
        """Score the levels of a rollout.

        Args:
            rollout: What was collected.
            error: `[T, N]`, such as the advantages. A level's score is their mean size.

        Returns:
            The two, for the rows to learn from. With `replay_robust` those are the replayed ones.
        """
        sampler = self.sim.sampler if self._settings.level_replay else None
        if isinstance(sampler, LevelReplay):
            ids, device = rollout.results["level_id"], sampler.scores.device
            sampler.rescore(ids.view(-1).to(device), error.abs().reshape(-1).to(device))
        elif isinstance(sampler, LevelBuffer):
            sampler.note(rollout, error)
            if self._settings.replay_robust:
                return rollout.first_rows(sampler.replaying), error[:, : sampler.replaying]
        return rollout, error
