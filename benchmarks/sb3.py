"""Stable-Baselines3's PPO on the real MiniGrid, until it reaches a return.

The settings are rl-baselines3-zoo's for MiniGrid.
"""

import time

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import DtypeObservation
from minigrid.wrappers import FlatObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

MAX_STEPS = 100_000  # the published budget


def _flat(env_id: str) -> gymnasium.Env:
    """As floats: the rollout buffer takes the space's dtype, and bytes would wreck the normalised
    observations, so that nothing is learned.
    """
    return DtypeObservation(FlatObsWrapper(gymnasium.make(env_id)), np.float32)


def time_to(env_id: str, target: float, seed: int) -> dict[str, float]:
    """CPU-seconds until the last 100 training episodes average `target`; empty if they never do."""
    torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env(lambda: _flat(env_id), 8, seed))
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=128,
        batch_size=64,
        gae_lambda=0.95,
        gamma=0.99,
        n_epochs=10,
        ent_coef=0.0,
        learning_rate=2.5e-4,
        clip_range=0.2,
        seed=seed,
    )
    start = time.process_time()
    while model.num_timesteps < MAX_STEPS:
        model.learn(1024, reset_num_timesteps=False)
        returns = [episode["r"] for episode in model.ep_info_buffer or ()]
        if len(returns) == 100 and sum(returns) / 100 >= target:
            return {"cpu_seconds": time.process_time() - start, "steps": model.num_timesteps}
    return {}
