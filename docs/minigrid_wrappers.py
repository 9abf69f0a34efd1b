"""Play at random behind MiniGrid's own wrappers. The two marked lines are all that differ from the
same script for MiniGrid.
"""

import gymnasium
from minigrid.wrappers import FlatObsWrapper, PositionBonus

import torchgrid  # noqa: F401 - was: import minigrid

ENV_ID = "MiniGrid-DoorKey-8x8-v0"

env = gymnasium.make(f"torchgrid/{ENV_ID}", mission_text=True)  # was: gymnasium.make(ENV_ID)
env = FlatObsWrapper(PositionBonus(env))
env.action_space.seed(0)
observation, info = env.reset(seed=0)
total, visited = 0.0, set()
for _ in range(10_000):
    observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    total += reward
    visited.add(tuple(env.unwrapped.agent_pos))
    if terminated or truncated:
        env.reset()
print(f"{len(visited)} cells, a bonus of {total:.0f}, and {observation.size} numbers observed")
