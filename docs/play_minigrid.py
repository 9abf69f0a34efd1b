"""Play the real MiniGrid with an exported policy. This needs neither torch nor torchgrid.

    pip install minigrid onnxruntime
    python play_minigrid.py policy.onnx --episodes 200

It takes any policy that was trained on MiniGrid's or BabyAI's default observations.
"""

import argparse
import json
import re

import gymnasium
import minigrid  # noqa: F401 (Importing it registers its environments.)
import numpy as np
import onnxruntime


class ExportedPolicy:
    """Plays one episode at a time with a file that `torchgrid export` wrote."""

    def __init__(self, path, env_id=None, seed=0):
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.description = json.loads(self.session.get_modelmeta().custom_metadata_map["torchgrid"])
        if self.description["version"] != 1:
            raise ValueError("this script reads version 1 of the description")
        self.env_id = env_id or next(iter(self.description["tasks"]))
        self.random = np.random.default_rng(seed)
        self.start_episode()

    def start_episode(self):
        """Reset the inputs that come from the step before. A policy may take none of them."""
        self.carried = {"previous_action": -1, "previous_reward": 0.0}
        if "memory" in self.description["inputs"]:
            self.carried["memory"] = np.zeros(self.description["inputs"]["memory"]["shape"][1:])

    def act(self, observation):
        """Select the action for one of MiniGrid's observations."""
        fields = {"observation": observation["image"], "direction": observation["direction"]}
        if "mission" in self.description["inputs"]:
            fields["mission"] = self.encode_mission(observation["mission"])
        fields |= self.carried

        # Give each input its dtype, and a batch dimension of size 1.
        inputs = {
            name: np.asarray(fields[name], spec["dtype"]).reshape(1, *spec["shape"][1:])
            for name, spec in self.description["inputs"].items()
        }
        names = list(self.description["outputs"])
        outputs = dict(zip(names, self.session.run(names, inputs), strict=True))

        logits = outputs["logits"][0]
        if self.description["choice"]["name"] == "sampling":
            # Adding Gumbel noise and taking the highest is the same as sampling from the softmax.
            logits = logits + self.random.gumbel(size=logits.shape)
        action = int(logits.argmax())
        self.carried["previous_action"] = action
        if "next_memory" in outputs:
            self.carried["memory"] = outputs["next_memory"][0]
        return action

    def note_reward(self, reward):
        """Take the reward of the latest action."""
        self.carried["previous_reward"] = reward

    def encode_mission(self, text):
        """Turn a mission's text into the integers of the input `mission`."""
        vocabulary = self.description["vocabulary"]
        if vocabulary is None:  # MiniGrid's tasks have few missions, which are all listed.
            return self.description["tasks"][self.env_id]["missions"][text]
        tokens = [vocabulary.index(word) for word in re.findall(r"\w+", text.lower())]
        _, length = self.description["inputs"]["mission"]["shape"]
        return tokens + [0] * (length - len(tokens))


def play_episode(env, policy, seed):
    """Play one episode, and return its return."""
    observation, _ = env.reset(seed=seed)
    policy.start_episode()
    episode_return = 0.0
    while True:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        policy.note_reward(reward)
        episode_return += reward
        if terminated or truncated:
            return episode_return


def main():
    parser = argparse.ArgumentParser(description="Play the real MiniGrid with an exported policy.")
    parser.add_argument("policy", help="the .onnx file")
    parser.add_argument("--env", help="one of the policy's tasks (default: the first)")
    parser.add_argument("--episodes", type=int, default=100)
    arguments = parser.parse_args()

    policy = ExportedPolicy(arguments.policy, arguments.env)
    env = gymnasium.make(policy.env_id)
    returns = np.array([play_episode(env, policy, seed) for seed in range(arguments.episodes)])
    print(f"success {np.mean(returns > 0):.1%} and mean return {returns.mean():.3f}")


if __name__ == "__main__":
    main()
