"""A loss of the user's that is added to the algorithm's, and what it is given."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers.acting.rollout import Rollout
from torchgrid.trainers.learning.gradients import Chosen, Gradients
from torchgrid.trainers.learning.minibatch import Loss, Minibatch
from torchgrid.trainers.networks.fast.first_layers import rows_of
from torchgrid.trainers.networks.network import Network, outputs_of


class Samples(NamedTuple):
    """A minibatch, for the `loss=` of `train`. Each tensor is `[B, ...]`.

    Attributes:
        observed: By name, what each step acted on.
        next_observed: What followed it. Where `done`, it is the next episode's first.
        action: The action taken.
        reward: The reward, with any bonus.
        done: Whether the episode ended.
        logits: The network's logits, with their gradient.
        value: The network's value, with its gradient.
        features: The built-in network's last hidden layer, or None for a network of your own.
    """

    observed: Fields
    next_observed: Fields
    action: Tensor
    reward: Tensor
    done: Tensor
    logits: Tensor
    value: Tensor
    features: Tensor | None


ExtraLoss = Callable[[Samples], Tensor]


class WithExtraLoss(Gradients):
    rollout: Rollout

    def __init__(self, network: nn.Module, loss: Loss, extra: ExtraLoss) -> None:
        super().__init__(network, loss)
        self._extra = extra

    def each(self, minibatches: Sequence[Chosen]) -> Iterator[Tensor]:
        whole = self.rollout
        following = {name: value.flatten(0, 1) for name, value in whole.next_observed.items()}
        for samples, memory, starts in minibatches:
            observed = rows_of(self._observed, samples)
            with self._noting_features() as features:
                outputs = outputs_of(self._network, observed, memory, starts)[0]
            batch = Minibatch(*(field[samples] for field in self._rollout))
            loss, logged = self._of(outputs, batch, self._weights)
            steps = batch.action, whole.reward.flatten()[samples], whole.done.flatten()[samples]
            heads = outputs[:-1].T, outputs[-1], features[-1]
            extra = self._extra(Samples(observed, rows_of(following, samples), *steps, *heads))
            if not isinstance(extra, Tensor) or extra.dim():
                raise InputError("loss= must return a tensor of one number, such as a mean")
            (loss + extra).backward()
            self.names.append("extra_loss")
            yield torch.cat([logged, extra.detach()[None]])

    @contextlib.contextmanager
    def _noting_features(self) -> Iterator[list[Tensor | None]]:
        features: list[Tensor | None] = [None]
        with contextlib.ExitStack() as undo:
            if isinstance(self._network, Network):
                head = self._network.head
                undo.enter_context(head.register_forward_pre_hook(lambda _, x: features.extend(x)))
            yield features
