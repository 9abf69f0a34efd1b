"""Runs a user's policy in an environment without side effects, for scores, videos and datasets.

A policy is anything that TorchRL's `rollout` takes. It gets further information if it implements
`SkipsEnded` or `LanguagePolicy`. Running it leaves its train mode, its transform and the global
random number generators as they were, so an evaluation does not change the training around it.

A multi-agent game also takes a list with a policy for each agent: see `agent_policies.py`.
"""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any, Protocol, Self, runtime_checkable

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform, TransformedEnv
from torchrl.envs.utils import ExplorationType, _make_compatible_policy, set_exploration_type
from torchrl.modules.utils import get_primers_from_module

from torchgrid import global_generators
from torchgrid.env.grid_env import GridEnv
from torchgrid.env.multi_agent_env import GROUP
from torchgrid.env.trained_policy import require_policy_fits, rewrites_actions
from torchgrid.evaluation.agent_policies import AgentPolicies, is_policy_list
from torchgrid.evaluation.output_recorder import StepOutputs, read_outputs, wanting_outputs
from torchgrid.evaluation.transforms import ActionRecorder, frozen_copy
from torchgrid.game.multi_agent import MultiAgentGame, require_one_agent

RANDOM_POLICY = object()
"""Give this to a `PolicyRunner` in place of a policy, for uniformly random actions."""

ENDED_KEY = "_ended"
"""The key of the bool `[N, 1]` that tells a `SkipsEnded` policy which episodes have ended."""


@runtime_checkable
class SkipsEnded(Protocol):
    """A policy that can save time by not computing actions for episodes that have ended."""

    @property
    def skips_ended(self) -> bool:
        """Whether it wants `ENDED_KEY` in its input."""


