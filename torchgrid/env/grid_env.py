"""`GridEnv`, the TorchRL environment that serves every game.

It is a thin layer over the engine's `Simulator`, which holds the state and does the stepping. This
class adds TorchRL's specs and tensordicts, rendering, and observations as text. N is the number of
environments in the batch.

A *level* is the first state of an episode, and a *mission* is its goal, in the games that state
one. A *mixture* is a batch that holds several tasks. `parts_of(game)` gives the objects that define
a game's observations, pictures, text notation and missions.
"""

import io
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey, is_non_tensor
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from torchgrid.engine import trials
from torchgrid.engine.devices import validate_device
from torchgrid.engine.recording.episode import Episode
from torchgrid.engine.simulator import Simulator
from torchgrid.env.extensions import patch_torchrl
from torchgrid.env.trained_policy import EnvBoundPolicy, require_policy_fits
from torchgrid.errors import InputError
from torchgrid.files.figures import figure_html
from torchgrid.game import Fields
from torchgrid.game.board import unsqueeze_like
from torchgrid.game.multi_agent import require_one_agent
from torchgrid.game.overrides import parts_of
from torchgrid.game.schema import schema_of
from torchgrid.language.descriptions import describe_as_maps, describe_in_sentences
from torchgrid.levels.bank import Levels
from torchgrid.levels.text.printing import state_text
from torchgrid.render.viewer import Viewer
from torchgrid.render.views import RenderView
from torchgrid.validation import check_int

# The keys of one step's tensordict that TorchRL does not carry over to the next step's.
_SINGLE_STEP_KEYS = ("next", "reward", "_reset")
_MAX_UINT8 = 255
_NOTEBOOK_ENV_COUNT = 4
_NOTEBOOK_FRAME_SIZE = 256


