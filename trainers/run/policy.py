"""Wrapping a trainer's network as a TorchRL policy.

A network takes a dict of observed fields, and returns logits, a value and its next hidden state.
The policy reads and writes a TensorDict instead, and selects the actions. It is what `load_policy`
returns, what callbacks are given, and what a run's evaluations play.

A `Choice` is an algorithm's rule for selecting actions from logits, such as sampling or ε-greedy.
Its methods take logits as `[actions, batch]`, which is why they are transposed for it here.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type

from torchgrid.engine.indexing import true_indices
from torchgrid.engine.simulator import Simulator
from torchgrid.env.multi_agent_env import GROUP
from torchgrid.env.trained_policy import TrainedPolicy
from torchgrid.errors import InputError
from torchgrid.evaluation.output_recorder import OUTPUT_KEYS, VALUE_KEY, outputs_are_wanted
from torchgrid.evaluation.policy_runner import ENDED_KEY
from torchgrid.game import Fields, MultiAgentGame
from torchgrid.trainers.fast.deduplication import select_samples
from torchgrid.trainers.networks.agent_transfer import require_readable_shape
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.interface import run_network
from torchgrid.trainers.networks.previous_step import PREVIOUS_FIELDS, previous_step_fields
from torchgrid.trainers.networks.sampling import sample_actions
from torchgrid.trainers.networks.traits import memory_size, network_traits
from torchgrid.trainers.rollout.choice import Choice, EpsilonGreedy
from torchgrid.trainers.run.network_player import NetworkPlayer
from torchgrid.trainers.run.policy_outputs import name_outputs

_WRITTEN_KEYS = ("action", "action_log_prob", "memory", "earlier_memory", *OUTPUT_KEYS)


class _StepOutputs(NamedTuple):
    """A network's outputs for one step. `...` stands for the batch dimensions."""

    logits: Tensor  # [..., actions]
    value: Tensor  # [...]
    hidden_state: Tensor  # [..., H], after the step


class _ActionModule(nn.Module):
    """The module inside a `NetworkPolicy`: it runs the network and selects actions from tensors."""

    def __init__(self, network: nn.Module, inputs: Inputs, choice: type[Choice]) -> None:
        super().__init__()
        traits = network_traits(network)
        self.network = network
        self.choice = choice
        self.needs_previous_step = traits.reads_previous
        # Whether one environment's outputs never depend on the rest of the batch.
        self.has_independent_samples = traits.independent_samples
        self.inputs = inputs
        self.field_names = inputs.field_names
        if traits.reads_previous:
            self.field_names += PREVIOUS_FIELDS
        self._observation_dims = inputs.dimensions  # of one observation, without the batch

    @property
    def is_recurrent(self) -> bool:
        return memory_size(self.network) > 0

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Select actions from the observed fields, in the order of `field_names`.

        A recurrent network also takes its hidden state `memory` and the episode starts `is_init`,
        and also returns its next hidden state.
        """
        data = dict(zip([*self.field_names, "memory", "is_init"], tensors, strict=False))
        with torch.no_grad():
            outputs = self.run_step(data, data.get("memory"))
        actions = self.select_actions(outputs.logits)
        if self.is_recurrent:
            return actions, outputs.hidden_state
        return actions

    def run_step(
        self, data: Any, hidden_state: Tensor | None, env_indices: Tensor | None = None
    ) -> _StepOutputs:
        """Run the network on one step of a batch that has any number of batch dimensions.

        Args:
            data: A dict or TensorDict with the observed fields, and perhaps `is_init`.
            hidden_state: `[..., H]` from the previous step, or None for zeros.
            env_indices: If given, only these entries of the flattened batch are computed, and the
                outputs for the others are zeros.
        """
        observation = data["observation"]
        batch_shape = observation.shape[: observation.dim() - self._observation_dims]
        batch_size = batch_shape.numel()
        hidden_size = memory_size(self.network)
        observed = {
            name: data[name].reshape(batch_size, *data[name].shape[len(batch_shape) :])
            for name in self.field_names
        }
        if hidden_state is None:
            hidden_state = torch.zeros(batch_size, hidden_size, device=observation.device)
        starts = data.get("is_init", None)
        if starts is None:
            starts = hidden_state.new_zeros(batch_size, dtype=torch.bool)
        hidden_state = hidden_state.reshape(batch_size, hidden_size)
        starts = starts.reshape(1, batch_size)

        if env_indices is None:
            logits, value, hidden_state = run_network(self.network, observed, hidden_state, starts)
        else:
            selected_outputs = run_network(
                self.network,
                select_samples(observed, env_indices),
                hidden_state[env_indices],
                starts[:, env_indices],
            )
            logits, value, hidden_state = (
                output.new_zeros(batch_size, *output.shape[1:]).index_copy_(0, env_indices, output)
                for output in selected_outputs
            )
        value = self.choice.values(logits.T, value)  # For Q-values, this is their maximum.
        return _StepOutputs(
            logits.reshape(*batch_shape, -1),
            value.reshape(batch_shape),
            hidden_state.reshape(*batch_shape, hidden_size),
        )

    def select_actions(self, logits: Tensor) -> Tensor:
        """Return actions `[...]` for logits `[..., actions]`, by TorchRL's exploration type."""
        if exploration_type() not in (None, ExplorationType.RANDOM):
            return logits.argmax(-1)
        flat_logits = logits.reshape(-1, logits.shape[-1])
        uniform = torch.rand(len(flat_logits), device=flat_logits.device)
        if self.choice.actions is Choice.actions:
            # `Choice.actions` samples from the logits. This is the same in fewer operations.
            actions = sample_actions(flat_logits, uniform)
        else:
            no_exploration = uniform.new_zeros(())
            actions = self.choice.actions(flat_logits.T, uniform, no_exploration)
        return actions.view(logits.shape[:-1])


