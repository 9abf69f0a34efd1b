"""`FirstVisit` and `RareVisit`, the bonuses for an observation that is new in its episode.

A rollout has `T` steps of `N` environments. `sim.sample` is an example observation, and `fold_in`
hashes two integers into one.
"""

import torch
from torch import Tensor

from torchgrid.engine.gpu.scatter import last_writes
from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.game.rng import fold_in
from torchgrid.trainers.bonuses.observation_bonus import ObservationBonus
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.config.settings import Settings as BaseSettings
from torchgrid.trainers.fast.deduplication import ObservationHasher, is_first_occurrence
from torchgrid.trainers.rollout.rollout import Rollout

# The sizes of the hash tables of `FirstVisit` and `RareVisit`. A *slot* is one entry.
_SLOTS_PER_EPISODE_STEP = 4
_MIN_SLOTS_PER_ENV = 64
_MAX_SLOTS_PER_ENV = 2**11
_MAX_SLOTS_IN_ALL = 2**24
_NUM_VISIT_COUNTERS = 2**20
_EPISODES_PER_ENV = 2**40  # Each environment numbers its episodes in a range of its own.


class FirstVisit(ObservationBonus):
    """Rewards each observation that is new in its episode.

    The bonus falls with the cube of the learning-rate scale. It fades sooner than the learning
    rate, so that the agent has time to unlearn its wandering.

    Each environment keeps a hash table of what it has seen. The hashes include the episode's
    number, so the table never needs clearing. An observation whose entry was overwritten by a
    collision may be rewarded again.

    A `Collector` makes and calls each bonus that `explore` names. In your own loop, call it as
    `bonus(observed, starts, left)`. The observation's fields and the episode starts are
    `[T + 1, N, ...]`, including what follows the last step, and `left` is the learning-rate scale.
    The result is `[T, N]`. The attribute `state` is a dict of the tensors to save.

    Args:
        sim: The environments.
        settings: The algorithm's settings, whose `explore_weight` scales the bonus. None means
            `algorithm_settings`.
    """

    not_saved = ("_hasher",)

    class Settings(BaseSettings):
        """It has no keys of its own. Its weight is in the algorithm's section."""

        also_reads = ("explore_weight",)

    def __init__(self, sim: Simulator, settings: RolloutSettings | None = None) -> None:
        super().__init__(sim)
        self._weight = (settings or self.algorithm_settings).explore_weight
        # The hash mixes each 8 bytes of an observation with their index. Existing checkpoints hold
        # hashes whose indices start at 0, so that must not change.
        self._hasher = ObservationHasher(sim, sim.sample, first_word_index=0)
        num_slots = min(
            _SLOTS_PER_EPISODE_STEP * sim.setup.rules.longest_episode,
            _MAX_SLOTS_PER_ENV,
            max(_MAX_SLOTS_IN_ALL // sim.num_envs, _MIN_SLOTS_PER_ENV),
        )
        self.state = {
            "seen": torch.zeros(sim.num_envs, num_slots, dtype=torch.int32, device=sim.device),
            "episode": torch.arange(sim.num_envs, device=sim.device) * _EPISODES_PER_ENV,
        }

    def compute(
        self, observed: Fields, starts: Tensor, lr_scale: float, late_share: float
    ) -> Tensor:
        return self._weight * lr_scale**3 * self.novelty(self._hash_all(observed), starts)

    def is_new(self, rollout: Rollout) -> Tensor:
        """Find the steps that led to an observation that is new in its episode.

        This is for another bonus to build on, in place of a call. It remembers the observations, so
        use it once for each rollout.

        Args:
            rollout: The steps that have just been played.

        Returns:
            Bool `[T, N]`. It is False where the episode ended.
        """
        return self.novelty(self._hash_all(rollout.all_observed), rollout.all_starts) > 0

    def novelty(self, hashes: Tensor, starts: Tensor) -> Tensor:
        """Return each step's novelty `[T, N]`, from 0 to 1, and remember the observations.

        `hashes` `[T + 1, N]` has a 64-bit hash of each observation.
        """
        table = self.state["seen"]
        num_slots = table.shape[1]
        episode = self.state["episode"] + starts.cumsum(0)
        self.state["episode"].copy_(episode[-1])

        # The upper half of a key chooses a slot of the table, which then holds the lower half.
        keys = fold_in(hashes, episode).T.contiguous()  # `[N, T + 1]`
        slots = ((keys >> 32) & (2**31 - 1)) % num_slots
        lower_halves = keys.int()
        is_first_in_rollout = is_first_occurrence(keys.view(-1)).view(keys.shape)
        is_new = is_first_in_rollout & (table.gather(1, slots) != lower_halves)
        # With `last_writes`, the latest key wins a contested slot on a GPU too, as on the CPU.
        table.scatter_(1, slots, last_writes(slots, lower_halves, num_slots))

        # A step earns the novelty of the observation that it leads to, unless that follows a reset.
        return (is_new.T & ~starts)[1:].float()

    def _hash_all(self, observed: Fields) -> Tensor:
        """Return a hash `[T + 1, N]` of each observation."""
        hashes = self._hasher({name: value.flatten(0, 1) for name, value in observed.items()})
        return hashes.view(observed["observation"].shape[:2])


class RareVisit(FirstVisit):
    """`FirstVisit`, divided by the square root of the number of episodes that saw the observation.

    So the bonus moves on to whatever the agent has only just learnt to reach.

    Args:
        sim: The environments.
        settings: The algorithm's settings, whose `explore_weight` scales the bonus. None means
            `algorithm_settings`.
    """

    def __init__(self, sim: Simulator, settings: RolloutSettings | None = None) -> None:
        super().__init__(sim, settings)
        self.state["counts"] = torch.zeros(_NUM_VISIT_COUNTERS, device=sim.device)

    def novelty(self, hashes: Tensor, starts: Tensor) -> Tensor:
        is_new = super().novelty(hashes, starts)
        counts = self.state["counts"]
        slots = ((hashes[1:] >> 32) & (_NUM_VISIT_COUNTERS - 1)).view(-1)
        counts.index_add_(0, slots, is_new.reshape(-1))
        rarity = counts.index_select(0, slots).clamp(min=1).rsqrt()
        return is_new * rarity.view(is_new.shape)
