"""`Episode`, one recorded episode, and its JSON file.

Only the first state, the seed of the random events and the actions are stored. Everything else
follows from replaying those, which `playback.py` sets up.

A *level* is the first state of an episode. In a batch, a small level is *padded* to the size of
the board that all its environments share.
"""

import json
import os
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch

from torchgrid.engine.recording.policy_outputs import PolicyOutputs
from torchgrid.engine.simulator import Simulator
from torchgrid.engine.state import state_key
from torchgrid.errors import InputError
from torchgrid.files.atomic import write_text
from torchgrid.files.figures import figure_html
from torchgrid.game import Fields, Game, Shape
from torchgrid.game.meaning import Meaning, action_meaning, state_meaning
from torchgrid.games import registry
from torchgrid.migrations.episode import VERSION, upgrade

MAX_FILE_BYTES = 2**26
_MAX_NOTEBOOK_STEPS = 200
_NOTEBOOK_FRAME_SIZE = 256
# The options of `torchgrid.make` that an episode records, besides the game's parameters. `trials`
# is for meta-RL: the number of attempts at the level that make up one episode.
_RECORDED_OPTIONS = ("max_steps", "binary_reward", "view", "view_size", "trials")


@dataclass(frozen=True)
class Episode:
    """An episode to save, record as a video or draw beside another. It holds its own level.

    Get one from `Evaluator.episode`, from `Solution.episode` after `torchgrid.solve`, or from
    `Episode.load`.

    Attributes:
        env_id: The game's id, or the name of its class if it has none.
        options: The options of `make` that decide the rules and the agent's view.
        shape: The board's (height, width).
        level_id: The integer that identifies the level that was played.
        start: The game's first state, as plain numbers and lists.
        actions: The action of each step. In a game with A agents that act at the same time, each
            is a list of A integers.
        event_key: The seed of its random events. None stands for `level_id`.
        level_shape: The level's (height, width) without padding. None stands for `shape`.
        game: The game itself, which is needed if it has no id. It is not saved.
        answers: If a language model played, what it said at each step. A video's caption shows it.
        meaning: What each number of an action, a cell or a word of the mission (the agent's
            instruction) stood for. The episode is only replayed in a game with the same numbering.
        policy_outputs: The action probabilities and values that the policy acted on, with one entry
            for each agent. Only an `Evaluator` with `keep_outputs` or `overlay` sets them. They are
            not saved.
    """

    env_id: str
    options: dict[str, Any]
    shape: Shape
    level_id: int
    start: dict[str, Any]
    actions: list[Any]
    event_key: int | None = None
    level_shape: Shape | None = None
    game: Game | None = field(default=None, compare=False, repr=False)
    answers: list[str] | None = field(default=None, repr=False)
    meaning: Meaning = field(default_factory=dict, compare=False, repr=False)
    policy_outputs: list[PolicyOutputs] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, env_id: str, sim: Simulator, row: Fields, actions: Sequence[Any] = ()) -> "Episode":
        """Record the episode that begins at a state.

        Args:
            env_id: The environment's `id`.
            sim: The simulator of one game, whose rules and view apply.
            row: The state of one environment, such as `sim.state[i]` or `sim.get_state()[i]`.
            actions: The actions that were taken from there: an integer for each step, or in a
                multi-agent game a list of A integers.

        Returns:
            The episode.
        """
        level_id = int(row["level_id"])
        # `sim.source` turns level ids into levels, and its `fields` name the game's own part of the
        # state. `state_key` gives the key that each of those has in `row`.
        world = {name: row[state_key(name)].to(sim.device) for name in sim.source.fields}
        # An *extent* is a level's size and time limit. Any part of it that `row` lacks is looked up
        # by the level id.
        default_extent = sim.source.extent(torch.tensor([level_id], device=sim.device))
        extent = {
            name: default.new_tensor(int(row.get(name, default)))
            for name, default in default_extent.items()
        }
        max_steps = int(sim.setup.rules.limit(world, extent))
        start = {
            name: value.reshape(sim.world[name].shape[1:]).tolist() for name, value in world.items()
        }
        return cls(
            env_id=env_id,
            options=_options_to_record(sim, max_steps),
            shape=sim.shape,
            level_id=level_id,
            start=start,
            actions=list(actions),
            event_key=int(row.get("event_key", level_id)),
            level_shape=(int(extent["level_height"]), int(extent["level_width"])),
            game=sim.game,
            meaning=action_meaning(sim.game) | state_meaning(sim.game),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the episode as versioned JSON.

        Args:
            path: The file, which is replaced whole or not at all.
        """
        contents: dict[str, Any] = {"format": "torchgrid episode", "version": VERSION}
        contents |= {name: getattr(self, name) for name in _StoredFields.model_fields}
        if self.answers is None:
            del contents["answers"]
        contents["checksum"] = _checksum(contents)
        write_text(Path(path), json.dumps(contents) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str], game: Game | None = None) -> "Episode":
        """Read what `save` or `torchgrid play --record` wrote.

        Args:
            path: The file.
            game: The game that was played, if it has no registered id.

        Returns:
            The episode.

        Raises:
            InputError: The file is damaged, too large, from a newer torchgrid, or of a game that
                is neither registered nor given.
        """
        path = Path(path).expanduser()
        fields = _read_fields(path)
        env_id = fields["env_id"]
        # Every registered id has a hyphen, so a valid Python identifier must be a class's name.
        if game is None and env_id.isidentifier():
            raise InputError(
                f"{path} is of {env_id}, which has no id: "
                f"open it with Episode.load(path, game={env_id}())"
            )
        played_game = game or registry.find(env_id)
        # Some of `make`'s other options name files to read or write, which an episode from an
        # untrusted source must not be able to choose.
        allowed_options = {*registry.parameter_names(played_game), *_RECORDED_OPTIONS}
        for name in fields["options"]:
            if name not in allowed_options:
                raise InputError(f"{path} has the option {name!r}, which an episode never sets")
        # `upgrade` converts the fields of an older file format to the current one.
        return cls(**upgrade(fields, played_game), game=game)

    def _repr_html_(self) -> str:
        """Show a small video of the first steps in a notebook."""
        # The module of `film`, which records videos, imports this package. Reaching it through
        # `torchgrid` at call time avoids a circular import.
        import torchgrid

        title = f"{self.env_id}, level {self.level_id}, {len(self.actions)} steps"
        if len(self.actions) > _MAX_NOTEBOOK_STEPS:
            title += f", of which the first {_MAX_NOTEBOOK_STEPS} are shown"
        beginning = replace(self, actions=self.actions[:_MAX_NOTEBOOK_STEPS])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "episode.gif")
            torchgrid.film(beginning, path, frame_size=_NOTEBOOK_FRAME_SIZE, caption=True)
            return figure_html(title, path.read_bytes(), "gif")


class _Header(pydantic.BaseModel):
    """The keys of a file that say what it is."""

    format: Literal["torchgrid episode"]
    version: int


class _StoredFields(pydantic.BaseModel):
    """The attributes of an `Episode` that its file holds. Those with a default may be absent."""

    env_id: str
    options: dict[str, Any]
    shape: Shape
    level_id: int
    start: dict[str, Any]
    actions: list[int | list[int]]
    event_key: int | None = None
    level_shape: Shape | None = None
    answers: list[str] | None = None
    meaning: Meaning = {}


def _options_to_record(sim: Simulator, max_steps: int) -> dict[str, Any]:
    """Return the options with which `make` reproduces a simulator's rules and view."""
    rules = sim.setup.rules
    observer = sim.setup.observer
    view_height, view_width = observer.window
    options = registry.parameters(sim.game) | {
        "max_steps": max_steps,
        "binary_reward": rules.binary_reward,
        "view": "full" if observer.full else "agent",
        "view_size": view_height if view_height == view_width else (view_height, view_width),
    }
    if rules.trials > 1:
        options["trials"] = rules.trials
    return options


def _read_fields(path: Path) -> dict[str, Any]:
    """Read a file's `_StoredFields`, after checking its size, version, types and checksum."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, the limit for an episode")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        if _Header.model_validate_json(text).version > VERSION:
            raise InputError(f"{path} comes from a newer torchgrid: upgrade to replay it")
        fields = dict(_StoredFields.model_validate_json(text))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        location = "".join(f"{key}: " for key in problem["loc"])
        raise InputError(
            f"{path} is not a whole torchgrid episode ({location}{problem['msg']})"
        ) from None

    contents = json.loads(text)
    # The checksum is optional, so that a file can be edited by hand.
    checksum = contents.pop("checksum", None)
    if checksum is not None and checksum != _checksum(contents):
        raise InputError(f'{path} is damaged. If you edited it, remove its "checksum"')
    return fields


def _checksum(contents: dict[str, Any]) -> int:
    """Compute a checksum of the values, which the file's spacing and order do not affect."""
    # JSON turns integer keys into text, which sorts differently. So this sorts what a reader gets.
    as_read = json.loads(json.dumps(contents))
    return zlib.crc32(json.dumps(as_read, sort_keys=True).encode())
