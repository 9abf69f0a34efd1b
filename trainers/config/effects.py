"""Which keys have no effect, given the others. Warnings, sweeps and reports all go by this.

A report loads no torch, so what needs the game is imported where it is used.
"""

from collections.abc import Iterator

from torchgrid.errors import warn_no_effect
from torchgrid.games import registry
from torchgrid.trainers.config import algorithms, ini
from torchgrid.trainers.config.schema import NETWORK_KEYS, Config, model_of
from torchgrid.trainers.config.settings import Rule

Key = tuple[str, str]

FILMING = "eval.select eval.views eval.frame_size eval.fps eval.maps env.render_mode"
_ONLY_IN_TRAINING = (
    "env.num_envs env.final_weights eval.interval eval.curve_episodes log.progress log.tensorboard"
)
_UNUSED_BY = {
    "eval": _ONLY_IN_TRAINING,
    "film": f"{_ONLY_IN_TRAINING} env.render_mode env.compile eval.episodes eval.regret "
    "eval.videos eval.select eval.maps eval.tasks",
    "this command": "env.num_envs env.render_mode env.final_weights",
}


def without_effect(config: Config, own_network: bool = False) -> dict[Key, str]:
    """Return each key that has no effect, with the reason. This does not load the game."""
    return _reasons(_rules(config, own_network), config.train.algo)


def unused_keys(
    config: Config, own_network: bool = False, command: str = "train"
) -> dict[Key, str]:
    """`without_effect`, and the keys that the game or the command has no use for."""
    from torchgrid.game.overrides import parts_of

    game = registry.first_game(config.env.id)
    full = (config.env.view or parts_of(game).vision.default_view) == "full"
    films = command == "film" or (config.eval.episodes and config.eval.videos)
    rules: list[Rule] = [
        (command != "train", _UNUSED_BY.get(command, ""), f"{command} does not use it"),
        ("mission" not in game.shown(), "train.grounding", "the game has no mission"),
        (full and not films, "env.view_size", "the view is full"),
    ]
    found = without_effect(config, own_network)
    if command == "film":
        found = {key: why for key, why in found.items() if key not in keys_in(FILMING)}
    return found | _reasons(iter(rules), config.train.algo)


def warn_of_unused(given: ini.Layer, config: Config, unused: dict[Key, str]) -> None:
    """Warn of each given key that has no effect. A file may list every key, as a run's own does, so
    a default or the recipe's value in a file gets no warning.
    """
    from torchgrid.trainers.config.recipe import planned

    now, usual = ini.from_config(config), [ini.defaults_of(config)]
    for name in NETWORK_KEYS:  # which the config of a run with a user's network leaves out
        now["train", name] = ini.Setting(getattr(config.train, name), ini.STORED)
    if config.train.algo in algorithms.names():  # a run can be scored without its algorithm's code
        bare = ini.read_flags({"env.id": config.env.id, "train.algo": config.train.algo})
        usual.append(ini.from_config(planned(bare)))
    for key, (_, origin) in given.items():
        if key in unused and origin.startswith("--"):
            warn_no_effect(origin, unused[key])
        elif (
            key in unused
            and origin != ini.STORED
            and all(x.get(key) != now.get(key) for x in usual)
        ):
            warn_no_effect(f"{origin}: [{key[0]}] {key[1]}", unused[key])


def keys_in(names: str, section: str = "") -> list[Key]:
    """Read words such as `eval.maps`. One with no section is of `section`."""
    pairs = (name.rpartition(".")[::2] for name in names.split())
    return [(own or section, key) for own, key in pairs]


def _reasons(rules: Iterator[Rule], section: str) -> dict[Key, str]:
    """Return the reason for each key, from the first rule that applies and names it."""
    found: dict[Key, str] = {}
    for applies, names, why in rules:
        found = dict.fromkeys(keys_in(names, section) if applies else (), why) | found
    return found


def _rules(config: Config, own_network: bool) -> Iterator[Rule]:
    env, train, scoring = config.env, config.train, config.eval
    others = (name for name in config.of_algorithms if name != train.algo)
    keys = {f"{name}.{key}" for name in others for key in model_of(name).model_fields}
    yield True, " ".join(keys - {*config.algorithm.also_reads}), f"[train] algo is {train.algo}"
    yield from config.algorithm.without_effect(config)

    yield True, "train.own_network", "it only records whether network= was given"
    own_network = own_network or train.own_network
    yield own_network, " ".join(f"train.{key}" for key in NETWORK_KEYS), "the network is your own"
    fixed = "train.recurrent train.grounding train.object_prior train.previous"
    yield train.encoder == "maze", fixed, "[train] encoder is maze"
    yield (
        not train.recurrent and train.encoder != "maze",
        "train.memory",
        "[train] recurrent is off",
    )
    yield train.stop_at is None, "train.min_steps", "[train] stop_at is none"
    yield env.encoding != "rgb", "env.tile_size", f"[env] encoding is {env.encoding}"
    yield not (env.split or scoring.split), "env.test_share", "no split is given"

    unscored = "[eval] episodes is 0"
    yield (
        not scoring.episodes,
        f"{FILMING} eval.videos eval.interval eval.regret eval.tasks",
        unscored,
    )
    yield not (scoring.episodes or train.stop_at), "eval.greedy", unscored
    unused = not (scoring.episodes or train.stop_at or scoring.curve_episodes)
    yield unused, "eval.levels eval.split", unscored
    yield not scoring.videos, FILMING, "[eval] videos is 0"
    yield not config.log.wandb, "log.wandb_project log.wandb_mode", "[log] wandb is off"
