"""`train`, the entry point of a training run: from a user's arguments to a finished run's folder.

The arguments are sorted into settings and *user code*, such as a network or a reward function. The
settings are kept as a *layer*, a dict in which each value remembers the file or flag that gave it.
The defaults, or a resumed run's stored settings, complete that to a `Config`. `loop.Run` then does
the training. `[eval]` is a section of the config, whose keys are named as in "eval.episodes".

Under torchrun every process, or *rank*, calls `train`. Only rank 0 touches the run's folder.
"""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from torchgrid import global_generators
from torchgrid.compiler.compiled_function import make_queued_builds, stop_building
from torchgrid.engine.devices import explain_out_of_memory, validate_device
from torchgrid.env.factory import longest_mission
from torchgrid.errors import InputError, warn_no_effect
from torchgrid.games import registry
from torchgrid.trainers import ranks
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.config import algorithms, bonuses, ini, layers
from torchgrid.trainers.config.effects import unused_keys, warn_of_unused
from torchgrid.trainers.config.recipe import resolve_with_defaults
from torchgrid.trainers.config.schema import NETWORK_KEYS, Config
from torchgrid.trainers.networks.inputs import Inputs
from torchgrid.trainers.ppo_settings import PpoSettings
from torchgrid.trainers.rollout.rollout import Rollout
from torchgrid.trainers.run import checkpoint, folder
from torchgrid.trainers.run.announcement import announce_run
from torchgrid.trainers.run.checkpoint import Checkpoint
from torchgrid.trainers.run.clock import RunClock
from torchgrid.trainers.run.cores import using_threads, with_default_threads
from torchgrid.trainers.run.loop import Run
from torchgrid.trainers.run.resume import open_for_resume
from torchgrid.trainers.run.user_code import (
    Callback,
    UserBonuses,
    UserCode,
    UserNetwork,
    import_eval_tasks,
    import_object,
    is_plain_name,
    resolve_bonuses,
)
from torchgrid.trainers.run_files import MetricsRow
from torchgrid.trainers.update.objective import ExtraLoss


def train(
    env_id: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    algo: str | type[Algorithm] | None = None,
    seed: int | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    network: UserNetwork | None = None,
    resume: bool = False,
    parts: Any = None,
    init: str | os.PathLike[str] | None = None,
    reward: Callable[[Rollout], Tensor] | type | None = None,
    loss: ExtraLoss | type | None = None,
    callbacks: Sequence[Callback] = (),
    sampler: Any = None,
    transform: Any = None,
    bonus: UserBonuses | None = None,
    recipe: str | None = None,
) -> Path:
    """Train an agent, and write its config, checkpoint, metrics, curve and videos to a folder.

    Args:
        env_id: The game's id, unless the config file names it. A list of ids trains on a mixture of
            those tasks. `module:ID` imports the module first.
        out: The run's folder. None makes a new one in `runs/`.
        algo: "ppo", "pqn" (parallel Q-learning), "es" (evolution strategies) or "bc" (behaviour
            cloning). It may also be a subclass of `Algorithm`, or the `module:Name` of one.
        seed: Fixes the initial weights, the levels and the actions. During the run it also fixes
            the global generators of Python, NumPy and torch, which are restored afterwards.
        config: An .ini file. Its settings override the algorithm's defaults for the task.
        settings: Settings such as `{"train.total_steps": 1e6}`, which override the file.
        network: A network of your own, with the interface that `Network` describes. A class or a
            function is called after seeding, with the `Sim` (the batch of environments) if it needs
            an argument. An instance is trained in place from its present weights, which the seed
            does not fix. Text of the form `module:Name` imports any of these.
        resume: Continue the run in `out`. A larger `total_steps` extends the run. If any
            `eval.*` setting is changed, a finished run is evaluated again.
        parts: A `ppo.Parts`, whose members replace PPO's built-in collector, loss and so on.
        init: A run whose weights to start from. It may also be a folder of runs from
            `train_seeds`, of which the one with the same seed is used.
        reward: A function from a `Rollout` to the rewards `[T, N]` that PPO learns from. Reported
            returns still use the game's rewards. A class is called after seeding, as for `network`.
        loss: A function from a minibatch's `Samples` to a number that is added to PPO's loss. If it
            is a module, its parameters are trained too. It too may be a class. The checkpoint holds
            the state of both `reward` and `loss`.
        callbacks: Functions to call after every update, with the update's metrics and the current
            policy. A callback may add numbers to the metrics, and ends the run by returning True.
            The checkpoint holds whatever the run changes in each callback.
        sampler: Chooses the level (the starting state) of each training episode, as in
            `torchgrid.make`. The checkpoint holds its state. Evaluation does not use it.
        transform: A TorchRL transform, or a function that makes one. The network sees the
            transformed observations, and learns from the transformed rewards. Reported returns
            still use the game's rewards. Each step then goes through TorchRL, which is slower.
        bonus: An exploration bonus, or a list of them: a subclass of `Bonus`, the `module:Name` of
            one, or the name of a built-in one. It is added to the recipe's own bonuses.
        recipe: Where the defaults come from: "tuned", "general", which has no knowledge of any
            game, or "plain", which is textbook PPO. It is short for the setting `train.recipe`.

    Returns:
        The run's folder.

    Raises:
        InputError: A setting can't be used, `out` already holds a run, the loss became NaN, or the
            run to resume had state that could not be saved, such as an iterator. To resume without
            such an attribute, list its name in its class's `not_saved`.
        OSError: A file can't be written. The last checkpoint stays.
        KeyboardInterrupt: Ctrl-C, SIGTERM or SIGHUP stopped the run, after it saved a checkpoint.
    """
    layer, user_code = parse_train_arguments(
        env_id,
        config=config,
        settings=settings,
        algo=algo,
        seed=seed,
        init=init,
        network=network,
        parts=parts,
        reward=reward,
        loss=loss,
        sampler=sampler,
        transform=transform,
        callbacks=callbacks,
        bonus=bonus,
        recipe=recipe,
    )
    return start_run(layer, out, user_code, resume, has_all_cores=True)


