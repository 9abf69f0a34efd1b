"""Draws tiles, the pictures of single cells from above, and assembles a board from them.

A tile shows the things on a cell, a highlight if the agent sees the cell, and the cell's overlay:
any agents, lines that trace their paths, and a badge for what an agent carries or a box contains.

A cell's *value* is the byte that the board holds there, or `UNSEEN_CELL` (256) if the agent does
not see it. Each value stands for some *things*, which are objects such as a red key. A *ghost* is
the agent of a recorded episode, which is drawn beside the live one.
"""

import functools

import numpy as np
from PIL import Image, ImageDraw

from torchgrid.game import Game, Shape, Thing
from torchgrid.observe import sprites
from torchgrid.render.scene import (
    GHOST_COLOUR,
    NO_OVERLAY,
    UNSEEN_CELL,
    AgentSprite,
    Overlay,
    TraceSegment,
    things_by_cell_value,
)

HIGHLIGHT_OFFSET = UNSEEN_CELL + 1
"""Add this to a cell's value to have the cell drawn with the highlight."""

_HIGHLIGHT = (255, 214, 92, 58)  # translucent yellow, on the ground
_WALL_HIGHLIGHT = (255, 255, 255, 44)  # translucent white, since a wall covers the ground
_OVERSAMPLING = 4  # Pillow does not smooth edges, but shrinking does.
_SMALLEST_TILE_WITH_BADGE = 8  # pixels
_NOT_DRAWN = -1

# These are fractions of the side of an agent's picture.
_HELD_SIZE = 0.6
_LABEL_SIZE = 0.46

# How much an atlas may keep from earlier frames before it starts afresh.
_MAX_CACHED_BYTES = 2**25
_MAX_CACHED_TILES = 4096