class NetworkPolicy(TensorDictModule, TrainedPolicy):
    """A TorchRL policy that selects actions by its algorithm's `Choice`, with an ε of 0.

    So PPO's policy samples from its logits, and a Q-learning policy takes the highest Q-value.
    If TorchRL's exploration type is deterministic, any policy takes the highest logit.

    A recurrent policy keeps its hidden state under the key `memory`, which TorchRL carries from
    step to step. So a rollout has the state after each step under `memory`, and the state before
    the step under `earlier_memory`. Each is one flat tensor, even if the network declares several.

    If the network reads the previous action and reward, the policy also carries its last action,
    and the step count and episode return at that time. Their keys are `acted_action`, `acted_step`
    and `acted_return`.
    """

    # TorchRL's losses look for these on an actor.
    dist_sample_keys: ClassVar = ["action"]
    log_prob_keys: ClassVar = ["action_log_prob"]

    module: _ActionModule
    has_value = False
    """Whether its algorithm has trained the network's value. Whoever makes the policy sets it."""

    @property
    def skips_ended(self) -> bool:
        """Whether it can skip the episodes that an evaluation marks as ended, under `ENDED_KEY`."""
        return self.module.has_independent_samples

    def make_player(self, sim: Simulator, greedy: bool) -> NetworkPlayer | None:
        """Return a player that an evaluation uses to play `sim` faster, with no TensorDicts.

        The result is None if the network reads other fields than those that the simulator observes.
        With `greedy`, the player takes the highest logit.
        """
        module = self.module
        if set(module.field_names) - set(PREVIOUS_FIELDS) != set(sim.sample):
            return None
        # A player does not explore, and with an ε of 0 `EpsilonGreedy` takes the highest logit.
        choice = EpsilonGreedy if greedy else module.choice
        return NetworkPlayer(sim, module.network, choice)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Add `action` and `action_log_prob` to a TensorDict. TorchRL handles other calls."""
        if len(arguments) != 1 or options or not isinstance(arguments[0], TensorDictBase):
            return super().forward(*arguments, **options)
        data = arguments[0]
        module = self.module
        if module.needs_previous_step:
            data.update(_find_previous_step(data))
        with torch.no_grad():
            logits, value = self._compute_outputs(data)
        action = module.select_actions(logits)
        data["action"] = action
        data["action_log_prob"] = logits.log_softmax(-1).gather(-1, action[..., None])[..., 0]
        if outputs_are_wanted():
            data.update(name_outputs(logits, value, module.choice, self.has_value))
        if module.needs_previous_step:
            data["acted_action"] = action.clone()
            data["acted_step"] = data["step_count"][..., 0].clone()
            data["acted_return"] = data["episode_reward"][..., 0].clone()
        return data

    def get_dist(self, data: TensorDictBase) -> torch.distributions.Categorical:
        """Return the distribution of the actions, which TorchRL's losses ask an actor for."""
        logits, _ = self.logits_and_value(data)
        return torch.distributions.Categorical(logits=logits)

    def logits_and_value(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return the logits `[..., actions]` and the values `[...]` of stored steps.

        If the last dimension of `data` is named "time", a recurrent network runs along it, from the
        hidden state before the first step.
        """
        return self._run_stored_steps(data)

    def _run_stored_steps(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Do `logits_and_value`, on data that has all of the network's fields at its root."""
        hidden_state = data.get("earlier_memory", None)
        if not self.module.is_recurrent or not _has_time_dimension(data):
            outputs = self.module.run_step(data, hidden_state)
            return outputs.logits, outputs.value

        if hidden_state is not None:
            hidden_state = hidden_state[..., 0, :]
        logits = []
        values = []
        for step in data.select(*self.module.field_names, "is_init", strict=False).unbind(-1):
            outputs = self.module.run_step(step, hidden_state)
            hidden_state = outputs.hidden_state
            logits.append(outputs.logits)
            values.append(outputs.value)
        return torch.stack(logits, -2), torch.stack(values, -1)

    def _compute_outputs(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return the logits and the values. For one recurrent step, update `memory` too."""
        module = self.module
        if not module.is_recurrent:
            outputs = module.run_step(data, None, _find_envs_still_playing(data))
            return outputs.logits, outputs.value
        if _has_time_dimension(data):
            return self._run_stored_steps(data)
        hidden_state = data.get("memory", None)
        outputs = module.run_step(data, hidden_state, _find_envs_still_playing(data))
        if hidden_state is None:
            hidden_state = torch.zeros_like(outputs.hidden_state)
        data["earlier_memory"] = hidden_state
        data["memory"] = outputs.hidden_state
        return outputs.logits, outputs.value


class MultiAgentPolicy(NetworkPolicy):
    """The `NetworkPolicy` of a multi-agent game.

    Given the environment's TensorDict, it acts for all agents, and keeps its keys under `agents`.
    Given one agent's TensorDict `[N]`, which has `agent_index`, it acts for that agent alone.

    A centralised critic gets zeros in place of the global `state` whenever the policy acts. So no
    action can depend on more than the agent's own observation.
    """

    def make_player(self, sim: Simulator, greedy: bool) -> NetworkPlayer | None:
        """Do what `NetworkPolicy.make_player` does. `sim` is the game's own simulator."""
        module = self.module
        if module.inputs.has_action_mask != ("action_mask" in sim.sample):
            return None
        if not isinstance(sim.game, MultiAgentGame):
            return None
        self._require_team_size(sim.game.agent_count)
        require_readable_shape(module.network, module.inputs, sim.sample["observation"].shape[2:])
        choice = EpsilonGreedy if greedy else module.choice
        return NetworkPlayer(sim, module.network, choice, module.inputs.state_shape)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Add `action` and `action_log_prob`, and any hidden state, for each agent in `data`."""
        by_agent = self._gather_agent_fields(data, with_state=False)
        written = super().forward(by_agent).select(*_WRITTEN_KEYS, strict=False)
        if self._moves_time_last(data):
            written = written.transpose(-1, -2)
        data.get(GROUP, data).update(written)
        if outputs_are_wanted() and self.module.inputs.state_shape is not None:
            self._correct_central_values(data)
        return data

    def logits_and_value(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return each agent's logits `[..., A, actions]` and value `[..., A]` at stored steps.

        A recurrent network runs along a last dimension of `data` that is named "time".

        Raises:
            InputError: The critic is centralised, and `data` has no global `state`.
        """
        return self._run_agents(data, with_state=True)

    def get_dist(self, data: TensorDictBase) -> torch.distributions.Categorical:
        """Return the distribution of each agent's actions at stored steps."""
        logits, _ = self._run_agents(data, with_state=False)
        return torch.distributions.Categorical(logits=logits)

    def _correct_central_values(self, data: TensorDictBase) -> None:
        """Replace the values that a centralised critic gave for a global state of zeros."""
        by_agent = data.get(GROUP, data)
        if VALUE_KEY not in by_agent:
            return
        if GROUP in data and "state" in data:
            with torch.no_grad():
                _, by_agent[VALUE_KEY] = self.logits_and_value(data)
        else:
            del by_agent[VALUE_KEY]

    def _run_agents(self, data: TensorDictBase, with_state: bool) -> tuple[Tensor, Tensor]:
        """Return the logits and the values of each agent in `data`, at stored steps."""
        logits, value = self._run_stored_steps(self._gather_agent_fields(data, with_state))
        if self._moves_time_last(data):
            return logits.transpose(-2, -3), value.transpose(-1, -2)
        return logits, value

    def _moves_time_last(self, data: TensorDictBase) -> bool:
        """Return whether the agents' steps `[..., T, A]` must become sequences `[..., A, T]`."""
        return self.module.is_recurrent and GROUP in data and _has_time_dimension(data)

    def _require_team_size(self, agent_count: int) -> None:
        trained_count = self.module.inputs.agents
        if agent_count != trained_count:
            raise InputError(
                f"the policy was trained with {trained_count} agents, not {agent_count}"
            )

    def _gather_agent_fields(self, data: TensorDictBase, with_state: bool) -> TensorDictBase:
        """Return a new TensorDict with all that the network reads, for each agent in `data`.

        Its batch shape is that of `agents`, unless `_moves_time_last`. Without `with_state`, any
        global state is zeros.
        """
        inputs = self.module.inputs
        by_agent = data.get(GROUP, data).copy()
        batch_shape = by_agent.batch_size
        observation = by_agent["observation"]
        device = observation.device
        if GROUP in data:
            self._require_team_size(batch_shape[-1])
            agent_index = torch.arange(inputs.agents, device=device)
            by_agent["agent_index"] = agent_index.expand(batch_shape)
            if "is_init" in data:
                by_agent["is_init"] = data["is_init"][..., None, :].expand(*batch_shape, 1)
        elif "agent_index" not in data:
            raise InputError("this policy was trained on a multi-agent game, and this is not one")
        if inputs.has_action_mask != ("action_mask" in by_agent):
            raise InputError("give the policy action masks if, and only if, it trained with them")
        require_readable_shape(self.module.network, inputs, observation.shape[len(batch_shape) :])

        if inputs.state_shape is not None:
            state = torch.zeros((), device=device)
            if with_state:
                if "state" not in data or GROUP not in data:
                    raise InputError("a central critic's values need make(..., global_state=True)")
                state = data["state"].float().unsqueeze(data.ndim)
            by_agent["state"] = state.expand(*batch_shape, *inputs.state_shape)
        if self._moves_time_last(data):
            by_agent = by_agent.transpose(-1, -2)
            by_agent.names = [None] * (by_agent.ndim - 1) + ["time"]
        return by_agent


def as_policy(network: nn.Module, inputs: Inputs, choice: type[Choice] = Choice) -> NetworkPolicy:
    """Wrap a network as a TorchRL policy. It is not copied, so the policy follows its training.

    Args:
        network: The network.
        inputs: The description of the observations that it reads.
        choice: How actions are selected from its outputs. The default samples from the logits.
    """
    module = _ActionModule(network, inputs, choice)
    in_keys = list(module.field_names)
    out_keys = ["action"]
    if module.is_recurrent:
        in_keys += ["memory", "is_init"]
        out_keys += ["memory"]
    if inputs.agents:
        policy = _make_multi_agent_policy(module)
    else:
        policy = NetworkPolicy(module, in_keys=in_keys, out_keys=out_keys)
    # These say what each action and observed integer stands for, so that a mismatch can be refused.
    policy.meanings = inputs.meanings
    return policy


def _make_multi_agent_policy(module: _ActionModule) -> NetworkPolicy:
    in_keys: list[Any] = [(GROUP, "observation")]
    out_keys = [(GROUP, "action")]
    if module.inputs.has_action_mask:
        in_keys.append((GROUP, "action_mask"))
    if module.is_recurrent:
        in_keys += [(GROUP, "memory"), "is_init"]
        out_keys.append((GROUP, "memory"))
    return MultiAgentPolicy(module, in_keys=in_keys, out_keys=out_keys)


def _has_time_dimension(data: TensorDictBase) -> bool:
    return data.names[-1:] == ["time"]


def _find_envs_still_playing(data: TensorDictBase) -> Tensor | None:
    """Return the env indices to run the network on in an evaluation, or None for all.

    Most episodes end long before the last one. Leaving them out pays once half have ended, and only
    on the CPU, since counting them would make the host wait for a GPU.
    """
    ended = data.get(ENDED_KEY, None)
    if ended is None or not ended.is_cpu:
        return None
    playing = true_indices(~ended.view(-1))
    if len(playing) == 0 or len(playing) > len(ended) // 2:
        return None
    return playing


def _find_previous_step(data: TensorDictBase) -> Fields:
    """Return the fields `previous_action` and `previous_reward` for a step.

    TorchRL gives a policy neither. So the policy notes its action and the episode's return whenever
    it acts, and the previous reward is what the return has gained since.
    """
    step_count = data["step_count"][..., 0]
    episode_return = data["episode_reward"][..., 0]
    if "acted_action" not in data:
        # The policy has not acted yet, so every episode is taken to start. The first two arguments
        # then only give the shapes and dtypes of the previous action and reward.
        all_start = torch.ones_like(step_count, dtype=torch.bool)
        return previous_step_fields(step_count, episode_return, starts=all_start)

    # If the policy has already acted on this step, as in a stored rollout, the two fields that it
    # computed then are in `data`, and are kept.
    is_stored_step = step_count == data["acted_step"]
    action = torch.where(is_stored_step, data["previous_action"], data["acted_action"])
    gained_return = episode_return - data["acted_return"]
    reward = torch.where(is_stored_step, data["previous_reward"], gained_return)
    return previous_step_fields(action, reward, starts=step_count == 0)
