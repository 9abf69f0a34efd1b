"""Additions to TorchRL's own classes, where they offer an environment no hook.

Each acts only over an environment that `serve` names, and otherwise calls TorchRL's own method.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import (
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)

from torchgrid.env.trained_policy import require_policy_fits
from torchgrid.errors import InputError

_KEY = "torchgrid"
_BATCHED = SerialEnv, ParallelEnv
_OUR_KEYS = {"observation", "success", "is_init", "step_count", "episode_reward", "level_id"}
_REMEDY = "use one environment with a larger num_envs, which is also faster"


def serve(kind: type) -> None:
    """Extend TorchRL for the environments of this class."""

    def extend(
        owner: type, name: str, env_of: Callable[[Any], Any], new: Callable[..., Any]
    ) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            env, own = env_of(self), functools.partial(original, self)
            while isinstance(env, TransformedEnv):
                env = env.base_env
            if isinstance(env, kind) or _holds_ours(env):
                return new(self, env, own, *arguments, **options)
            return own(*arguments, **options)

        setattr(owner, name, method)

    extend(TransformedEnv, "set_state", lambda env: env, _set_state)
    extend(TransformedEnv, "rollout", lambda env: env, _rollout)
    extend(Collector, "_setup_policy_and_weights", lambda collector: collector.env, _set_policy)
    extend(Collector, "_setup_max_frames_per_traj", lambda collector: collector.env, _limit)
    extend(Collector, "state_dict", lambda collector: collector.env, _state_dict)
    extend(Collector, "load_state_dict", lambda collector: collector.env, _load_state_dict)
    for norm in (ObservationNorm, VecNorm, VecNormV2):
        extend(norm, "transform_observation_spec", lambda transform: transform.parent, _as_floats)
    extend(VecNormV2, "_reset", lambda transform: transform.parent, _casting)


def _holds_ours(env: Any) -> bool:
    """A `SerialEnv` or `ParallelEnv` may keep its environments in other processes, so this goes by
    the keys that only torchgrid's have together.
    """
    return isinstance(env, _BATCHED) and {*env.observation_spec.keys()} >= _OUR_KEYS


def _set_state(wrapper: Any, env: Any, original: Any, state: TensorDict) -> TensorDictBase:
    """TorchRL's takes no state. The transforms start afresh, as at a reset."""
    if isinstance(env, _BATCHED):
        raise InputError(f"set_state does not reach through a {type(env).__name__}: {_REMEDY}")
    restored = wrapper.base_env.set_state(state)
    counters = restored.select(*env.counters()).clone()
    return wrapper.transform._reset(restored.empty(), restored).update(counters)


def _rollout(
    wrapper: Any,
    env: Any,
    original: Any,
    max_steps: int,
    policy: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Check a trained policy against the game, as the environment's own `rollout` does."""
    if not isinstance(env, _BATCHED):
        require_policy_fits(policy, wrapper)
    return original(max_steps, policy, *arguments, **options)


def _set_policy(collector: Any, env: Any, original: Any, policy: Any) -> None:
    """Check a trained policy against the game before a collector takes it."""
    if not isinstance(env, _BATCHED):
        require_policy_fits(policy, collector.env)
    original(policy)


def _limit(collector: Any, env: Any, original: Any, steps: int | None) -> None:
    """TorchRL takes the built-in `step_count` for a counter that has a limit of its own."""
    original(None)
    if steps is not None and steps > 0:
        collector.max_frames_per_traj = int(steps)
        collector.env = TransformedEnv(collector.env, StepCounter(max_steps=int(steps)))


def _state_dict(collector: Any, env: Any, original: Any) -> dict[str, Any]:
    """TorchRL's leaves out the environment, and the step that the collector stands at."""
    if isinstance(env, _BATCHED):
        lost = f"a Collector's state leaves out the episodes inside a {type(env).__name__}"
        warnings.warn(f"{lost}, so they will start afresh: {_REMEDY}", stacklevel=3)
        return dict(original())
    state, sampler = original(), env.sim.sampler
    state[_KEY] = {
        "snapshot": env.get_state().to_dict(),
        "step": collector._carrier.clone().to_dict(),
        "sampler": sampler.state_dict() if hasattr(sampler, "state_dict") else None,
    }
    return state


def _load_state_dict(
    collector: Any, env: Any, original: Any, state: dict[str, Any], **options: Any
) -> None:
    own = state.get(_KEY)
    if own is not None:  # first, so that nothing is loaded if it does not fit
        env.set_state(TensorDict(own["snapshot"]))
    original(state, **options)
    if own is None:
        warnings.warn("this state holds no torchgrid episodes, so they start afresh", stacklevel=3)
        return
    step = TensorDict(own["step"], env.batch_size, device=collector._carrier.device)
    collector._carrier = step.clone()
    if "traj_pool" in state:  # TorchRL has just drawn new ids for trajectories that go on
        collector._traj_pool.load_state_dict(state["traj_pool"])
    if own["sampler"] is not None:
        env.sim.sampler.load_state_dict(own["sampler"])


def _casting(transform: Any, env: Any, original: Any, *arguments: Any) -> TensorDictBase:
    """TorchRL's casts integers only once its spec has been read, which a rollout may not do."""
    transform._cast_int_to_float = True
    return original(*arguments)


def _as_floats(transform: Any, env: Any, original: Any, spec: Composite) -> Composite:
    """TorchRL keeps an integer spec for values that it has normalised."""
    spec = original(spec)
    for key in transform.out_keys:
        given = spec.get(key, None)
        if isinstance(given, Categorical) or (given is not None and given.dtype == torch.uint8):
            spec[key] = Unbounded(given.shape, device=given.device, dtype=torch.get_default_dtype())
    return spec
