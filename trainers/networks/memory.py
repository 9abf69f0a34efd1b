"""Recurrent cells. Each defines one step, and their base class `Memory` runs it over time.

In the public names of this package, a *memory* is a recurrent cell or its hidden state.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid.errors import InputError
from torchgrid.trainers.fast.tracing import try_compiled_loop
from torchgrid.trainers.networks.hidden_state import StateSize, flat_size, join_state, split_state


class Memory(nn.Module):
    """The base class of a recurrent cell. A subclass sets `size` and defines `step`.

    `forward(inputs, memory, starts)` runs the cell over `T` steps of `N` environments. `inputs` is
    `[T * N, ...]`, with time as the outer index. `memory` is the hidden state `[N, size]` before
    the first step. The bool tensor `starts` `[T, N]` marks the first step of each episode, before
    which the hidden state is set to zero. It returns the outputs `[T * N, ...]` and the hidden
    state after the last step.

    Where it can, a trainer compiles one step and calls it in a loop. Compiling then takes no longer
    for a larger `T`.

    Attributes:
        size: The length of one environment's hidden state. It may instead be a dict of shapes, such
            as `{"map": (9, 9), "count": 1}`. Every method then takes and returns the hidden state
            as a dict of float tensors, here `[N, 9, 9]` and `[N, 1]`.
    """

    size: StateSize

    def read(self, inputs: Tensor) -> Sequence[Tensor]:
        """Do the work that needs no hidden state, such as projecting the inputs.

        This is called once for all steps together, which is faster than doing the work in `step`.

        Args:
            inputs: The cell's inputs at every step, `[T * N, ...]`.

        Returns:
            The leading arguments of `step`, each `[T * N, ...]`. By default that is `inputs` alone.
        """
        return [inputs]

    def step(self, *tensors: Any) -> Any:
        """Advance the hidden state by one step.

        Args:
            tensors: This step's slice `[N, ...]` of each tensor that `read` returned, and then the
                hidden state `[N, size]`.

        Returns:
            The next hidden state, `[N, size]`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method step(inputs, memory)")

    def output(self, memory: Any) -> Tensor:
        """Compute what the next layer receives.

        Args:
            memory: The hidden state after each step, `[T * N, size]`.

        Returns:
            The cell's outputs. By default they are the whole hidden state. A cell whose hidden
            state is a dict must override this method.
        """
        if not isinstance(memory, Tensor):
            raise InputError(
                f"the hidden state of {type(self).__name__} is a dict, so it needs a method "
                "output(memory) that returns the tensor for the next layer"
            )
        return memory

    def forward(self, inputs: Tensor, memory: Any, starts: Tensor) -> tuple[Tensor, Any]:
        memory = join_state(self.size, memory)
        step_inputs = self.read(inputs)
        continues = (~starts[:, :, None]).to(memory.dtype)  # [T, N, 1], 0 where an episode starts
        # This gives None unless a trainer is tracing the network in order to compile it.
        states = try_compiled_loop(self, step_inputs, memory, continues)
        if states is None:
            states = self._unroll(step_inputs, memory, continues)
        outputs = self.output(split_state(self.size, states.flatten(0, 1)))
        return outputs, split_state(self.size, states[-1])

    def flat_step(self, *tensors: Tensor) -> Tensor:
        """Call `step`, but take and return the hidden state as one flat tensor `[N, H]`."""
        *step_inputs, memory = tensors
        return join_state(self.size, self.step(*step_inputs, split_state(self.size, memory)))

    def _unroll(self, step_inputs: Sequence[Tensor], memory: Tensor, continues: Tensor) -> Tensor:
        """Return the hidden state after each step, `[T, N, size]`, from a plain Python loop."""
        by_step = [tensor.unflatten(0, continues.shape[:2]).unbind() for tensor in step_inputs]
        states = []
        for *inputs_now, continues_now in zip(*by_step, continues.unbind(), strict=True):
            memory = self.flat_step(*inputs_now, memory * continues_now)
            states.append(memory)
        if len(states) == 1:
            return memory[None]  # A view saves the copy that `stack` makes.
        return torch.stack(states)


