"""`Learner`, which runs and trains a bonus's network as fast as the trainers do their policy.

It uses the same parts as `Updater`: the compiled gradient, and Adam as one compiled function. A
*guard* watches the network and the loss, and falls back to eager code if their Python code changes.
`Fields` is a dict of tensors by name, and `ranks` communicates between the processes of torchrun.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.compiler._inductor import openblas
from torchgrid.compiler.safety.guard import CompileGuard
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers import ranks
from torchgrid.trainers.bonuses.compiled_forward import CompiledForward
from torchgrid.trainers.fast.compiled_gradient import CompiledGradients
from torchgrid.trainers.fast.deduplication import (
    ObservationHasher,
    group_duplicates,
    select_samples,
)
from torchgrid.trainers.networks.observation import flatten_batch
from torchgrid.trainers.update.adam import FlatAdam
from torchgrid.trainers.update.gradients import EagerGradients, Gradients, MinibatchSelection
from torchgrid.trainers.update.minibatch import Coefficients, NoCoefficients, require_finite
from torchgrid.trainers.update.objective import Objective
from torchgrid.validation import check_int


class Learner:
    """Runs a network on observations, and trains it with Adam on random samples of them.

    On the CPU both are compiled, and equal observations are computed only once. On a GPU both run
    eager. Under torchrun, every process starts from the same weights and takes the same steps,
    along the mean of their gradients. Checkpoints hold the weights and Adam's state.

    Args:
        sim: The environments that the observations come from.
        network: A module from an observation's fields `[B, ...]` to one tensor `[B, ...]`. Each
            output must depend on its own observation alone, which rules out batch normalisation.
        loss: A function from the network's outputs to a scalar, as `fit` describes. If it is a
            module, it is trained too.
        learning_rate: Adam's learning rate.
        batch_size: The number of samples in each gradient step.
        steps: The number of gradient steps in each call of `fit`.
        max_grad_norm: The norm to which the gradient is clipped.

    Raises:
        InputError: No parameter requires a gradient, or a number is out of range.
    """

    not_saved = (
        *("learning_rate", "max_grad_norm", "_batch_size", "_steps"),  # They come from settings.
        *("_sim", "_hasher", "_forward_guard", "_gradient_guards"),
    )

    def __init__(
        self,
        sim: Simulator,
        network: nn.Module,
        loss: Callable[..., Tensor],
        *,
        learning_rate: float = 1e-3,
        batch_size: int = 512,
        steps: int = 1,
        max_grad_norm: float = math.inf,
    ) -> None:
        self.network = network
        self.loss = loss
        self.learning_rate = learning_rate
        self.max_grad_norm = max_grad_norm
        self._batch_size = check_int("batch_size", batch_size, 1, 2**24)
        self._steps = check_int("steps", steps, 1, 2**16)
        self._sim = sim

        trained = nn.ModuleList(part for part in (network, loss) if isinstance(part, nn.Module))
        trained.to(sim.device)
        trained.load_state_dict(ranks.broadcast(trained.state_dict()))
        self.optimizer = FlatAdam(trained, sim.compile_context)

        self._hasher = ObservationHasher(sim, sim.sample) if sim.device.type == "cpu" else None
        self._forward_guard: CompileGuard[CompiledForward] | None = None
        self._gradient_guards: dict[Any, CompileGuard[Gradients]] = {}  # By the data's signature.
        if self._compiles:
            build = functools.partial(CompiledForward, sim, network)
            self._forward_guard = CompileGuard(
                "a bonus's network", {"network": network}, build, sim.device
            )

    @torch.no_grad()
    def predict(self, observed: Fields) -> Tensor:
        """Run the network without gradients.

        Args:
            observed: An observation's fields with any leading dimensions, such as `[T, N, ...]`.

        Returns:
            The network's outputs, with the same leading dimensions.

        Raises:
            InputError: The fields are not those of the environments' observations.
        """
        flat_observed, batch_shape = self._flatten(observed)
        if self._hasher is None:  # Finding duplicates would make a GPU synchronise with the host.
            return _run_network(self.network, flat_observed).unflatten(0, batch_shape)

        first_indices, inverse = group_duplicates(self._hasher(flat_observed))
        compiled = None if self._forward_guard is None else self._forward_guard.check()
        if compiled is None:
            outputs = _run_network(self.network, select_samples(flat_observed, first_indices))
        else:
            with openblas.enabled():
                outputs = compiled(flat_observed, first_indices)
        return outputs.index_select(0, inverse).unflatten(0, batch_shape)

    def fit(self, *observed: Fields, **labels: Tensor) -> Tensor:
        """Take `steps` gradient steps, each on `batch_size` samples that are drawn at random.

        The loss gets the samples in the form of this call's arguments, with the network's outputs
        in place of the observations. So `fit(first, second, action=action)` minimises
        `loss(network(first), network(second), action=action)`.

        Args:
            *observed: One or more sets of observations, with the same leading dimensions.
            **labels: Any other tensors that the loss reads, with those leading dimensions too.

        Returns:
            The mean of the steps' losses, as a scalar.

        Raises:
            InputError: The shapes don't match, or the loss became NaN or infinite.
        """
        num_inputs = len(observed)
        drawn_observed, drawn_labels = self._draw_samples(observed, labels)
        gradients = self._choose_gradients(num_inputs, drawn_labels)
        self.optimizer.prepare()
        adam_constants = self.optimizer.plan_steps(
            self._steps, self.learning_rate, self.max_grad_norm
        )

        device = self._sim.device
        indices = torch.arange(num_inputs * self._steps * self._batch_size, device=device)
        indices_by_step = indices.view(num_inputs, self._steps, self._batch_size).unbind(1)
        no_hidden_state = torch.zeros(0, device=device)
        losses = []
        with torch.enable_grad(), openblas.enabled():
            gradients.set_rollout(drawn_observed, drawn_labels, NoCoefficients())
            for samples, constants in zip(indices_by_step, adam_constants, strict=True):
                minibatch = MinibatchSelection(samples.flatten(), no_hidden_state, no_hidden_state)
                losses.append(gradients.accumulate(minibatch))
                self.optimizer.step(constants)

        mean_loss = ranks.all_reduce_sum(torch.cat(losses).mean()) / ranks.size()
        require_finite(mean_loss, "a bonus's loss", "lower the bonus's learning rate")
        return mean_loss

    @property
    def _compiles(self) -> bool:
        return self._sim.compile_context.enabled and self._sim.device.type == "cpu"

    def _flatten(self, observed: Fields) -> tuple[Fields, torch.Size]:
        """Return the fields as `[B, ...]`, and the leading dimensions that were merged into `B`.

        Compiled code does not check its arguments, so their dtypes and shapes are checked here.
        """
        examples = self._sim.sample
        if not isinstance(observed, Mapping) or not examples.keys() <= observed.keys():
            raise InputError(f"a Learner takes a dict with the fields {', '.join(examples)}")
        num_leading = observed["observation"].dim() - examples["observation"][0].dim()
        batch_shape = observed["observation"].shape[:num_leading]
        if num_leading < 1 or batch_shape.numel() == 0:
            raise InputError("a Learner takes a batch of at least one observation")
        for name, example in examples.items():
            shape = batch_shape + example.shape[1:]
            if observed[name].shape != shape or observed[name].dtype != example.dtype:
                raise InputError(f"the field {name!r} must be {example.dtype} {list(shape)}")
        fields = {name: observed[name] for name in examples}
        return flatten_batch(fields, batch_shape), batch_shape

    def _draw_samples(self, observed: tuple[Fields, ...], labels: Fields) -> tuple[Fields, Fields]:
        """Draw the `S` samples of all steps, with replacement, from `K` sets of observations.

        Returns:
            The observations `[K * S, ...]`, one set after another, and each one's labels.
        """
        if not observed:
            raise InputError("fit needs observations, such as rollout.next_observed")
        flat_sets, batch_shapes = zip(*map(self._flatten, observed), strict=True)
        batch_shape = batch_shapes[0]
        label_shapes = [label.shape[: len(batch_shape)] for label in labels.values()]
        if any(shape != batch_shape for shape in [*batch_shapes, *label_shapes]):
            raise InputError(f"each argument of fit must start with the shape {list(batch_shape)}")

        count = self._steps * self._batch_size
        drawn = torch.randint(batch_shape.numel(), [count], device=self._sim.device)
        drawn_sets = [select_samples(fields, drawn) for fields in flat_sets]
        drawn_observed = {
            name: torch.cat([fields[name] for fields in drawn_sets]) for name in self._sim.sample
        }
        flat_labels = flatten_batch({name: labels[name].detach() for name in labels}, batch_shape)
        return drawn_observed, select_samples(flat_labels, drawn.repeat(len(observed)))

    def _choose_gradients(self, num_inputs: int, labels: Fields) -> Gradients:
        """Return the compiled gradient if there is one. The first call for such data compiles."""
        objective = _LearnerObjective(self.network, self.loss, num_inputs, labels)
        if not self._compiles:
            return EagerGradients(objective)
        label_types = [(name, label.dtype, label.shape) for name, label in labels.items()]
        signature = (num_inputs, *label_types)
        if signature not in self._gradient_guards:
            # The gradient takes a sample's `K` observations as one sequence of `K` steps.
            build = functools.partial(
                CompiledGradients, self._sim, objective, num_inputs, [self._batch_size]
            )
            self._gradient_guards[signature] = CompileGuard(
                "a bonus's gradient", objective.watched_code, build, self._sim.device
            )
        return self._gradient_guards[signature].check() or EagerGradients(objective)


class _LearnerObjective(Objective):
    """A `Learner`'s network and loss. A minibatch is `[K * B, ...]`: `K` sets of observations."""

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., Any],
        num_inputs: int,
        example_labels: Fields,
    ) -> None:
        super().__init__(network, loss, extra_loss=None)
        self._loss_of_outputs = loss
        self._num_inputs = num_inputs
        self._example_labels = example_labels

    def __call__(
        self,
        observed: Fields,
        hidden_state: Tensor,
        starts: Tensor,
        step_fields: Fields,
        coefficients: Coefficients,
    ) -> tuple[Tensor, Tensor]:
        by_set = (self._num_inputs, -1)
        outputs = _run_network(self.network, observed).unflatten(0, by_set)
        labels = {name: label.unflatten(0, by_set)[0] for name, label in step_fields.items()}
        loss = self._loss_of_outputs(*outputs.unbind(), **labels)
        if not isinstance(loss, Tensor) or loss.dim() != 0:
            raise InputError("a Learner's loss must return a tensor of one number, such as a mean")
        return loss, loss.detach()[None]

    def examples(self, sim: Simulator, num_samples: int) -> tuple[Fields, Coefficients]:
        labels = {}
        for name, label in self._example_labels.items():
            labels[name] = label[torch.arange(num_samples) % len(label)]
        return labels, NoCoefficients()


def _run_network(network: nn.Module, observed: Fields) -> Tensor:
    outputs = network(dict(observed))  # The dict is copied because a network may change it.
    batch_size = observed["observation"].shape[0]
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (batch_size,):
        raise InputError("a Learner's network must return one tensor, with a row for each sample")
    return outputs