class GridEnv(EnvBase):
    """A batch of environments, as a TorchRL `EnvBase`. Get one from `make`.

    The state stays in `sim`, not in the tensordicts. The keys `step_count`, `episode_reward` and
    `is_init` are built in, because TorchRL's transforms for them would bypass the fast
    `step_and_maybe_reset`. `reset` also takes `level_ids` `[N]`, which choose the levels, and
    `event_keys` `[N]`, which seed the episodes' random events.

    Attributes:
        id: The game's id, or the name of its class if it has none.
        sim: The `Simulator` inside, which is the fastest way to step.
        levels: The fixed list of `Levels` that it plays, or None if its levels are generated.
    """

    batch_locked = True

    def __init__(
        self, env_id: str, sim: Simulator, viewer: Viewer, levels: Levels | None = None
    ) -> None:
        super().__init__(device=sim.device, batch_size=[sim.num_envs])
        self.id = env_id
        self.sim = sim
        self.viewer = viewer
        self.levels = levels
        self._make_specs()

    def _make_specs(self) -> None:
        sim = self.sim
        num_envs = sim.num_envs

        def flag_spec() -> Categorical:
            return Categorical(2, (num_envs, 1), dtype=torch.bool)

        def composite(**specs: Any) -> Composite:
            return Composite(specs, shape=[num_envs]).to(sim.device)

        self.observation_spec = composite(
            **self._observed_specs(),
            success=flag_spec(),
            is_init=flag_spec(),
            step_count=Categorical(sim.setup.rules.longest_episode + 1, (num_envs, 1)),
            episode_reward=Unbounded((num_envs, 1), dtype=torch.float32),
            level_id=Unbounded((num_envs,), dtype=torch.int64),
        )
        self.full_action_spec = composite(**self._action_specs())
        self.full_reward_spec = composite(**self._reward_specs())
        self.full_done_spec = composite(
            done=flag_spec(), terminated=flag_spec(), truncated=flag_spec()
        )

    def _action_specs(self) -> dict[str, TensorSpec]:
        return {"action": Categorical(len(self.sim.game.actions), (self.sim.num_envs,))}

    def _reward_specs(self) -> dict[str, TensorSpec]:
        return {"reward": Unbounded((self.sim.num_envs, 1), dtype=torch.float32)}

    def _observed_specs(self) -> dict[str, TensorSpec]:
        """Return the specs of `observation` and of the game's other observed fields."""
        sim = self.sim
        # `sample` is one environment's observation.
        shapes = {name: (sim.num_envs, *value.shape[1:]) for name, value in sim.sample.items()}
        # A `Bounded` spec is avoided, since it would store its limits for every single element.
        specs: dict[str, TensorSpec] = {}
        highest = sim.setup.observer.high  # The largest value that `observation` can hold.
        if highest < _MAX_UINT8:
            specs["observation"] = Categorical(
                highest + 1, shapes["observation"], dtype=torch.uint8
            )
        else:
            specs["observation"] = Unbounded(shapes["observation"], dtype=torch.uint8)
        for name, value_count in sim.observation_field_sizes().items():
            specs[name] = Categorical(value_count, shapes[name])
        return specs

    def each_task(self) -> list["GridEnv"]:
        """Return an environment for each task, which shares that task's state with this one.

        Returns:
            One for each task of a mixture. Any other environment is its own only task.
        """
        return [self]

    def _set_seed(self, seed: int | None) -> None:
        self.sim.seed(seed)

    def _reset(
        self, tensordict: TensorDictBase | None, level_ids: Any = None, event_keys: Any = None
    ) -> TensorDict:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        return self._to_tensordict(self.sim.reset(mask, level_ids, event_keys) | self.counters())

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        results = self.sim.advance(self._get_action(tensordict), tensordict.get("_step", None))
        results["is_init"] = torch.zeros_like(results["done"])
        return self._to_tensordict(results)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Step, and reset the environments whose episodes end, in one pass of the engine.

        Args:
            tensordict: The current step, with its `action`.

        Returns:
            That tensordict with its `next`, which has the observation from before any reset, and
            then the tensordict that the following step starts from. No two keys that the
            environment wrote share a tensor.

        Raises:
            InputError: An action is missing or out of range.
        """
        entries = dict(tensordict.items())
        # The unusual cases go to TorchRL. `_step` is its mask for stepping part of the batch.
        if "_step" in entries or tensordict.device != self._device or "action" not in entries:
            return super().step_and_maybe_reset(tensordict)
        after_step, next_start = self.sim.transition(entries["action"])
        if "next" in entries:
            # A recurrent policy has left its next hidden state there.
            after_step = dict(entries["next"].items()) | after_step
        # This is `tensordict["next"] = ...` without the checks, which cost more than a small step.
        tensordict._set_str("next", self._to_tensordict(after_step), validated=True, inplace=False)

        for name in _SINGLE_STEP_KEYS:
            entries.pop(name, None)
        from_policy = {name: value for name, value in entries.items() if name not in next_start}
        carried_over = self._carry_over(from_policy, after_step["done"])
        return tensordict, self._to_tensordict(carried_over | next_start)

    def _carry_over(self, entries: dict[str, Any], done: torch.Tensor) -> dict[str, Any]:
        """Pass on what the policy wrote to the following step, exactly as `EnvBase` does.

        Nested tensordicts are copied. Values are zeroed in the environments that were reset. If all
        were reset, nothing is zeroed, because `EnvBase` then keeps the values too.
        """
        if not self.sim.did_auto_reset:
            return {
                name: value if isinstance(value, torch.Tensor) else value.copy()
                for name, value in entries.items()
            }
        to_clear = done.view(-1) & ~done.all()

        def clear(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.masked_fill(unsqueeze_like(to_clear, value), 0)
            if is_non_tensor(value):
                return value.copy()
            return value.apply(clear, filter_empty=False)

        return {name: clear(value) for name, value in entries.items()}

    def rollout(self, max_steps: int, policy: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Run TorchRL's `rollout`, but refuse a policy trained with other actions or objects."""
        require_policy_fits(policy, self)
        if isinstance(policy, EnvBoundPolicy):  # Such as a language model, which needs text.
            policy.bind_env(self)
        return super().rollout(max_steps, policy, *args, **kwargs)

    def _rollout_stop_early(self, **kwargs: Any) -> list[TensorDictBase]:
        """Zero the reward where TorchRL pads an ended episode with copies of its last step."""
        steps = super()._rollout_stop_early(**kwargs)
        for previous_step, step in itertools.pairwise(steps):
            for key in self._all_reward_keys():
                reward = step["next", key]
                had_ended = unsqueeze_like(previous_step["next", "done"], reward)
                step["next", key] = reward.masked_fill(had_ended, 0)
        return steps

    def _all_reward_keys(self) -> list[NestedKey]:
        """Return TorchRL's `reward_key`, and the key of any shaped reward."""
        return [self.reward_key]

    def counters(self) -> Fields:
        """Report the progress of each environment's current episode.

        Returns:
            `done`, `terminated`, `truncated`, `success`, `is_init`, `step_count` and
            `episode_reward`, each `[N, 1]`, and `level_id` `[N]`.
        """
        return self.sim.counters()

    def _to_tensordict(self, fields: Fields) -> TensorDict:
        # The shapes are the engine's own, and checking them would cost more than a small step.
        return TensorDict._new_unsafe(fields, self._batch_size, self._device, nested=False)

    def _get_action(self, tensordict: TensorDictBase) -> torch.Tensor:
        action = tensordict.get("action", None)
        if action is None:
            raise InputError("the tensordict has no 'action': the policy must write one")
        return action

    def get_state(self) -> TensorDict:
        """Take a snapshot.

        Returns:
            A copy of everything that the future depends on, including the random state.

        Raises:
            InputError: No episode has started.
        """
        return self.sim.get_state()

    def set_state(self, state: TensorDict) -> TensorDict:
        """Restore a snapshot.

        Args:
            state: What `get_state` returned, for the same game, parameters and batch size.

        Returns:
            The tensordict that the next step starts from.

        Raises:
            InputError: The snapshot does not fit, or has a value out of range. Nothing has changed.
        """
        self.sim.set_state(state)
        return self._to_tensordict(self.sim.observe() | self.counters())

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """In BabyAI, the word that each value of `mission` stands for. 0 is the padding, "".

        It is empty in the other games.
        """
        return parts_of(self.sim.game).missions.mission_vocabulary

    def mission_text(self, tensordict: TensorDictBase | Fields) -> list[str]:
        """Convert missions to text.

        Args:
            tensordict: What a reset, step or rollout returned.

        Returns:
            The mission of each observation, with the leading dimensions flattened.
        """
        to_text = parts_of(self.sim.game).missions.mission_text
        if "mission" in self.sim.sample:
            return [to_text(mission) for mission in tensordict["mission"].flatten(0, -2).tolist()]
        # This game has one fixed mission. All but the last three dimensions are batch dimensions.
        observation_count = tensordict["observation"].shape[:-3].numel()
        return [to_text([])] * observation_count

    def describe(self, tensordict: TensorDictBase | Fields) -> list[list[str]]:
        """Describe observations in exactly the sentences that the BabyAI-Text benchmark uses.

        Args:
            tensordict: What a reset, step or rollout returned. Only `observation` is read.

        Returns:
            The sentences of each observation, with the leading dimensions flattened.

        Raises:
            InputError: The observations are not the agent's view in MiniGrid or BabyAI, or are
                pixels.
        """
        require_one_agent(self.sim.game, "describe")
        return describe_in_sentences(self.sim.setup.observer, tensordict["observation"])

    def text_map(self, tensordict: TensorDictBase | Fields) -> list[str]:
        """Draw observations of any game as characters, with a legend below.

        Args:
            tensordict: What a reset, step or rollout returned.

        Returns:
            The map of each observation, with the leading dimensions flattened.

        Raises:
            InputError: The observations are pixels.
        """
        require_one_agent(self.sim.game, "text_map")
        direction = tensordict.get("direction", None)
        return describe_as_maps(self.sim.setup.observer, tensordict["observation"], direction)

    def state_text(self, env_id: int = 0) -> str:
        """Write one environment's current state as a text map, in the format of level files.

        Args:
            env_id: The environment's index in the batch.

        Returns:
            Text that `parse_levels` reads back.

        Raises:
            InputError: There is no such environment, or no episode has started.
        """
        sim = self.sim
        require_one_agent(sim.game, "state_text")
        sim.require_reset()
        index = self._validate_env_index(env_id)
        # These are the game's own state fields, such as `board`.
        world = {name: sim.world[name][index : index + 1].cpu() for name in sim.source.fields}
        level_shape = (int(sim.state["level_height"][index]), int(sim.state["level_width"][index]))
        # A level that is smaller than the board loses its padding. The text has no place for the
        # extra fields of meta-RL trials either.
        level = schema_of(sim.game).resize(
            trials.without_trial_fields(world), sim.shape, level_shape
        )
        # The legend has the characters that the level file, if any, defined for its objects.
        legend = self.levels.legend() if self.levels else {}
        return state_text(sim.game, level, level_shape, legend)

    def _validate_env_index(self, env_id: int) -> int:
        return check_int("env_id", env_id, 0, self.sim.num_envs - 1)

    def render(
        self,
        view_mode: RenderView | int | str = RenderView.FULL_SIM_STATE,
        draw_traces: bool = True,
        env_id: int | Sequence[int] = 0,
        *,
        agent_id: int | None = None,
        caption: bool = False,
        replay: Episode | None = None,
    ) -> np.ndarray:
        """Draw a frame, which also goes to the video and the window if there are any.

        Args:
            view_mode: What to draw, such as the whole board or what the agent sees: a `RenderView`,
                or its number or name.
            draw_traces: Draw the agent's path, through its positions in this episode's frames.
            env_id: The environment's index in the batch, or up to 64 indices to tile.
            agent_id: The agent to follow, if there are several. None is the one that moves next.
            caption: Add the mission, step, return, what is carried and the level's id.
            replay: A recorded `Episode` of the same level. Its agent is drawn too, in pastel green.

        Returns:
            Uint8 `[H, W, 3]`.

        Raises:
            InputError: An argument is out of range, or no episode has started.
            OSError: The video can't be written.
        """
        return self.viewer.render(
            self.sim, view_mode, draw_traces, env_id, agent_id, caption, replay
        )

    def _repr_html_(self) -> str:
        """Show the first environments in a notebook. The frame goes to no video or window."""
        title = f"{self.id}, num_envs={self.sim.num_envs}"
        if not self.sim.started or self.device.type == "meta":
            return figure_html(f"{title}, not yet reset")
        env_indices = list(range(min(self.sim.num_envs, _NOTEBOOK_ENV_COUNT)))
        viewer = Viewer(self.id, frame_size=_NOTEBOOK_FRAME_SIZE)
        frame = viewer.draw(self.sim, env_id=env_indices, caption=True)
        png = io.BytesIO()
        Image.fromarray(frame).save(png, "png")
        return figure_html(title, png.getvalue(), "png")

    @property
    def window_closed(self) -> bool:
        """Whether the person watching has closed the window."""
        return self.viewer.window_closed

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Finish the video and close the window. Calling it again does nothing.

        Args:
            raise_if_closed: Ignored. TorchRL passes it.
        """
        self.viewer.close()
        super().close(raise_if_closed=False)

    def to(self, device: torch.device | str) -> Self:
        """Move the environment, with its state, to a device."""
        device = validate_device(device)
        super().to(device)
        if device != self.sim.device:
            self.sim = self.sim.to(device)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


patch_torchrl(GridEnv)
