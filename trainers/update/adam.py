"""Adam with gradient clipping, weight decay and warm-up, as one compiled function.

For a small network, launching a few operations for each parameter would cost more than their
arithmetic. So the parameters, their gradients and Adam's moments are all views of a few flat
tensors, and a step works on those. The weight matrices can take the steps of `muon.py` instead.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchgrid.compiler.arguments import flatten
from torchgrid.compiler.context import CompileContext
from torchgrid.compiler.spec import FunctionSpec
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.trainers import ranks
from torchgrid.trainers.update import muon

BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-5
_CONSTANTS_PER_GROUP = 3


@dataclass
class _ParameterState:
    """What Adam keeps for one parameter, under the names that `torch.optim.Adam` uses."""

    step: int
    exp_avg: Tensor
    exp_avg_sq: Tensor


class _Buffers(NamedTuple):
    """The flat tensors of a group of parameters, or one parameter's views of them."""

    weights: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class _StepInputs(NamedTuple):
    """The arguments of the compiled step."""

    # `[3 * groups + 1]`: each group's learning rate, epsilon and decay factor in turn, then the
    # gradient's maximum norm. As one tensor, they take only one copy per step.
    constants: Tensor
    groups: list[_Buffers]


class FlatAdam:
    """Adam for whichever parameters of a network require a gradient at the start of each update.

    Parameters with the same dtype and the same number of past steps form a group, and share flat
    tensors. As in `torch.optim.Adam`, a new parameter starts with no momentum and its own bias
    correction, and a frozen parameter keeps its state until it is trained again.

    For each update, call `prepare`, then `plan_steps`, and then `step` after each backward pass.

    Args:
        network: The module to train.
        context: It compiles the step.
        use_muon: Whether the weights that `muon.find_matrices` chooses take Muon's steps.

    Attributes:
        layout_version: How many times the flat tensors have been allocated. A CUDA graph holds
            their addresses, so it must be captured again when this changes.

    Raises:
        InputError: No parameter requires a gradient.
    """

    def __init__(self, network: nn.Module, context: CompileContext, use_muon: bool = False) -> None:
        self.layout_version = 0
        self._use_muon = use_muon
        self._network = network
        self._context = context
        self._state: dict[nn.Parameter, _ParameterState] = {}
        self._views: dict[nn.Parameter, _Buffers] = {}
        self._allocate()
        self.prepare()
        if use_muon and not self._muon_buffers:
            side = muon.MIN_MATRIX_SIDE
            warn_no_effect("optimizer = muon", f"no trained nn.Linear is {side} × {side} or larger")

    def prepare(self) -> None:
        """Get ready for an update, with gradients of zero.

        It adapts to layers that were added, replaced, frozen or unfrozen. It also makes parameters
        and gradients views of the flat tensors again, as `zero_grad` may have replaced them.
        """
        trainable = self._trainable_parameters()
        if len(trainable) != len(self._views) or not all(map(self._has_views, trainable)):
            self._allocate()
        for parameter, views in self._views.items():
            if parameter.data_ptr() != views.weights.data_ptr():
                views.weights.copy_(parameter.detach())
                parameter.data = views.weights
            parameter.grad = views.gradient
        for buffers in self._buffers:
            buffers.gradient.zero_()

    def plan_steps(
        self,
        num_steps: int,
        learning_rate: float,
        max_norm: float,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
    ) -> Tensor:
        """Return the constants of the next steps, with one row to pass to each call of `step`.

        Adam's bias corrections are folded into the learning rate and epsilon. The constants are a
        tensor, so that a CUDA graph can take new ones at each replay. This call already adds
        `num_steps` to each parameter's step count, so all of those steps must be taken.

        Args:
            num_steps: How many steps to plan.
            learning_rate: Their learning rate, before any warm-up.
            max_norm: The norm to which the gradient is clipped.
            weight_decay: As in `torch.optim.AdamW`.
            warmup_steps: A parameter's learning rate rises linearly over its first so many steps.
        """
        columns = []
        muon_columns = []  # They follow Adam's, with a learning rate for each group of matrices.
        for group in self._groups:
            first_step = self._state[group[0]].step + 1
            steps = torch.arange(
                first_step, first_step + num_steps, dtype=torch.float64, device=self._context.device
            )
            bias_correction_1 = 1 - (steps * math.log(BETA_1)).exp()
            bias_correction_2 = 1 - (steps * math.log(BETA_2)).exp()
            warmup_scale = (steps / max(warmup_steps, 1)).clamp(max=1)
            learning_rates = learning_rate * warmup_scale
            if group[0] in self._muon_matrices:
                muon_columns.append(learning_rates)
                # Adam's step then only updates the moments, and applies the weight decay.
                columns.append(torch.zeros_like(learning_rates))
            else:
                columns.append(learning_rates * bias_correction_2.sqrt() / bias_correction_1)
            columns.append(EPSILON * bias_correction_2.sqrt())
            columns.append(1 - learning_rates * weight_decay)
            for parameter in group:
                self._state[parameter].step += num_steps
        columns.append(torch.full_like(columns[0], max_norm))
        return torch.stack(columns + muon_columns, 1).to(self._constants.dtype)

    def step(self, constants: Tensor) -> Tensor:
        """Step along the mean gradient of all processes, clear it, and return its unclipped norm.

        `constants` is one row of what `plan_steps` returned.
        """
        if ranks.size() > 1:  # Several processes, under torchrun.
            for buffers in self._buffers:
                ranks.all_reduce_sum(buffers.gradient).div_(ranks.size())
        num_adam_constants = len(self._constants)
        self._constants.copy_(constants[:num_adam_constants])
        (norm,) = self._compiled_step(*self._step_arguments)
        for index, buffers in enumerate(self._muon_buffers):
            muon.muon_step(buffers.weights, buffers.exp_avg, constants[num_adam_constants + index])
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return each parameter's step count and moments by its index, as torch's Adam does."""
        state = {}
        for index, parameter in enumerate(self._network.parameters()):
            if parameter in self._state:
                state[index] = dict(vars(self._state[parameter]))
        return {"state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._state = {}
        for index, parameter in enumerate(self._network.parameters()):
            saved = state["state"].get(index)
            if saved:
                self._state[parameter] = _ParameterState(
                    step=int(saved["step"]),
                    exp_avg=saved["exp_avg"].to(parameter),
                    exp_avg_sq=saved["exp_avg_sq"].to(parameter),
                )
        self._allocate()
        self.prepare()

    def _trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._network.parameters() if parameter.requires_grad]

    def _has_views(self, parameter: nn.Parameter) -> bool:
        return parameter in self._views and _matches(self._views[parameter].weights, parameter)

    def _allocate(self) -> None:
        """Move the trainable parameters' state into new flat tensors, and bind the step to them."""
        trainable = self._trainable_parameters()
        if not trainable:
            raise InputError("the network has nothing to train: no parameter has requires_grad")
        for parameter in self._views:
            parameter.grad = None
        for removed in self._state.keys() - set(self._network.parameters()):
            del self._state[removed]

        self._muon_matrices = muon.find_matrices(self._network) if self._use_muon else set()
        self._groups = self._group_parameters(trainable)
        self._views = {}
        self._buffers = [self._flatten_group(group) for group in self._groups]
        self._muon_buffers = [
            _Buffers(*(flat.view(-1, *group[0].shape) for flat in buffers))
            for group, buffers in zip(self._groups, self._buffers, strict=True)
            if group[0] in self._muon_matrices
        ]
        num_constants = _CONSTANTS_PER_GROUP * len(self._groups) + 1
        self._constants = torch.zeros(num_constants, device=self._context.device)
        self.layout_version += 1

        inputs = _StepInputs(self._constants, self._buffers)
        examples = functools.partial(_example_inputs, inputs)
        # The compiled code takes any length of each tensor but `constants`. `float_heavy` selects
        # Inductor, which can vectorise the square root.
        spec = FunctionSpec(
            "the optimiser", _adam_step, examples, fixed_shape=["constants"], float_heavy=True
        )
        # `specialise` returns the fastest way to call it on tensors of exactly these shapes.
        self._compiled_step = self._context.compile(spec).specialise(inputs)
        self._step_arguments = flatten(inputs)

    def _group_parameters(self, parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
        """Group the parameters by dtype and step count. Any new one gets an empty state first.

        Muon's matrices are grouped by their shape too, so that it can take a group as one batch.
        """
        groups: dict[tuple[torch.dtype, int, torch.Size | None], list[nn.Parameter]] = {}
        for parameter in parameters:
            if nn.parameter.is_lazy(parameter):
                raise InputError("a lazy layer has no shape yet: call it once before it is trained")
            state = self._state.get(parameter)
            if state is None or not _matches(state.exp_avg, parameter):
                # The two moments can share one tensor, as `_flatten_group` copies each.
                zeros = torch.zeros_like(parameter)
                state = _ParameterState(step=0, exp_avg=zeros, exp_avg_sq=zeros)
                self._state[parameter] = state
            muon_shape = parameter.shape if parameter in self._muon_matrices else None
            groups.setdefault((parameter.dtype, state.step, muon_shape), []).append(parameter)
        return list(groups.values())

    def _flatten_group(self, group: list[nn.Parameter]) -> _Buffers:
        """Make a group's flat tensors, and give each of its parameters views of them."""
        states = [self._state[parameter] for parameter in group]
        weights = torch.cat([parameter.detach().flatten() for parameter in group])
        buffers = _Buffers(
            weights=weights,
            gradient=torch.zeros_like(weights),
            exp_avg=torch.cat([state.exp_avg.flatten() for state in states]),
            exp_avg_sq=torch.cat([state.exp_avg_sq.flatten() for state in states]),
        )
        start = 0
        for parameter, state in zip(group, states, strict=True):
            end = start + parameter.numel()
            views = _Buffers(*(flat[start:end].view_as(parameter) for flat in buffers))
            self._views[parameter] = views
            state.exp_avg = views.exp_avg
            state.exp_avg_sq = views.exp_avg_sq
            start = end
        return buffers


def _matches(tensor: Tensor, parameter: nn.Parameter) -> bool:
    return tensor.shape == parameter.shape and tensor.dtype == parameter.dtype


def _adam_step(inputs: _StepInputs) -> list[Tensor]:
    """Clip the gradients, take one step of Adam, clear the gradients, and return their norm."""
    *group_constants, max_norm = inputs.constants.unbind()

    squared_norm = torch.zeros_like(max_norm)
    for group in inputs.groups:
        squared_norm = squared_norm + group.gradient.square().sum().to(max_norm.dtype)
    norm = squared_norm.sqrt()
    # This is the formula of `torch.nn.utils.clip_grad_norm_`.
    clip_factor = (max_norm / (norm + 1e-6)).clamp(max=1)

    for index, group in enumerate(inputs.groups):
        first = _CONSTANTS_PER_GROUP * index
        learning_rate, epsilon, decay_factor = group_constants[first : first + _CONSTANTS_PER_GROUP]
        gradient = group.gradient * clip_factor
        group.exp_avg.mul_(BETA_1).add_(gradient, alpha=1 - BETA_1)
        group.exp_avg_sq.mul_(BETA_2).addcmul_(gradient, gradient, value=1 - BETA_2)
        group.weights.mul_(decay_factor)
        group.weights.sub_(learning_rate * group.exp_avg / (group.exp_avg_sq.sqrt() + epsilon))
        group.gradient.zero_()
    return [norm]


def _example_inputs(real: _StepInputs, length: int) -> Iterator[_StepInputs]:
    """Yield inputs on which the compiler traces and checks the step.

    They have the dtypes of `real`. The first one's gradient is clipped, and the second's is not.
    """
    random = torch.Generator().manual_seed(0)
    group_constants = [0.1, 1e-3, 0.9]  # the learning rate, epsilon and the decay factor
    for max_norm in (0.01, 1e3):
        constants = [*group_constants * len(real.groups), max_norm]
        groups = []
        for index, real_group in enumerate(real.groups):
            # The compiler would assume that lengths which are equal here are always equal. So each
            # group gets another length.
            tensors = [torch.rand(length + index, generator=random).to(flat) for flat in real_group]
            groups.append(_Buffers(*tensors))
        yield _StepInputs(torch.tensor(constants, device=real.constants.device), groups)
