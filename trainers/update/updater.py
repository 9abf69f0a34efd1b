"""`Updater`, which takes epochs of minibatch gradient steps on a rollout, for any loss.

An algorithm supplies the loss. The updater shuffles the data, computes the gradients, and steps
Adam. It shuffles *sequences*: for a recurrent network a sequence is one environment's whole
rollout, and for a feed-forward network it is a single step.

On the CPU the gradient is compiled, and on a GPU the whole update is captured in a CUDA graph. A
*guard* watches the network and the losses, and falls back to eager code if their Python code
changes. It learns what to watch from a *dry run*, which is one eager call on example inputs.

A rollout has `T` steps of `N` environments. The module `ranks` communicates between the processes
of torchrun, and `ranks.size()` is their number.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.compiler._inductor import openblas
from torchgrid.compiler.arguments import ArgumentLayout, flatten
from torchgrid.compiler.reporting import warn_once
from torchgrid.compiler.safety.guard import CompileGuard, DryRunner
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers import ranks, threads
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.fast.compiled_gradient import CompiledGradients
from torchgrid.trainers.fast.sliced_gradient import SlicedGradients
from torchgrid.trainers.networks.interface import example_observations
from torchgrid.trainers.networks.traits import memory_size, network_traits
from torchgrid.trainers.rollout.rollout import Rollout
from torchgrid.trainers.seeding import generator_on
from torchgrid.trainers.update.adam import FlatAdam
from torchgrid.trainers.update.gradients import EagerGradients, Gradients, MinibatchSelection
from torchgrid.trainers.update.minibatch import (
    Coefficients,
    Loss,
    Minibatch,
    NoCoefficients,
    Outcomes,
    TrainingBatch,
    require_finite,
)
from torchgrid.trainers.update.objective import ExtraLoss, Objective
from torchgrid.trainers.update.separable import find_separable_parts

_RUNS_EAGER = "runs the update eager, which is slower"  # Warnings put "torchgrid" before it.
_MAX_ROLLOUT_SIZES = 4  # A user's network has to be compiled anew for each size of rollout.


class _UpdateInputs(NamedTuple):
    """Every tensor that one update reads, apart from the network and the optimiser."""

    adam_constants: Tensor  # A row for each gradient step, from `FlatAdam.plan_steps`.
    permutations: Tensor  # `[epochs, sequences]`: the order of the sequences in each epoch.
    hidden_state: Tensor  # `[N, memory_size]`
    episode_starts: Tensor  # `[T, N]`
    observed: Fields  # `[T * N, ...]`
    step_fields: Fields  # `[T * N, ...]`, from `Objective.step_fields`.
    coefficients: Coefficients  # As scalar tensors, so that new values need no new compilation.


class Updater:
    """Trains a network on rollouts. A recurrent network learns from whole sequences.

    Args:
        sim: The `env.sim` that the rollouts come from.
        network: A `Network`, or your own module with the same interface. It is trained in place.
            Its layers may be replaced, frozen or unfrozen between updates.
        settings: It reads `rollout_steps`, `epochs`, `minibatches`, `optimizer`, `learning_rate`,
            `weight_decay`, `warmup_updates` and `max_grad_norm`.
        random: The generator that shuffles the minibatches. None is torch's global generator.
        loss: A function of the logits `[actions, B]`, the values `[B]`, a `Minibatch` and the
            coefficients. It returns the loss, and a dict of the scalar metrics to log.
        coefficients: A function from the learning-rate scale to a NamedTuple of numbers. The loss
            gets that NamedTuple with scalar tensors in it, so the numbers can change without
            another compilation. With None, the loss gets an empty tuple.
        extra: An auxiliary loss: a function from a minibatch, as `Samples`, to a scalar. If it is a
            module, it is trained too.

    Attributes:
        optimizer: The optimiser. It has a `state_dict` and a `load_state_dict`.

    Raises:
        InputError: A rollout has fewer samples than `minibatches`, or no parameter is trainable.
    """

    # Checkpoints hold these attributes as well as `state_dict`, since a user's loss may have state.
    also_saved = ("_losses",)

    def __init__(
        self,
        sim: Simulator,
        network: nn.Module,
        settings: RolloutSettings,
        random: torch.Generator | None = None,
        *,
        loss: Loss,
        coefficients: Callable[[float], Coefficients] | None = None,
        extra: ExtraLoss | None = None,
    ) -> None:
        self._sim = sim
        self._settings = settings
        self._random = random
        self._losses = (loss, extra)
        self._coefficients_at = coefficients or _no_coefficients
        self._is_recurrent = memory_size(network) > 0
        num_sequences = self._count_sequences(settings.rollout_steps, sim.num_envs)
        if settings.minibatches > num_sequences:
            raise InputError(f"minibatches is {settings.minibatches}, but only {num_sequences} fit")

        trained = nn.ModuleList([network, extra]) if isinstance(extra, nn.Module) else network
        self.optimizer = FlatAdam(trained, sim.compile_context, settings.optimizer == "muon")
        # The objective reads only the type of the coefficients, so any learning-rate scale will do.
        self._objective = Objective(network, loss, extra, self._coefficients_at(1.0))
        self._num_threads = threads.count()
        # Threads can share a minibatch only if no sample's term of the loss depends on another's.
        self._separable_loss = None
        if self._num_threads > 1 and network_traits(network).independent_samples and extra is None:
            self._separable_loss = find_separable_parts(loss)
        self._eager = EagerGradients(self._objective)
        self._gradients: Gradients = self._eager

        self._guards: dict[int, CompileGuard[Gradients]] = {}  # By the number of sequences.
        if sim.compile_context.enabled:
            step_fields, _ = self._objective.examples(sim, num_samples=1)
            self._compiled_signature = _signature(
                example_observations(sim, network, batch_size=1), step_fields
            )
            self._guard_for(num_sequences)  # This requests the compilation early.
        # A graph can't hold the exchange of gradients between processes.
        self._graph = sim.compile_context.cuda_graph(
            "the update", self._run_epochs_flat, enabled=ranks.size() == 1
        )

    def update(self, rollout: Rollout, advantage: Tensor, left: float = 1.0) -> dict[str, float]:
        """Take a gradient step on each minibatch of each epoch.

        Args:
            rollout: The steps to learn from.
            advantage: `[T, N]`. Its sum with the rollout's `value` is the loss's `target`.
            left: The learning-rate scale: the factor on the learning rate that annealing has left,
                as `Algorithm.left` returns it. The function `coefficients` is called with it too.

        Returns:
            The means of the loss's metrics and of `gradient_norm`, and `explained_variance`.

        Raises:
            InputError: A tensor has the wrong shape, or the loss became NaN or infinite.
        """
        self._validate_shapes(rollout, advantage)
        # Compiled code does not check its arguments' dtypes, so they are converted here.
        dtype = torch.get_default_dtype()
        advantage = advantage.detach().to(dtype)
        labels = Minibatch(
            action=rollout.action.long(),
            log_prob=rollout.log_prob.detach().to(dtype),
            advantage=advantage,
            target=advantage + rollout.value.detach().to(dtype),
        )
        outcomes = Outcomes(rollout.reward, rollout.done, rollout.next_observed)
        batch = TrainingBatch(rollout.observed, rollout.memory, rollout.start, labels, outcomes)
        return self.train_on(batch, left)

    def train_on(self, batch: TrainingBatch, lr_scale: float) -> dict[str, float]:
        """Do what `update` does, for data that need not be a rollout. Its shapes are trusted."""
        inputs = self._make_inputs(batch, lr_scale)
        guard = self._guard_matching(inputs)
        # This is None if the update must run eager, with no CUDA graph.
        accelerated = None if guard is None else guard.check()
        self._gradients = accelerated or self._eager

        if guard is not None and accelerated is not None and not inputs.permutations.is_cpu:
            # The graph is captured again after a change to the guarded code or to its tensors.
            self._graph.forget_if_changed((guard.identity(), self.optimizer.layout_version))
            self._input_layout = ArgumentLayout(inputs)
            means = self._graph(*flatten(inputs))
        elif isinstance(accelerated, SlicedGradients):
            # Each of the run's threads takes a slice of every minibatch. In the two branches below,
            # they are torch's intra-op threads instead. OpenBLAS is used only where it is faster.
            with openblas.enabled():
                means = self._run_epochs(inputs)
        elif accelerated is not None:
            with threads.in_torch_instead(), openblas.enabled():
                means = self._run_epochs(inputs)
        else:
            with threads.in_torch_instead():
                means = self._run_epochs(inputs)

        means = ranks.all_reduce_sum(means).cpu() / ranks.size()
        require_finite(means, "the loss")
        names = [*self._gradients.objective.metric_names, "gradient_norm", "explained_variance"]
        return dict(zip(names, means.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Return the optimiser's state, for a checkpoint.

        Returns:
            Tensors and plain Python values.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        self.optimizer.load_state_dict(state)

    def ran_compiled(self) -> bool:
        """Return whether the latest update was compiled, or on a GPU could use a CUDA graph."""
        return self._gradients is not self._eager

    def _count_sequences(self, num_steps: int, num_envs: int) -> int:
        return num_envs if self._is_recurrent else num_steps * num_envs

    def _validate_shapes(self, rollout: Rollout, advantage: Tensor) -> None:
        shape = rollout.done.shape
        scalars = [rollout.action, rollout.log_prob, rollout.value, advantage, rollout.start]
        observations = [*rollout.observed.values(), *rollout.next_observed.values()]
        shapes = [tensor.shape for tensor in scalars]
        shapes += [tensor.shape[:2] for tensor in observations]
        if any(found != shape for found in shapes):
            raise InputError(f"the advantages and each field of the rollout must be {list(shape)}")
        if not self._is_recurrent:
            return
        num_steps, num_envs = shape
        if num_steps != self._settings.rollout_steps:
            raise InputError(
                f"with a memory, a rollout must have {self._settings.rollout_steps} steps"
            )
        hidden_shape = [num_envs, memory_size(self._objective.network)]
        if list(rollout.memory.shape) != hidden_shape:
            raise InputError(f"the rollout's memory must be {hidden_shape}")

    def _make_inputs(self, batch: TrainingBatch, lr_scale: float) -> _UpdateInputs:
        """Shuffle and flatten the data, and get the optimiser ready for this update's steps."""
        settings = self._settings
        target = batch.labels.target
        num_sequences = self._count_sequences(*target.shape)
        random = generator_on(target.device, self._random)
        permutations = [
            torch.randperm(num_sequences, generator=random, device=target.device)
            for _ in range(settings.epochs)
        ]
        coefficients = self._coefficients_at(lr_scale)
        coefficient_tensors = [target.new_full((), value) for value in coefficients]

        self.optimizer.prepare()
        adam_constants = self.optimizer.plan_steps(
            settings.epochs * settings.minibatches,
            settings.learning_rate * lr_scale,
            settings.max_grad_norm,
            settings.weight_decay,
            settings.warmup_updates,
        )
        return _UpdateInputs(
            adam_constants=adam_constants,
            permutations=torch.stack(permutations),
            hidden_state=batch.hidden_state.detach().to(target.dtype),
            episode_starts=batch.episode_starts.bool(),
            observed={
                name: value.flatten(0, 1).contiguous() for name, value in batch.observed.items()
            },
            step_fields=self._objective.step_fields(batch),
            coefficients=type(coefficients)(*coefficient_tensors),
        )

    def _run_epochs(self, inputs: _UpdateInputs) -> Tensor:
        """Take every gradient step of an update, and return a vector of the metrics to log."""
        self._gradients.set_rollout(inputs.observed, inputs.step_fields, inputs.coefficients)
        adam_constants = iter(inputs.adam_constants)
        loss_metrics = []
        gradient_norms = []
        for permutation in inputs.permutations:
            for minibatch in self._split_into_minibatches(permutation, inputs):
                loss_metrics.append(self._gradients.accumulate(minibatch))
                gradient_norms.append(self.optimizer.step(next(adam_constants)))

        # The advantage is the target minus the value, so it is what the value leaves unexplained.
        residual_variance = inputs.step_fields["advantage"].var(correction=0)
        target_variance = inputs.step_fields["target"].var(correction=0)
        explained_variance = 1 - residual_variance / target_variance.clamp(min=1e-12)
        other_metrics = torch.stack([torch.stack(gradient_norms).mean(), explained_variance])
        return torch.cat([torch.stack(loss_metrics).mean(0), other_metrics])

    def _run_epochs_flat(self, *tensors: Tensor) -> Tensor:
        """Call `_run_epochs` with the flat arguments that a CUDA graph takes."""
        return self._run_epochs(self._input_layout.unflatten(tensors))

    def _split_into_minibatches(
        self, permutation: Tensor, inputs: _UpdateInputs
    ) -> list[MinibatchSelection]:
        chunks = permutation.tensor_split(self._settings.minibatches)
        hidden_state = inputs.hidden_state
        starts = inputs.episode_starts
        if not self._is_recurrent:
            return [MinibatchSelection(samples, hidden_state, starts) for samples in chunks]

        # Step `t` of environment `n` is sample `t * N + n` of the flattened rollout.
        num_steps, num_envs = starts.shape
        step_offsets = torch.arange(num_steps, device=permutation.device)[:, None] * num_envs
        return [
            MinibatchSelection((step_offsets + envs).view(-1), hidden_state[envs], starts[:, envs])
            for envs in chunks
        ]

    def _guard_matching(self, inputs: _UpdateInputs) -> CompileGuard[Gradients] | None:
        """Return the guard of the compiled code that fits these inputs, if there can be any."""
        if not self._sim.compile_context.enabled:
            return None
        if _signature(inputs.observed, inputs.step_fields) != self._compiled_signature:
            warn_once(_RUNS_EAGER, "the rollout's fields are not those that a Collector gives")
            return None
        return self._guard_for(inputs.permutations.shape[1])

    def _guard_for(self, num_sequences: int) -> CompileGuard[Gradients] | None:
        """Return the guard for rollouts of this size. The first call for a size compiles."""
        if num_sequences not in self._guards:
            if len(self._guards) == _MAX_ROLLOUT_SIZES:
                warn_once(_RUNS_EAGER, f"its rollouts have more than {_MAX_ROLLOUT_SIZES} sizes")
                return None
            self._guards[num_sequences] = CompileGuard(
                "the update",
                self._objective.watched_code,
                functools.partial(self._compile_gradients, num_sequences),
                self._sim.device,
            )
        return self._guards[num_sequences]

    def _compile_gradients(self, num_sequences: int, make_dry_run: DryRunner) -> Gradients:
        sim = self._sim
        sequence_length = self._settings.rollout_steps if self._is_recurrent else 1
        # If the sequences don't divide evenly, minibatches come in two sizes.
        mean_size = num_sequences / self._settings.minibatches
        sizes = sorted({max(1, math.floor(mean_size)), math.ceil(mean_size)})
        if not sim.setup.is_asynchronous:  # The CPU, where reading a result needs no waiting.
            if self._separable_loss is None:
                return CompiledGradients(sim, self._objective, sequence_length, sizes, make_dry_run)
            prepare, mean_loss = self._separable_loss
            network = self._objective.network
            objective = Objective(network, mean_loss, None, self._coefficients_at(1.0))
            return SlicedGradients(
                sim, objective, sequence_length, sizes, make_dry_run, self._num_threads, prepare
            )
        # The compiled gradient looks for duplicate observations, which would make a GPU synchronise
        # with the host. A GPU captures the eager code in a CUDA graph instead. If the dry run shows
        # that this code is not safe to capture, the guard falls back to running it without a graph.
        example_call = self._objective.make_example_call(sim, sequence_length, sizes[0])
        make_dry_run(example_call, returns_loss=True)
        return EagerGradients(self._objective)


def _no_coefficients(lr_scale: float) -> NoCoefficients:
    return NoCoefficients()


def _signature(observed: Fields, step_fields: Fields) -> list[tuple[str, torch.dtype, torch.Size]]:
    """Return what compiled code assumes of each field: its name, dtype and shape per sample."""
    fields = observed | step_fields
    return [(name, value.dtype, value.shape[1:]) for name, value in fields.items()]
