"""Training tiny runs, and reading a page's data without a browser."""

import base64
import io
import json
import re
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import torchgrid
from torchgrid import trainers

TASK = "MiniGrid-Empty-Random-5x5-v0"  # Within 12 steps, some episodes succeed by chance.
MAX_STEPS = 12
SMALL = {
    "env.compile": False,
    "env.num_envs": 8,
    "env.max_steps": MAX_STEPS,
    "train.total_steps": 512,
    "train.hidden": 16,
    "eval.episodes": 8,
    "eval.curve_episodes": 8,
    "eval.videos": 0,
    "log.progress": False,
}


def train_small(folder, task=TASK, settings=(), **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchgrid.trainers.curve_plot.draw", lambda *_: None)  # which is slow
        trainers.train(task, out=folder, settings=SMALL | dict(settings), **options)
    return folder


def data_block(page, name):
    return json.loads(re.search(rf'<script id="{name}"[^>]*>(.*?)</script>', page.html)[1])


def index_of(page):
    return data_block(page, "index")


def unpack(packed):
    data = zlib.decompress(base64.b64decode(packed["data"]))
    if packed["type"] == "json":
        return json.loads(data)
    return np.frombuffer(data, packed["type"]).reshape(packed["shape"])


def episodes_of(page, policy=0):
    """Yield the summary and the block of each episode that a page shows of a policy."""
    for summary in index_of(page)["policies"][policy]["episodes"]:
        yield summary, data_block(page, f"episode-{summary['block']}")


def series_of(block, agent=0):
    return {one["name"]: unpack(one["values"]) for one in block["agents"][agent]["series"]}


def actions_of(block):
    """Return an episode's actions: `[T]`, or `[T, A]` if it has several agents."""
    by_agent = [unpack(agent["actions"]).astype(np.int64) for agent in block["agents"]]
    return torch.from_numpy(np.stack(by_agent, 1)).squeeze(1)


def atlas_tiles(page):
    """Return the page's tiles as `[tiles, size, size, 3]`."""
    png = base64.b64decode(re.search(r'src="data:image/png;base64,(.*?)"', page.html)[1])
    pixels = np.asarray(Image.open(io.BytesIO(png)))
    size = index_of(page)["atlas"]["tile_size"]
    rows = pixels.reshape(-1, size, pixels.shape[1] // size, size, 3)
    return rows.swapaxes(1, 2).reshape(-1, size, size, 3)


def play_again(policy, task, level_id, actions, **options):
    """Take actions on a level through TorchRL. Return the policy's logits, values and rewards."""
    env = torchgrid.make(task, compile=False, max_steps=MAX_STEPS, **options)
    data = env.reset(level_ids=[int(level_id)])
    steps = []
    for action in actions:
        data[env.action_key] = action[None]
        steps.append(env.step(data))
        data = env.step_mdp(steps[-1])
    rollout = torch.stack(steps, 1)
    rollout.names = [None, "time"]
    with torch.no_grad():
        logits, values = policy.logits_and_value(rollout)
    return logits[0], values[0], rollout["next"][env.reward_key][0].squeeze(-1)
