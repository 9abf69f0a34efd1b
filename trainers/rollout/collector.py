"""`Collector`, which lets a network play a batch of environments and returns rollouts.

It holds the loop over a rollout's steps. The other files of this folder have its parts: the
`Actor` selects actions, `RolloutBuffers` stores the steps, a `Bootstrap` finds the values at time
limits, and the `RewardShaper` scales the rewards and adds exploration bonuses. On the CPU, a
`TapedRollout` usually stands in for the loop, and makes the same calls with no Python between them.

A rollout has `T` steps of `N` environments. `Fields` is a dict of tensors, and `sim.sample` is one
example observation. A `Choice` is the rule that selects actions, such as sampling or ε-greedy.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from torchgrid.compiler._inductor import openblas
from torchgrid.engine.cpu.memory import keep_freed_memory
from torchgrid.engine.simulator import Simulator
from torchgrid.errors import InputError
from torchgrid.game import Fields, MultiAgentGame
from torchgrid.trainers import threads
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.config.settings import RolloutSettings
from torchgrid.trainers.networks.hidden_state import unpack
from torchgrid.trainers.networks.traits import memory_size, reads_previous
from torchgrid.trainers.rollout.actor import Actor
from torchgrid.trainers.rollout.agent_batch import AgentBatch
from torchgrid.trainers.rollout.bonus_set import BonusSet
from torchgrid.trainers.rollout.buffers import RolloutBuffers
from torchgrid.trainers.rollout.choice import Choice
from torchgrid.trainers.rollout.reward_shaping import RewardShaper
from torchgrid.trainers.rollout.rollout import Rollout
from torchgrid.trainers.rollout.taped_rollout import TapedRollout
from torchgrid.trainers.rollout.time_limits import Bootstrap, DeferredBootstrap, make_bootstrap
from torchgrid.trainers.rollout.transformed import TransformedSim
from torchgrid.trainers.seeding import generator_on

MAX_ROLLOUT_BYTES = 2**34
_TEMPORARY_BYTES_PER_SAMPLE = 1024  # About what a small network allocates and frees again.


class Collector:
    """Collects rollouts. Each continues the episodes where the previous one stopped.

    Args:
        sim: The `env.sim` to play, or for a multi-agent game its `AgentBatch`. Reset it before the
            first rollout.
        network: A `Network`, or your own module with the same interface.
        settings: The algorithm's settings. The collector reads `rollout_steps`, `scale_rewards` and
            the keys of the exploration bonuses.
        random: The generator that samples the actions. None is torch's global generator.
        choice: How the network's outputs become actions.
        before_step: A function to call before each step, for example to read the game's state. A
            GPU then runs the rollout without a CUDA graph.
        bonuses: Instances of `Bonus`, which are added to those that `settings.explore` names. An
            instance of a class that it names takes the place of one with the default settings.
        has_value_heads: Whether the caller learns a value for each bonus that has a `discount`, as
            PPO does. Such a bonus is in a rollout's `bonuses`, but not in its `reward`.

    Attributes:
        bonuses: Each `Bonus` that it calls, by name.
        object_share: The `late_share` of the coming rollouts. It is the factor on the bonuses that
            annealing does not lower: `new_objects`, `new_events` and `irreversible`.

    Raises:
        InputError: A rollout would take over 16 GiB, or a bonus can't be used.
    """

    object_share = 1.0

    def __init__(
        self,
        sim: Simulator,
        network: nn.Module,
        settings: RolloutSettings,
        random: torch.Generator | None = None,
        choice: type[Choice] = Choice,
        before_step: Callable[[], object] | None = None,
        *,
        bonuses: Sequence[Bonus] = (),
        has_value_heads: bool = False,
    ) -> None:
        if isinstance(sim.game, MultiAgentGame) and not isinstance(sim, AgentBatch):
            raise InputError("a multi-agent game is collected through AgentBatch(env.sim)")
        num_samples = settings.rollout_steps * sim.num_envs
        if num_samples * sim.sample["observation"].nbytes > MAX_ROLLOUT_BYTES:
            raise InputError("a rollout is over 16 GiB: lower [env] num_envs or rollout_steps")
        # A TorchRL transform may change the rewards in training, but not in evaluations. A network
        # that reads the previous reward would then get other inputs in its evaluations.
        if isinstance(sim, TransformedSim) and sim.changes_rewards and reads_previous(network):
            raise InputError(
                "previous can't be used with a transform of the rewards, since the policy is "
                "scored on the game's own: use reward= instead"
            )
        # This tells the C allocator to reuse large blocks, and not to return them to the system.
        keep_freed_memory(sim.device, num_samples * _TEMPORARY_BYTES_PER_SAMPLE)
        self._sim = sim
        self._random = random
        self._before_step = before_step
        self._network = network
        bonus_set = BonusSet(sim, settings, bonuses, has_value_heads)
        self.bonuses = bonus_set.by_name
        self._reward_shaper = RewardShaper(sim, settings, bonus_set)
        self._actor = Actor(sim, network, choice, for_rollouts=True)
        self._buffers = RolloutBuffers(sim, network, settings.rollout_steps)
        self._hidden_state = torch.zeros(sim.num_envs, memory_size(network), device=sim.device)
        if any(map(_needs_true_next, self.bonuses.values())):
            self._buffers.keep_true_next()
        # The hidden state after each step, `[T, N, H]`. Only `transitions` needs it.
        self._later_hidden_states: Tensor | None = None
        self._taped_rollout: TapedRollout | None = None
        self._graph = sim.compile_context.cuda_graph("the rollout", self._play)

    @torch.no_grad()
    def collect(self, left: float = 1.0, exploration: float = 0.0) -> Rollout:
        """Play `rollout_steps` steps in every environment.

        Args:
            left: The learning-rate scale from `Algorithm.left`: the fraction that annealing has
                left, from 1 to 0. It anneals the exploration bonuses too.
            exploration: The number that the `Choice` is given, such as ε.

        Returns:
            The rollout. The next call overwrites its tensors.
        """
        sim = self._sim
        buffers = self._buffers
        sim.require_reset()
        sim.reserve(len(buffers.steps))  # This generates the starting states that resets may need.
        buffers.uniform.uniform_(generator=generator_on(sim.device, self._random))
        self._actor.exploration.fill_(exploration)

        play = self._choose_how_to_play()
        policy = self._actor.compiled_policy
        with contextlib.ExitStack() as contexts:
            # If the batch is not divided among the run's threads, torch's operations use them.
            if policy is None or len(policy.slices) == 1:
                contexts.enter_context(threads.in_torch_instead())
            # Compiled code multiplies matrices with OpenBLAS, on processors where that is faster.
            if policy is not None and sim.device.type == "cpu":
                contexts.enter_context(openblas.enabled())
            first_hidden_state, next_values = play()
        rollout = Rollout(
            observed={name: value[:-1] for name, value in buffers.observed.items()},
            memory=first_hidden_state,
            start=buffers.starts[:-1],
            action=buffers.decisions.action,
            log_prob=buffers.decisions.log_prob,
            value=buffers.decisions.value,
            next_value=next_values,
            reward=buffers.results["reward"],
            done=buffers.results["done"],
            terminated=buffers.results["terminated"],
            results=dict(buffers.results),
            next_observed={name: value[1:] for name, value in buffers.observed.items()},
            agents_per_env=sim.agents_per_env,
            all_observed=dict(buffers.observed),
            true_next_observed=dict(buffers.true_next),
            lr_scale=left,
            late_share=self.object_share,
        )
        rollout = self._reward_shaper.shape(rollout)
        rollout.prefetch_metrics()
        return rollout

    def transitions(
        self, left: float = 1.0, exploration: float = 0.0
    ) -> tuple[TensorDict, Rollout]:
        """Collect a rollout in TorchRL's form, as for `replay_buffer.extend(data.view(-1))`.

        Args:
            left: As in `collect`.
            exploration: As in `collect`.

        Returns:
            A TensorDict `[N, T]` of new tensors with the keys of a TorchRL rollout, and the
            `Rollout`. Under `next`, the reward includes any bonus, and where an episode ended the
            observation is that episode's last. For a recurrent network, `memory` is the hidden
            state that it was given at each step, and under `next` the one that it returned. Those
            have the form that its `forward` takes: one tensor, or several by name. Where `is_init`,
            `memory` is still the previous episode's, and the network resets it.
        """
        if self._later_hidden_states is None:
            self._buffers.keep_true_next()
            num_steps = len(self._buffers.steps)
            self._later_hidden_states = self._hidden_state.repeat(num_steps, 1, 1)
            self._graph.forget()  # A graph that was captured earlier does not fill these.
        rollout = self.collect(left, exploration)
        return _to_torchrl(rollout, self._network, self._later_hidden_states), rollout

    def ran_compiled(self) -> bool:
        """Return whether the network ran as compiled code in the latest rollout."""
        return self._actor.is_compiled

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the episodes, the network and the bonuses, for a checkpoint.

        Returns:
            Tensors and plain Python values. They include the hidden state and all of each bonus,
            but not the network's weights.
        """
        buffers = self._buffers
        return {
            "environments": self._sim.get_state().to_dict(),
            "memory": self._hidden_state.clone(),
            "starts": buffers.starts[-1].clone(),
            "previous": {name: value[-1].clone() for name, value in buffers.previous_step.items()},
            **self._reward_shaper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        self._sim.set_state(TensorDict(state["environments"], device=self._sim.device))
        self._hidden_state.copy_(state["memory"])
        self._buffers.starts[-1] = state["starts"]
        for name, value in self._buffers.previous_step.items():
            value[-1] = state["previous"][name]
        self._reward_shaper.load_state_dict(state)

    def _choose_how_to_play(self) -> Callable[[], tuple[Tensor, Tensor]]:
        """Return `_play`, as a CUDA graph if no Python code has to run between its steps."""
        guard = self._actor.guard  # It watches the compiled network for changes to its code.
        if not self._actor.validate_compiled() or guard is None:
            return self._play
        if self._sim.synchronises_with_host or self._before_step is not None:
            return self._play
        # The graph is captured again if the network was recompiled, or its tensors have moved.
        self._graph.forget_if_changed(guard.identity())
        return self._graph

    def _play(self) -> tuple[Tensor, Tensor]:
        """Fill the buffers. Return the hidden state before the first step, and the next values.

        The next values `[T, N]` are those of the observation that each step led to. They are 0
        where an episode terminated. Where it was truncated, they are those of its last observation.
        """
        buffers = self._buffers
        self._actor.snapshot_weights()  # This gives the compiled policy the current weights.
        self._write_first_observation()
        first_hidden_state = self._hidden_state.clone()

        taped_rollout = self._find_taped_rollout()
        if taped_rollout is None:
            bootstrap = make_bootstrap(self._sim, self._actor)
            final_value = self._play_in_python(bootstrap)
        else:
            bootstrap = DeferredBootstrap(self._sim, self._actor)
            final_value = taped_rollout.play(bootstrap)

        next_values = torch.cat([buffers.decisions.value[1:], final_value[None]])
        next_values.masked_fill_(buffers.results["done"], 0)
        next_values = bootstrap.fill_in(next_values, buffers.observed_at[-1], self._hidden_state)
        return first_hidden_state, next_values

    def _find_taped_rollout(self) -> TapedRollout | None:
        """Return a `TapedRollout`, or None if something needs Python between the steps."""
        policy = self._actor.compiled_policy
        keeps_hidden_states = self._later_hidden_states is not None
        reads_each_step = self._reward_shaper.needs_each_step or keeps_hidden_states
        if policy is None or reads_each_step or self._before_step is not None:
            return None
        sim_steps = self._sim.taped_steps(len(self._buffers.steps))
        if sim_steps is None:
            return None
        if self._taped_rollout is None or not self._taped_rollout.is_valid_for(sim_steps, policy):
            self._taped_rollout = TapedRollout(
                self._sim, sim_steps, policy, self._buffers, self._hidden_state
            )
        return self._taped_rollout

    def _play_in_python(self, bootstrap: Bootstrap) -> Tensor:
        """Take the rollout's steps, and return the value `[N]` of the final observation."""
        sim = self._sim
        actor = self._actor
        buffers = self._buffers
        shaper = self._reward_shaper
        hidden_state = self._hidden_state
        network_may_change = self._runs_user_code_between_steps()

        for t, step in enumerate(buffers.steps):
            if shaper.needs_each_step:
                shaper.record_step(t)
            if self._before_step is not None:
                self._before_step()
                actor.snapshot_weights()  # `before_step` may have changed the weights.
            if network_may_change:
                actor.revalidate_if_changed()

            hidden_state = actor.act(
                step.observed, hidden_state, step.starts, step.uniform, step.decision
            )
            action = step.decision.action
            sim.step_into(action, list(step.results.values()), step.next_observation)

            previous_step: Fields = {}
            if buffers.previous_step:
                reward = step.results["reward"]
                previous_step = {"previous_action": action, "previous_reward": reward}
                buffers.write_previous_step(t + 1, action, reward)
            if buffers.true_next:
                for name, value in (sim.last_observation() | previous_step).items():
                    buffers.true_next[name][t] = value
            if self._later_hidden_states is not None:
                self._later_hidden_states[t] = hidden_state
            if sim.did_auto_reset:
                bootstrap.record(t, step.results["truncated"], hidden_state, previous_step)

        self._hidden_state.copy_(hidden_state)
        shaper.record_step(len(buffers.steps))
        return actor.values(buffers.observed_at[-1], hidden_state, buffers.starts[-1:])

    def _write_first_observation(self) -> None:
        """Start the buffers where the previous rollout ended."""
        buffers = self._buffers
        for name, value in self._sim.observe().items():
            buffers.observed_at[0][name].copy_(value)
        # Other code may have reset some environments since then.
        was_reset = self._sim.state["step_count"] == 0
        buffers.starts[0] = buffers.starts[-1] | was_reset
        if buffers.previous_step:
            final = buffers.observed_at[-1]
            buffers.write_previous_step(0, final["previous_action"], final["previous_reward"])

    def _runs_user_code_between_steps(self) -> bool:
        """Return whether Python code that could change the network runs during a rollout.

        That is `before_step`, a TorchRL transform, or a *sampler*, which chooses the starting state
        of each new episode. The last two count only if Python reads a result of each step.
        """
        if self._before_step is not None:
            return True
        sim = self._sim
        has_user_code = sim.sampler is not None or sim.untransformed is not sim
        return has_user_code and sim.synchronises_with_host


def _needs_true_next(bonus: Bonus) -> bool:
    """Return whether a bonus, or its value head at a time limit, reads an episode's last step."""
    return bonus.reads_true_next or (bonus.discount is not None and bonus.episodic)


def _to_torchrl(rollout: Rollout, network: nn.Module, later_hidden_states: Tensor) -> TensorDict:
    """Copy a rollout into a TensorDict `[N, T]`, with TorchRL's keys and trailing dimensions.

    `later_hidden_states` `[T, N, H]` has the network's flat hidden state after each step.
    """
    after_step: dict[str, Any] = dict(rollout.true_next_observed)
    after_step["done"] = rollout.done[..., None]
    after_step["terminated"] = rollout.terminated[..., None]
    after_step["truncated"] = rollout.results["truncated"][..., None]
    after_step["reward"] = rollout.reward[..., None]
    entries: dict[str, Any] = {
        **rollout.observed,
        "action": rollout.action,
        "is_init": rollout.start[..., None],
        "next": after_step,
    }
    if memory_size(network):
        earlier_hidden_states = torch.cat([rollout.memory[None], later_hidden_states[:-1]])
        entries["memory"] = unpack(network, earlier_hidden_states)
        after_step["memory"] = unpack(network, later_hidden_states)
    data = TensorDict(entries, rollout.done.shape).transpose(0, 1)
    return data.apply(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