class Atlas:
    """A cache of one game's tiles at one size, each drawn when it is first needed.

    The tiles lie in the slots of one array, so that a board is assembled by a single gather.

    Args:
        game: Whose things to draw.
        tile_size: The side of a tile in pixels.
        shape: The (rows, columns) of the boards to paint.
    """

    def __init__(self, game: Game, tile_size: int, shape: Shape) -> None:
        self._things = things_by_cell_value(game)
        self._tile_size = tile_size
        self._cache_limit = min(_MAX_CACHED_BYTES // (3 * tile_size**2), _MAX_CACHED_TILES)
        # One frame can add two tiles for each cell: with its overlay, and without.
        slot_count = self._cache_limit + 2 * shape[0] * shape[1]
        self._tiles = np.empty((slot_count, tile_size, tile_size * 3), np.uint8)
        self._slots: dict[tuple[int, Overlay], int] = {}
        # By a cell's value, the slot of its tile with no overlay.
        self._plain_slots = np.full(2 * HIGHLIGHT_OFFSET, _NOT_DRAWN)
        # `[rows * tile_size, columns]`: for each line of pixels in the picture and each column of
        # cells, the index of that line within its tile.
        self._line_in_tile = np.tile(np.arange(tile_size)[:, None], shape)

    def paint(self, cells: np.ndarray, overlays: dict[tuple[int, int], Overlay]) -> np.ndarray:
        """Draw a board.

        Args:
            cells: `[rows, columns]`, the value of each cell, plus `HIGHLIGHT_OFFSET` if it is
                highlighted.
            overlays: By (row, column). Any that lie outside `cells` are ignored.

        Returns:
            Uint8 `[rows * tile_size, columns * tile_size, 3]`.
        """
        if len(self._slots) > self._cache_limit:
            self._slots.clear()
            self._plain_slots.fill(_NOT_DRAWN)
        slots = self._plain_slots[cells]
        lowest_slot = slots.item(slots.argmin())  # faster than `min` on so small an array
        if lowest_slot == _NOT_DRAWN:
            for value in np.unique(cells).tolist():
                self._plain_slots[value] = self._find_or_draw(value, NO_OVERLAY)
            slots = self._plain_slots[cells]
        height, width = cells.shape
        for (row, column), overlay in overlays.items():
            if 0 <= row < height and 0 <= column < width:
                slots[row, column] = self._find_or_draw(cells.item(row, column), overlay)

        size = self._tile_size
        lines = (slots * size).repeat(size, 0) + self._line_in_tile
        # All indices are in range. "clip" only spares NumPy its slower check of that.
        pixels = self._tiles.reshape(-1, size * 3).take(lines, axis=0, mode="clip")
        return pixels.reshape(height * size, -1, 3)

    def _find_or_draw(self, value: int, overlay: Overlay) -> int:
        """Return the slot of a tile, and draw the tile there if it is new."""
        slot = self._slots.get((value, overlay))
        if slot is None:
            slot = len(self._slots)
            things = self._things.get(value % HIGHLIGHT_OFFSET)  # None for `UNSEEN_CELL`
            is_highlighted = value >= HIGHLIGHT_OFFSET
            image = draw_tile(things, overlay, self._tile_size, is_highlighted)
            self._tiles[slot] = np.asarray(image.convert("RGB")).reshape(self._tile_size, -1)
            self._slots[value, overlay] = slot
        return slot


cached_atlas = functools.lru_cache(maxsize=8)(Atlas)


def draw_tile(
    things: tuple[Thing, ...] | None, overlay: Overlay, size: int, is_highlighted: bool = False
) -> Image.Image:
    """Draw one cell as an RGBA image of `size` pixels. `things` is None if the cell is not seen."""
    if things is None:
        image = sprites.draw_cell(None, size)
        things = ()
    else:
        image = sprites.draw_cell((), size)
        things += overlay.things
    if is_highlighted:
        image.alpha_composite(Image.new("RGBA", image.size, _HIGHLIGHT))

    # Traces run over flat things, such as a goal, and under all others.
    flat_things = [thing for thing in things if sprites.is_flat(thing)]
    for thing in flat_things:
        image.alpha_composite(sprites.draw_sprite(thing, size))
    for segment in overlay.segments:
        image.alpha_composite(_draw_segment(segment, size))
    for thing in things:
        if thing not in flat_things:
            image.alpha_composite(sprites.draw_sprite(thing, size))
        if is_highlighted and sprites.is_table(thing):  # which covers the ground's highlight
            image.alpha_composite(Image.new("RGBA", image.size, _HIGHLIGHT))
    if is_highlighted and any(thing.kind == "wall" for thing in things):
        image.alpha_composite(Image.new("RGBA", image.size, _WALL_HIGHLIGHT))

    for index, agent in enumerate(overlay.agents):
        # An agent on top of another is smaller, so that the one beneath still shows.
        agent_size = size if index == 0 else max(1, size * 3 // 4)
        margin = (size - agent_size) // 2
        image.alpha_composite(draw_agent_with_look(agent, agent_size), (margin, margin))
    if overlay.badge is not None and size >= _SMALLEST_TILE_WITH_BADGE:
        badge_size = size // 2
        image.alpha_composite(draw_badge(overlay.badge, badge_size), (size - badge_size, 0))
    return image


def draw_agent_with_look(agent: AgentSprite, size: int) -> Image.Image:
    """Draw an agent, with what it holds in front of it, and its label at the bottom right."""
    image = sprites.draw_agent(agent.colour, agent.heading, size, agent.look.shapes).copy()
    if agent.look.held is not None:
        held_size = max(1, round(size * _HELD_SIZE))
        down, across = agent.heading or (1, -1)  # With no heading, it is at the bottom left.
        spare = size - held_size
        top_left = (spare * (1 + across) // 2, spare * (1 + down) // 2)
        image.alpha_composite(sprites.draw_sprite(agent.look.held, held_size), top_left)
    if agent.look.label:
        label_size = max(1, round(size * _LABEL_SIZE))
        label = sprites.draw_sprite(sprites.label_thing(agent.look.label), label_size)
        image.alpha_composite(label, (size - label_size, size - label_size))
    return image


@functools.lru_cache(maxsize=512)
def _draw_segment(segment: TraceSegment, size: int) -> Image.Image:
    """Draw a dot in the middle of a cell, and a line from it to each side that a trace crosses."""
    large_size = size * _OVERSAMPLING
    middle = large_size / 2
    if segment.colour == GHOST_COLOUR:  # wider, so that it shows beside the live agent's trace
        radius = large_size * 0.11
        opacity = 230
    else:
        radius = large_size * 0.045
        opacity = 150
    fill = (*sprites.agent_rgb(segment.colour), opacity)

    image = Image.new("RGBA", (large_size, large_size))
    draw = ImageDraw.Draw(image)
    draw.ellipse([middle - radius, middle - radius, middle + radius, middle + radius], fill)
    for down, across in segment.sides:  # Each is -1, 0 or 1: the way to a neighbouring cell.
        end = (middle + across * middle, middle + down * middle)
        draw.line([(middle, middle), end], fill, max(1, round(2 * radius)))
    return image.reduce(_OVERSAMPLING)


def draw_badge(thing: Thing, size: int) -> Image.Image:
    """Draw a thing on a white disc."""
    large_size = size * _OVERSAMPLING
    disc = Image.new("RGBA", (large_size, large_size))
    corners = [0, 0, large_size - 1, large_size - 1]
    ImageDraw.Draw(disc).ellipse(corners, "white", outline=sprites.STONE, width=_OVERSAMPLING)
    image = disc.reduce(_OVERSAMPLING)
    sprite_size = max(1, size * 7 // 8)
    margin = (size - sprite_size) // 2
    image.alpha_composite(sprites.draw_sprite(thing, sprite_size), (margin, margin))
    return image