class GRU(Memory):
    """The gated recurrent unit of Cho et al. (2014), as a `Memory`.

    Args:
        width: The length of its inputs, of its outputs and of its hidden state.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = width
        # Each gives the reset gate, the update gate and the candidate, in the order of `nn.GRU`.
        self.from_input = nn.Linear(width, 3 * width)
        self.from_memory = nn.Linear(width, 3 * width)
        _bias_towards_remembering(self.from_memory.bias[width : 2 * width])

    def read(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self.from_input(inputs)]

    def step(self, *tensors: Tensor) -> Tensor:
        projected_input, memory = tensors
        input_reset, input_update, input_candidate = projected_input.chunk(3, 1)
        memory_reset, memory_update, memory_candidate = self.from_memory(memory).chunk(3, 1)
        reset_gate = torch.sigmoid(input_reset + memory_reset)
        candidate = torch.tanh(input_candidate + reset_gate * memory_candidate)
        update_gate = torch.sigmoid(input_update + memory_update)
        return candidate + update_gate * (memory - candidate)


class MinGRU(Memory):
    """The minimal GRU of Feng et al. (2024), as a `Memory`.

    Its gate and its candidate state depend on the input alone, so a step through time is only one
    multiplication and one addition.

    Args:
        width: The length of its inputs, of its outputs and of its hidden state.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = width
        self.keep = nn.Linear(width, width)  # the gate: how much of the old state stays
        self.new = nn.Linear(width, width)  # the candidate state
        _bias_towards_remembering(self.keep.bias)

    def read(self, inputs: Tensor) -> Sequence[Tensor]:
        keep_gate = torch.sigmoid(self.keep(inputs))
        gated_candidate = (1 - keep_gate) * self.new(inputs)
        return keep_gate, gated_candidate

    def step(self, *tensors: Tensor) -> Tensor:
        keep_gate, gated_candidate, memory = tensors
        return torch.addcmul(gated_candidate, keep_gate, memory)


class LSTM(Memory):
    """The long short-term memory of Hochreiter and Schmidhuber (1997), as a `Memory`.

    Args:
        width: The length of its inputs and of its outputs. Its hidden state is twice as long: the
            output `h`, followed by the cell state `c`.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = 2 * width
        # Each gives the input gate, the forget gate, the candidate and the output gate.
        self.from_input = nn.Linear(width, 4 * width)
        self.from_memory = nn.Linear(width, 4 * width, bias=False)
        _bias_towards_remembering(self.from_input.bias[width : 2 * width])

    def read(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self.from_input(inputs)]

    def step(self, *tensors: Tensor) -> Tensor:
        projected_input, memory = tensors
        output, cell_state = memory.chunk(2, 1)
        gates = projected_input + self.from_memory(output)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
        output = output_gate.sigmoid() * cell_state.tanh()
        return torch.cat([output, cell_state], 1)

    def output(self, memory: Tensor) -> Tensor:
        return memory[:, : memory.shape[1] // 2]


class StackedCells(nn.Module):
    """Several recurrent cells of one width, each of which reads the output of the one before.

    It is called as a `Memory` is, and its hidden state joins those of the cells. Each cell has a
    highway gate (Srivastava et al., 2015), as in PufferLib's stack of minimal GRUs. For a cell's
    input x and its output h, the next cell reads `g ⊙ h + (1 - g) ⊙ x`, where `g = σ(W x)`.

    Args:
        cells: The cells, from first to last.
        width: The length of every cell's inputs and outputs.

    Attributes:
        size: The length of one environment's hidden state.
    """

    def __init__(self, cells: Sequence[Memory], width: int) -> None:
        super().__init__()
        self.cells = nn.ModuleList(cells)
        self.highways = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in cells)
        self._state_size = {f"cell_{index}": cell.size for index, cell in enumerate(cells)}
        self.size = flat_size(self._state_size)

    def forward(self, inputs: Tensor, memory: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        state: Any = split_state(self._state_size, memory)
        features = inputs
        for name, cell, highway in zip(self._state_size, self.cells, self.highways, strict=True):
            recalled, state[name] = cell(features, state[name], starts)
            gate = torch.sigmoid(highway(features))
            features = features + gate * (recalled - features)
        return features, join_state(self._state_size, state)


RECURRENT_CELLS: dict[str, type[GRU | MinGRU | LSTM]] = {
    "gru": GRU,
    "min_gru": MinGRU,
    "lstm": LSTM,
}
"""The built-in subclasses of `Memory`, by the names that the setting `memory` takes."""


@torch.no_grad()
def _bias_towards_remembering(gate_bias: Tensor) -> None:
    """Initialise a gate so that its units keep from 50% to 98% of their state at each step.

    If all kept 50%, an observation would be forgotten long before the reward that depends on it.
    """
    gate_bias.copy_(torch.linspace(0, 4, len(gate_bias)))
