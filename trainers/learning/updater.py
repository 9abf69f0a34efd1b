"""Learning: passes of gradient descent over a rollout."""

from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.engine.programs import named
from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.trainers import ranks
from torchgrid.trainers.acting.rollout import Rollout
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.learning.adam import FlatAdam
from torchgrid.trainers.learning.extra_loss import ExtraLoss, WithExtraLoss
from torchgrid.trainers.learning.gradients import Chosen, gradients_for
from torchgrid.trainers.learning.minibatch import Loss, Minibatch, Weights, require_finite
from torchgrid.trainers.networks.network import is_built_in, memory_size
from torchgrid.trainers.seeding import on_device


class Updater:
    """Trains a network on rollouts, with Adam. A recurrent one's minibatches are whole sequences.

    Args:
        sim: The `env.sim` that the rollouts come from.
        network: A `Network`, or one of your own that does the same. It is trained in place.
        settings: Of which it reads `rollout_steps`, `epochs`, `minibatches`, `learning_rate` and
            `max_grad_norm`.
        random: Draws the minibatches. None is torch's global generator.
        loss: From the logits `[actions, B]`, the values `[B]`, a `Minibatch` and `Weights`, to the
            loss and by name the numbers to log.
        extra: A further loss of the `Samples`. If it is a module, its parameters are trained too.
        pure: The loss uses tensor ops alone and reads nothing but its arguments, so it may be
            compiled together with the built-in network.

    Attributes:
        optimizer: It has a `state_dict` and a `load_state_dict`.

    Raises:
        InputError: A rollout has fewer samples than `minibatches`, or no parameter is trained.
    """

    def __init__(
        self,
        sim: Sim,
        network: nn.Module,
        settings: RolloutSettings,
        random: torch.Generator | None = None,
        *,
        loss: Loss,
        extra: ExtraLoss | None = None,
        pure: bool = False,
    ) -> None:
        self._settings, self._random, self._recurrent = settings, random, memory_size(network) > 0
        units = sim.num_envs * (1 if self._recurrent else settings.rollout_steps)
        if settings.minibatches > units:
            raise InputError(f"minibatches is {settings.minibatches}, but only {units} fit")
        both = nn.ModuleList([network, extra]) if isinstance(extra, nn.Module) else network
        self.optimizer = FlatAdam(both, sim)
        self._gradients = (
            gradients_for(sim, network, loss, settings.rollout_steps, pure)
            if extra is None
            else WithExtraLoss(network, loss, extra)
        )
        # A user's network or loss may read values or keep state, so it is never captured.
        plain = is_built_in(network) and pure and extra is None and ranks.count() == 1
        self._graph = sim.graphed("the update", self._descend, plain)

    def update(self, rollout: Rollout, advantage: Tensor, left: float = 1.0) -> dict[str, float]:
        """Take a gradient step on each minibatch of each epoch.

        Args:
            rollout: What was collected.
            advantage: `[T, N]`. Added to the rollout's `value`, it gives the loss its `target`.
            left: What annealing has left of the learning rate, as a share.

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
        fields = rollout.action.long(), log_prob, advantage, advantage + value
        weights, random = self._weights(left), on_device(self._random, advantage.device)
        units = shape[1] if self._recurrent else shape.numel()
        orders = [
            torch.randperm(units, generator=random, device=advantage.device)
            for _ in range(settings.epochs)
        ]
        steps, learning_rate = settings.epochs * settings.minibatches, settings.learning_rate * left
        self._observed = [*rollout.observed]
        if isinstance(self._gradients, WithExtraLoss):
            self._gradients.rollout = rollout
        self.optimizer.attach()
        means = self._graph(
            self.optimizer.schedule(steps, learning_rate, settings.max_grad_norm),
            torch.stack(orders),
            rollout.memory,
            rollout.start,
            *(field.contiguous().view(-1) for field in fields),
            *(advantage.new_full((), weight) for weight in weights),
            *(seen.flatten(0, 1).contiguous() for seen in rollout.observed.values()),
        )
        means = ranks.summed(means).cpu() / ranks.count()
        require_finite(means, "the loss")
        names = [*self._gradients.names, "gradient_norm", "explained_variance"]
        return dict(zip(names, means.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Give the optimiser's state, for a checkpoint.

        Returns:
            Tensors and plain values.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        self.optimizer.load_state_dict(state)

    def _weights(self, left: float) -> tuple[float, ...]:
        return (0.0,) * len(Weights._fields)

    def _descend(
        self, schedule: Tensor, orders: Tensor, memory: Tensor, starts: Tensor, *flat: Tensor
    ) -> Tensor:
        """Take every gradient step of an update, and return the means to log. `orders` has the
        order of the samples, or of the sequences, in each epoch.
        """
        fields, weights, observed = named(flat, Minibatch._fields, Weights._fields, self._observed)
        whole, numbers, logged, norms = Minibatch(**fields), iter(schedule), [], []
        self._gradients.prepare(observed, whole, Weights(**weights))
        for order in orders:
            for row in self._gradients.each(self._minibatches(order, memory, starts)):
                logged.append(row)
                norms.append(self.optimizer.step(next(numbers)))
        unexplained, spread = (x.var(correction=0) for x in (whole.advantage, whole.target))
        others = [torch.stack(norms).mean(), 1 - unexplained / spread.clamp(min=1e-12)]
        return torch.cat([torch.stack(logged).mean(0), torch.stack(others)])

    def _minibatches(self, order: Tensor, memory: Tensor, starts: Tensor) -> list[Chosen]:
        parts, (steps, rows) = order.tensor_split(self._settings.minibatches), starts.shape
        if not self._recurrent:
            return [Chosen(part, memory, starts) for part in parts]
        firsts = torch.arange(steps, device=order.device)[:, None] * rows
        return [Chosen((firsts + part).view(-1), memory[part], starts[:, part]) for part in parts]
