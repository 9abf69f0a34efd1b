"""Plays a multi-agent game with a separate policy for each agent.

N is the number of environments, and A the number of agents in each. The *team's* tensordict is the
environment's own, `[N]`, with the nested `agents` `[N, A]`. An *agent's* tensordict is flat, `[N]`,
like that of a single-agent game.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchgrid.env.grid_env import GridEnv
from torchgrid.env.multi_agent_env import GROUP
from torchgrid.errors import InputError
from torchgrid.evaluation.output_recorder import OUTPUT_KEYS
from torchgrid.game.multi_agent import agent_shape

ACTION_KEY = (GROUP, "action")

# Each agent's tensordict gets these entries from the root of the team's.
_ROOT_KEYS_FOR_AGENTS = ("is_init", "done", "step_count")


def is_policy_list(policy: Any) -> bool:
    """Return whether a user's `policy` is a list of policies rather than a single one."""
    return isinstance(policy, list | tuple | nn.ModuleList)


class AgentPolicies:
    """A policy for the team that is made of one policy for each agent.

    Each policy has a tensordict of its own from step to step, so their hidden states stay apart.

    Args:
        policies: One for each agent. None takes random actions, among those that are allowed. A
            `TensorDictModule` with a key under `agents` is given the team's tensordict, and only
            its agent's action is used. Any other is given its agent's, and sets `action` `[N]`.
        env: The environment, without any transforms.

    Attributes:
        written: For each agent, the tensordict `[N]` that its policy wrote at the latest step.

    Raises:
        InputError: The policies are not one for each agent of a multi-agent game.
    """

    def __init__(self, policies: Sequence[Any], env: GridEnv) -> None:
        _check_policies(policies, env)
        self._policies = list(policies)
        self._env = env
        # What each policy's previous step left behind, by its agent's index.
        self._carried: dict[int, TensorDictBase] = {}
        self.written: list[TensorDictBase] = []

    def reset(self) -> None:
        """Forget what the policies have written, since new episodes start."""
        self._carried = {}

    def __call__(self, team_input: TensorDictBase) -> TensorDictBase:
        """Set `("agents", "action")` `[N, A]` in the team's tensordict, and return that."""
        self.written = []
        # A team's policy that plays several agents runs once. This is what it wrote, by its `id`.
        team_outputs: dict[int, TensorDictBase] = {}
        for index, policy in enumerate(self._policies):
            if policy is None:
                self.written.append(self._act_randomly(index, team_input))
            elif _is_team_policy(policy):
                if id(policy) not in team_outputs:
                    team_outputs[id(policy)] = self._act_as_team(index, team_input)
                self.written.append(team_outputs[id(policy)][:, index])
            else:
                self.written.append(self._act_as_agent(index, team_input))
        actions = [output["action"].long() for output in self.written]
        return team_input.set(ACTION_KEY, torch.stack(actions, 1))

    def _act_randomly(self, index: int, team_input: TensorDictBase) -> TensorDictBase:
        """Return a tensordict `[N]` with a random `action`, and the `probs` of all actions."""
        sim = self._env.sim
        action_count = len(sim.game.actions)
        action_mask = team_input.get((GROUP, "action_mask"), None)
        if action_mask is None:
            weights = torch.ones(sim.num_envs, action_count, device=sim.device)
            action = torch.randint(action_count, (sim.num_envs,), device=sim.device)
        else:
            weights = action_mask[:, index].float()
            action = torch.multinomial(weights, 1).squeeze(1)
        probabilities = weights / weights.sum(1, keepdim=True)
        return TensorDict({"action": action, "probs": probabilities}, [sim.num_envs])

    def _act_as_team(self, index: int, team_input: TensorDictBase) -> TensorDictBase:
        """Run an agent's policy on the whole team, and return what it wrote, `[N, A]`."""
        output = self._run_policy(index, team_input.copy())
        shape = (self._env.sim.num_envs, len(self._policies))
        _check_actions(output, ACTION_KEY, shape, index)
        return output[GROUP].select("action", "action_log_prob", *OUTPUT_KEYS, strict=False)

    def _act_as_agent(self, index: int, team_input: TensorDictBase) -> TensorDictBase:
        """Run an agent's policy on that agent's own tensordict, and return that, `[N]`."""
        sim = self._env.sim
        agent_input = TensorDict({}, [sim.num_envs], device=sim.device)
        agent_input.update(team_input[GROUP].exclude("action")[:, index])
        agent_input.update(team_input.select(*_ROOT_KEYS_FOR_AGENTS))
        agent_input["agent_index"] = torch.full((sim.num_envs,), index, device=sim.device)
        agent_input["episode_reward"] = sim.world["agent_returns"][:, index, None].clone()
        output = self._run_policy(index, agent_input)
        _check_actions(output, "action", (sim.num_envs,), index)
        return output

    def _run_policy(self, index: int, policy_input: TensorDictBase) -> TensorDictBase:
        """Call an agent's policy with a new input, and with what it wrote at its earlier steps."""
        if index in self._carried:
            policy_input = self._carried[index].update(policy_input)
        output = self._policies[index](policy_input)
        if not isinstance(output, TensorDictBase):
            raise InputError(
                f"the policy of agent {index} must return its tensordict with the action set, "
                f"not {type(output).__name__}"
            )
        carried = policy_input.update(output).exclude("next").copy()
        if "next" in policy_input:  # TorchRL's recurrent modules leave their hidden state there.
            carried.update(policy_input["next"])
        self._carried[index] = carried
        return output


def _check_policies(policies: Sequence[Any], env: GridEnv) -> None:
    shape = agent_shape(env.sim.game)
    if not shape:
        raise InputError(
            f"a list of policies is for multi-agent games, and {env.id} is not one: "
            "give the policy itself"
        )
    if (len(policies),) != shape:
        raise InputError(
            f"{env.id} has {shape[0]} agents, but the list of policies has {len(policies)}: give "
            "one policy for each agent, with None for a random one"
        )
    for index, policy in enumerate(policies):
        if policy is not None and not callable(policy):
            raise InputError(
                f"the policy of agent {index} must be callable or None, not "
                f"{type(policy).__name__}: load_policy makes one from a run's folder"
            )


def _is_team_policy(policy: Any) -> bool:
    """Return whether a policy declares that it reads or writes the nested `agents`."""
    if not isinstance(policy, TensorDictModuleBase):
        return False
    keys = [*policy.in_keys, *policy.out_keys]
    return any(key == GROUP or (isinstance(key, tuple) and key[0] == GROUP) for key in keys)


def _check_actions(
    output: TensorDictBase, key: str | tuple[str, str], shape: tuple[int, ...], index: int
) -> None:
    """Check the actions that the policy of agent `index` wrote under `key`."""
    actions = output.get(key, None)
    requirement = f"the policy of agent {index} must set {key!r} to integers of shape {list(shape)}"
    if not isinstance(actions, Tensor):
        raise InputError(f"{requirement}, but it set no such tensor")
    if actions.shape != shape or actions.is_floating_point() or actions.dtype == torch.bool:
        raise InputError(f"{requirement}, not {actions.dtype} {list(actions.shape)}")
