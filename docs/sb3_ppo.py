"""Train Stable-Baselines3's PPO with a small CNN. The two marked lines are all that differ from the
same script for MiniGrid.
"""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from torchgrid import sb3_vec_env  # was: MiniGrid's ImgObsWrapper, and SB3's make_vec_env

ENV_ID = "MiniGrid-Empty-5x5-v0"


class SmallCnn(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=64)
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 2),
            torch.nn.ReLU(),
            torch.nn.Flatten(),
            torch.nn.Linear(8 * 6 * 6, 64),
            torch.nn.ReLU(),
        )

    def forward(self, image):
        return self.layers(image / 10)


envs = sb3_vec_env(ENV_ID, 64)  # was: make_vec_env(ENV_ID, 64, wrapper_class=ImgObsWrapper)
model = PPO(
    "CnnPolicy",
    envs,
    policy_kwargs={"features_extractor_class": SmallCnn, "normalize_images": False},
    n_steps=32,
    batch_size=512,
    n_epochs=2,
    learning_rate=3e-3,
    gamma=0.95,
    seed=0,
)
model.learn(50_000)
mean_return, _ = evaluate_policy(model, model.get_env(), 64, deterministic=False)
print(f"mean return {mean_return:.2f}")