def parse_train_arguments(
    env_id: str | Sequence[str] | None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    algo: Any = None,
    seed: int | None = None,
    init: str | os.PathLike[str] | None = None,
    bonus: UserBonuses | None = None,
    recipe: str | None = None,
    file_layer: layers.Layer | None = None,
    **code: Any,
) -> tuple[layers.Layer, UserCode]:
    """Sort the arguments of `train` into settings and user code, and import what they name.

    A caller that has read the config file already, as a sweep has, gives its settings as
    `file_layer` in place of `config`.

    Returns:
        The settings that the user gave, without any defaults, and the user's code.
    """
    flags = import_eval_tasks(settings)  # the same settings, with any task's module imported
    algo = algo or flags.get("train.algo")
    if algo in algorithms.names() and algo not in algorithms.BUILT_IN:
        algo = algorithms.find(algo)  # An earlier call registered a user's class by this name.
    if algo is None or is_plain_name(algo):
        user_code = UserCode.from_arguments(**code)
        algo_name = algo
    else:
        algorithm_class = import_object(algo, "algo") if isinstance(algo, str) else algo
        user_code = UserCode.from_arguments(algo=algorithm_class, **code)
        algo_name = algorithms.register(algorithm_class)

    bonus_classes = resolve_bonuses(bonus)
    user_bonuses = {
        name: bonus_class
        for name, bonus_class in bonus_classes.items()
        if name not in bonuses.BUILT_IN
    }
    user_code = replace(user_code, bonuses=user_bonuses)

    arguments = {
        "train.algo": algo_name,
        "train.recipe": recipe,
        "train.seed": seed,
        "train.init": init,
    }
    if env_id is not None:
        arguments["env.id"] = registry.import_id_modules(env_id)
    flags |= {name: value for name, value in arguments.items() if value is not None}
    if file_layer is None:
        file_layer = {} if config is None else ini.read_file(config)
    flag_layer = layers.read_flags(flags)
    _require_recipe_has_effect(file_layer, flag_layer)
    layer = file_layer | flag_layer
    if bonus_classes:
        names = dict.fromkeys([*layers.added_bonus_names(layer), *bonus_classes])
        layer |= layers.read_flags({"train.bonuses": tuple(names)}, source="--bonus")
    return layer, user_code


