"""PPO on XLand-MiniGrid with the rollout and the update in one `jit`. Run in the peers' venv.

Usage: python jax_ppo.py MEMORY FIRST_LAYER EPOCHS. For each batch size on its input, it prints a
line that ends in the steps per CPU-second of one short run. With a fourth argument it trains for so
many updates instead, and prints the mean return of the last, which shows that it learns.

The batch shape, layer sizes and loss are torchgrid's defaults. The arguments are the choices that
decide its speed:

- MEMORY: none, gru, lstm or min_gru.
- FIRST_LAYER: `product` multiplies one-hot cells by the weights; `lookup` sums a row for each cell.
- EPOCHS: passes over each rollout. torchgrid's defaults make 2, and its recipe 1.

Resets are pooled: it makes a level for each row in each rollout, so a row that ends twice repeats
its level. XLand's own wrapper would make one for every row at every step.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import xminigrid
from xminigrid.core.constants import NUM_COLORS, NUM_TILES

STEPS, MINIBATCHES, WIDTH = 32, 4, 64
GAMMA, LAMBDA, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.97, 0.95, 0.2, 0.5, 0.01
CLASSES = NUM_TILES + NUM_COLORS
GATES = {"min_gru": 2, "gru": 3, "lstm": 4}
Tree = Any


class Trainer:
    def __init__(self, task: str, memory: str, first_layer: str, epochs: str) -> None:
        self.memory, self.first_layer, self.epochs = memory, first_layer, int(epochs)
        self._game = xminigrid.make(task)
        self._optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(5e-3, eps=1e-5))

    def start(self, key: Any, rows: int) -> Tree:
        env, parameters = self._game
        cells, keys = parameters.view_size**2, iter(jax.random.split(key, 9))

        def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> Tree:
            weight = jax.nn.initializers.orthogonal(gain)(next(keys), (inputs, outputs))
            return weight, jnp.zeros(outputs)

        weights = {
            "cells": jax.random.normal(next(keys), (cells * CLASSES, WIDTH)) / (2 * cells) ** 0.5,
            "direction": linear(4, WIDTH),
            "hidden": linear(WIDTH, WIDTH),
            "head": linear(WIDTH, env.num_actions(parameters) + 1, 0.01),
        }
        if self.memory != "none":
            weights["input"] = linear(WIDTH, GATES[self.memory] * WIDTH, 1)
        if self.memory in ("gru", "lstm"):
            weights["memory"] = linear(WIDTH, GATES[self.memory] * WIDTH, 1)
        memory = jnp.zeros((rows, {"none": 0, "lstm": 2}.get(self.memory, 1) * WIDTH))
        playing = self._reset(next(keys), rows), memory, jnp.ones(rows, bool)
        return (weights, self._optimizer.init(weights)), playing, next(keys)

    def update(self, state: Tree) -> tuple[Tree, Any]:
        """The next state, and the mean return of the episodes that ended."""
        learning, playing, key = state
        key, *keys = jax.random.split(key, 3)
        first_memory = playing[1]
        playing, rollout = self._collect(learning[0], playing, keys[0])
        returns = rollout["reward"].sum() / rollout["done"].sum()
        data = {k: rollout[k] for k in ("seen", "start", "action", "log_prob", "advantage")}
        data["target"] = rollout["advantage"] + rollout["value"]
        if self.memory == "none":  # single steps, and not whole sequences
            data = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), data)
            first_memory = jnp.zeros((data["start"].size, 0))

        def descend(learning: Tree, chosen: Any) -> tuple[Tree, None]:
            weights, moments = learning
            batch = jax.tree.map(lambda x: x[:, chosen], data)
            gradients = jax.grad(self._loss)(weights, batch, first_memory[chosen])
            changes, moments = self._optimizer.update(gradients, moments)
            return (optax.apply_updates(weights, changes), moments), None

        units = len(first_memory)
        orders = [jax.random.permutation(k, units) for k in jax.random.split(keys[1], self.epochs)]
        minibatches = jnp.stack(orders).reshape(self.epochs * MINIBATCHES, -1)
        return (jax.lax.scan(descend, learning, minibatches)[0], playing, key), returns

    def _reset(self, key: Any, rows: int) -> Tree:
        env, parameters = self._game
        return jax.vmap(env.reset, (None, 0))(parameters, jax.random.split(key, rows))

    def _network(self, weights: Tree, seen: Tree, memory: Any, starts: Any) -> Tree:
        """Logits and values `[T, N, ...]`, and the last memory."""
        image, direction = seen
        tile, colour = jnp.moveaxis(image.reshape(starts.size, -1, 2).astype(jnp.int32), 2, 0)
        if self.first_layer == "product":
            hot = jax.nn.one_hot(tile, CLASSES) + jax.nn.one_hot(colour + NUM_TILES, CLASSES)
            features = hot.reshape(starts.size, -1) @ weights["cells"]
        else:
            features = _look_up(weights["cells"], (tile * NUM_COLORS + colour).T)
        features = features.reshape(*starts.shape, WIDTH)
        features += _linear(weights["direction"], jax.nn.one_hot(direction, 4))
        features = jax.nn.relu(features)

        def remember(memory: Any, step: Tree) -> Tree:
            given, start = step
            memory = jnp.where(start[:, None], 0, memory)
            if self.memory == "lstm":
                gates = given + memory[:, :WIDTH] @ weights["memory"][0]
                write, keep, show = jnp.split(jax.nn.sigmoid(gates[:, WIDTH:]), 3, 1)
                cell = keep * memory[:, WIDTH:] + write * jnp.tanh(gates[:, :WIDTH])
                output = show * jnp.tanh(cell)
                return jnp.concatenate([output, cell], 1), output
            if self.memory == "gru":
                own = _linear(weights["memory"], memory)
                reset, keep = jnp.split(jax.nn.sigmoid((given + own)[:, : 2 * WIDTH]), 2, 1)
                new = jnp.tanh(given[:, 2 * WIDTH :] + reset * own[:, 2 * WIDTH :])
            else:
                keep, new = jax.nn.sigmoid(given[:, :WIDTH]), given[:, WIDTH:]
            memory = new + keep * (memory - new)
            return memory, memory

        if self.memory != "none":
            given = _linear(weights["input"], features)
            memory, remembered = jax.lax.scan(remember, memory, (given, starts))
            features += remembered
        output = _linear(weights["head"], jax.nn.relu(_linear(weights["hidden"], features)))
        return output[..., :-1], output[..., -1], memory

    def _collect(self, weights: Tree, playing: Tree, key: Any) -> tuple[Tree, Tree]:
        env, parameters = self._game
        pool_key, *keys = jax.random.split(key, STEPS + 1)
        pool = self._reset(pool_key, len(playing[2]))

        def look(timestep: Tree, memory: Any, start: Any) -> Tree:
            seen = timestep.observation, timestep.state.agent.direction
            logits, value, memory = self._network(weights, seen, memory, start[None])
            return seen, logits[0], value[0], memory

        def step(playing: Tree, key: Any) -> tuple[Tree, Tree]:
            seen, logits, value, memory = look(*playing)
            action = jax.random.categorical(key, logits)
            timestep = jax.vmap(env.step, (None, 0, 0))(parameters, playing[0], action)
            done, reward = timestep.last(), timestep.reward
            timestep = jax.vmap(lambda *a: jax.lax.cond(a[0], lambda: a[1], lambda: a[2]))(
                done, pool, timestep
            )
            stored = {"seen": seen, "start": playing[2], "action": action, "value": value}
            stored |= {"log_prob": _taken(jax.nn.log_softmax(logits), action)}
            return (timestep, memory, done), stored | {"reward": reward, "done": done}

        def estimate(later: Tree, now: Tree) -> Tree:
            (advantage, next_value), (reward, value, done) = later, now
            advantage = reward - value + GAMMA * ~done * (next_value + LAMBDA * advantage)
            return (advantage, value), advantage

        playing, rollout = jax.lax.scan(step, playing, jnp.stack(keys))
        last = look(*playing)[2]
        series = rollout["reward"], rollout["value"], rollout["done"]
        _, advantage = jax.lax.scan(estimate, (jnp.zeros_like(last), last), series, reverse=True)
        return playing, rollout | {"advantage": advantage}

    def _loss(self, weights: Tree, batch: Tree, memory: Any) -> Any:
        logits, value, _ = self._network(weights, batch["seen"], memory, batch["start"])
        log_probs, advantage = jax.nn.log_softmax(logits), batch["advantage"]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = jnp.exp(_taken(log_probs, batch["action"]) - batch["log_prob"])
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage).mean()
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
        error = ((value - batch["target"]) ** 2).mean()
        return VALUE_WEIGHT * error - gain - ENTROPY_WEIGHT * entropy


def _linear(layer: Tree, inputs: Any) -> Any:
    return inputs @ layer[0] + layer[1]


def _look_up(weight: Any, codes: Any) -> Any:
    """A scan over the cells, which XLA runs several times as fast as one gather and a sum."""
    weight = weight.reshape(len(codes), CLASSES, WIDTH)
    tables = weight[:, :NUM_TILES, None] + weight[:, None, NUM_TILES:]

    def add(total: Any, cell: Tree) -> Tree:
        return total + cell[0].at[cell[1]].get(mode="promise_in_bounds"), None

    first = jnp.zeros((codes.shape[1], WIDTH))
    return jax.lax.scan(add, first, (tables.reshape(len(codes), -1, WIDTH), codes))[0]


def _taken(log_probs: Any, action: Any) -> Any:
    return (log_probs * jax.nn.one_hot(action, log_probs.shape[-1])).sum(-1)


def updates(trainer: Trainer, rows: int) -> Callable[[], float]:
    """Each call is one update, and gives its mean return."""
    update = jax.jit(trainer.update, donate_argnums=0)
    state = jax.jit(trainer.start, static_argnums=1)(jax.random.key(0), rows)

    def run() -> float:
        nonlocal state
        state, returns = update(state)
        jax.block_until_ready(state)
        return float(returns)

    run()  # the first result's types differ from a reset's, so it compiles twice
    return run


def _timed(trainer: Trainer, rows: int) -> Callable[[], int]:
    run = updates(trainer, rows)

    def work() -> int:
        run()
        return STEPS * rows

    return work


if __name__ == "__main__":
    from peer import serve

    if len(sys.argv) > 4:
        update = updates(Trainer("MiniGrid-DoorKey-5x5", *sys.argv[1:4]), 256)
        print([update() for _ in range(int(sys.argv[4]))][-1])
    else:
        serve(functools.partial(_timed, Trainer("MiniGrid-DoorKey-8x8", *sys.argv[1:4])))
