"""`TapedRollout`, which plays the steps of a rollout on the CPU with no Python between them.

It makes the same calls as the `Collector`'s loop does, but writes them on a *tape*: a list of
native calls that is played as one (see `torchgrid.compiler.tape`). The environments are divided
into slices, and each slice has a tape that a thread of its own can play.

A rollout has `T` steps of `N` environments, and `H` is the length of the network's hidden state.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchgrid.compiler.spec import FunctionSpec
from torchgrid.compiler.tape import Each, Tape
from torchgrid.engine.cpu.taped_steps import StepWriter
from torchgrid.engine.indexing import true_indices
from torchgrid.engine.simulator import Simulator
from torchgrid.game import Fields
from torchgrid.trainers import threads
from torchgrid.trainers.fast.compiled_policy import CompiledPolicy, PolicyStep
from torchgrid.trainers.networks.previous_step import previous_step_fields
from torchgrid.trainers.rollout.buffers import RolloutBuffers
from torchgrid.trainers.rollout.choice import empty_decision
from torchgrid.trainers.rollout.time_limits import DeferredBootstrap, Truncations


class TapedRollout:
    """The tapes that fill one collector's buffers.

    Args:
        sim: The environments.
        sim_steps: Writes the simulator's steps on a tape. It comes from `sim.taped_steps`.
        policy: The compiled network. Its `snapshot_weights`, which prepares the tensors that it
            reads, must have been called.
        buffers: The tensors that the rollout is written into.
        hidden_state: `[N, H]`. Each rollout starts from it, and leaves its last hidden state there.
    """

    def __init__(
        self,
        sim: Simulator,
        sim_steps: StepWriter,
        policy: CompiledPolicy,
        buffers: RolloutBuffers,
        hidden_state: Tensor,
    ) -> None:
        self._sim = sim
        self._sim_steps = sim_steps
        self._policy = policy
        self._policy_addresses = policy.bound_addresses()  # those of the prepared tensors
        self._buffers = buffers
        self._hidden_state = hidden_state
        self._spare_hidden_state = torch.empty_like(hidden_state)
        # `[T, N, H]`. Only the steps that truncate an episode are written.
        self._truncated_hidden_states = hidden_state.new_empty(
            len(buffers.steps), *hidden_state.shape
        )
        self._final_decision = empty_decision(sim.num_envs, sim.device)
        if buffers.previous_step:  # The network also reads the previous action and reward.
            spec = FunctionSpec("the previous step", _previous_step, _previous_step_examples)
            self._previous_step = sim.compile_context.compile(spec)
            sim.compile_context.wait_for([self._previous_step])

        self._tapes = [self._write_tape(envs) for envs in policy.slices]

    def is_valid_for(self, sim_steps: StepWriter, policy: CompiledPolicy) -> bool:
        """Return whether the tapes still call the current code, on the current tensors."""
        is_same_code = sim_steps is self._sim_steps and policy is self._policy
        return is_same_code and policy.bound_addresses() == self._policy_addresses

    def play(self, bootstrap: DeferredBootstrap) -> Tensor:
        """Fill the buffers from their first observation on, and note any truncated episodes.

        Returns:
            The value `[N]` of the observation that follows the last step. The next play overwrites
            it.
        """
        for tape in self._tapes:
            tape.rewind()
        unfinished = self._tapes
        while unfinished:  # A tape pauses when it has no level ready for a new episode.
            self._sim_steps.supply_levels()
            has_ended = threads.run_all([tape.play for tape in unfinished])
            unfinished = [tape for tape, end in zip(unfinished, has_ended, strict=True) if not end]
        self._sim_steps.check_actions(self._buffers.decisions.action)

        truncated_positions = true_indices(self._buffers.results["truncated"].view(-1))
        if len(truncated_positions) > 0:
            bootstrap.add(self._gather_truncations(truncated_positions))
        if self._buffers.true_next:
            self._write_true_next()
        return self._final_decision.value

    def _write_tape(self, envs: slice) -> Tape:
        """Write the whole rollout of one slice of the environments."""
        buffers = self._buffers
        tape = Tape()
        # Each step reads one of these two tensors, and writes the other.
        hidden_state = self._hidden_state
        next_hidden_state = self._spare_hidden_state
        for t, step in enumerate(buffers.steps):
            # `starts` marks an episode's first step, and `uniform` has the numbers to sample with.
            inputs = PolicyStep(
                step.observed, hidden_state, step.starts, step.uniform, step.decision
            )
            self._policy.write_step(tape, inputs.select(envs), next_hidden_state[envs])
            self._write_game_step(tape, t, envs, next_hidden_state[envs])
            hidden_state, next_hidden_state = next_hidden_state, hidden_state

        # One more call of the network gives the final value. Its action is not used, so any random
        # numbers will do.
        final_inputs = PolicyStep(
            observed=buffers.observed_at[-1],
            hidden_state=hidden_state,
            starts=buffers.starts[-1:],
            uniform=buffers.uniform[-1],
            decision=self._final_decision,
        )
        self._policy.write_step(tape, final_inputs.select(envs), next_hidden_state[envs])
        # After an odd number of steps, the last hidden state is in the spare tensor.
        if hidden_state is not self._hidden_state:
            tape.copy(self._hidden_state[envs], hidden_state[envs])
        return tape

    def _write_game_step(self, tape: Tape, t: int, envs: slice, hidden_state: Tensor) -> None:
        """Write what follows the policy in step `t`. `hidden_state` is the slice's new one."""
        step = self._buffers.steps[t]
        action = step.decision.action[envs]
        results = {name: value[envs] for name, value in step.results.items()}
        next_observation = [field[envs] for field in step.next_observation]
        self._sim_steps.write_step(tape, t, envs, action, list(results.values()), next_observation)

        # The tape loops over the environments, and keeps the hidden state of each truncated one.
        # `Each(tensor)` stands for that environment's row of the tensor.
        with tape.repeat(len(hidden_state), where=results["truncated"]):
            tape.copy(Each(self._truncated_hidden_states[t, envs]), Each(hidden_state))
        if self._buffers.previous_step:
            fields = [field[t + 1, envs] for field in self._buffers.previous_step.values()]
            # Where this step is `done`, the next step starts an episode.
            arguments = _PreviousStepInputs(action, results["reward"], results["done"])
            tape.call(self._previous_step, fields, arguments)

    def _write_true_next(self) -> None:
        """Fill the buffer `true_next`, which differs from the next observation only at a reset."""
        buffers = self._buffers
        for name, field in buffers.true_next.items():
            field.copy_(buffers.observed[name][1:])
        positions = true_indices(buffers.results["done"].view(-1))
        if len(positions) > 0:
            for name, last_values in self._last_observations(positions).items():
                buffers.true_next[name].flatten(0, 1)[positions] = last_values

    def _gather_truncations(self, positions: Tensor) -> Truncations:
        hidden_state = self._truncated_hidden_states.flatten(0, 1)[positions]
        return Truncations(positions, self._last_observations(positions), hidden_state)

    def _last_observations(self, positions: Tensor) -> Fields:
        """Return the last observation of the episodes that ended at `positions` in `[T * N]`."""
        buffers = self._buffers
        last_fields = self._sim_steps.last_observations(positions)
        # The keys of `sample`, an example observation, are the fields' names in the same order.
        observed = dict(zip(self._sim.sample, last_fields, strict=True))
        if buffers.previous_step:
            observed["previous_action"] = buffers.decisions.action.view(-1)[positions]
            observed["previous_reward"] = buffers.results["reward"].view(-1)[positions]
        return observed


class _PreviousStepInputs(NamedTuple):
    action: Tensor
    reward: Tensor
    starts: Tensor


def _previous_step(inputs: _PreviousStepInputs) -> list[Tensor]:
    return list(previous_step_fields(*inputs).values())


def _previous_step_examples(batch_size: int) -> Iterator[_PreviousStepInputs]:
    """Yield arbitrary inputs, on which the compiler traces and checks `_previous_step`."""
    index = torch.arange(batch_size)
    yield _PreviousStepInputs(action=index % 5, reward=index.float(), starts=index % 3 == 1)
