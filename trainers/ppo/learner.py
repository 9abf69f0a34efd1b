"""Proximal policy optimisation: roll out, estimate advantages, update."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from torchgrid.engine.rows import true_rows
from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.game import Fields, State
from torchgrid.game.overrides import parts_of
from torchgrid.levels.samplers import LevelReplay
from torchgrid.trainers import ranks
from torchgrid.trainers.config.schema import Ppo
from torchgrid.trainers.learner import derived_seed, require_finite
from torchgrid.trainers.networks.network import Network, act, memory_size, sample


def advantages(rollout: Fields, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates `[T, N]`.

    `next_value` is of the true next observation, so an episode cut by the time limit still counts
    its future, and only one that terminated does not.
    """
    future = gamma * rollout["next_value"] * ~rollout["terminated"]
    errors = rollout["reward"] + future - rollout["value"]
    carried = gamma * gae_lambda * ~rollout["done"]
    for t in reversed(range(len(errors) - 1)):
        errors[t] += carried[t] * errors[t + 1]
    return errors


class PpoLearner:
    def __init__(self, sim: Sim, network: nn.Module, settings: Ppo, seed: int) -> None:
        self.network = network
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(
            network.parameters(), eps=1e-5, fused=True
        )
        self._sim, self._settings = sim, settings
        rows, device = sim.num_envs, sim.device
        self._recurrent = memory_size(network) > 0
        units = rows if self._recurrent else rows * settings.rollout_steps
        if settings.minibatches > units:
            raise InputError(f"[ppo] minibatches is {settings.minibatches}, but only {units} fit")
        if settings.rollout_steps * rows * sim.sample["observation"].nbytes > 2**34:
            raise InputError(
                "a rollout is over 16 GiB: lower [env] num_envs or [ppo] rollout_steps"
            )

        self._names = list(sim.sample)
        self._random = torch.Generator(device).manual_seed(derived_seed(seed, ranks.rank(), 1))
        self._memory = torch.zeros(rows, memory_size(network), device=device)
        self._starts = torch.ones(rows, dtype=torch.bool, device=device)
        cells = sim.shape[0] * sim.shape[1] if settings.bonus else 0
        self._visited = torch.zeros(rows, cells, dtype=torch.bool, device=device)

    def update(self, progress: float) -> tuple[int, dict[str, float]]:
        settings = self._settings
        left = 1 - progress if settings.anneal else 1.0
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * left
        first_memory = self._memory

        rollout = self._roll_out(settings.bonus * left)
        rollout["advantage"] = advantages(rollout, settings.gamma, settings.gae_lambda)
        if isinstance(self._sim.sampler, LevelReplay):
            self._sim.sampler.update(rollout["level_id"], rollout["advantage"].abs())
        losses = self._learn(rollout, first_memory, settings.entropy * left)
        return rollout["done"].numel() * ranks.count(), _episode_means(rollout) | losses

    @torch.no_grad()
    def _roll_out(self, bonus: float) -> Fields:
        """Each field `[T, N, ...]`."""
        sim, steps, observed = self._sim, [], self._sim.observe()
        shape = self._settings.rollout_steps, sim.num_envs
        for uniform in torch.rand(shape, generator=self._random, device=sim.device):
            starts = self._starts
            logits, value, self._memory = act(self.network, observed, self._memory, starts[None])
            action = sample(logits, uniform)
            if bonus:
                self._visit(starts)
            out = sim.step(action)
            self._starts = out["done"].view(-1)

            step = {name: out[name].view(-1) for name in out.keys() - observed.keys()}
            if bonus:
                step["reward"] = step["reward"] + bonus * (self._unvisited() & ~self._starts)
            step["last_value"] = self._value_at_limit(step["truncated"] & ~step["terminated"])
            steps.append(
                observed
                | step
                | {"action": action, "logits": logits, "value": value, "start": starts}
            )
            observed = {name: out[name] for name in self._names}

        rollout = {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
        final = act(self.network, observed, self._memory, self._starts[None])[1]
        following = torch.cat([rollout["value"][1:], final[None]])
        rollout["next_value"] = torch.where(rollout["done"], rollout["last_value"], following)
        return rollout

    def _value_at_limit(self, cut: Tensor) -> Tensor:
        """The value `[N]` of the last observation in the rows whose time ran out."""
        value, rows = cut.float(), true_rows(cut)
        if len(rows):
            last = {name: field[rows] for name, field in self._sim.last_observation().items()}
            value[rows] = act(self.network, last, self._memory[rows], ~cut[None, rows])[1]
        return value

    def _position(self) -> Tensor:
        sim = self._sim
        return parts_of(sim.game).vision.acting(State.of(sim.world, sim.shape))[:, None]

    def _visit(self, starts: Tensor) -> None:
        self._visited.index_fill_(0, true_rows(starts), False)
        self._visited.scatter_(1, self._position(), True)

    def _unvisited(self) -> Tensor:
        return ~self._visited.gather(1, self._position()).view(-1)

    def _learn(
        self, rollout: Fields, first_memory: Tensor, entropy_weight: float
    ) -> dict[str, float]:
        settings, (steps, rows) = self._settings, rollout["done"].shape
        flat = {name: field.flatten(0, 1) for name, field in rollout.items()}
        targets = flat["advantage"] + flat["value"]
        old_log_probs = (
            flat["logits"].T.contiguous().log_softmax(0).gather(0, flat["action"][None])[0]
        )
        alike = self._first_alike(flat)
        device, totals = targets.device, []

        for _ in range(settings.epochs):
            units = rows if self._recurrent else steps * rows
            order = torch.randperm(units, generator=self._random, device=device)
            for chosen in order.tensor_split(settings.minibatches):
                batch, memory, starts = chosen, first_memory, rollout["start"]
                if self._recurrent:  # whole sequences
                    batch = (torch.arange(steps, device=device)[:, None] * rows + chosen).view(-1)
                    memory, starts = first_memory[chosen], starts[:, chosen]
                inputs, spread = (
                    (batch, None) if alike is None else _distinct(alike[batch], len(alike))
                )
                observed = {name: flat[name].index_select(0, inputs) for name in self._names}
                logits, value, _ = act(self.network, observed, memory, starts)
                log_probs = logits.T.contiguous().log_softmax(0)
                entropy = -(log_probs.exp() * log_probs).sum(0)
                if spread is None:
                    log_prob = log_probs.gather(0, flat["action"][batch][None])[0]
                else:
                    taken = flat["action"][batch] * len(inputs) + spread
                    log_prob = log_probs.view(-1).index_select(0, taken)
                    value, entropy = value.index_select(0, spread), entropy.index_select(0, spread)

                advantage = flat["advantage"][batch]
                advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
                ratio = (log_prob - old_log_probs[batch]).exp()
                clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
                policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
                value_loss = nn.functional.mse_loss(value, targets[batch])
                entropy = entropy.mean()
                self._descend(
                    policy_loss + settings.value_weight * value_loss - entropy_weight * entropy
                )
                totals.append(torch.stack([policy_loss, value_loss, entropy]).detach())

        means = ranks.summed(torch.stack(totals).mean(0)) / ranks.count()
        require_finite(means, "the loss")
        return dict(zip(("policy_loss", "value_loss", "entropy"), means.tolist(), strict=True))

    def _first_alike(self, flat: Fields) -> Tensor | None:
        """For each step, a step of the rollout with the same observation.

        Small views repeat so often that the network need see only a fraction of a minibatch. A
        user's network might have dropout or batch statistics, so it sees every step.
        """
        if type(self.network) is not Network or self._recurrent:
            return None
        fields = [flat[name].reshape(len(flat["done"]), -1).byte() for name in self._names]
        content = torch.cat(fields, 1)
        if content.shape[1] > 1024:
            return None
        words = nn.functional.pad(content, (0, -content.shape[1] % 8)).view(torch.int64)
        salts = torch.arange(words.shape[1], device=words.device) * 0x2545F4914F6CDD1D
        words = (words ^ salts) * 0x5851F42D4C957F2D
        keys, group = (
            ((words ^ (words >> 29)) * 0x14057B7EF767814F).sum(1).unique(return_inverse=True)
        )
        steps = torch.arange(len(group), device=group.device)
        return keys.scatter_reduce(0, group, steps, "amin", include_self=False)[group]

    def _descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        parameters = [p for p in self.network.parameters() if p.grad is not None]
        if ranks.count() > 1:
            gradients = [p.grad for p in parameters if p.grad is not None]
            mean = ranks.summed(nn.utils.parameters_to_vector(gradients)) / ranks.count()
            nn.utils.vector_to_parameters(mean, gradients)
        nn.utils.clip_grad_norm_(parameters, self._settings.max_grad_norm, foreach=True)
        self.optimizer.step()

    def own_state(self) -> dict[str, Any]:
        return {
            "environments": self._sim.get_state().to_dict(),
            "random": self._random.get_state(),
            "memory": self._memory,
            "starts": self._starts,
            "visited": self._visited,
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        sim = self._sim
        sim.set_state(TensorDict(state["environments"], [sim.num_envs], device=sim.device))
        self._random.set_state(state["random"])
        self._memory, self._starts, self._visited = (
            state[name].to(sim.device) for name in ("memory", "starts", "visited")
        )


def _distinct(indices: Tensor, below: int) -> tuple[Tensor, Tensor]:
    """As `unique` with its inverse, without the sort."""
    present = indices.new_zeros(below).index_fill_(0, indices, 1)
    return present.nonzero().view(-1), present.cumsum(0)[indices] - 1


def _episode_means(rollout: Fields) -> dict[str, float]:
    """Over the episodes that ended in this rollout, on all ranks."""
    done = rollout["done"]
    sums = [
        (rollout[key] * done).sum().float()
        for key in ("done", "episode_reward", "success", "step_count")
    ]
    episodes, *totals = ranks.summed(torch.stack(sums)).tolist()
    names = ("mean_return", "success_rate", "mean_length")
    means = (
        {name: total / episodes for name, total in zip(names, totals, strict=True)}
        if episodes
        else {}
    )
    return {"episodes": int(episodes), **means}
