"""Playing a BabyAI task beside the real one, driven by MiniGrid's bot and by random actions."""

import collections
import contextlib
import random

import numpy as np
from minigrid.envs.babyai.core import verifier
from minigrid.utils.baby_ai_bot import BabyAIBot
from tensordict import TensorDict

import torchgrid
from benchmarks.originals import cut_off

FORWARD, PICKUP, DROP, TOGGLE, DONE = range(2, 7)


def script(env, seed, noise):
    """The bot's actions, but a share `noise` at random. Once the bot has given up, as it does when
    a box is opened, None stands for the expert's action.
    """
    rng, bot, action = random.Random(seed), BabyAIBot(env), None
    while True:
        advice = None
        with contextlib.suppress(Exception), cut_off(0.3):
            advice = bot and int(bot.replan(action))
        bot = None if advice is None else bot
        handling = (PICKUP, DROP, TOGGLE) if env.grid.get(*env.front_pos) or env.carrying else ()
        at_random = rng.choice([0, 1, FORWARD, FORWARD, *handling, *handling, rng.randrange(7)])
        action = at_random if rng.random() < noise else advice
        if verifier.use_done_actions and any(_pending(env.instrs)) and rng.random() < 0.9:
            action = DONE
        yield action


def _pending(instruction, done=False):
    if isinstance(instruction, verifier.ActionInstr):
        yield instruction.lastStepMatch and not done
        return
    for part in "ab":
        finished = getattr(instruction, f"{part}_done") == "success"
        yield from _pending(getattr(instruction, f"instr_{part}"), finished or done)


def play_beside(envs, scripts, most_steps, **options):
    """Compare everything at every step, and count what happened."""
    ours, seen = (
        torchgrid.from_minigrid(envs, **{"compile": False} | options),
        collections.Counter(),
    )
    expert = torchgrid.expert(ours)
    results, going = dict(ours.reset().items()), set(range(len(envs)))
    theirs = {row: (env.gen_obs(), 0, False, False, {}) for row, env in enumerate(envs)}
    for _ in range(most_steps):
        missions, flat = ours.mission_text(results), {k: v.numpy() for k, v in results.items()}
        for row, (observed, reward, terminated, truncated, _) in theirs.items():
            where = f"{envs[row].mission!r} in row {row}, at step {envs[row].step_count}"
            assert np.array_equal(flat["observation"][row], observed["image"]), where
            names = "direction", "terminated", "truncated", "success"
            expected = observed["direction"], terminated, truncated, reward > 0
            assert tuple(flat[name][row].item() for name in names) == expected, where
            assert missions[row] == observed["mission"]
            assert "reward" not in flat or flat["reward"][row] == np.float32(reward), where
            if terminated or truncated:
                going.remove(row)
                seen["won" if reward else "lost" if terminated else "out of time"] += 1
        if not going:
            break
        actions = [next(scripts[row]) if row in going else 0 for row in range(len(envs))]
        if None in actions:
            advice = expert(TensorDict())["action"].tolist()
            actions = [b if a is None else a for a, b in zip(actions, advice, strict=True)]
        results, theirs = ours.sim.advance(actions), {}
        for row in going:
            held = envs[row].carrying
            theirs[row] = envs[row].step(actions[row])
            seen["moved an object"] += bool(held and not envs[row].carrying)
    return +seen
