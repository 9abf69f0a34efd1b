"""A simulator behind a TorchRL transform, for `train(transform=...)`.

Trainers normally step a simulator directly, without TorchRL. A transform needs TorchRL's own step
and reset, which are slower. `TransformedSim` runs those, and presents them as a simulator again.

`Simulator` documents the members that are overridden here. `Fields` is a dict of tensors, and
`sample` is one example observation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform, TransformedEnv

from torchgrid.compiler.compiled_function import CompiledFunction
from torchgrid.compiler.context import CompileContext
from torchgrid.engine.sampler import Sampler
from torchgrid.engine.sim import Sim
from torchgrid.engine.simulator import Simulator
from torchgrid.engine.step import RESULT_KEYS
from torchgrid.env.grid_env import GridEnv
from torchgrid.errors import InputError
from torchgrid.evaluation.transforms import check_transform
from torchgrid.game import Fields
from torchgrid.render.viewer import Viewer


class _BaseEnv(GridEnv):
    """The environment behind a transform. On request it keeps its own latest observation."""

    keeps_last_observation = False
    last_observation: Fields

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        results = super()._step(tensordict)
        if self.keeps_last_observation:  # TorchRL resets only after this call.
            self.last_observation = {name: results[name].clone() for name in self.sim.sample}
        return results


class TransformedSim(Simulator):
    """A simulator whose observations and rewards pass through a TorchRL transform.

    It supports `reset` and `step` for the whole batch. It can't reset or step only some
    environments, or start chosen levels.

    Attributes:
        transform: The transform.
        changes_rewards: Whether the transform writes the reward.

    Raises:
        InputError: The transform changes the actions, or removes `observation`.
    """

    def __init__(self, sim: Simulator, transform: Transform) -> None:
        check_transform(transform)
        self._inner = sim
        self.transform = transform
        self.game = sim.game
        self.num_envs = sim.num_envs
        self.shape = sim.shape
        self.device = sim.device
        self.setup = sim.setup
        self.source = sim.source
        # The transform's Python code must run at every step, which a CUDA graph would skip.
        self.compile_context = CompileContext(
            sim.device,
            enabled=sim.setup.compile,
            strict=sim.setup.strict,  # Whether a failure to compile is an error.
            uses_graphs=False,
        )
        self._started = False
        self._did_auto_reset = False

        # `GridEnv` is the TorchRL form of a simulator. This one is never shown, so has no name.
        base_env = _BaseEnv("", sim, Viewer(""))
        self._base_env = base_env
        self._env = TransformedEnv(base_env, transform)
        if self._env.action_spec != base_env.action_spec:
            raise InputError("train(transform=) can't change the actions: use a network that does")
        written_keys = _written_keys(self._env.transform)
        self.changes_rewards = "reward" in written_keys

        spec = self._env.observation_spec
        names = self._observed_names()
        self._changed_fields = {
            name
            for name in names
            if name in written_keys or spec[name] != base_env.observation_spec.get(name, None)
        }
        # `observation` comes first, then the game's unchanged fields in their order, then the rest.
        unchanged = [
            name for name in sim.sample if name in names and name not in self._changed_fields
        ]
        ordered_names = dict.fromkeys(["observation", *unchanged, *names])
        self.sample = {name: spec[name].zero()[:1] for name in ordered_names}

    # What goes through the transform.

    def reset(self, mask: Any = None, level_ids: Any = None, event_keys: Any = None) -> Fields:
        if mask is not None or level_ids is not None or event_keys is not None:
            raise self._unsupported("reset of chosen environments or levels")
        # `_current` has the observation to act on. `_before_reset` has the one that the latest step
        # led to, which differs where that step ended an episode.
        self._current = self._env.reset()
        self._before_reset = self._current
        self._started = True
        return self.observe()

    def step(self, actions: Tensor) -> Fields:
        with_actions = self._current.copy().set("action", actions)
        transition, self._current = self._env.step_and_maybe_reset(with_actions)
        self._before_reset = transition["next"]
        self._did_auto_reset = bool(self._before_reset["done"].any())
        return {name: self._before_reset[name] for name in RESULT_KEYS} | self.observe()

    def step_into(
        self, actions: Tensor, results: Sequence[Tensor], observed: Sequence[Tensor]
    ) -> None:
        values = self.step(actions).values()
        for buffer, value in zip([*results, *observed], values, strict=True):
            buffer.copy_(value.view_as(buffer))

    def observe(self) -> Fields:
        return self._copy_observation(self._current)

    def last_observation(self) -> Fields:
        return self._copy_observation(self._before_reset)

    def keep_last_game_observations(self) -> None:
        """Make `last_game_observation` available from the next step on."""
        self._base_env.keeps_last_observation = True

    def last_game_observation(self) -> Fields:
        """Return what `last_observation` does, but as it was before the transform."""
        return self._base_env.last_observation

    def get_state(self) -> TensorDict:
        """Take a snapshot. It leaves out the transform's own state, which its `state_dict` has."""
        return TensorDict(game=self._inner.get_state(), step=self._current.clone())

    def set_state(self, state: TensorDict) -> None:
        self._inner.set_state(state["game"])
        self._current = TensorDict(state["step"].to_dict(), [self.num_envs], device=self.device)
        self._before_reset = self._current

    def reserve(self, steps: int) -> None:
        """Generate no levels in advance, since each of TorchRL's steps makes those it needs."""

    def truncate(self, mask: Tensor) -> None:
        raise self._unsupported("truncate")  # The transform would not learn of the ending.

    @property
    def untransformed(self) -> Simulator:
        return self._inner

    @property
    def transformed_fields(self) -> frozenset[str]:
        return frozenset(self._changed_fields)

    @property
    def started(self) -> bool:
        return self._started

    @property
    def did_auto_reset(self) -> bool:
        return self._did_auto_reset

    @property
    def synchronises_with_host(self) -> bool:
        return True

    @property
    def example_observations(self) -> Fields:
        return self.observe() if self._started else self.sample

    # What the transform does not affect.

    @property
    def parts(self) -> tuple[Sim, ...]:
        return self._inner.parts

    @property
    def is_mixture(self) -> bool:
        return self._inner.is_mixture

    @property
    def state(self) -> Fields:
        return self._inner.state

    @property
    def world(self) -> Fields:
        return self._inner.world

    @property
    def sampler(self) -> Sampler | None:
        return self._inner.sampler

    @sampler.setter
    def sampler(self, sampler: Sampler | None) -> None:
        self._inner.sampler = sampler

    def seed(self, seed: int | None, mask: Any = None) -> None:
        self._inner.seed(seed, mask)

    def counters(self) -> Fields:
        return self._inner.counters()

    def prepare(self) -> list[CompiledFunction]:
        return self._inner.prepare()

    def warm_up(self) -> None:
        self._inner.warm_up()

    def _unsupported(self, method: str) -> Exception:
        return AttributeError(f"with transform=, the sim has reset and step, but no {method}")

    def _observed_names(self) -> list[str]:
        """Return the transformed spec's top-level keys that belong to the observation."""
        # The counters are an episode's progress, such as `step_count` and `done`.
        not_observed = {*self._inner.counters(), "reward"}
        keys = self._env.observation_spec.keys(include_nested=True, leaves_only=True)
        names = [key for key in keys if isinstance(key, str) and key not in not_observed]
        if "observation" not in names:
            raise InputError("the transform must leave an 'observation' for the network to read")
        return names

    def _copy_observation(self, data: TensorDictBase) -> Fields:
        return {
            name: data[name].clone(memory_format=torch.contiguous_format) for name in self.sample
        }


def _written_keys(transform: Transform) -> set[Any]:
    """Return the keys that a transform writes, or that any module inside it does."""
    keys: set[Any] = set()
    for module in transform.modules():
        keys.update(getattr(module, "out_keys", None) or ())  # Not every module is a transform.
    return keys
