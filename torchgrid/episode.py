"""One recorded episode: its first state and its actions, from which the rest follows."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic

from torchgrid.engine.sim import Sim
from torchgrid.errors import InputError
from torchgrid.files import write_atomically
from torchgrid.game import Fields, Shape
from torchgrid.registry import find, parameters

VERSION = 1
MAX_FILE_BYTES = 2**26
_OPTIONS = ("max_steps", "binary_reward", "view", "view_size")


@dataclass(frozen=True)
class Episode:
    env_id: str
    options: dict[str, Any]
    """The options of `make` that decide the rules and the agent's view."""
    shape: Shape
    level_id: int
    start: dict[str, Any]
    """The game's first state, as plain numbers and lists."""
    actions: list[int]

    @classmethod
    def at(cls, env_id: str, sim: Sim, row: Fields, actions: Sequence[int] = ()) -> "Episode":
        """The episode that begins at one row's state and `level_id`, under the rules of `sim`."""
        rules, observer = sim.setup.rules, sim.setup.observer
        rows, columns = observer.window
        options = parameters(sim.game) | {
            "max_steps": rules.max_steps,
            "binary_reward": rules.binary_reward,
            "view": "full" if observer.full else "agent",
            "view_size": rows if rows == columns else (rows, columns),
        }
        start = {
            name: row[name].reshape(sim.state[name].shape[1:]).tolist()
            for name in sim.source.fields
        }
        return cls(env_id, options, sim.shape, int(row["level_id"]), start, list(actions))

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps({"format": "torchgrid episode", "version": VERSION, **vars(self)})
        write_atomically(Path(path), lambda file: file.write(text.encode() + b"\n"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Episode":
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit for an episode")
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        try:
            if _Header.model_validate_json(text).version > VERSION:
                raise InputError(f"{path} comes from a newer torchgrid: upgrade to replay it")
            episode = pydantic.TypeAdapter(cls).validate_json(text)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise InputError(
                f"{path} is not a whole torchgrid episode ({where}{problem['msg']})"
            ) from None
        # Other options of `make` name files to read or write.
        for name in episode.options.keys() - {*parameters(find(episode.env_id)), *_OPTIONS}:
            raise InputError(f"{path} has the option {name!r}, which an episode never sets")
        return episode


class _Header(pydantic.BaseModel):
    format: Literal["torchgrid episode"]
    version: int
