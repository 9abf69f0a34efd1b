"""What is pinned of a release. `write.py` runs this under the release, and the tests under today's
code, so it uses public names alone.
"""

import hashlib
from pathlib import Path

import torch

import torchgrid

FILES = Path(__file__).with_name("files")
DOOR_KEY, OBSTACLES = "MiniGrid-DoorKey-5x5-v0", "MiniGrid-Dynamic-Obstacles-6x6-v0"
SNAKE = "GridWorlds-Snake-v0"
SMALL_AND_LARGE = "#####\n#A.F#\n#...#\n#####\n\n######\n#AF..#\n#....#\n#....#\n######"

SNAPSHOTS = {
    "obstacles": (OBSTACLES, None),
    "boxes": ("MiniGrid-ObstructedMaze-1Dlh-v0", None),
    "fetch": ("MiniGrid-Fetch-5x5-N2-v0", None),
    "snake": (SNAKE, None),
    "padded": (SNAKE, SMALL_AND_LARGE),
}
"""Each id, with its drawn levels if it has any."""

_SMALL = {"env.compile": False, "train.hidden": "4", "eval.episodes": 0, "log.progress": False}
_PPO = _SMALL | {"env.num_envs": 4, "ppo.rollout_steps": 8, "train.total_steps": 128}
RUNS = {
    "ppo": _PPO | {"ppo.bonus": 0.02},
    "recurrent": _PPO | {"train.recurrent": True},
    "es": _SMALL
    | {"train.algo": "es", "es.population": 8, "es.horizon": 4, "train.total_steps": 128}
    | {"es.weight_decay": 0.1},
}

SECOND, MADE_IN = FILES.with_name("second"), "/tmp/torchgrid-release"
_SCORED = _SMALL | {"eval.episodes": 4, "eval.curve_episodes": 2, "eval.videos": 0}
_SCORED |= {"env.id": DOOR_KEY, "env.max_steps": 12, "env.num_envs": 4}
_SCORED |= {"ppo.rollout_steps": 8, "train.total_steps": 128}
SECOND_RUNS = {
    "recipe": (_SCORED, {}),
    "replay": (_SCORED | {"ppo.level_replay": True, "env.split": "train"}, {}),
    "curriculum": (_SCORED | {"ppo.level_replay": True, "ppo.replay_levels": 4}, {}),
    "mixture": (_SCORED | {"env.id": f"{DOOR_KEY},MiniGrid-Empty-5x5-v0"}, {}),
    "reward": (_SCORED, {"reward": lambda rollout: rollout.reward + (rollout.action == 2)}),
    "es": (_SCORED | {"train.algo": "es", "es.population": 8, "es.horizon": 4}, {}),
    "clone": (_SCORED | {"train.algo": "bc", "bc.data": "demos", "ppo.minibatches": 2}, {}),
}
"""The settings and the own code of each run of 2c56405."""


def environment(env_id, text=None, rows=4, **options):
    levels = text and torchgrid.parse_levels(text)
    env = torchgrid.make(env_id, rows, seed=3, compile=False, levels=levels, **options)
    env.reset()
    return env


def actions(env, steps):
    """From a hash, which no version of torch can change."""
    rows = env.batch_size[0]
    drawn = torch.tensor(list(hashlib.shake_128(b"actions").digest(steps * rows)))
    return drawn.view(steps, rows) % env.action_spec.space.n


def digest(results):
    """Of every name, type, shape and value."""
    hashed = hashlib.sha256()
    for fields in results:
        for name, value in sorted(fields.items()):
            hashed.update(f"{name}{value.dtype}{tuple(value.shape)}".encode())
            hashed.update(value.numpy().tobytes())
    return hashed.hexdigest()[:16]


def played(env, steps, restart=True):
    step, results = env.sim.step if restart else env.sim.advance, [env.sim.observe()]
    for action in actions(env, steps):
        results += [step(action), env.sim.last_observation()]
    return results


def trajectory(game):
    """The game's own view and time limit, and then whole boards through many resets."""
    own = played(environment(game, rows=8), 24)
    whole = played(environment(game, rows=8, view="full", max_steps=2), 6)
    return digest(own + whole)


def continuation(env, text):
    """With drawn levels it stops at each episode's end, since later ones have been corrected."""
    return digest(played(env, 30, restart=text is None))


def bank_texts(levels):
    sampler = torchgrid.samplers.InOrder(len(levels))
    env = torchgrid.make(DOOR_KEY, len(levels), compile=False, levels=levels, sampler=sampler)
    env.reset()
    return [env.state_text(row) for row in range(len(levels))]


def outputs(policy):
    """What a loaded policy's network makes of some observations."""
    observed, network = environment(DOOR_KEY).sim.observe(), policy.module.network
    memory = (torch.ones(4, network.memory_size), torch.zeros(1, 4, dtype=torch.bool))
    results = network(observed, *memory) if network.memory_size else network(observed)
    return torch.cat([part.flatten() for part in results]).tolist()
