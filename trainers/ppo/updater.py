"""Learning: passes of gradient descent over a rollout."""

import torch
from torch import Tensor, nn

from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.trainers import ranks
from torchgrid.trainers.config.schema import Ppo
from torchgrid.trainers.learner import require_finite
from torchgrid.trainers.networks.network import memory_size
from torchgrid.trainers.ppo.adam import FlatAdam
from torchgrid.trainers.ppo.gradients import Chosen, gradients_for
from torchgrid.trainers.ppo.loss import Loss, Minibatch, Weights, ppo_loss
from torchgrid.trainers.ppo.rollout import Rollout


class Updater:
    """Trains a network on rollouts, with Adam. A recurrent one's minibatches are whole sequences.

    Args:
        sim: The `env.sim` that the rollouts come from.
        network: A `Network`, or one of your own that does the same. It is trained in place.
        settings: The `[ppo]` keys.
        random: Draws the minibatches. None is torch's global generator.
        loss: `ppo_loss`, or a function like it.

    Attributes:
        optimizer: It has a `state_dict` and a `load_state_dict`.

    Raises:
        InputError: A rollout has fewer samples than `minibatches`, or no parameter is trained.
    """

    def __init__(
        self,
        sim: Sim,
        network: nn.Module,
        settings: Ppo,
        random: torch.Generator | None = None,
        loss: Loss = ppo_loss,
    ) -> None:
        self._settings, self._random, self._recurrent = settings, random, memory_size(network) > 0
        units = sim.num_envs * (1 if self._recurrent else settings.rollout_steps)
        if settings.minibatches > units:
            raise InputError(f"[ppo] minibatches is {settings.minibatches}, but only {units} fit")
        self.optimizer = FlatAdam(network, sim)
        self._gradients = gradients_for(sim, network, loss, settings.rollout_steps)

    def update(self, rollout: Rollout, advantage: Tensor, left: float = 1.0) -> dict[str, float]:
        """Take a gradient step on each minibatch of each epoch.

        Args:
            rollout: What was collected.
            advantage: `[T, N]`.
            left: The share of the learning rate and the entropy weight that annealing has left.

        Returns:
            The means of the loss's numbers and of `gradient_norm`, and `explained_variance`.

        Raises:
            InputError: A field has the wrong shape, or the loss became NaN or infinite.
        """
        settings, shape = self._settings, rollout.done.shape
        given = rollout.action, rollout.log_prob, rollout.value, advantage, rollout.start
        if any(field.shape != shape for field in given):
            raise InputError(f"the advantages and each field of the rollout must be {[*shape]}")
        if self._recurrent and shape[0] != settings.rollout_steps:
            raise InputError(f"with a memory, a rollout must have {settings.rollout_steps} steps")
        # Compiled code takes its arguments' types and layouts on trust.
        log_prob, value, advantage = (x.detach().to(torch.get_default_dtype()) for x in given[1:4])
        target = advantage + value
        fields = rollout.action.long(), log_prob, advantage, target
        whole = Minibatch(*(field.contiguous().view(-1) for field in fields))
        entropy = settings.entropy * left
        weights = Weights(*map(target.new_tensor, (settings.clip, settings.value_weight, entropy)))
        observed = {k: seen.flatten(0, 1).contiguous() for k, seen in rollout.observed.items()}
        self.optimizer.attach()
        self._gradients.prepare(observed, whole, weights)

        learning_rate, logged, norms = settings.learning_rate * left, [], []
        for _ in range(settings.epochs):
            for numbers in self._gradients.each(self._minibatches(rollout)):
                logged.append(numbers)
                norms.append(self.optimizer.step(learning_rate, settings.max_grad_norm))

        explained = 1 - advantage.var(correction=0) / target.var(correction=0).clamp(min=1e-12)
        others = torch.stack([torch.stack(norms).mean(), explained])
        means = ranks.summed(torch.cat([torch.stack(logged).mean(0), others])) / ranks.count()
        require_finite(means, "the loss")
        names = [*self._gradients.names, "gradient_norm", "explained_variance"]
        return dict(zip(names, means.tolist(), strict=True))

    def _minibatches(self, rollout: Rollout) -> list[Chosen]:
        (steps, rows), device = rollout.done.shape, rollout.done.device
        units = rows if self._recurrent else steps * rows
        order = torch.randperm(units, generator=self._random, device=device)
        parts = order.tensor_split(self._settings.minibatches)
        if not self._recurrent:
            return [Chosen(part, rollout.memory, rollout.start) for part in parts]
        firsts = torch.arange(steps, device=device)[:, None] * rows
        return [
            Chosen((firsts + part).view(-1), rollout.memory[part], rollout.start[:, part])
            for part in parts
        ]