def _require_recipe_has_effect(file_layer: layers.Layer, flag_layer: layers.Layer) -> None:
    """Refuse another recipe beside a run's config.ini, whose keys would override all of it."""
    chosen = flag_layer.get(("train", "recipe"))
    if chosen is None or not ini.has_every_key(file_layer):
        return
    in_file = file_layer.get(("train", "recipe"))
    recipe_in_file = "tuned" if in_file is None else in_file.value
    if str(chosen.value).lower() != recipe_in_file.lower():
        raise InputError(
            f"{file_layer[ini.LAST_KEY].origin} sets every key that the recipe {chosen.value} "
            "would: leave the recipe out, or keep only the keys that you want to change in the file"
        )


def _leave_object_prior_to_network(layer: layers.Layer) -> layers.Layer:
    """Let the network decide on `object_prior`, since a transform may change what it reads."""
    if layers.resolve(layer).train.recipe != "tuned":
        return layer
    return layers.read_flags({"train.object_prior": None}, source=layers.STORED) | layer


def require_bonus_classes(config: Config, user_code: UserCode) -> None:
    """Refuse to train unless the user has given the classes of just the run's own bonuses.

    A class that an earlier call has registered under the same name may be a different one.
    """
    for name in config.train.bonuses:
        if name not in bonuses.BUILT_IN and name not in user_code.bonuses:
            raise bonuses.missing_class_error(name)
    for name in user_code.bonuses:
        if name not in config.train.bonuses:
            raise InputError(f"the bonus {name} is given, but [train] bonuses leaves it out")


def start_run(
    layer: layers.Layer,
    out: str | os.PathLike[str] | None,
    user_code: UserCode,
    resume: bool,
    must_match: Path | None = None,
    on_result: Callable[[MetricsRow, Config], None] | None = None,
    has_all_cores: bool = False,
    start_time: float | None = None,
    announce: bool = True,
) -> Path:
    """Start or resume a run, train it to its end, and return its folder.

    Args:
        layer: The settings that the user gave.
        out: As in `train`.
        user_code: The user's code.
        resume: As in `train`.
        must_match: The folder of another seed's run, whose code and data this run must have too.
        on_result: Called with the final metrics and the config, before the final videos.
        has_all_cores: Whether a new run may default to several threads. Pass False if it is one of
            several seeds or sweep trials.
        start_time: The `time.perf_counter()` from which the run's start-up counts. None is now.
        announce: Whether to print the lines that describe the run as it starts.
    """
    clock = RunClock(start_time)
    layer = layers.with_own_network(layer, user_code.network is not None)
    user_code.register_classes()  # A worker process has not seen them yet.

    with ranks.process_group(), contextlib.ExitStack() as cleanup:
        if has_all_cores and not resume and ranks.size() == 1:
            layer = with_default_threads(layer, user_code)
        if "transform" in user_code.components and not resume:
            layer = _leave_object_prior_to_network(layer)
        config, run_folder, saved = ranks.run_on_rank_zero(
            lambda: _open_run_folder(layer, out, resume, cleanup)
        )
        if config.train.algo not in algorithms.BUILT_IN:
            # The user must give the class again to resume or match an earlier run. The one that is
            # registered under the same name in this process may be a different class.
            if user_code.algorithm is None and (resume or must_match is not None):
                raise algorithms.missing_class_error(config.train.algo)
            user_code = replace(user_code, algorithm=algorithms.find(config.train.algo))
        require_bonus_classes(config, user_code)
        if ranks.rank() == 0:
            warn_of_unused(layer, config, unused_keys(config, user_code.network is not None))
        cleanup.enter_context(_set_up_process(config))

        # A checkpoint has its own weights, so a resume from one does not load those of `init`.
        init = config.train.init if saved is None else None
        run = Run(config, run_folder, user_code, init, on_result, clock)
        if must_match is not None:
            action = f"add a seed beside {must_match}"
            run.require_same_code_and_data(checkpoint.load(must_match), action)
        if saved is not None:
            run.restore(saved)
        if ranks.rank() == 0:
            if saved is not None:
                _warn_if_still_finished(run, checkpoint.read_config(saved), config)
            if announce:
                announce_run(config, run.algorithm, user_code, run_folder)
        run.train()
    return run_folder


