"""Finding the config keys that have no effect, given the values of the others.

For example, `[eval] fps`, the key `fps` in the section `[eval]`, has no effect if no video is
recorded. A run warns if the user sets such a key, a hyperparameter sweep refuses to vary it, and a
report does not tell runs apart by it.

A `Layer` is a dict of settings by (section, key). Each has a value, and an `origin` that names the
flag or file it came from. The origin `STORED` means that it came from a saved run.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torchgrid.errors import warn_no_effect
from torchgrid.games import registry
from torchgrid.trainers.config import algorithms, bonuses, layers
from torchgrid.trainers.config.schema import NETWORK_KEYS, Config
from torchgrid.trainers.config.settings import UnusedKeys

if TYPE_CHECKING:
    from torchgrid.game import Game

Key = tuple[str, str]
"""A (section, key)."""

VIDEO_KEYS = (
    "eval.select",
    "eval.views",
    "eval.agent",
    "eval.frame_size",
    "eval.fps",
    "eval.overlay",
    "eval.maps",
    "env.render_mode",
)
"""The keys that matter only if videos are recorded."""

_TRAINING_ONLY_KEYS = (
    "env.num_envs",
    "env.final_weights",
    "eval.interval",
    "eval.curve_episodes",
    "log.progress",
    "log.tensorboard",
)
_UNUSED_BY_COMMAND = {
    "train": (),
    "eval": _TRAINING_ONLY_KEYS,
    "film": (  # This command records a video of trained policies.
        *_TRAINING_ONLY_KEYS,
        "env.render_mode",
        "env.compile",
        "eval.episodes",
        "eval.regret",
        "eval.videos",
        "eval.select",
        "eval.maps",
        "eval.tasks",
    ),
    # This entry is for any command that takes `[env]` flags but has no run, such as `play`. Its
    # name is what the warning says: "this command does not use it".
    "this command": ("env.num_envs", "env.render_mode", "env.final_weights"),
}


def without_effect(config: Config, own_network: bool = False) -> dict[Key, str]:
    """Return each key that the config's other keys leave without effect, with the reason.

    This does not load the game or torch, so that reports are quick.

    Args:
        config: The settings.
        own_network: Whether the user's network replaces the built-in one.
    """
    findings = [
        *_unused_algorithm_keys(config),
        *_unused_bonus_keys(config),
        *_unused_network_keys(config, own_network),
        *_unused_run_keys(config),
        *_unused_evaluation_keys(config),
    ]
    return _reason_by_key(findings, config.train.algo)


def unused_keys(
    config: Config, own_network: bool = False, command: str = "train"
) -> dict[Key, str]:
    """Return the keys of `without_effect`, and those that the game or the command does not use."""
    from torchgrid.game.overrides import parts_of  # It loads torch.

    reasons = without_effect(config, own_network)
    if command == "film":  # It records videos whatever `[eval] videos` says.
        for key in split_key_names(VIDEO_KEYS):
            reasons.pop(key, None)

    findings = [UnusedKeys(_UNUSED_BY_COMMAND[command], f"{command} does not use it")]
    game = registry.first_game(config.env.id)
    findings += _unused_by_number_of_agents(game, config.train.algo)
    observed_fields = game.shown()
    if "mission" not in observed_fields:  # The mission is the goal that the agent is told.
        findings.append(UnusedKeys(("train.grounding",), "the game has no mission"))
    # A video can show the agent's window even if the policy observes the whole board.
    games_default_view = parts_of(game).vision.default_view
    view = config.env.view or games_default_view
    records_videos = command == "film" or (config.eval.episodes and config.eval.videos)
    if view == "full" and not records_videos:
        findings.append(UnusedKeys(("env.view_size",), "the view is full"))
    return reasons | _reason_by_key(findings, config.train.algo)


def warn_of_unused(user_settings: layers.Layer, config: Config, unused: dict[Key, str]) -> None:
    """Warn of each key in `user_settings` that is among the `unused` ones.

    A flag always gets the warning. A file may list every key, as a run's config.ini does. So a key
    in a file gets one only if its value is neither the key's default nor the algorithm's default
    for the task.
    """
    current = layers.from_config(config)
    for name in NETWORK_KEYS:  # The config of a run with a user's network leaves these out.
        current["train", name] = layers.Setting(getattr(config.train, name), layers.STORED)
    default_layers = _default_layers(config)

    for (section, key), setting in user_settings.items():
        reason = unused.get((section, key))
        if reason is None or setting.origin == layers.STORED:
            continue
        value = current.get((section, key))
        if setting.origin.startswith("--"):
            warn_no_effect(setting.origin, reason)
        elif all(defaults.get((section, key)) != value for defaults in default_layers):
            warn_no_effect(f"{setting.origin}: [{section}] {key}", reason)


def split_key_names(names: Iterable[str], default_section: str = "") -> list[Key]:
    """Split names such as `eval.maps`. One with no section is put in `default_section`."""
    keys = []
    for name in names:
        section, _, key = name.rpartition(".")
        keys.append((section or default_section, key))
    return keys


def _default_layers(config: Config) -> list[layers.Layer]:
    """Return each key's own default, and the defaults that the algorithm chooses for the task."""
    from torchgrid.trainers.config.recipe import resolve_with_defaults  # It loads torch.

    default_layers = [layers.default_layer(config)]
    # A run of a user's algorithm can be scored without that algorithm's class.
    if config.train.algo in algorithms.names():
        train = config.train
        task_only = layers.read_flags(
            {"env.id": config.env.id, "train.algo": train.algo, "train.recipe": train.recipe}
        )
        default_layers.append(layers.from_config(resolve_with_defaults(task_only)))
    return default_layers


