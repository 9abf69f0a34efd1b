"""A recurrent cell's loop over time, as repeated calls of one compiled step.

Unrolling `T` steps into the traced graph would make compiling slower for longer rollouts. So the
whole loop is one custom operator in that graph, and its backward pass is a second one. autograd
cannot see inside an operator, which is why backpropagation through time is written out here.

The backward pass differentiates one step at a time. It reads the *kept* tensors, which are the
activations that the forward pass has stored for it, such as the gates (see `kept_activations.py`).
It may compute other parts of a step again, so a step must change no tensor and draw no random
numbers.

There are `T` steps of `N` environments. A *sample* is one step of one environment, and its index is
`step * N + environment`. A loop takes these tensors, in this order:

- `input_rows` `[T, N]`: the row of the input tables that each sample reads.
- `continues` `[T, N, 1]`: 0 at the first step of an episode, and 1 elsewhere.
- `initial_state` `[N, size]`: the hidden state before the first step.
- The *input tables*: the inputs of the cell's `step` method, for all steps together. A table has a
  row for each sample or, if equal observations are computed only once, for each distinct one.
- The cell's weights.

The tables and the weights together are the loop's *operands*.

A *dry run* is one uncompiled call of the step, which finds the tensors that it reads or changes,
and whether it draws random numbers. `nonnegative_index` changes no value, but spares compiled code
a test for negative indices.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.compiler.arguments import flatten
from torchgrid.compiler.compiled_function import CompiledFunction
from torchgrid.compiler.modules import ModuleInputs, compile_with_modules
from torchgrid.compiler.safety.dry_run import DryRun
from torchgrid.compiler.tape import Each, Tape, capturing_tape
from torchgrid.trainers.fast.embedding_bags import nonnegative_index
from torchgrid.trainers.fast.kept_activations import KeptActivations

if TYPE_CHECKING:
    from torchgrid.compiler._inductor.plan import Plan

_UNUSUAL_BATCH_SIZE = 1009  # No layer is likely to have this width.

# An operator can take only tensors and plain values, so it finds its loop here, by `key`.
_loops_by_key: weakref.WeakValueDictionary[int, "RecurrentLoop"] = weakref.WeakValueDictionary()


class _StepInputs(NamedTuple):
    """The arguments of one compiled step.

    A step gets the tensors of all steps, and the indices of its own samples in them. Indexing
    within compiled code costs less than making a view of each tensor for each step in Python.
    """

    samples: Tensor  # [N]
    input_rows: Tensor  # [T * N]
    continues: Tensor  # [T * N, 1]
    states: Tensor  # [(T + 1) * N, size]: before each step, and after the last
    kept: list[Tensor]  # each [T * N, ...]
    tables: list[Tensor]


class _BackwardStepInputs(NamedTuple):
    """The arguments of one compiled step of the backward pass. See `_StepInputs` too."""

    samples: Tensor
    # [N, size]: the gradient that the later steps give this step's new hidden state. The step
    # overwrites it with the gradient of its old hidden state.
    state_gradient: Tensor
    output_gradient: Tensor  # [T * N, size]: from the layers that follow the cell
    input_rows: Tensor
    continues: Tensor
    states: Tensor
    kept: list[Tensor]
    tables: list[Tensor]
    table_gradients: list[Tensor]  # accumulated in place, for each table of floats
    weight_gradients: list[Tensor]  # accumulated in place, for each trainable weight


class RecurrentLoop:
    """The compiled forward and backward steps for one call of a recurrent cell in a network.

    Args:
        cell: A `Memory`: a module whose `flat_step(*inputs, state)` returns the next state.
        inputs: An example of each input of its `step`, `[N, ...]`.
        memory: An example of its hidden state, `[N, size]`.

    Attributes:
        key: A tensor that identifies this loop. Compiled code takes it as an argument, and not as a
            constant, so that compiled code from the disk cache can run with any loop.
        weights: The tensors of the cell that a step reads.
        needs_gradient: For each operand, whether the backward pass computes its gradient.
        kept_templates: For each kept tensor, one sample's worth of it, `[1, ...]`, with no values.
    """

    def __init__(self, cell: nn.Module, inputs: Sequence[Tensor], memory: Tensor) -> None:
        self._step: Callable[..., Tensor] = cell.flat_step  # type: ignore[assignment]
        self._example_inputs = [tensor.detach() for tensor in inputs]
        self._example_state = memory.detach()
        self._dry_run = DryRun(
            {"memory": cell},
            lambda: self._step(*self._example_inputs, self._example_state),
            returns_loss=False,
        )
        self.weights = self._dry_run.tensors
        self.needs_gradient = [tensor.is_floating_point() for tensor in inputs]
        self.needs_gradient += [weight.requires_grad for weight in self.weights]
        self._activations: KeptActivations | None = None  # It stays None unless the cell learns.
        self.kept_templates: list[Tensor] = []
        self._plans: dict[tuple[object, ...], Plan | None] = {}
        self.key = torch.tensor(id(self))
        _loops_by_key[id(self)] = self

    @property
    def is_repeatable(self) -> bool:
        """Whether a step can be computed again: it changes no tensor and is not random."""
        return not self._dry_run.changed and not self._dry_run.draws

    def compile(self, learns: bool) -> None:
        """Request the compilation of the step. With `learns`, its backward pass is compiled too."""
        num_envs = len(self._example_state)
        if learns:
            self._activations = self._choose_activations()
            self.kept_templates = self._activations.templates
        variable_length = ["input_rows", "continues", "states", "kept", "tables"]
        self._compiled_step = compile_with_modules(
            "a step of the memory",
            self._forward_step,
            self._forward_example,
            self._dry_run,
            num_envs,
            variable_length=variable_length,
        )
        if learns:
            self._compiled_backward_step = compile_with_modules(
                "the gradient of that step",
                self._backward_step,
                self._backward_example,
                self._dry_run,
                num_envs,
                variable_length=[*variable_length, "output_gradient", "table_gradients"],
                fixed_shape=["weight_gradients"],
            )

    def forward(
        self, input_rows: Tensor, continues: Tensor, initial_state: Tensor, *operands: Tensor
    ) -> list[Tensor]:
        """Run all the steps.

        Returns:
            The hidden state before each step and after the last, `[T + 1, N, size]`, and then the
            kept tensors.
        """
        tables, weights = self._split(operands)
        states = initial_state.new_empty(len(input_rows) + 1, *initial_state.shape)
        states[0] = initial_state
        kept = _empty_kept(self.kept_templates, input_rows.numel())
        samples_by_step = _samples_by_step(*input_rows.shape)
        inputs = _StepInputs(
            samples=samples_by_step[0],
            input_rows=input_rows.flatten(0, 1),
            continues=continues.flatten(0, 1),
            states=states.flatten(0, 1),
            kept=kept,
            tables=tables,
        )
        self._run_steps(self._compiled_step, ModuleInputs(inputs, weights), samples_by_step)
        return [states, *kept]

    def backward(
        self,
        kept: list[Tensor],
        output_gradient: Tensor,
        states: Tensor,
        input_rows: Tensor,
        continues: Tensor,
        initial_state: Tensor,
        *operands: Tensor,
    ) -> list[Tensor]:
        """Backpropagate through time.

        Args:
            kept: The kept tensors that a call of `forward` returned.
            output_gradient: The gradient of the hidden state after each step, `[T, N, size]`.
            states: The hidden states that the same call returned. The remaining arguments are those
                which that call was given.

        Returns:
            The gradient of `initial_state`, and then of each operand that `needs_gradient`.
        """
        tables, weights = self._split(operands)
        samples_by_step = _samples_by_step(*input_rows.shape)
        inputs = _BackwardStepInputs(
            samples=samples_by_step[-1],
            state_gradient=torch.zeros_like(initial_state),
            output_gradient=output_gradient.flatten(0, 1),
            input_rows=input_rows.flatten(0, 1),
            continues=continues.flatten(0, 1),
            states=states.flatten(0, 1),
            kept=kept,
            tables=tables,
            table_gradients=_zero_table_gradients(tables),
            weight_gradients=self._zero_weight_gradients(),
        )
        step = self._compiled_backward_step
        self._run_steps(step, ModuleInputs(inputs, weights), _samples_backwards(*input_rows.shape))
        return [inputs.state_gradient, *inputs.table_gradients, *inputs.weight_gradients]

    def _split(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the tables and the weights."""
        num_tables = len(self._example_inputs)
        return list(operands[:num_tables]), list(operands[num_tables:])

    def _run_steps(
        self, step: CompiledFunction, inputs: ModuleInputs, samples_by_step: Tensor
    ) -> None:
        """Call a compiled step once for each row of `samples_by_step`, as its first argument."""
        arguments = flatten(inputs)
        shared_arguments = arguments[1:]
        plan = self._find_plan(step, arguments)
        if plan is not None:
            # A *tape* is a list of calls that is played with no Python between them. `Each` gives
            # every repetition its own row of `samples_by_step`.
            tape = Tape()
            with tape.repeat(len(samples_by_step)):
                tape.call_plan(plan, [], [Each(samples_by_step), *shared_arguments])
            tape.play()
            return
        # autograd is off inside an operator, but a backward step that is not compiled yet needs it.
        # Leaving inference mode turns it on again.
        with torch.inference_mode(False), torch.no_grad():
            for samples in samples_by_step:
                step.run(samples, *shared_arguments)

    def _choose_activations(self) -> KeptActivations:
        # A kept tensor is recognised by having a row for each sample, so a batch size that equals a
        # layer's width would keep too much. But a cell that the user wrote may work only at the
        # real batch size, so it gets that one.
        num_envs = len(self._example_state)
        batch_size = num_envs if self._dry_run.runs_user_code else _UNUSUAL_BATCH_SIZE
        rows = torch.arange(batch_size) % num_envs
        examples = [example[rows] for example in (*self._example_inputs, self._example_state)]
        return KeptActivations(self._step, _as_leaves(examples), self.weights)

    def _find_plan(self, step: CompiledFunction, arguments: Sequence[Tensor]) -> "Plan | None":
        """Return a step's *plan*, its list of kernel calls for these shapes, if it has one.

        A plan has temporary tensors, so plans are cached for each thread. While the caller's calls
        are being recorded on a tape, the cache is not used, since any thread may play that tape.
        """
        if capturing_tape() is not None or not step.compiled:
            return step.call_plan(arguments)
        key = (step, threading.get_ident(), *(tensor.shape for tensor in arguments))
        if key not in self._plans:
            self._plans[key] = step.call_plan(arguments)
        return self._plans[key]

    def _forward_step(self, inputs: _StepInputs, weights: Sequence[Tensor]) -> list[Tensor]:
        """Write one step's part of `inputs.kept`, and its new hidden state in `inputs.states`."""
        samples = nonnegative_index(inputs.samples)
        arguments = _step_arguments(inputs)
        if self._activations is None:
            next_state = self._step(*arguments)
        else:
            next_state, kept_now = self._activations.call_and_keep(_as_leaves(arguments))
            for kept, values in zip(inputs.kept, kept_now, strict=True):
                kept[samples] = values
        samples_of_next_step = nonnegative_index(samples + samples.shape[0])
        inputs.states[samples_of_next_step] = next_state
        return []

    def _backward_step(
        self, inputs: _BackwardStepInputs, weights: Sequence[Tensor]
    ) -> list[Tensor]:
        """Add one step's part to the gradients in `inputs`."""
        assert self._activations is not None
        samples = nonnegative_index(inputs.samples)
        rows = nonnegative_index(inputs.input_rows[samples])
        *step_inputs, state = _as_leaves(_step_arguments(inputs))
        kept_now = [kept[samples] for kept in inputs.kept]
        next_state = self._activations.call_with_kept([*step_inputs, state], kept_now)
        next_state_gradient = inputs.output_gradient[samples] + inputs.state_gradient
        differentiated = itertools.compress([*step_inputs, *weights], self.needs_gradient)
        state_gradient, *gradients = torch.autograd.grad(
            next_state, [state, *differentiated], next_state_gradient, materialize_grads=True
        )

        num_tables = len(inputs.table_gradients)
        for total, gradient in zip(inputs.table_gradients, gradients[:num_tables], strict=True):
            total.index_put_((rows,), gradient, accumulate=True)  # Samples may share a row.
        for total, gradient in zip(inputs.weight_gradients, gradients[num_tables:], strict=True):
            total += gradient
        inputs.state_gradient.copy_(state_gradient * inputs.continues[samples])
        return []

    def _zero_weight_gradients(self) -> list[Tensor]:
        is_trained = self.needs_gradient[len(self._example_inputs) :]
        trained = itertools.compress(self.weights, is_trained)
        return [weight.new_zeros(weight.shape) for weight in trained]

    def _forward_example(self, num_envs: int) -> _StepInputs:
        """Make arguments to trace and check the step with.

        Lengths that are independent in real use differ here, so that the compiler does not assume
        that they are equal.
        """
        generator = torch.Generator().manual_seed(0)
        index = torch.arange(num_envs + 4)
        return _StepInputs(
            samples=index[2:-2],
            # With only three table rows in use, the check covers samples that share a row.
            input_rows=torch.randint(3, index.shape, generator=generator).int(),
            continues=(index % 3 != 1).to(self._example_state.dtype)[:, None],
            states=self._random_states(len(index) + num_envs, generator),
            kept=[kept.zero_() for kept in _empty_kept(self.kept_templates, len(index))],
            tables=[example[index[1:] % len(example)] for example in self._example_inputs],
        )

    def _backward_example(self, num_envs: int) -> _BackwardStepInputs:
        forward = self._forward_example(num_envs)
        # This fills `forward.kept`. It also overwrites some hidden states, so it gets a copy.
        self._forward_step(forward._replace(states=forward.states.clone()), self.weights)
        generator = torch.Generator().manual_seed(1)
        return _BackwardStepInputs(
            **forward._asdict(),
            state_gradient=self._random_states(num_envs, generator),
            output_gradient=self._random_states(len(forward.input_rows), generator),
            table_gradients=_zero_table_gradients(forward.tables),
            weight_gradients=self._zero_weight_gradients(),
        )

    def _random_states(self, count: int, generator: torch.Generator) -> Tensor:
        states = torch.rand(count, *self._example_state.shape[1:], generator=generator)
        return states.to(self._example_state)