def plan_new_run(layer: layers.Layer) -> Config:
    """Complete the user's settings to the config of a new run.

    If the run starts from another run's weights (`init`), that run's network settings replace the
    defaults.
    """
    layer = folder.select_init_for_seed(layer, layers.resolve(layer).train.seed)
    config = resolve_with_defaults(layer)
    if config.train.init is None:
        return config

    init_checkpoint = checkpoint.load(config.train.init)
    init_settings = Config.from_values(init_checkpoint["config"]).train
    inherited = {}
    if not init_settings.own_network:
        inherited = {f"train.{key}": getattr(init_settings, key) for key in NETWORK_KEYS}
    if not init_settings.share_weights:
        inherited["train.share_weights"] = False
    trained_inputs = checkpoint.read_inputs(init_checkpoint)
    if trained_inputs and trained_inputs.agents and isinstance(config.algorithm, PpoSettings):
        critic = "own" if trained_inputs.state_shape is None else "central"
        inherited[f"{config.train.algo}.critic"] = critic
    if trained_inputs is not None and _needs_mission_padding(trained_inputs, config):
        inherited["env.mission_length"] = trained_inputs.mission_length
    return resolve_with_defaults(layers.read_flags(inherited) | layer)


def fill_cache(env_id: str | None, **train_arguments: Any) -> None:
    """Compile into the disk cache all that a call of `train` with these arguments would compile.

    Raises:
        InputError: The run would be on a GPU or eager, and so would not use the cache.
    """
    layer, user_code = parse_train_arguments(env_id, **train_arguments)
    config = plan_new_run(with_default_threads(layer, user_code))
    require_bonus_classes(config, user_code)
    if config.env.device != "cpu" or config.env.compile is False:
        raise InputError("the cache holds the CPU's builds: leave out [env] device and compile")
    with tempfile.TemporaryDirectory() as scratch, using_threads(config):
        run = Run(config, Path(scratch), user_code, config.train.init)
        # Making the run has queued some functions to compile. Others are queued when first used.
        make_queued_builds(everything=True)
        run.request_remaining_compilations()
        make_queued_builds(everything=True)


class _OpenedRun(NamedTuple):
    config: Config
    folder: Path
    checkpoint: Checkpoint | None
    """The checkpoint to resume from, if there is one."""


def _open_run_folder(
    layer: layers.Layer,
    out: str | os.PathLike[str] | None,
    resume: bool,
    cleanup: contextlib.ExitStack,
) -> _OpenedRun:
    """Settle the run's config, and lock its folder until `cleanup` closes."""
    out_path = None if out is None else Path(out).expanduser()
    if not resume:
        config = plan_new_run(layer)
        run_folder = cleanup.enter_context(folder.claim_new_folder(out_path, config))
        return _OpenedRun(config, run_folder, None)
    if out_path is None:
        raise InputError("--resume needs --out, the folder of the run to continue")
    config, saved = cleanup.enter_context(open_for_resume(out_path, layer))
    return _OpenedRun(config, out_path, saved)


@contextlib.contextmanager
def _set_up_process(config: Config) -> Iterator[None]:
    """Set the threads and seed the global random generators for a run, and undo both afterwards."""
    with using_threads(config), explain_out_of_memory(config.algorithm.memory_advice):
        device = validate_device(config.env.device)
        with global_generators.preserved(device):
            global_generators.seed_all(config.train.seed, device)
            try:
                yield
            finally:
                stop_building()  # Cancel any compilation that is going on in the background.


def _warn_if_still_finished(run: Run, old_config: Config, new_config: Config) -> None:
    """Warn if a resume raises one of the run's limits while another limit still ends the run."""
    reached_limit = run.find_reached_limit()
    if reached_limit is None:
        return
    for key in ("total_steps", "max_seconds", "stop_at"):
        old_limit = getattr(old_config.train, key) or math.inf
        new_limit = getattr(new_config.train, key) or math.inf
        if key != reached_limit and new_limit > old_limit:
            reason = f"the run has reached its [train] {reached_limit}: raise that too"
            warn_no_effect(f"raising [train] {key}", reason)


def _needs_mission_padding(trained_inputs: Inputs, config: Config) -> bool:
    """Return whether a network was trained on longer missions than the config's tasks have.

    A mission is the agent's instruction. Only one that is a `sentence` of words can be padded.
    Padding the new missions to that length lets the network keep all its weights.
    """
    if not trained_inputs.sentence or config.env.mission_length is not None:
        return False
    longest = longest_mission(list(registry.task_ids(config.env.id)), config.game_options())
    return 0 < longest < trained_inputs.mission_length
