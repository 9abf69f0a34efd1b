"""docs/reference.md, which is made from the docstrings of the names that are listed here."""

import inspect
import pkgutil
import re
from typing import Any

API: dict[str, dict[str, str]] = {
    "Environments": {
        "make": "",
        "list_envs": "",
        "GridEnv": "step_and_maybe_reset counters get_state set_state vocabulary mission_text "
        "describe text_map state_text render window_closed close",
        "Simulator": "seed reset step advance observe last_observation counters truncate state "
        "world parts sampler get_state set_state branch state_hash warm_up compiled",
        "Sim": "",
        "save_snapshot": "",
        "load_snapshot": "",
        "InputError": "",
    },
    "Levels": {
        "Levels": "unique split save",
        "load_levels": "",
        "parse_levels": "",
        "generate_levels": "",
        "samplers.Uniform": "",
        "samplers.InOrder": "",
        "samplers.OwnRow": "",
        "samplers.LevelReplay": "update",
    },
    "Evaluation and video": {
        "Evaluator": "run score film episode missions",
        "Report": "episodes mean_return success_rate mean_length names unreadable by_task by_kind "
        "mean_agent_returns mean percentile count interval summary",
        "Episode": "at save load",
        "record": "",
        "film": "",
        "film_together": "",
        "draw_policy": "",
        "RenderView": "",
    },
    "The solver, the expert and datasets": {
        "solve": "",
        "Solution": "solved unsolvable budget_reached episode trajectories",
        "expert": "",
        "write_demos": "",
        "to_minari": "",
    },
    "Language models": {
        "text_policy": "",
        "evaluation.text_policy.TextPolicy": "evaluation",
        "evaluation.text_policy.Situation": "",
        "write_chats": "",
    },
    "Other libraries": {
        "from_minigrid": "",
        "from_rware": "",
        "from_foraging": "",
        "from_xland": "",
        "xland_rulesets": "",
        "sb3_vec_env": "",
        "pettingzoo_env": "",
    },
    "Writing a game": {
        "Game": "shape actions time_limit state_fields generate step feasible level_kind split_key "
        "split_hash split_pool files next_trial family_parts",
        "MultiAgentGame": "agent_count view_radius blank_level observe_agents observation_bounds "
        "observe_globally global_state_bounds action_mask",
        "game.resolve_moves": "",
        "game.cancel_conflicts": "",
        "game.cancel_swaps": "",
        "register": "",
        "testing.check_game": "",
        "game.Outcome": "of",
        "game.State": "of fields",
        "game.Level": "require reserve free_cell place",
        "game.Board": "at row_of col_of offsets is_offset has put add remove fill rect outline row "
        "column only around coordinates each beside",
        "game.Rng": "integers coin choice pick pick_many distinct across_tries",
        "game.Position": "",
        "game.Flag": "",
        "game.Count": "",
        "game.Cell": "",
        "game.Value": "",
        "games.gridworlds.world.Room": "blank_level steer walk interior check_room walled_room "
        "scatter room_with",
        "games.gridworlds.world.layers": "",
        "games.minigrid.MiniGridTask": "step goal act",
        "games.minigrid.SquareTask": "room_with_goal",
        "games.minigrid.Layout": "walls put put_agent place_agent start_agent scatter_with_agent",
        "games.minigrid.ObjectType": "",
        "games.minigrid.mechanics.Mechanics": "cell is_a eat push switch replace slide",
    },
    "Training and experiments": {
        "trainers.train": "",
        "trainers.train_seeds": "",
        "trainers.sweep": "",
        "trainers.report": "",
        "trainers.evaluate": "",
        "trainers.cross_play": "",
        "trainers.film_runs": "",
        "trainers.load_policy": "",
        "trainers.kept_steps": "",
        "trainers.view": "",
        "trainers.Page": "save",
        "trainers.export": "",
    },
    "Networks": {
        "trainers.Network": "",
        "trainers.AgentNetwork": "",
        "trainers.MazeNetwork": "",
        "trainers.ObservationEncoder": "",
        "trainers.Grounding": "",
        "trainers.Memory": "read step output",
        "trainers.GRU": "",
        "trainers.MinGRU": "",
        "trainers.LSTM": "",
        "trainers.GatedTransformer": "",
        "trainers.StackedCells": "",
    },
    "Exploration bonuses": {
        "trainers.Bonus": "forward make_value_network create",
        "trainers.Learner": "predict fit",
        "trainers.RunningStd": "",
        "trainers.RandomDistillation": "",
        "trainers.FirstVisit": "is_new",
        "trainers.RareVisit": "",
        "trainers.NewObjects": "",
        "trainers.NewEvents": "",
        "trainers.Irreversible": "",
        "trainers.RND": "",
        "trainers.NovelD": "",
        "trainers.E3B": "",
    },
    "Writing an algorithm": {
        "trainers.Algorithm": "update defaults make_bonuses left late_share discount state_dict "
        "load_state_dict",
        "trainers.Settings": "",
        "trainers.RolloutSettings": "",
        "trainers.recipe": "",
        "trainers.Collector": "collect transitions state_dict load_state_dict",
        "trainers.AgentBatch": "stagger",
        "trainers.Rollout": "steps metrics",
        "trainers.advantages": "",
        "trainers.Choice": "",
        "trainers.EpsilonGreedy": "",
        "trainers.Curriculum": "note",
        "trainers.Updater": "update state_dict load_state_dict",
        "trainers.Minibatch": "",
        "trainers.separable": "",
    },
    "The parts of PPO": {
        "trainers.ppo.PPO": "",
        "trainers.ppo.Settings": "",
        "trainers.ppo.Parts": "",
        "trainers.ppo.ppo_loss": "",
        "trainers.ppo.Weights": "",
        "trainers.ppo.Updater": "",
        "trainers.ppo.Samples": "",
    },
}
"""By section of the page: each public name within `torchgrid`, and the members of it to show."""

