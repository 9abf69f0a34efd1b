"""The `Evaluator`, which scores a policy on fixed levels and records videos of chosen episodes.

A level is the first state of an episode, and has an integer id. It is either generated from that
id, or stored: taken from a file or a bank of levels. An event key seeds an episode's random events.
Both are the same at every evaluation, so two policies meet exactly the same conditions.

A mixture is a list of several tasks. `Evaluator(mixture)` returns a `_MixtureEvaluator`.

`env.sim` is the simulator that steps the batch. `sim.source` turns level ids into first states, and
`sim.source.count` is the number of stored levels, or None if levels are generated. The solver is an
exact search for the best actions on a level. A *player* plays whole episodes in the simulator for a
policy, which is faster than calling the policy through TorchRL: see `simulator_policy.py`.
"""

import contextlib
import functools
import inspect
import itertools
import math
import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from torchgrid.compiler.compiled_function import collect_pending
from torchgrid.engine.arguments import validate_level_list
from torchgrid.engine.recording.episode import Episode
from torchgrid.engine.state import draw_event_key, make_streams, merge_fields
from torchgrid.env.factory import make, mixture_mission_length
from torchgrid.env.mixing import MixedEnv, divide_by_weights
from torchgrid.env.trained_policy import require_policy_fits
from torchgrid.errors import InputError
from torchgrid.evaluation.policy_runner import (
    RANDOM_POLICY,
    LanguagePolicy,
    PolicyRunner,
    evaluation_mode,
)
from torchgrid.evaluation.report import Report, agent_return_names
from torchgrid.evaluation.scoring import (
    NO_ACTION,
    Metric,
    PlayedBatch,
    pad_to_batch,
    play_batch,
    play_batch_directly,
)
from torchgrid.evaluation.simulator_policy import EpisodePlayer, SimulatorPolicy
from torchgrid.evaluation.transforms import check_transform
from torchgrid.evaluation.videos import PlannedVideo, film
from torchgrid.files.numbered import unused_path
from torchgrid.game import Game, MultiAgentGame
from torchgrid.game.multi_agent import require_one_agent
from torchgrid.games import registry
from torchgrid.render.viewer import Viewer
from torchgrid.render.views import RenderView, parse_view, wants_window
from torchgrid.solver.regret import REWARD_TOLERANCE, solve_optimally, unknown_regret_error
from torchgrid.solver.solution import Solution
from torchgrid.validation import check_choice, check_int

Selection = Callable[[TensorDict], Sequence[int] | Tensor]

SELECTIONS = ("first", "random", "best", "worst", "failed", "regret")
MAX_EPISODES = 2**20
_MAX_VIDEOS = 1024
_BATCH_SIZE = 4096  # More episodes than this are played in several batches.
_MIN_COMPILED_EPISODES = 64  # With fewer episodes, a policy is by default not worth compiling.
_BUILT_IN_SCORES = {"level_id", "return", "success", "length", "optimal_return", "regret"}
_SEED_SALT = 0x6576616C
"""Mixed into the seed, so that an evaluator and a training run with one seed differ in levels."""