def _reason_by_key(findings: Iterable[UnusedKeys], algorithm_section: str) -> dict[Key, str]:
    """Return the reason for each key, from the first finding that names it."""
    reasons: dict[Key, str] = {}
    for finding in findings:
        for key in split_key_names(finding.names, algorithm_section):
            reasons.setdefault(key, finding.reason)
    return reasons


def _unused_by_number_of_agents(game: "Game", algo: str) -> Iterator[UnusedKeys]:
    from torchgrid.game import MultiAgentGame  # It loads torch.

    if not isinstance(game, MultiAgentGame):
        names = ("train.share_weights", "ppo.critic", "team_spirit", "shaped_weight", "eval.agent")
        yield UnusedKeys(names, "the game is not a multi-agent one")
        return
    yield UnusedKeys(("train.object_prior",), "the game has several agents")
    if not game.has_success:
        yield UnusedKeys(("train.stop_at",), "no episode of this game ends in success")
    if algo == "pqn":
        yield UnusedKeys(("env.global_state",), "PQN has no critic")
    if not game.has_shaped_reward:
        yield UnusedKeys(("shaped_weight",), "the game has no shaped reward")
        if game.shares_reward:
            yield UnusedKeys(("team_spirit",), "all agents get the same reward")


def _unused_algorithm_keys(config: Config) -> Iterator[UnusedKeys]:
    algo = config.train.algo
    for section, settings in config.algorithm_sections.items():
        if section == algo or section in config.bonus_class_names():
            continue
        names = [f"{section}.{key}" for key in type(settings).model_fields]
        unread = tuple(name for name in names if name not in config.algorithm.also_reads)
        if section in bonuses.section_names():
            yield UnusedKeys(unread, f"the run does not have the bonus {section}")
        else:
            yield UnusedKeys(unread, f"[train] algo is {algo}")
    yield from config.algorithm.without_effect(config)


def _unused_bonus_keys(config: Config) -> Iterator[UnusedKeys]:
    for bonus in config.bonus_class_names():
        for finding in config.bonus_settings(bonus).without_effect(config):
            keys = split_key_names(finding.names, default_section=bonus)
            yield UnusedKeys(tuple(".".join(key) for key in keys), finding.reason)


def _unused_network_keys(config: Config, own_network: bool) -> Iterator[UnusedKeys]:
    train = config.train
    yield UnusedKeys(("train.own_network",), "it only records whether network= was given")
    if own_network or train.own_network:
        yield UnusedKeys(tuple(f"train.{key}" for key in NETWORK_KEYS), "the network is your own")
    if train.encoder == "maze":  # This selects a network for BabyAI's mazes, with a fixed design.
        fixed = ("train.recurrent", "train.grounding", "train.object_prior", "train.previous")
        yield UnusedKeys((*fixed, "train.emphasise_rare"), "[train] encoder is maze")
    elif not train.recurrent:
        yield UnusedKeys(("train.memory", "train.memory_layers"), "[train] recurrent is off")
    is_recurrent = train.recurrent or train.encoder == "maze"
    if train.memory != "attention" or not is_recurrent:
        yield UnusedKeys(("train.memory_steps",), "the network has no attention")


def _unused_run_keys(config: Config) -> Iterator[UnusedKeys]:
    if config.train.stop_at is None:
        yield UnusedKeys(("train.min_steps",), "[train] stop_at is none")
    if config.env.encoding != "rgb":
        yield UnusedKeys(("env.tile_size",), f"[env] encoding is {config.env.encoding}")
    if not config.env.split and not config.eval.split:
        yield UnusedKeys(("env.test_share",), "no split is given")
    if not config.log.wandb:
        yield UnusedKeys(("log.wandb_project", "log.wandb_mode"), "[log] wandb is off")


def _unused_evaluation_keys(config: Config) -> Iterator[UnusedKeys]:
    if not config.eval.episodes:
        reason = "[eval] episodes is 0"
        names = (*VIDEO_KEYS, "eval.videos", "eval.interval", "eval.regret", "eval.tasks")
        yield UnusedKeys(names, reason)
        # Early stopping (`stop_at`) and the learning curve (`curve_episodes`) still play episodes
        # of their own, which read some keys of `[eval]`.
        if not config.train.stop_at:
            yield UnusedKeys(("eval.greedy",), reason)
            if not config.eval.curve_episodes:
                yield UnusedKeys(("eval.levels", "eval.split"), reason)
    if not config.eval.videos:
        yield UnusedKeys(VIDEO_KEYS, "[eval] videos is 0")
