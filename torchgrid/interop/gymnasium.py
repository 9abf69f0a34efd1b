"""Every game as a Gymnasium `Env` and `VectorEnv`, under the ids `torchgrid/<id>`."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from torchgrid.engine.sim import MAX_SEED
from torchgrid.env.factory import make
from torchgrid.errors import InputError, check_choice
from torchgrid.game import Fields
from torchgrid.game.overrides import parts_of
from torchgrid.game.schema import schema_of
from torchgrid.games.minigrid.task import MiniGridTask

_METADATA = {"render_modes": ["rgb_array", "human"], "render_fps": 8}
Arrays = dict[str, Any]


class _Batch:
    """What the two adapters share: an environment whose tensors come out as arrays."""

    def __init__(
        self, env_id: str, rows: int, render_mode: str | None, options: dict[str, Any]
    ) -> None:
        check_choice("render_mode", render_mode, (None, "rgb_array", "human"))
        self._human = render_mode == "human"
        self.env = make(
            env_id, rows, render_mode="window" if self._human else "headless", **options
        )
        self.sim = sim = self.env.sim
        picture = "image" if isinstance(sim.game, MiniGridTask) else "observation"
        self._keys = {name: name for name in sim.sample} | {"observation": picture}

        shape, high = sim.sample["observation"].shape[1:], sim.setup.observer.high
        parts: dict[str, spaces.Space] = {picture: spaces.Box(0, high, tuple(shape), np.uint8)}
        for name, count in schema_of(sim.game).shown.items():
            many = name == "mission"
            parts[name] = (
                spaces.MultiDiscrete([*parts_of(sim.game).missions.mission_sizes()])
                if many
                else spaces.Discrete(count)
            )
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Discrete(len(sim.game.actions))

    def reset(self, seed: int | None, mask: Any, level_ids: Any) -> Fields:
        if seed is not None:
            self.sim.seed(seed & MAX_SEED)
        return self.shown(self.sim.reset(mask, level_ids))

    def shown(self, results: Fields) -> Fields:
        if self._human:
            self.env.render()
        return results

    def observation(self, results: Fields) -> Arrays:
        return {key: results[name].numpy(force=True) for name, key in self._keys.items()}


class TorchgridEnv(gymnasium.Env):
    """One environment. `options` go to `torchgrid.make`."""

    metadata: ClassVar[dict[str, Any]] = _METADATA  # type: ignore[misc]

    def __init__(self, env_id: str, render_mode: str | None = None, **options: Any) -> None:
        self._batch = _Batch(env_id, 1, render_mode, options)
        self.render_mode = render_mode
        self.observation_space = self._batch.observation_space
        self.action_space = self._batch.action_space
        self._actions = torch.arange(int(self.action_space.n), device=self._batch.sim.device).split(
            1
        )
        self.mission = ""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Arrays]:
        """`options={"level_id": n}` plays that level."""
        super().reset(seed=seed)
        level = (options or {}).get("level_id")
        batch = self._batch
        results = batch.reset(seed, None, None if level is None else [level])
        (self.mission,) = batch.env.mission_text(results)
        info = {"level_id": int(batch.sim.state["level_id"]), "mission": self.mission}
        return self._first(results), info

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, Arrays]:
        known = isinstance(action, int | np.integer) and 0 <= action < len(self._actions)
        given = self._actions[action] if known else torch.as_tensor(action).reshape(-1)
        results = self._batch.shown(self._batch.sim.advance(given))
        reward, terminated, truncated, success = (
            results[name].item() for name in ("reward", "terminated", "truncated", "success")
        )
        return self._first(results), reward, bool(terminated), bool(truncated), {"success": success}

    def render(self) -> Any:
        return self._batch.env.render() if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._batch.env.close()

    def _first(self, results: Fields) -> Arrays:
        return {key: value[0] for key, value in self._batch.observation(results).items()}


class TorchgridVectorEnv(VectorEnv):
    """A batch, which by default resets an ended row at its next step, as Gymnasium's own do."""

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        self._mode = AutoresetMode(autoreset_mode)
        self._batch = _Batch(
            env_id, num_envs, render_mode, {"max_steps": max_episode_steps} | options
        )
        self.metadata = _METADATA | {"autoreset_mode": self._mode}
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = self._batch.observation_space
        self.single_action_space = self._batch.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Arrays]:
        """`options` may hold a `reset_mask` and `level_ids`."""
        if seed is not None and not isinstance(seed, int):
            raise InputError("give one seed for the whole batch, or level_ids in options")
        super().reset(seed=seed)
        options = options or {}
        results = self._batch.reset(seed, options.get("reset_mask"), options.get("level_ids"))
        return self._batch.observation(results), self._info(
            level_id=self._batch.sim.state["level_id"].clone()
        )

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        batch, sim = self._batch, self._batch.sim
        ended = sim.state["ending"] != 0
        results = (
            sim.step(actions) if self._mode == AutoresetMode.SAME_STEP else sim.advance(actions)
        )
        if self._mode == AutoresetMode.NEXT_STEP and ended.any():
            results |= sim.reset(ended)
            results |= {
                k: results[k] & ~ended[:, None] for k in ("terminated", "truncated", "success")
            }
        reward, terminated, truncated, done = (
            results[name].view(-1).numpy(force=True)
            for name in ("reward", "terminated", "truncated", "done")
        )
        info = self._info(success=results["success"].view(-1))
        if self._mode == AutoresetMode.SAME_STEP and done.any():
            last, final = batch.observation(sim.last_observation()), np.full(self.num_envs, None)
            for row in np.flatnonzero(done):
                final[row] = {key: value[row] for key, value in last.items()}
            final_info = {"success": info["success"], "_success": done}
            info |= {
                "final_obs": final,
                "_final_obs": done,
                "final_info": final_info,
                "_final_info": done,
            }
        return batch.observation(batch.shown(results)), reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        return tuple(self._batch.env.render(env_id=row) for row in range(self.num_envs))

    def close_extras(self, **options: Any) -> None:
        self._batch.env.close()

    def _info(self, **values: torch.Tensor) -> Arrays:
        masks = {f"_{name}": np.ones(self.num_envs, bool) for name in values}
        return {name: value.numpy(force=True) for name, value in values.items()} | masks