class Evaluator:
    """Scores a policy on the same levels at every `run`, with one episode on each level.

    Args:
        env_id: An id, an instance of a `Game`, or a mixture: a list of several. In a mixture, each
            task gets `episodes` levels and `videos` videos of its own.
        episodes: How many levels to play. Levels from a file or a bank are not played twice, so
            there may be fewer.
        seed: Chooses the levels, their random events and the policy's random draws.
        greedy: Take the likeliest action instead of a sampled one.
        regret: Solve each level exactly, and report `optimal_return` and `regret`, which is that
            minus the policy's return. Videos then show the solver beside the policy.
        metrics: Further scores by name. Each is a function from a batch of transitions to a number
            for each environment, which is summed over the episode. The game's state before the
            step is under `state`, and the state after it is under `("next", "state")`.
        video_dir: The folder for videos. None writes none.
        videos: How many episodes to record at each run.
        select: Which episodes to record: "first", "random", "best", "worst", "failed", "regret"
            (the highest), or a function from `Report.per_episode` to their indices.
        views: The cameras, as `RenderView`s. Each episode gets one video from each.
        agent_id: The agent that the videos' views follow, in a multi-agent game. None is the first.
        caption: Add the mission, step and return to each frame.
        overlay: Add the policy's action probabilities, or its Q-values, and its value to each
            frame. This implies `keep_outputs`.
        keep_outputs: Record those numbers while the policy plays, as the `policy_outputs` of each
            `episode`. A policy from `load_policy` reports them. Any other does so by writing
            `logits`, `probs` or `action_value`, and `state_value`, beside its `action`.
        render_mode: "window" also shows each recorded episode on the screen, and "headless" does
            not. The number 0 stands for "window", and 1 for "headless".
        transform: The TorchRL transform that the policy was trained behind, such as `CatFrames`.
            Each evaluation uses a copy, with its statistics frozen. Scores always come from the
            game's own rewards.
        level_ids: The levels to play, in place of `episodes`. One may be listed many times.
        options: They go to `make`.

    Raises:
        InputError: An option can't be used, or the videos can't be written to `video_dir`.
    """

    def __new__(cls, env_id: Any = None, *arguments: Any, **options: Any) -> "Evaluator":
        if cls is Evaluator and registry.is_mixture(env_id):
            return super().__new__(_MixtureEvaluator)
        return super().__new__(cls)

    def __init__(
        self,
        env_id: str | Game,
        episodes: int = 256,
        *,
        seed: int = 0,
        greedy: bool = False,
        regret: bool = False,
        metrics: Mapping[str, Metric] | None = None,
        video_dir: str | os.PathLike[str] | None = None,
        videos: int = 1,
        select: str | Selection = "first",
        views: Sequence[RenderView | int | str] = (RenderView.FULL_SIM_STATE,),
        agent_id: int | None = None,
        caption: bool = True,
        overlay: bool = False,
        keep_outputs: bool = False,
        render_mode: int | str = "headless",
        transform: Any = None,
        level_ids: Any = None,
        **options: Any,
    ) -> None:
        check_transform(transform)
        self._transform = transform
        if level_ids is not None:
            level_ids = validate_level_list(level_ids, torch.device("cpu"), level_count=None)
            episodes = len(level_ids)
        episodes = check_int("episodes", episodes, 1, MAX_EPISODES)
        self._seed = check_int("seed", seed, 0, 2**63 - 1)
        self._greedy = greedy
        self._metrics = dict(metrics or {})

        if not callable(select):
            check_choice("select", select, SELECTIONS)
        self._select = select
        if isinstance(views, int | str):
            views = [views]
        self._views = [parse_view(view) for view in views]
        self._caption = caption
        self._overlay = overlay
        self._keeps_outputs = keep_outputs or overlay
        self._video_count = check_int("videos", videos, 0, _MAX_VIDEOS)
        self._video_dir = None if video_dir is None else Path(video_dir).expanduser()
        self._viewer_options: dict[str, Any] = {"render_mode": render_mode}
        for name in ("frame_size", "fps"):
            if name in options:
                self._viewer_options[name] = options.pop(name)
        if self._video_dir is None and not wants_window(render_mode):
            self._video_count = 0
        if self._video_count > 0:
            # This viewer is discarded. Making it checks the options and the folder, so that a
            # mistake shows before any scoring.
            example_path = None if self._video_dir is None else self._video_dir / "a.mp4"
            Viewer(str(env_id), video_path=example_path, **self._viewer_options)

        self.env = make(env_id, min(episodes, _BATCH_SIZE), seed=seed, **options)
        game = self.env.sim.game
        self._agent_count = game.agent_count if isinstance(game, MultiAgentGame) else None
        for name in self._metrics:
            if name in _BUILT_IN_SCORES or name in agent_return_names(self._agent_count or 0):
                raise InputError(f"the metric {name!r} is built in: give yours another name")
        if agent_id is not None:
            last_agent = (self._agent_count or 1) - 1
            what = f"the agent to follow in {self.env.id}"
            self._viewer_options["agent_id"] = check_int(what, agent_id, 0, last_agent)
        if level_ids is None:
            self.level_ids = self._choose_levels(episodes)
        else:
            self.level_ids = validate_level_list(
                level_ids, self.env.device, self.env.sim.source.count
            )
        self._played_batches: list[PlayedBatch] = []  # of the latest `score`
        # The latest policy's player is kept, since making one takes longer than a short `score`.
        self._player: EpisodePlayer | None = None
        self._policy_of_player: SimulatorPolicy | None = None
        self._solutions: list[Solution] = []  # one for each batch, if regret is wanted
        if regret or select == "regret":
            require_one_agent(game, "regret")
            self._solutions = self._solve_levels()

    def run(self, policy: Any = None, name: str = "episode") -> Report:
        """Score a policy and record its videos, by calling `score` and then `film`.

        Args:
            policy: Anything that TorchRL's `rollout` takes. None takes random actions. A
                multi-agent game also takes a list with one policy for each agent, as in `score`.
            name: The start of each video's file name. No file is ever replaced.

        Returns:
            The scores and the videos.
        """
        # A language model's saved answers are reused only if their evaluation was left unfinished.
        # This one finishes after its videos, so a rerun after a kill while recording reuses them.
        with self._as_one_evaluation(policy):
            return self.film(self.score(policy), name)

    def score(self, policy: Any = None) -> Report:
        """Play every level once. The policy runs in eval mode, and gets its mode back afterwards.

        A policy that torchgrid has trained runs as compiled code, which is several times as fast.
        If the cache lacks that code, this prints a note and waits for the compiler. The policy runs
        uncompiled, through TorchRL, with any one of `metrics`, a `transform`, `overlay`,
        `keep_outputs` or `compile=False`. It also runs uncompiled for fewer than 64 episodes,
        unless `compile` is True.

        A multi-agent game also takes a list with one policy for each agent, which runs uncompiled.
        Each is called with its own agent's tensordict `[N]`, and sets `action` `[N]`. None is a
        random agent. docs/multi-agent-evaluation.md lists the keys.

        Args:
            policy: Anything that TorchRL's `rollout` takes. None takes random actions.

        Returns:
            The scores, with no videos.

        Raises:
            InputError: A metric does not give one number for each environment, or a list of
                policies does not have one for each agent.
        """
        if policy is None:
            policy = RANDOM_POLICY
        sim = self.env.sim
        self._played_batches = []
        player = self._find_player(policy, announce_compiling=True)
        if player is None:
            self._played_batches = self._play_through_torchrl(policy)
        else:
            self._played_batches = self._play_directly(policy, player)
        scores = TensorDict.cat([batch.scores for batch in self._played_batches])
        if self._solutions:
            self._add_regret(scores)
        return Report(
            scores,
            max_steps=sim.setup.rules.longest_episode,
            kinds=list(sim.game.level_kinds),
            agent_count=self._agent_count,
        )

    def prepare(self, policy: Any) -> None:
        """Request the compilation of what `score` will run, without waiting for the compiler.

        This is optional. It lets the functions of several evaluators be compiled in parallel.

        Args:
            policy: The policy that will be scored.
        """
        self.env.sim.prepare()
        self._find_player(policy, announce_compiling=False)

    def film(self, report: Report, name: str = "episode") -> Report:
        """Record videos of episodes of the latest `score`, by replaying their actions.

        Args:
            report: What that `score` returned.
            name: The start of each video's file name.

        Returns:
            The same scores, with the videos.
        """
        videos = self.plan_videos(report, name)
        for video in videos:
            video.record()
        return _with_videos(report, videos)

    def plan_videos(self, report: Report, name: str = "episode") -> list[PlannedVideo]:
        """Choose the episodes and the files of the videos that `film` would record.

        Args:
            report: What the latest `score` returned.
            name: The start of each video's file name.

        Returns:
            The videos. They can be recorded later, even after another `score`.
        """
        if self._video_count == 0:
            return []
        indices = self._rank_for_videos(report.per_episode)[: self._video_count]
        if not indices:
            reason = "no episode failed" if self._select == "failed" else "select chose no episode"
            print(
                f"torchgrid: no video was recorded of {self.env.id}, as {reason}", file=sys.stderr
            )
        videos: list[PlannedVideo] = []
        for index in indices:
            episode = self.episode(index)
            solution = self._solver_episode(index)
            options: dict[str, Any] = self._viewer_options | {
                "caption": self._caption,
                "overlay": self._overlay,
                "beside": solution,
            }
            for view in self._views:
                path = None  # With no folder, the episode is only shown in a window.
                if self._video_dir is not None:
                    stem = f"{name}-{index}-{view.name.lower()}"
                    path = _unused_video_path(self._video_dir, stem, planned=videos)
                record = functools.partial(film, episode, path, view, **options)
                videos.append(PlannedVideo(index, path, len(episode.actions) + 1, record))
        return videos

    def episode(self, index: int) -> Episode:
        """Get an episode of the latest `score`.

        Args:
            index: Its index in `Report.per_episode`.

        Returns:
            The episode, which can be saved, made into a video, or drawn beside another.

        Raises:
            InputError: Nothing has been scored yet, or there is no such episode.
        """
        if not self._played_batches:
            raise InputError("there are no episodes yet: call run() first")
        index = check_int("the episode's index", index, 0, len(self.level_ids) - 1)
        batch_index, env_index = divmod(index, _BATCH_SIZE)
        batch = self._played_batches[batch_index]
        actions = batch.actions[env_index]  # `[steps]`, or `[steps, A]` for A agents
        was_played = (actions != NO_ACTION).reshape(len(actions), -1).all(1)

        sim = self.env.sim
        level_id = self.level_ids[index : index + 1]
        engine_fields = {"level_id": level_id, "event_key": self._event_keys(level_id)}
        batch_of_one = merge_fields(sim.source(level_id), engine_fields)
        first_state = {name: value[0] for name, value in batch_of_one.items()}
        episode = Episode.at(self.env.id, sim, first_state, actions[was_played].tolist())
        if batch.outputs is not None:
            outputs = batch.outputs.episode_outputs(env_index, len(episode.actions))
            episode = replace(episode, policy_outputs=outputs)
        return replace(episode, answers=batch.answers.get(env_index))

    def missions(self) -> list[str]:
        """Get each level's mission: the task that the agent is given there.

        Returns:
            The missions in words, in the order of `Report.per_episode`.
        """
        missions = []
        for level_ids in self.level_ids.split(_BATCH_SIZE):
            observation = self.env.reset(level_ids=pad_to_batch(level_ids, self.env.sim))
            missions += self.env.mission_text(observation)[: len(level_ids)]
        return missions

    def level_hashes(self) -> Tensor:
        """Return a hash `[episodes]` of each level's contents, to compare sets of levels."""
        return self.env.sim.source.hashes(self.level_ids)

    def locate(self, index: int) -> tuple["Evaluator", int]:
        """Return the evaluator of the one task that an episode belongs to, and its index there."""
        return self, index

    def __getstate__(self) -> dict[str, Any]:
        """Leave the player out of a copy, since compiled code can't be copied or pickled."""
        return vars(self) | {"_player": None, "_policy_of_player": None}

    def _find_player(self, policy: Any, announce_compiling: bool) -> EpisodePlayer | None:
        """Return the policy's own player, or None if the policy is to be run through TorchRL.

        Compiled and uncompiled networks round differently. So the choice depends only on the
        arguments, and never on what the compiler's cache holds.
        """
        sim = self.env.sim
        needs_tensordicts = self._metrics or self._transform is not None or self._keeps_outputs
        if needs_tensordicts or not isinstance(policy, SimulatorPolicy):
            return None
        is_worth_compiling = sim.num_envs >= _MIN_COMPILED_EPISODES or sim.compile_context.strict
        if not sim.compile_context.enabled or not is_worth_compiling:
            return None
        require_policy_fits(policy, self.env)
        if policy is self._policy_of_player:
            return self._player

        sim_functions = sim.prepare()
        with evaluation_mode(policy, sim.device, self._seed), collect_pending() as policy_functions:
            self._player = policy.make_player(sim, self._greedy)
        self._policy_of_player = policy
        lacks_code = any(function.pending for function in (*sim_functions, *policy_functions))
        if announce_compiling and lacks_code and self._player is not None:
            print(
                f"torchgrid: compiling for the evaluation on {self.env.id}. The result is cached; "
                "compile=False skips the wait, and plays more slowly",
                file=sys.stderr,
            )
            sim.warm_up()
        return self._player

    def _play_directly(self, policy: Any, player: EpisodePlayer) -> list[PlayedBatch]:
        sim = self.env.sim
        with evaluation_mode(policy, sim.device, self._seed):
            return [
                play_batch_directly(player, sim, level_ids, self._event_keys(level_ids))
                for level_ids in self.level_ids.split(_BATCH_SIZE)
            ]

    def _play_through_torchrl(self, policy: Any) -> list[PlayedBatch]:
        sim = self.env.sim
        has_transform = self._transform is not None
        batches = []
        with (
            self._as_one_evaluation(policy),
            PolicyRunner(
                policy,
                self.env,
                greedy=self._greedy,
                seed=self._seed,
                transform=self._transform,
                keep_outputs=self._keeps_outputs,
            ) as runner,
        ):
            for level_ids in self.level_ids.split(_BATCH_SIZE):
                event_keys = self._event_keys(level_ids)
                batch = play_batch(runner, sim, level_ids, event_keys, self._metrics, has_transform)
                batches.append(batch)
        return batches

    def _as_one_evaluation(self, policy: Any) -> contextlib.AbstractContextManager[None]:
        """Tell a language policy where this evaluation starts and ends, so that it can resume."""
        if not isinstance(policy, LanguagePolicy):
            return contextlib.nullcontext()
        name = f"{self.env.id}, {len(self.level_ids)} episodes, seed {self._seed}"
        return policy.evaluation(name)

    def _choose_levels(self, episodes: int) -> Tensor:
        """Draw the level ids from the seed. Stored levels are drawn without replacement."""
        sim = self.env.sim
        stored_count = sim.source.count
        if stored_count is None:
            return self._random_keys(episodes, sim.device, draw=0)
        shuffled_ids = self._random_keys(stored_count, sim.device, draw=0).argsort()
        return shuffled_ids[:episodes].sort().values

    def _event_keys(self, level_ids: Tensor) -> Tensor:
        """Return an event key for each level. A generated level's key is its id."""
        if self.env.sim.source.count is None:
            return level_ids
        # Level `i` gets entry `i + 1` of the first sequence, as `_choose_levels` has used entry 0.
        return self._random_keys(1, level_ids.device, draw=level_ids + 1)

    def _random_keys(self, sequence_count: int, device: torch.device, draw: Tensor | int) -> Tensor:
        """Derive `sequence_count` sequences of random integers from the seed, and index them.

        A number `draw` gives that entry of each sequence. With one sequence, `draw` may be a tensor
        of entry numbers.
        """
        sequences = make_streams(self._seed ^ _SEED_SALT, sequence_count, device)
        return draw_event_key(sequences, draw)

    def _solve_levels(self) -> list[Solution]:
        solutions = []
        for level_ids in self.level_ids.split(_BATCH_SIZE):
            self.env.reset(level_ids=pad_to_batch(level_ids, self.env.sim))
            solutions.append(solve_optimally(self.env))
        return solutions

    def _add_regret(self, scores: TensorDict) -> None:
        """Add `optimal_return` and `regret`, and refuse if a policy has beaten the optimum."""
        padded_returns = torch.cat([solution.returns for solution in self._solutions])
        optimal_returns = padded_returns[: len(scores)].cpu()
        scores["optimal_return"] = optimal_returns
        scores["regret"] = optimal_returns - scores["return"]
        beat_the_solver = scores["success"] & (scores["regret"] < -REWARD_TOLERANCE)
        if beat_the_solver.any():
            raise unknown_regret_error(self.env)

    def _solver_episode(self, index: int) -> Episode | None:
        """Return the solver's episode on a level, or None if it was not asked or found none."""
        if not self._solutions:
            return None
        batch_index, env_index = divmod(index, _BATCH_SIZE)
        solution = self._solutions[batch_index]
        return solution.episode(env_index) if solution.solved[env_index] else None

    def _rank_for_videos(self, scores: TensorDict) -> list[int]:
        """Return the indices of the episodes that `select` asks for, the most wanted first."""
        if callable(self._select):
            selected = torch.as_tensor(self._select(scores))
            if selected.dtype == torch.bool:
                selected = selected.nonzero()
            return selected.view(-1).tolist()
        if self._select == "first":
            return list(range(len(scores)))
        if self._select == "random":
            return random.Random(self._seed).sample(range(len(scores)), len(scores))
        if self._select == "failed":
            return (~scores["success"]).nonzero().view(-1).tolist()
        if self._select == "regret":
            regret = scores["regret"].nan_to_num(-math.inf)  # Unsolved levels come last.
            return regret.argsort(descending=True, stable=True).tolist()
        return scores["return"].argsort(descending=self._select == "best", stable=True).tolist()


