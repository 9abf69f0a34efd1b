"""`BonusSet`, which calls a collector's exploration bonuses, checks their results, and saves them.

A rollout has `T` steps of `N` environments. `Fields` is a dict of tensors.
"""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers import saving
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.config import bonuses as bonus_table
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.migrations.bonuses import load_explored
from torchgrid.trainers.rollout.rollout import Rollout


class BonusResults(NamedTuple):
    """What all the bonuses have returned for one rollout."""

    rewards: Fields  # Each bonus's `[T, N]`, by its name.
    metrics: dict[str, Tensor | float]  # By `NAME/KEY`.


class BonusSet:
    """The bonuses that `settings.explore` names, followed by any others.

    Args:
        sim: The environments.
        settings: The algorithm's settings.
        instances: Bonuses that exist already. One whose name is in `explore` takes that place.
        has_value_heads: Whether the caller gives a value head to each bonus with a `discount`.

    Attributes:
        by_name: The bonuses.
        with_value_head: Those of them that have a `discount`, and so stay out of the rewards.

    Raises:
        InputError: Two bonuses have one name, or one needs a value head that it would not get.
    """

    def __init__(
        self,
        sim: Simulator,
        settings: RolloutSettings,
        instances: Sequence[Bonus],
        has_value_heads: bool,
    ) -> None:
        given_by_name = _name_bonuses(instances)
        self.by_name: dict[str, Bonus] = {}
        for name in dict.fromkeys([*settings.explore, *given_by_name]):
            if name in given_by_name:
                self.by_name[name] = given_by_name[name]
            else:
                self.by_name[name] = bonus_table.find(name).create(sim, None, settings)

        self.with_value_head = {
            name: bonus for name, bonus in self.by_name.items() if bonus.discount is not None
        }
        for name, bonus in self.by_name.items():
            _check_value_head(name, bonus, has_value_heads)

        # The saver follows references from the bonuses, and stops at the objects in `fixed`.
        fixed: list[object] = [sim, sim.untransformed, settings]
        for bonus in self.by_name.values():
            fixed += [bonus.settings, bonus.algorithm_settings]
        roots = {f"the bonus {name}": bonus for name, bonus in self.by_name.items()}
        self._saver = saving.Saver(saving.Roots(roots, fixed=fixed), sim.device)

    def compute(self, rollout: Rollout) -> BonusResults:
        """Call every bonus on the rollout.

        Raises:
            InputError: A bonus returns something other than `Bonus.forward` describes.
        """
        results = BonusResults(rewards={}, metrics={})
        for name, bonus in self.by_name.items():
            with torch.enable_grad():  # A bonus may train networks of its own.
                output = bonus(rollout)
            method = f"{type(bonus).__name__}.forward"
            rewards, numbers = _split_output(output, method)
            results.rewards[name] = _check_rewards(rewards, rollout, method)
            for key, number in numbers.items():
                results.metrics[f"{name}/{key}"] = _check_metric(key, number, method)
        return results

    def state_dict(self) -> dict[str, Any]:
        """Return its entries of `Collector.state_dict`."""
        return {"bonuses": self._saver.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore its entries of what `Collector.state_dict` returned."""
        if "bonuses" in state:
            self._saver.restore(state["bonuses"])
        else:
            load_explored(self.by_name, state)


def _name_bonuses(bonuses: Sequence[Bonus]) -> dict[str, Bonus]:
    if not isinstance(bonuses, Sequence) or not all(isinstance(one, Bonus) for one in bonuses):
        raise InputError("bonuses= must be a list of instances of Bonus, as in [Mine(sim)]")
    by_name: dict[str, Bonus] = {}
    for bonus in bonuses:
        name = bonus_table.name_of(type(bonus))
        if name in by_name:
            raise InputError(f"two bonuses are called {name}: give one's class another `name`")
        by_name[name] = bonus
    return by_name


def _check_value_head(name: str, bonus: Bonus, has_value_heads: bool) -> None:
    """Refuse a request for a value head that is malformed, or that nothing would fulfil."""
    discount = bonus.discount
    if discount is None:
        return
    if not isinstance(discount, Real) or not 0 <= discount <= 1:
        raise InputError(f"the bonus {name} has the discount {discount!r}: use None, or 0 to 1")
    if discount == 1 and not bonus.episodic:
        raise InputError(f"the bonus {name} is not episodic, so its discount must be below 1")
    if not has_value_heads:
        raise InputError(
            f"the bonus {name} has a discount of its own, which needs a value head, and only PPO "
            "makes those: use PPO, or set the bonus's discount to none to add it to the rewards"
        )


def _split_output(output: object, method: str) -> tuple[Tensor, Mapping[str, Any]]:
    if isinstance(output, Tensor):
        return output, {}
    if isinstance(output, tuple) and len(output) == 2:
        rewards, numbers = output
        if isinstance(rewards, Tensor) and isinstance(numbers, Mapping):
            return rewards, numbers
    raise InputError(
        f"{method} must return a tensor [T, N] and a dict of numbers, or that tensor alone"
    )


def _check_rewards(rewards: Tensor, rollout: Rollout, method: str) -> Tensor:
    """Return a bonus's `[T, N]` with the dtype and the device of the game's rewards."""
    if rewards.shape != rollout.done.shape:
        raise InputError(
            f"{method} returns a bonus of shape {list(rewards.shape)}: return [T, N], here "
            f"{list(rollout.done.shape)}"
        )
    rewards = rewards.detach().to(rollout.reward)
    # On a GPU this check would synchronise with the host. The update finds the NaN there instead.
    if rewards.is_cpu and not rewards.sum().isfinite():
        raise InputError(
            f"{method} returned a bonus that is NaN or infinite: look for a division by 0 in it, "
            "or lower its learning rate"
        )
    return rewards


def _check_metric(key: object, number: object, method: str) -> Tensor | float:
    """Return a number to log. A tensor stays one, so that a GPU need not be waited for yet."""
    if not isinstance(key, str):
        raise InputError(f"{method} must name its numbers with text, not with {key!r}")
    if isinstance(number, Tensor) and number.numel() == 1:
        return number.detach().clone()
    if isinstance(number, Real):
        return float(number)
    raise InputError(f"{method} must return one number as {key!r}, such as a tensor's mean()")