@runtime_checkable
class LanguagePolicy(Protocol):
    """A policy that acts by answering in words, as a `TextPolicy` does.

    Each answer may cost money, so the policy is only asked about environments that are scored.
    Beside `action` it sets `unreadable`, a bool `[N]` that is true where no action could be read
    from the answer.

    Attributes:
        answers: The answers of the latest step, by env index. Videos show them.
    """

    answers: dict[int, str]

    def __call__(self, data: TensorDictBase) -> TensorDictBase: ...

    def bind_env(self, env: GridEnv) -> None:
        """Learn which environment it is about to act in."""

    def record_outcome(self, outcome: TensorDictBase) -> None:
        """Take the `reward` and `done` that followed its latest actions."""

    def evaluation(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Return a context that marks the start and the end of one evaluation."""


@contextlib.contextmanager
def evaluation_mode(policy: Any, device: torch.device, seed: int | None) -> Iterator[None]:
    """Run a block with no gradients, the policy in eval mode, and the global generators seeded.

    The policy's mode and the generators' states are restored afterwards. A `seed` of None is a
    random one. `policy` may be a list of policies.
    """
    if seed is None:
        seed = secrets.randbits(63)
    with torch.no_grad(), global_generators.preserved(device), contextlib.ExitStack() as restore:
        global_generators.seed_all(seed, device)
        networks = [entry for entry in _list_policies(policy) if isinstance(entry, torch.nn.Module)]
        for network in networks:
            for module in network.modules():  # Each may be in a different mode.
                restore.callback(setattr, module, "training", module.training)
                module.training = False
        yield


class PolicyRunner:
    """Steps an environment with a policy. Use it in a `with` block, to enter `evaluation_mode`.

    Args:
        policy: Anything that TorchRL's `rollout` takes, or `RANDOM_POLICY`. In a multi-agent game
            it may also be a list with one policy for each agent, as `AgentPolicies` takes.
        env: The environment. An episode that has ended is not reset.
        greedy: Take the likeliest action instead of a sampled one.
        seed: For the policy's random draws, or None for a random seed.
        transform: The TorchRL transform that the policy was trained behind. A copy is used.
        keep_outputs: Ask the policy for its action probabilities and value at each step.

    Attributes:
        language_policy: The policy if it is a `LanguagePolicy`, and otherwise None.
        keeps_outputs: The argument `keep_outputs`.
        outputs: With `keep_outputs`, what each agent's policy reported when it last acted.
        plays_policy_actions: Whether the policy's actions reach the game unchanged.
    """

    def __init__(
        self,
        policy: Any,
        env: GridEnv,
        *,
        greedy: bool = False,
        seed: int | None = None,
        transform: Transform | None = None,
        keep_outputs: bool = False,
    ) -> None:
        game = env.sim.game
        if policy is RANDOM_POLICY and isinstance(game, MultiAgentGame):
            policy = [None] * game.agent_count  # Unlike `rand_action`, these obey action masks.
        self._agent_policies = AgentPolicies(policy, env) if is_policy_list(policy) else None
        self._original_policy = policy
        self._action_key = env.action_key
        self._reward_key = env.reward_key
        self._device = env.device
        self._exploration = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        self._seed = seed
        self._skips_ended = isinstance(policy, SkipsEnded) and policy.skips_ended
        self._contexts = contextlib.ExitStack()
        self._is_multi_agent = isinstance(game, MultiAgentGame)
        self._action_count = len(game.actions)
        self.keeps_outputs = keep_outputs
        self.outputs: list[StepOutputs] = []
        self.plays_policy_actions = True

        self._env = env
        self._action_recorder: ActionRecorder | None = None
        transforms = _transforms_for(policy, transform)
        if transforms:
            # A transform may change the policy's actions, so those that reach the game are noted.
            self._action_recorder = ActionRecorder(self._action_key)
            self._env = TransformedEnv(env, Compose(self._action_recorder, *transforms))
            self.plays_policy_actions = not rewrites_actions(self._env)
        for entry in _list_policies(policy):
            # A policy that torchgrid trained is refused if it learnt other observations or actions.
            require_policy_fits(entry, self._env)
            if isinstance(entry, LanguagePolicy):
                require_one_agent(game, "a language model's policy")

        self.language_policy: LanguagePolicy | None = None
        self._act: Any
        if self._agent_policies is not None:
            self._act = self._agent_policies
        elif isinstance(policy, LanguagePolicy):
            policy.bind_env(env)
            self.language_policy = policy
            self._act = policy
        elif policy is RANDOM_POLICY:
            self._act = self._env.rand_action
        else:
            spec = self._env.observation_spec
            self._act = _make_compatible_policy(policy, spec, env=self._env, fast_wrap=True)

    def __enter__(self) -> Self:
        self._contexts.enter_context(set_exploration_type(self._exploration))
        self._contexts.enter_context(
            evaluation_mode(self._original_policy, self._device, self._seed)
        )
        if self.keeps_outputs:
            self._contexts.enter_context(wanting_outputs())
        return self

    def __exit__(self, *exception: object) -> None:
        self._contexts.close()

    def reset(self, level_ids: Any = None, event_keys: Any = None) -> TensorDictBase:
        """Start an episode in every environment, and return the policy's first input.

        Args:
            level_ids: `[N]`, the ids of the layouts to start from, or None to draw them.
            event_keys: `[N]`, the seeds of the episodes' random events, or None for the default.
        """
        if self._agent_policies is not None:
            self._agent_policies.reset()
        return self._env.reset(level_ids=level_ids, event_keys=event_keys)

    def step(self, policy_input: TensorDictBase) -> TensorDictBase:
        """Act once, and return the transition: the input with its `action` and `next` added."""
        self.act(policy_input)
        return self.take_action(policy_input)

    def act(self, policy_input: TensorDictBase) -> None:
        """Do the first half of `step`: add the policy's `action` to its input."""
        policy_input.update(self._act(policy_input))
        if self.keeps_outputs:
            self.outputs = self._read_outputs(policy_input)

    def take_action(self, policy_input: TensorDictBase) -> TensorDictBase:
        """Do the second half of `step`: step the environment, and return the transition."""
        transition = self._env.step(policy_input)
        if self.language_policy is not None:
            self.language_policy.record_outcome(transition["next"])
        return transition

    def played_actions(self, transition: TensorDictBase) -> torch.Tensor:
        """Return the actions `[N]`, or `[N, A]` for A agents, that last reached the game.

        They differ from the policy's if a transform has changed those.
        """
        if self._action_recorder is None:
            return transition[self._action_key]
        return self._action_recorder.action

    def next_input(self, transition: TensorDictBase) -> TensorDictBase:
        """Return the policy's next input, with any hidden state that it has left under `next`."""
        # `copy` makes new nested tensordicts, so that the update leaves `transition` as it is.
        policy_input = transition.exclude("next").copy()
        policy_input.update(transition["next"].exclude(self._reward_key))
        if self._skips_ended:
            policy_input.set(ENDED_KEY, policy_input["done"])
        return policy_input

    def _read_outputs(self, written: TensorDictBase) -> list[StepOutputs]:
        """Return each agent's outputs, given the tensordict in which the policy has just acted."""
        if self._agent_policies is not None:
            return [read_outputs(by_agent) for by_agent in self._agent_policies.written]
        if self._is_multi_agent:
            return [read_outputs(by_agent) for by_agent in written[GROUP].unbind(1)]
        if self._original_policy is RANDOM_POLICY and self.plays_policy_actions:
            uniform = torch.full((len(written), self._action_count), 1 / self._action_count)
            return [StepOutputs("probability", uniform, value=None)]
        return [read_outputs(written)]


def _list_policies(policy: Any) -> list[Any]:
    return list(policy) if is_policy_list(policy) else [policy]


def _transforms_for(policy: Any, user_transform: Transform | None) -> list[Transform]:
    """List a copy of the user's transform, and any that zero a recurrent policy's hidden state."""
    transforms = []
    if user_transform is not None:
        transforms.append(frozen_copy(user_transform))
    if isinstance(policy, torch.nn.Module) and not is_policy_list(policy):
        primers = get_primers_from_module(policy, warn=False)
        if primers is not None:
            transforms.append(primers)
    return transforms