# `help(Evaluator)` shows the signature of `__new__`, so give it that of `__init__`.
functools.update_wrapper(Evaluator.__new__, Evaluator.__init__)
_EVALUATOR_PARAMETERS = inspect.signature(Evaluator.__init__).parameters


class _MixtureEvaluator(Evaluator):
    """Evaluates a mixture, with one `Evaluator` for each task.

    Its reports list the tasks' episodes one after another, and `task` says whose each one is.
    """

    def __init__(self, env_id: Any, *arguments: Any, weights: Any = None, **options: Any) -> None:
        tasks = registry.task_ids(env_id)
        # `make` takes `weights` as the tasks' relative sizes. Here every task gets the same number
        # of episodes, so this call only validates the weights, and its result is not used.
        divide_by_weights(len(tasks), len(tasks), weights)
        # A policy for the mixture expects every task's mission padded to the same length.
        make_options = {
            name: value for name, value in options.items() if name not in _EVALUATOR_PARAMETERS
        }
        options["mission_length"] = mixture_mission_length(tasks, make_options)
        self._task_evaluators = [Evaluator(task, *arguments, **options) for task in tasks]
        envs = [evaluator.env for evaluator in self._task_evaluators]
        self.env = MixedEnv(envs, Viewer(",".join(env.id for env in envs)), seed=0)
        self.level_ids = torch.cat([evaluator.level_ids for evaluator in self._task_evaluators])
        self._seed = self._task_evaluators[0]._seed

    def score(self, policy: Any = None) -> Report:
        with self._as_one_evaluation(policy):
            reports = [evaluator.score(policy) for evaluator in self._task_evaluators]
        # Kinds of level, such as types of mission, are reported only if all tasks have the same.
        kinds = reports[0].kinds
        if any(report.kinds != kinds for report in reports):
            kinds = []
        scores_by_task = []
        for task_index, report in enumerate(reports):
            scores = report.per_episode.copy()
            if report.kinds != kinds:
                del scores["kind"]
            scores["task"] = torch.full_like(scores["level_id"], task_index)
            scores_by_task.append(scores)
        return Report(
            TensorDict.cat(scores_by_task),
            tasks=[evaluator.env.id for evaluator in self._task_evaluators],
            max_steps=self.env.sim.setup.rules.longest_episode,
            kinds=kinds,
        )

    def prepare(self, policy: Any) -> None:
        for evaluator in self._task_evaluators:
            evaluator.prepare(policy)

    def plan_videos(self, report: Report, name: str = "episode") -> list[PlannedVideo]:
        videos = []
        for task_index, evaluator in enumerate(self._task_evaluators):
            indices = (report.per_episode["task"] == task_index).nonzero().view(-1)
            task_report = Report(report.per_episode[indices])
            for video in evaluator.plan_videos(task_report, f"{name}-{evaluator.env.id}"):
                videos.append(video._replace(episode_index=int(indices[video.episode_index])))
        return videos

    def episode(self, index: int) -> Episode:
        evaluator, index_in_task = self.locate(index)
        return evaluator.episode(index_in_task)

    def missions(self) -> list[str]:
        return [mission for evaluator in self._task_evaluators for mission in evaluator.missions()]

    def level_hashes(self) -> Tensor:
        return torch.cat([evaluator.level_hashes() for evaluator in self._task_evaluators])

    def locate(self, index: int) -> tuple[Evaluator, int]:
        index = check_int("the episode's index", index, 0, len(self.level_ids) - 1)
        for evaluator in self._task_evaluators:
            if index < len(evaluator.level_ids):
                break
            index -= len(evaluator.level_ids)
        return evaluator, index


def _with_videos(report: Report, videos: list[PlannedVideo]) -> Report:
    """Return a copy of a report that lists some recorded videos, and their episodes."""
    paths = [video.path for video in videos if video.path is not None]
    episode_indices = dict.fromkeys(video.episode_index for video in videos)  # without repeats
    return replace(report, videos=paths, filmed=list(episode_indices))


def _unused_video_path(folder: Path, stem: str, planned: list[PlannedVideo]) -> Path:
    """Return `stem.mp4` in the folder, or else the first free one of `stem-2.mp4` and so on.

    The paths of the `planned` videos are not free, although their files do not exist yet.
    """
    planned_paths = {video.path for video in planned}

    def numbered_path(number: int) -> Path:
        suffix = "" if number == 1 else f"-{number}"
        return folder / f"{stem}{suffix}.mp4"

    numbers = (
        number for number in itertools.count(1) if numbered_path(number) not in planned_paths
    )
    return unused_path(numbered_path, numbers)
