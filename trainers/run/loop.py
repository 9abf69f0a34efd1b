"""The training loop: update, evaluate, log and save, until the run is finished.

The algorithm does the learning, one `update` at a time. This loop does everything around that, in
the same way for every algorithm. It looks at the policy in two ways: a quick *evaluation curve*
point every so often, and a full *evaluation*, with videos, a few times in a run.

Under torchrun each process, or *rank*, has its own `Run`. All of them train, but only rank 0
evaluates, logs and writes files.

A *row* is one update's metrics. A *level* is an episode's starting state. A *mixture* is a batch of
environments that is divided among several tasks. `[train] stop_at` means the key `stop_at` in the
config's section `[train]`: the success rate at which the run ends early.
"""

import contextlib
import math
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchgrid import global_generators
from torchgrid.compiler.compiled_function import make_queued_builds
from torchgrid.compiler.scope import cpu_time_without_compiling
from torchgrid.errors import InputError, Stopped
from torchgrid.trainers import ranks
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config.level_choice import LevelChoice
from torchgrid.trainers.config.schema import Config
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.networks.network import Network
from torchgrid.trainers.rollout.choice import choice_name
from torchgrid.trainers.run import checkpoint, folder, record
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.clock import RunClock
from torchgrid.trainers.run.dashboards import require_dashboard_packages
from torchgrid.trainers.run.early_stopping import EarlyStopping
from torchgrid.trainers.run.evaluation_curve import next_curve_step
from torchgrid.trainers.run.factory import make_algorithm
from torchgrid.trainers.run.held_out import TrainingLevels, read_training_levels, require_held_out
from torchgrid.trainers.run.kept_checkpoints import CheckpointKeeper
from torchgrid.trainers.run.log import Log
from torchgrid.trainers.run.monitor import Monitor
from torchgrid.trainers.run.recipe_record import describe_recipe
from torchgrid.trainers.run.run_state import RunState
from torchgrid.trainers.run.task_curriculum import TaskCurriculum
from torchgrid.trainers.run.user_code import UserCode
from torchgrid.trainers.run_files import MetricsRow, read_metrics
from torchgrid.trainers.seeding import derive_seed
from torchgrid.trainers.update.minibatch import require_finite

# `derive_seed` hashes the run's seed with such a number, so that each use gets an unrelated seed.
_CURRICULUM_STREAM = 4
_GLOBAL_GENERATOR_STREAM = 23

_DEFAULT_EVALUATIONS_PER_RUN = 3


@dataclass
class _Progress:
    """The counters of the loop. A checkpoint holds them under these names."""

    steps: int = 0
    cpu_seconds: float = 0.0
    """The time spent in updates, which leaves out compiling, evaluating and saving."""
    metrics_bytes: int = 0
    """The length of the metrics file at the checkpoint. A resume cuts the file back to it."""
    next_point: float = 0
    """The step at which the evaluation curve gets its next point."""
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    """The run's id in Weights & Biases."""


