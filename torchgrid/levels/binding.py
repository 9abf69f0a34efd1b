"""From drawn levels to the first states of one game."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgrid.errors import InputError
from torchgrid.game import Fields, Game, Shape, blank_state
from torchgrid.levels.drawing import Drawing
from torchgrid.levels.maps import meaning_of, words_of
from torchgrid.levels.sheet import drawing_at


class Binder:
    def __init__(self, game: Game, rows: Fields, shared: dict[str, Any]) -> None:
        self._game, self._rows, self._shared = game, rows, shared
        self._title = type(game).__name__
        self.shape: Shape = rows["drawn"].shape[1], rows["drawn"].shape[2]
        self._drawn = rows["drawn"].flatten(1).numpy()
        self._meanings = [meaning_of(text) for text in shared["meanings"]]
        self._cells = {words_of(name): cell for name, cell in game.names().items()}

    def states(self) -> Fields:
        """Without `direction` if no level says which way its agent faces."""
        boxes = any(meaning.inside for meaning in self._meanings)
        state = blank_state(self._game, len(self._drawn), self.shape, optional=boxes)
        state["board"] = self._layer("words")
        if "contents" in state:
            state["contents"] = self._layer("inside")
        else:
            self._refuse(
                [bool(m.inside) for m in self._meanings], "boxes hold nothing in this game"
            )
        state["agent"] = self._agents(state["agent"][0].numel()).view(state["agent"].shape)
        facing = self._facing(state)

        implied = self._game.implied(state, self.shape)
        state |= {name: value.to(state[name].dtype) for name, value in implied.items()}
        needed = [n for n in state if n in ("mission", *self._game.positions) and n not in implied]
        for index in (self._rows["origin"][:, 3] >= 0).nonzero().view(-1).tolist():
            self._finish_map(state, index, needed)
        for message, faulty in self._game.faults(state, self.shape).items():
            if faulty.any():
                raise self._drawing(int(faulty.nonzero()[0])).error(message)
        if facing is None:
            state.pop("direction", None)
        else:
            state["direction"] = facing
        return state

    def _drawing(self, index: int) -> Drawing:
        return drawing_at(self._rows, self._shared, index)

    def _by_meaning(self, values: list[Any], dtype: Any) -> np.ndarray:
        return np.array(values, dtype)[self._drawn]

    def _refuse(self, meanings: list[bool], message: str) -> None:
        """Point at the first cell with one of these meanings, if there is any."""
        if any(meanings) and (found := self._by_meaning(meanings, bool)).any():
            level, position = divmod(int(found.argmax()), found.shape[1])
            text = self._shared["meanings"][self._drawn[level, position]]
            raise self._drawing(level).error(
                f"{text!r}: {message}", *divmod(position, self.shape[1])
            )

    def _layer(self, part: str) -> Tensor:
        cells = [self._cells.get(getattr(m, part) or frozenset({"empty"})) for m in self._meanings]
        kinds = dict.fromkeys(name for name in self._game.names() if " " not in name)
        self._refuse(
            [cell is None for cell in cells],
            f"{self._title} has no such object, only {', '.join(kinds)}",
        )
        return torch.from_numpy(self._by_meaning([cell or 0 for cell in cells], np.uint8))

    def _agents(self, count: int) -> Tensor:
        self._refuse(
            [m.agent is not None and not 0 <= m.agent < count for m in self._meanings],
            f"this game has {count} agent{'s' * (count > 1)}",
        )
        positions = []
        for agent in range(count):
            found = self._by_meaning([m.agent == agent for m in self._meanings], bool)
            for level in np.flatnonzero(found.sum(1) != 1)[:1].tolist():
                spots = np.flatnonzero(found[level]).tolist()
                if not spots:
                    raise self._drawing(level).error(f"agent {agent + 1} of {count} is missing")
                raise self._drawing(level).error(
                    "this is a second agent", *divmod(spots[1], self.shape[1])
                )
            positions.append(torch.from_numpy(found.argmax(1)))
        return torch.stack(positions, 1)

    def _facing(self, state: Fields) -> Tensor | None:
        faces = [m.facing is not None for m in self._meanings]
        if "direction" not in state:
            self._refuse(faces, "the agent faces no way in this game, so draw it as A")
            return None
        if not self._by_meaning(faces, bool).any():
            return None
        self._refuse(
            [m.agent is not None and m.facing is None for m in self._meanings],
            "other levels say which way the agent faces, so this one must too",
        )
        directions = [
            self._game.headings.index(m.facing) if m.facing else 0 for m in self._meanings
        ]
        return torch.from_numpy(self._by_meaning(directions, np.uint8).max(1)).long()

    def _finish_map(self, state: Fields, index: int, needed: list[str]) -> None:
        """Check the walls of one map, and apply its settings."""
        drawing, things = self._drawing(index), self._game.things()
        barriers = "".join(
            chr(code)
            for code, meaning in enumerate(self._meanings)
            if any(
                t.kind in self._game.barriers
                for t in things.get(self._cells.get(meaning.words, -1), ())
            )
        )
        for position in state["agent"][index].view(-1).tolist():
            start = divmod(position, self.shape[1])
            if drawing.rows[start[0]][start[1]] in barriers:
                raise drawing.error("the agent can't stand here", *start)
            if self._game.barriers and (gap := drawing.gap(start, barriers)):
                raise drawing.error("the agent can walk off the map here: close the wall", *gap)

        free = sorted(state.keys() - {"board", "agent", "direction", "contents"})
        given: set[str] = set()
        for name, text, line in drawing.settings:
            where = f"{drawing.source}, level {drawing.number}, line {line}"
            if name not in free or name in given:
                problem = "is given twice" if name in given else f"is no setting of {self._title}"
                raise InputError(
                    f"{where}: {name!r} {problem}; its settings are {', '.join(free) or 'none'}"
                )
            given.add(name)
            try:
                values = self._values(name, text, state[name])
                state[name][index] = torch.tensor(values, dtype=state[name].dtype).view(
                    state[name].shape[1:]
                )
            except (ValueError, KeyError, RuntimeError):
                raise InputError(
                    f"{where}: can't read {name} = {text}; env.state_text() shows how to write it"
                ) from None
        for name in needed:
            if name not in given:
                raise drawing.error(
                    f"{self._title} needs a line `{name} = ...` below the map; "
                    "env.state_text() shows how to write it"
                )

    def _values(self, name: str, text: str, field: Tensor) -> list[int]:
        game, (height, width) = self._game, self.shape
        if name == "mission":
            return game.missions_by_text()[" ".join(text.lower().split())]
        if field.dtype == torch.bool:
            return [{"yes": 1, "true": 1, "1": 1, "no": 0, "false": 0, "0": 0}[text.lower()]]
        if field.dtype == torch.uint8 and field.dim() == 1:
            cell = self._cells[words_of(text)]
            if not all(thing.kind in game.portable for thing in game.things()[cell]):
                raise ValueError(text)
            return [cell]
        numbers = [int(word) for word in re.split(r"[\s,()]+", text) if word]
        if name not in (*game.positions, *game.per_cell):
            return numbers
        size = 2 if name in game.positions else 3  # (row, column), or (row, column, value)
        entries = list(zip(*(numbers[i::size] for i in range(size)), strict=True))
        if not all(0 <= entry[0] < height and 0 <= entry[1] < width for entry in entries):
            raise ValueError(text)
        if name in game.positions:
            return [row * width + col for row, col in entries]
        marked = {row * width + col: value for row, col, value in entries}
        return [marked.get(position, 0) for position in range(height * width)]