_DOCSTRING_SECTIONS = ("Args", "Attributes", "Returns", "Raises")


def public() -> list[tuple[str, Any]]:
    """Return every listed function, class, method and property, with its name."""
    entries = []
    for names in API.values():
        for name, members in names.items():
            value = _resolve(name)
            entries.append((name, value))
            entries += [(f"{name}.{member}", getattr(value, member)) for member in members.split()]
    return entries


def parameters(value: Any) -> list[inspect.Parameter] | None:
    """Return the parameters of a callable.

    The result is None for a property, and for a class that users receive and never construct,
    which is one whose docstring has no `Args:`.
    """
    is_never_constructed = inspect.isclass(value) and "Args:" not in (value.__doc__ or "")
    if not callable(value) or is_never_constructed:
        return None
    signature = inspect.signature(value)
    return [parameter for parameter in signature.parameters.values() if parameter.name != "self"]


def reference() -> str:
    """Return the text of the page."""
    links = [f"[{title}](#{_anchor(title)})" for title in API]
    paragraphs = [" · ".join(links)]
    for title, names in API.items():
        paragraphs.append(f"## {title}")
        for name, members in names.items():
            value = _resolve(name)
            paragraphs += _entry(f"### `torchgrid.{name}`", name, value)
            class_name = name.rpartition(".")[2]
            for member in members.split():
                paragraphs += _entry(
                    f"#### `{class_name}.{member}`", member, getattr(value, member)
                )
    return "\n\n".join(paragraphs)


def _resolve(name: str) -> Any:
    module, _, attribute = f"torchgrid.{name}".rpartition(".")
    return pkgutil.resolve_name(f"{module}:{attribute}")


def _anchor(title: str) -> str:
    return title.lower().replace(",", "").replace(" ", "-")


def _entry(heading: str, name: str, value: Any) -> list[str]:
    """Return the paragraphs for one name: its heading, any signature, and its docstring."""
    paragraphs = [heading]
    value_parameters = parameters(value)
    if value_parameters is not None:
        paragraphs.append(f"`{name.rpartition('.')[2]}{_signature(value_parameters)}`")
    return paragraphs + _docstring_as_markdown(inspect.getdoc(value) or "")


def _signature(value_parameters: list[inspect.Parameter]) -> str:
    """Format parameters without annotations, and with each default as a user would type it."""
    plain = [parameter.replace(annotation=parameter.empty) for parameter in value_parameters]
    text = str(inspect.Signature(plain))
    text = re.sub(r"<(\w+\.\w+): \d>", r"\1", text)  # a member of an enum
    return re.sub(r"<(?:class '[\w.]*\.|function )(\w+)[^>]*>", r"\1", text)  # a class or function


def _docstring_as_markdown(docstring: str) -> list[str]:
    """Return the paragraphs of a Google-style docstring, with its sections as lists."""
    section_heading = rf"^({'|'.join(_DOCSTRING_SECTIONS)}):\n"
    description, *pieces = re.split(section_heading, docstring, flags=re.MULTILINE)
    paragraphs = [description.strip()]
    for section, body in zip(pieces[::2], pieces[1::2], strict=True):
        if section == "Returns":
            paragraphs.append(f"Returns: {_on_one_line(body)}")
        elif section == "Raises":
            paragraphs += [f"Raises `{name}`: {text}" for name, text in _named_items(body)]
        else:
            if section == "Attributes":
                paragraphs.append("Attributes:")
            bullets = [f"- `{name}`: {text}" for name, text in _named_items(body)]
            paragraphs.append("\n".join(bullets))
    return paragraphs


def _named_items(body: str) -> list[tuple[str, str]]:
    """Split the body of a section such as `Args:` into its names and their descriptions."""
    _, *pieces = re.split(r"^    (\**\w+): ", body, flags=re.MULTILINE)
    descriptions = [_on_one_line(text) for text in pieces[1::2]]
    return list(zip(pieces[::2], descriptions, strict=True))


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