class Run:
    """One training run. Make it, call `restore` if it is resumed, and then call `train`.

    Args:
        config: The run's settings.
        run_folder: Where its files go. The caller has made and locked it.
        user_code: The user's network, reward, callbacks and so on.
        init: The path of another run, whose weights to start from.
        on_result: Called with the final metrics and the config, before the final videos.
        clock: Has timed the run's start-up so far. None starts a new clock.

    Attributes:
        algorithm: The algorithm, which holds the environments and the network.
    """

    def __init__(
        self,
        config: Config,
        run_folder: Path,
        user_code: UserCode | None = None,
        init: str | None = None,
        on_result: Callable[[MetricsRow, Config], None] | None = None,
        clock: RunClock | None = None,
    ) -> None:
        self._clock = clock or RunClock()
        require_dashboard_packages(config)
        self._config = config
        self._folder = run_folder
        self._user_code = user_code or UserCode()
        self._on_result = on_result
        self._levels = LevelChoice(config)
        init_checkpoint = None if init is None else checkpoint.load(init)

        # The sources describe the user's code and the data files, so that a resume can notice a
        # change. The code is described first, as making the algorithm may change its objects.
        self._sources = record.fingerprint_user_code(self._user_code, config, run_folder)
        self.algorithm = make_algorithm(config, self._user_code, self._levels, init_checkpoint)
        record.set_network_name(self._sources, self.algorithm.network)
        self._sources |= record.fingerprint_files(config, self._levels, init_checkpoint)

        # The levels that the network learns from, by behaviour cloning or by playing them. No test
        # level may be among them.
        self._demonstrated_levels = _join_demonstrated_levels(self.algorithm, init_checkpoint)
        self._training_levels = TrainingLevels.from_sim(config, self.algorithm.sim)
        if init_checkpoint is not None:
            earlier_levels = read_training_levels(init_checkpoint, self._levels)
            self._training_levels = self._training_levels.union(earlier_levels)

        self._progress = _Progress()
        self._early_stopping = EarlyStopping()
        self._stopped_by_callback = False
        # The config of the run that this one resumes, or that it repeats with another seed.
        self._earlier_config: Config | None = None
        # The `[eval]` settings under which the metrics file got its latest evaluation.
        self._logged_eval_settings = config.eval
        self._curriculum = None
        # Either setting asks for a curriculum, which changes the tasks' shares of a mixture.
        if config.env.final_weights or config.train.follow_progress:
            seed = derive_seed(config.train.seed, ranks.rank(), _CURRICULUM_STREAM)
            self._curriculum = TaskCurriculum(config, self.algorithm.sim, seed)
        self._state = RunState(self.algorithm, self._user_code, self._curriculum)

        self._keeper = None
        if config.train.keep_checkpoints and ranks.rank() == 0:
            self._keeper = CheckpointKeeper(
                run_folder, config.train.keep_checkpoints, config.train.total_steps
            )

        # Only rank 0 has a monitor, which evaluates the policy, and a log, which `logging` opens.
        self._log: Log | None = None
        self._monitor = None
        if ranks.rank() == 0:
            # `preserving_randomness` undoes a block's random draws, so they can't affect training.
            with self._state.preserving_randomness():
                self._monitor = Monitor(config, self._levels, self.algorithm, run_folder)
            self._state.add_policy(self._monitor.policy)
        else:
            # All ranks made their modules from one seed. From now on each draws its own numbers.
            seed = derive_seed(config.train.seed, ranks.rank(), _GLOBAL_GENERATOR_STREAM)
            global_generators.seed_all(seed, self.algorithm.sim.device)

    # The loop.

    def train(self) -> None:
        """Train until the run is finished, saving checkpoints on the way.

        Raises:
            InputError: The test levels are not held out, or a weight became NaN.
            Stopped: A signal stopped the run, which has saved a checkpoint.
        """
        require_held_out(
            self._config,
            self._levels,
            self._training_levels,
            self._demonstrated_levels,
            self._earlier_config,
        )
        if ranks.broadcast(self.is_finished()):
            self._conclude_finished_run()
            return

        self._write_settings()
        with self._state.preserving_randomness():
            make_queued_builds()  # Compile the functions that the first update would wait for.
        with self.logging(), _deferring_signals() as received_signals:
            try:
                self._train_until_finished(received_signals)
            except BaseException:
                # The user may resume in this process, with objects that the run has changed. Those
                # changes must not then be taken for the user's edits.
                self._note_changes_to_user_code()
                raise
        if ranks.rank() == 0:
            print(f"torchgrid: {self._clock.describe()}", file=sys.stderr)

    def _train_until_finished(self, received_signals: list[int]) -> None:
        self._save_checkpoint()
        self._clock.switch_to("other")  # The start-up ends here.
        last_save_time = time.monotonic()
        is_finished = False
        while not is_finished:
            self.update()

            # All ranks must take the same branches below, so each flag is summed over them.
            seconds_unsaved = time.monotonic() - last_save_time
            is_save_overdue = seconds_unsaved >= self._config.train.checkpoint_seconds
            local_flags = [
                is_save_overdue or self._should_keep_checkpoint(),
                len(received_signals),
                ranks.rank() == 0 and self.is_finished(),
            ]
            flags = ranks.all_reduce_sum(torch.tensor(local_flags)).tolist()
            is_save_due, is_interrupted, is_finished = flags

            if is_interrupted or is_finished:
                self._note_changes_to_user_code()
            if is_save_due or is_interrupted or is_finished:
                self._save_checkpoint()
                last_save_time = time.monotonic()
            if is_interrupted:
                raise self._make_stopped_error(received_signals)

    def update(self) -> int:
        """Do one update of the algorithm, evaluate if that is due, and log the metrics.

        Returns:
            The number of environment steps that the update took.
        """
        progress = self._progress
        total_steps = self._config.train.total_steps
        # The curve starts with the untrained policy. That point is logged with the first update.
        untrained_point = {}
        if progress.steps == 0 and self._monitor is not None:
            untrained_point = self._measure_curve_point()

        start_cpu_time = cpu_time_without_compiling()
        start_wall_time = time.perf_counter()
        with self._clock.timing("updates"):
            result = self.algorithm.update(progress.steps / total_steps)
        steps, metrics = _validate_update_result(result, self.algorithm)
        self.algorithm.check_update()
        progress.cpu_seconds += cpu_time_without_compiling() - start_cpu_time
        progress.steps += steps
        if self._log is None or self._monitor is None:  # Only rank 0 logs and evaluates.
            self._follow_curriculum(curve_row={})
            return steps

        row: MetricsRow = {"step": progress.steps, **metrics}
        row["step"] = progress.steps  # It is the first column, and no metric may replace it.
        row["cpu_seconds"] = progress.cpu_seconds
        row["steps_per_second"] = steps / (time.perf_counter() - start_wall_time)
        if self._config.train.stop_at:
            self._check_early_stopping(row)
        # This comes after the check, which needs to see whether the algorithm reports episodes.
        row.setdefault("episodes", 0)

        if progress.steps >= progress.next_point or self.is_finished():
            row |= untrained_point or self._measure_curve_point()
            progress.next_point = next_curve_step(self._config, progress.steps)
            row |= self._follow_curriculum(row)
        else:
            self._follow_curriculum(curve_row={})

        answers = [callback(row, self._monitor.policy) for callback in self._user_code.callbacks]
        self._stopped_by_callback = any(answer is True for answer in answers)

        if self.is_finished() or self._is_evaluation_due(steps):
            self._evaluate_and_log(row)
        else:
            self._log_without_evaluation(row)
        return steps

    def is_finished(self) -> bool:
        """Return whether a limit or a callback has ended the run.

        Only rank 0's answer counts, as only that rank calls the callbacks and checks `stop_at`.
        """
        return self._stopped_by_callback or self.find_reached_limit() is not None

    def find_reached_limit(self) -> str | None:
        """Return the key of `[train]` whose limit has ended the run, if there is one."""
        train = self._config.train
        if self._progress.steps >= train.total_steps:
            return "total_steps"
        if train.max_seconds and self._progress.cpu_seconds >= train.max_seconds:
            return "max_seconds"
        if train.stop_at and self._early_stopping.checked >= train.stop_at:
            return "stop_at"
        return None

    def request_remaining_compilations(self) -> None:
        """Queue for compilation all that a run uses, by doing one curve point and one update.

        Nothing is logged. This is for filling the compiler's cache, with a run that is then
        discarded.
        """
        if self._monitor is not None:
            self._monitor.measure_curve_point(steps=0)
        self.algorithm.update(0.0)
        for task_sim in self.algorithm.sim.parts:
            task_sim.source.compile()  # the task's level generator

    def _make_stopped_error(self, received_signals: list[int]) -> Stopped:
        how_to_continue = f"--out {self._folder} --resume"
        if self._user_code.network is not None or self._user_code.by_role():
            how_to_continue = f"the same command and code, and {how_to_continue}"
        # The list is empty if only another rank got the signal.
        signal_number = received_signals[0] if received_signals else signal.SIGTERM
        return Stopped(f"stopped and saved: continue with {how_to_continue}", signal_number)

    # Evaluating and logging.

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Keep the metrics file, the progress bar and any dashboards open during the block."""
        if self._monitor is None:
            yield
            return
        progress = self._progress
        with self._state.preserving_randomness():
            self._log = Log(
                self._folder, self._config, progress.run_id, progress.steps, progress.metrics_bytes
            )
        self._clock.on_switch = self._log.show_activity  # for the progress bar
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._close_log)
            cleanup.callback(self._finish_videos)
            yield

    def _close_log(self) -> None:
        assert self._log is not None
        with self._clock.timing("evaluation"):  # Closing waits for the plot of the curve.
            self._log.close()

    def _finish_videos(self) -> None:
        assert self._monitor is not None
        with self._clock.timing("videos"), self._state.preserving_randomness():
            self._monitor.finish_media()

    def _measure_curve_point(self) -> MetricsRow:
        assert self._monitor is not None
        with self._clock.timing("evaluation"), self._state.preserving_randomness():
            return self._monitor.measure_curve_point(self._progress.steps)

    def _check_early_stopping(self, row: MetricsRow) -> None:
        """Measure the success rate for `stop_at`, if the training episodes look good enough."""
        assert self._monitor is not None
        train = self._config.train
        assert train.stop_at is not None
        threshold = train.stop_at
        if self.algorithm.explores_beyond_policy():
            threshold /= 2  # Exploration such as ε-greedy lowers the training success rate.
        sim = self.algorithm.sim
        window = sim.num_envs // sim.agents_per_env * ranks.size()
        if self._early_stopping.is_check_due(row, threshold, window, train.min_steps):
            with self._clock.timing("evaluation"), self._state.preserving_randomness():
                success_rate = self._monitor.measure_validation_success()
            self._early_stopping.record_check(success_rate, row["step"])

    def _follow_curriculum(self, curve_row: MetricsRow) -> MetricsRow:
        """Resize the tasks of a mixture if rank 0 has a new curve point. Return metrics to log.

        Every rank must call this after every update. `curve_row` is empty without a new point.
        """
        if self._curriculum is None:
            return {}
        curve_row = ranks.broadcast(curve_row)
        if not curve_row:
            return {}
        steps = self._progress.steps
        progress = steps / self._config.train.total_steps
        return self._curriculum.resize_tasks(curve_row, steps, progress)

    def _is_evaluation_due(self, update_steps: int) -> bool:
        """Return whether the latest update has passed a multiple of the evaluation interval."""
        default_interval = math.ceil(self._config.train.total_steps / _DEFAULT_EVALUATIONS_PER_RUN)
        interval = self._config.eval.interval or default_interval
        steps = self._progress.steps
        return steps // interval > (steps - update_steps) // interval

    def _log_without_evaluation(self, row: MetricsRow) -> None:
        assert self._log is not None
        self._log.write(row)
        # A dashboard's library may draw random numbers. Saving and restoring the generators takes
        # time at every update, so that is skipped without a dashboard.
        if self._log.has_dashboards:
            with self._state.preserving_randomness():
                self._log.send_to_dashboards(row)

    def _evaluate_and_log(self, row: MetricsRow) -> None:
        """Evaluate the policy, log the row with those scores, and then record the videos."""
        assert self._log is not None and self._monitor is not None
        is_final = self.is_finished()
        with self._clock.timing("evaluation"), self._state.preserving_randomness():
            reports = self._monitor.evaluate(row, self._demonstrated_levels, self._training_levels)
            if is_final:
                row = row | self._clock.metrics() | {"finished": 1}
            self._log.write(row)
            if is_final and self._on_result is not None:
                self._on_result(row, self._config)
            media: list[Path] = []
            with self._clock.timing("videos"):
                if is_final or self._log.has_dashboards:  # A dashboard needs the files now.
                    media = self._monitor.record_media(reports, row["step"])
                else:
                    self._monitor.start_media(reports, row["step"])
            level_table = self._monitor.tabulate_levels(reports)
            if is_final:
                self._monitor.advise_if_not_learning(reports)
            self._log.send_to_dashboards(row, media, level_table)

    # Checkpoints and resuming.

    def require_same_code_and_data(self, saved: Checkpoint, action: str) -> None:
        """Refuse user code or data files other than those that a checkpoint records.

        `action` is a verb such as "resume", for the error message "can't resume ...".
        """
        has_user_network = self._user_code.network is not None
        if saved["own_network"] and not has_user_network:
            raise InputError(
                f"can't {action} without the run's own network: pass network=... or --network again"
            )
        is_builtin_class = type(self.algorithm.network) is Network
        if has_user_network and not saved["own_network"] and not is_builtin_class:
            raise InputError(f"can't {action} with network=: the run had the built-in one")
        # `own_parts` names the components that the user gave, such as "reward".
        if set(saved["own_parts"]) != set(self._user_code.replaced_part_names()):
            raise InputError(
                f"can't {action} with other parts=, reward=, loss=, sampler= or transform=: the "
                f"run replaced {', '.join(saved['own_parts']) or 'nothing'}"
            )
        record.require_same_sources(saved["sources"], self._sources, action)
        self._earlier_config = checkpoint.read_config(saved)

    def restore(self, saved: Checkpoint) -> None:
        """Put the run in the state of a checkpoint.

        Raises:
            InputError: The checkpoint is of other code, data or number of processes.
        """
        if len(saved["ranks"]) != ranks.size():
            raise InputError(
                f"can't resume: the run had {len(saved['ranks'])} processes, not {ranks.size()}"
            )
        self.require_same_code_and_data(saved, "resume")
        if saved["learnt_levels"] is not None:
            self._demonstrated_levels = saved["learnt_levels"]
        self._training_levels = read_training_levels(saved, self._levels)
        self._logged_eval_settings = checkpoint.read_config(saved).eval
        self._state.restore(saved)
        self._progress = _Progress(**saved["progress"])
        self._early_stopping = EarlyStopping(**saved["watch"])
        self._sources = record.merge_resumed_sources(
            saved["sources"], self._sources, will_train=not self.is_finished()
        )

    def _conclude_finished_run(self) -> None:
        """Resume a run that has nothing left to learn: evaluate it, if it needs that, and save.

        The settings are written last, so that an old score never stands under new settings.
        """
        with self.logging(), _deferring_signals():
            if self._monitor is not None and self._needs_final_evaluation():
                progress = self._progress
                row = {"step": progress.steps, "episodes": 0, "cpu_seconds": progress.cpu_seconds}
                self._evaluate_and_log(row | self._measure_curve_point())
            self._save_checkpoint()
            self._write_settings()

    def _needs_final_evaluation(self) -> bool:
        rows = read_metrics(self._folder)
        has_final_row = bool(rows) and rows[-1].get("finished")
        return not has_final_row or self._logged_eval_settings != self._config.eval

    def _write_settings(self) -> None:
        recipe = describe_recipe(self._config, self.algorithm.network)
        ranks.run_on_rank_zero(
            lambda: folder.write_settings(self._folder, self._config, self._sources, recipe)
        )

    def _note_changes_to_user_code(self) -> None:
        """Record which of the user's values the run has changed, such as a reward's counter."""
        current = record.fingerprint_user_code(self._user_code, self._config, self._folder)
        record.note_changes_by_run(self._sources, current)

    def _should_keep_checkpoint(self) -> bool:
        """Return whether to keep a checkpoint of the present step. Only rank 0's answer counts."""
        if self._keeper is None or self.is_finished():
            return False
        return self._keeper.wants(self._progress.steps)

    def _save_checkpoint(self) -> None:
        """Gather the state of every rank, and on rank 0 write the checkpoint."""
        parameters = list(self.algorithm.network.parameters())
        if parameters:  # A NaN must not replace the last good checkpoint.
            require_finite(nn.utils.parameters_to_vector(parameters), "a weight")
        with self._state.preserving_randomness():
            rank_states = ranks.all_gather_objects(self._state.save())
        if self._log is None:
            return

        self._finish_videos()  # A resume from this checkpoint would not record them again.
        self._progress.metrics_bytes = self._log.flush()
        inputs = asdict(Inputs.of(self.algorithm.sim))
        meanings = inputs.pop("meanings")  # what each action and observed integer stands for
        # `checkpoint.py` describes these entries.
        contents = {
            "config": self._config.values(),
            **record.describe_games(self._config),
            "sources": self._sources,
            "own_network": self._user_code.network is not None,
            "own_parts": self._user_code.replaced_part_names(),
            **self._state.save_network(),
            "inputs": inputs,
            "meanings": meanings,
            "choice": choice_name(self.algorithm.choice),
            "ranks": rank_states,
            "progress": asdict(self._progress),
            "watch": asdict(self._early_stopping),
            "trained_on": self._training_levels.to_dict(),
            "learnt_levels": self._demonstrated_levels,
        }
        checkpoint.save(self._folder, contents)

        # A run that is killed between these writes resumes at this step, and then completes them.
        if self._keeper is not None:
            self._keeper.delete_later_than(self._progress.steps)
            if self._should_keep_checkpoint():
                self._keeper.keep(contents)
            self._keeper.delete_surplus()