def run_loop_in_trace(
    key: Tensor, loop: RecurrentLoop, input_rows: Tensor, *other_tensors: Tensor
) -> Tensor:
    """Run a loop as one differentiable operator, in code that is being traced.

    Args:
        key: The traced function's argument that stands for `loop.key`.
        loop: The loop, whose compilation has been requested.
        input_rows: The first of the loop's tensors, which this module's docstring lists.
        other_tensors: The others, in the same order.

    Returns:
        The hidden state after each step, `[T, N, size]`.
    """
    return _LoopFunction.apply(key, loop, input_rows.int(), *other_tensors)


def _step_arguments(inputs: _StepInputs | _BackwardStepInputs) -> list[Tensor]:
    """Return what the cell's `step` takes: a row of each table, and then the hidden state."""
    samples = nonnegative_index(inputs.samples)
    rows = nonnegative_index(inputs.input_rows[samples])
    state = inputs.states[samples] * inputs.continues[samples]
    return [*(table[rows] for table in inputs.tables), state]


def _as_leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Have autograd follow each tensor of floats."""
    return [tensor.requires_grad_(tensor.is_floating_point()) for tensor in tensors]


def _empty_kept(templates: Sequence[Tensor], num_samples: int) -> list[Tensor]:
    return [template.new_empty(num_samples, *template.shape[1:]) for template in templates]


def _zero_table_gradients(tables: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(table) for table in tables if table.is_floating_point()]


@functools.lru_cache(16)
def _samples_by_step(num_steps: int, num_envs: int) -> Tensor:
    return torch.arange(num_steps * num_envs).view(num_steps, num_envs)


@functools.lru_cache(16)
def _samples_backwards(num_steps: int, num_envs: int) -> Tensor:
    return _samples_by_step(num_steps, num_envs).flip(0)


class _LoopFunction(torch.autograd.Function):
    """Tells autograd that the operator `loop_backward` is the backward pass of `loop`."""

    @staticmethod
    def forward(context: Any, key: Tensor, loop: RecurrentLoop, *tensors: Tensor) -> Tensor:
        tensors = tuple(tensor.detach() for tensor in tensors)
        templates = [key.new_zeros(like.shape, dtype=like.dtype) for like in loop.kept_templates]
        states, *kept = torch.ops.torchgrid.loop(key, tensors, templates)
        context.key = key
        context.needs_gradient = loop.needs_gradient
        context.kept = kept
        context.save_for_backward(states, *tensors)
        return states[1:]

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [output_gradient, *context.saved_tensors]
        state_gradient, *computed = torch.ops.torchgrid.loop_backward(
            context.key, tensors, context.kept, context.needs_gradient
        )
        operand_gradients = [
            computed.pop(0) if is_needed else None for is_needed in context.needs_gradient
        ]
        # `key`, `loop`, `input_rows` and `continues` have no gradient.
        return None, None, None, None, state_gradient, *operand_gradients


def _loop(key: Tensor, tensors: Sequence[Tensor], kept_templates: Sequence[Tensor]) -> list[Tensor]:
    return _loops_by_key[int(key)].forward(*map(Tensor.contiguous, tensors))


def _loop_result_shapes(
    key: Tensor, tensors: Sequence[Tensor], kept_templates: Sequence[Tensor]
) -> list[Tensor]:
    input_rows, _continues, initial_state, *_operands = tensors
    states = initial_state.new_empty(input_rows.shape[0] + 1, *initial_state.shape)
    return [states, *_empty_kept(kept_templates, input_rows.numel())]


def _loop_backward(
    key: Tensor, tensors: Sequence[Tensor], kept: list[Tensor], needs_gradient: Sequence[bool]
) -> list[Tensor]:
    return _loops_by_key[int(key)].backward(kept, *map(Tensor.contiguous, tensors))


def _loop_backward_result_shapes(
    key: Tensor, tensors: Sequence[Tensor], kept: list[Tensor], needs_gradient: Sequence[bool]
) -> list[Tensor]:
    _output_gradient, _states, _input_rows, _continues, initial_state, *operands = tensors
    differentiated = [initial_state, *itertools.compress(operands, needs_gradient)]
    return [tensor.new_empty(tensor.shape) for tensor in differentiated]


# The operators are registered by hand, because an operator made by `torch.library.custom_op` costs
# several times as much to call. A tracer runs the "fake" functions, which give only the shapes.
_library = torch.library.Library("torchgrid", "FRAGMENT")

_library.define("loop(Tensor key, Tensor[] tensors, Tensor[] kept_templates) -> Tensor[]")
_library.impl("loop", _loop, "CPU")
torch.library.register_fake("torchgrid::loop", _loop_result_shapes, lib=_library)

_library.define(
    "loop_backward(Tensor key, Tensor[] tensors, Tensor[] kept, bool[] needs_gradient) -> Tensor[]"
)
_library.impl("loop_backward", _loop_backward, "CPU")
torch.library.register_fake("torchgrid::loop_backward", _loop_backward_result_shapes, lib=_library)
