"""The parts of the docs that are made from the registry, the config and the renderer."""

import inspect
from collections.abc import Container
from typing import Any

import numpy as np
from PIL import Image

import torchgrid
from benchmarks.harness import DOOR_KEY, IMAGES, MULTI_AGENT_FAMILIES, table
from torchgrid.game import Game, MultiAgentGame
from torchgrid.games import registry
from torchgrid.trainers.config import ini
from torchgrid.trainers.config.schema import section_model
from torchgrid.trainers.config.settings import RolloutSettings


def games(draw: bool = True) -> str:
    """Return a section of docs/games.md for each game's class. With `draw`, save its picture."""
    by_class: dict[type[Game], list[str]] = {}
    for env_id in sorted(torchgrid.list_envs(), key=_position_on_page):
        by_class.setdefault(type(registry.find(env_id)), []).append(env_id)

    sections = []
    for game_class, ids in by_class.items():
        envs = {
            env_id: torchgrid.make(env_id, seed=2, compile=False, frame_size=200) for env_id in ids
        }
        family = ids[0].split("-")[0].replace("rware", "RWARE")
        name = f"{family} {game_class.__name__}"
        picture = name.lower().replace(" ", "-") + ".png"
        shown = max(envs.values(), key=lambda env: min(env.sim.shape[0] * env.sim.shape[1], 100))
        if draw:
            shown.reset()
            Image.fromarray(shown.render()).quantize(128).save(
                IMAGES / "games" / picture, optimize=True
            )
        controls = dict.fromkeys(env.sim.game.actions for env in envs.values())
        # The multi-agent games have too many parameters to repeat in each row.
        shared = _shared_parameters(ids) if issubclass(game_class, MultiAgentGame) else {}
        rows = [
            (
                f"`{env_id}`",
                "×".join(map(str, env.sim.shape)),
                env.sim.setup.rules.max_steps,
                _format_parameters(registry.parameters(env.sim.game), leave_out=shared),
            )
            for env_id, env in envs.items()
        ]
        layers = getattr(game_class, "layers", ())
        facts = [f"Actions: {'; or '.join(map(', '.join, controls))}."]
        facts += [f"Layers: AGENT, {', '.join(layer.name for layer in layers)}."] if layers else []
        if shared:
            facts.append(f"Every id has {_format_parameters(shared)}.")
        heading = game_class.__name__ if game_class.__name__.startswith(family) else name
        description, _, _ = inspect.cleandoc(game_class.__doc__ or "").partition("\n\nArgs:")
        sections += [
            f"## {heading}\n![{heading}](images/games/{picture})",
            description,
            " ".join(facts),
            table(("id", "board", "time limit", "parameters"), rows),
        ]
    return "\n\n".join(sections)


def _shared_parameters(ids: list[str]) -> dict[str, Any]:
    """Return the parameters that have the same value in all of one class's ids."""
    first, *others = (registry.parameters(registry.find(env_id)) for env_id in ids)
    return {
        name: value
        for name, value in first.items()
        if all(other[name] == value for other in others)
    }


def _format_parameters(parameters: dict[str, Any], leave_out: Container[str] = ()) -> str:
    kept = (name for name in parameters if name not in leave_out)
    return ", ".join(f"`{name}={parameters[name]!r}`" for name in kept)


def _position_on_page(env_id: str) -> tuple[bool, bool]:
    """Return a sort key that puts BabyAI after the other single-agent games, and the rest last."""
    return env_id.startswith(MULTI_AGENT_FAMILIES), env_id.startswith("BabyAI")


def config_keys() -> str:
    """A key that PPO and PQN share stands once."""
    shared = RolloutSettings.model_fields
    sections = {f"`[{name}]`": section_model(name).model_fields for name in ("env", "train")}
    sections["`[ppo]`, `[pqn]`"] = shared
    for name in ("ppo", "pqn", "es", "bc", "irreversible", "rnd", "noveld", "e3b", "eval", "log"):
        model = section_model(name)
        own = (
            k
            for k in model.model_fields
            if k not in shared or not issubclass(model, RolloutSettings)
        )
        sections[f"`[{name}]`"] = {key: model.model_fields[key] for key in own}
    rows = [
        (section, f"`{key}`", ini.format_value(field.default), field.description)
        for section, fields in sections.items()
        for key, field in fields.items()
    ]
    return table(("section", "key", "default", "meaning"), rows)


def views() -> str:
    """The three views of the solver's play, partway through an episode."""
    env = torchgrid.make(DOOR_KEY, seed=11, compile=False, frame_size=400)
    actions = torchgrid.solve(env).actions[0]
    for action in actions[: actions.tolist().index(5) + 1]:
        env.render()
        env.sim.advance(action[None])
    gap = np.full((400, 12, 3), 255, np.uint8)
    full, observed, perspective = (env.render(view) for view in torchgrid.RenderView)
    Image.fromarray(np.hstack([full, gap, observed, gap, perspective])).save(IMAGES / "views.png")
    return "![DoorKey from above, as the agent observes it, and in perspective](images/views.png)"