def _join_demonstrated_levels(
    algorithm: Algorithm, init_checkpoint: Checkpoint | None
) -> Tensor | None:
    """Return the level hashes of the demonstrations of this run and of the run it starts from."""
    hash_lists = [algorithm.demonstrated_levels()]
    if init_checkpoint is not None:
        hash_lists.append(init_checkpoint["learnt_levels"])
    present = [hashes for hashes in hash_lists if hashes is not None]
    return torch.cat(present).unique() if present else None


def _validate_update_result(result: Any, algorithm: Algorithm) -> tuple[int, MetricsRow]:
    """Check what an algorithm's `update` returned, and convert its numbers to Python's."""
    method_name = f"{type(algorithm).__name__}.update"
    steps = metrics = None
    if isinstance(result, tuple) and len(result) == 2:
        steps, metrics = result
    if isinstance(steps, Tensor) and steps.numel() == 1:
        steps = steps.item()
    if not isinstance(steps, Integral) or int(steps) < 1 or not isinstance(metrics, Mapping):
        raise InputError(f"{method_name} must return its steps, at least 1, and a dict of numbers")

    numbers = {}
    try:
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                value = value.detach()
            numbers[name] = value if type(value) is int else float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"each metric of {method_name} must be one number: {error}") from None
    return int(steps), numbers


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP in a list, so that the run can save before it stops."""
    received_signals: list[int] = []
    hang_up = signal.Signals.__members__.get("SIGHUP")  # Windows has none.

    def note_signal(number: int, frame: object) -> None:
        # Only a third signal stops the run at once, and never a SIGHUP. The second may be just a
        # copy of the first: torchrun passes signals on, and a shell passes on its SIGHUP.
        if len(received_signals) >= 2 and number != hang_up:
            raise KeyboardInterrupt
        received_signals.append(number)

    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():  # No other can set handlers.
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Under nohup, SIGHUP is ignored and should stay so.
            if hang_up is not None and signal.getsignal(hang_up) != signal.SIG_IGN:
                numbers.append(hang_up)
            for number in numbers:
                previous_handler = signal.signal(number, note_signal)
                cleanup.callback(signal.signal, number, previous_handler)
        yield received_signals
