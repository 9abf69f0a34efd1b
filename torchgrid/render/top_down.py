"""Draws the two views from above: the whole board, and only what one agent observes.

Each `draw` function takes a `Scene`, which is one environment's state, and the frame's (height,
width) in pixels. It returns uint8 `[height, width, 3]`. The `lay_out` functions only choose what
each cell shows.

A position is a cell's index in the flattened board. An overlay is what is drawn on top of a cell:
agents, the lines that trace their paths, and a badge for what an agent carries or a box contains.

`scene.things` lists, for each value that a cell can have, the objects that lie on such a cell.

`scene.focus` is the agent to follow, and `scene.observer.full` says whether it observes the whole
board or only a window of it. `scene.parts` has the game's helper objects: `vision` for the agent's
view, and `looks` for what to draw.
"""

import functools
from typing import NamedTuple

import numpy as np

from torchgrid.game import Game, Shape
from torchgrid.game.parts import Rgb
from torchgrid.observe import sprites
from torchgrid.render.scene import (
    NO_OVERLAY,
    Overlay,
    Scene,
    TraceSegment,
    quarter_turns_between,
    rotate_heading,
)
from torchgrid.render.tiles import HIGHLIGHT_OFFSET, cached_atlas


class Layout(NamedTuple):
    """What each cell of a picture shows.

    Attributes:
        cells: `[rows, columns]`, the value that selects each cell's tile.
        overlays: What is drawn on top, by (row, column).
    """

    cells: np.ndarray
    overlays: dict[tuple[int, int], Overlay]


def draw_full_state(scene: Scene, frame_shape: Shape) -> np.ndarray:
    """Draw the whole level (the episode's layout). If the agent sees only a part, highlight it."""
    return _draw_centred(scene.game, lay_out_full_state(scene), frame_shape, sprites.WHITE)


def draw_without_highlight(scene: Scene, frame_shape: Shape) -> np.ndarray:
    """Draw the whole level, without showing what the agent sees."""
    layout = _crop_to_level(scene, scene.cells, scene.overlays())
    return _draw_centred(scene.game, layout, frame_shape, sprites.WHITE)


def draw_observation(scene: Scene, frame_shape: Shape) -> np.ndarray:
    """Draw only what the agent observes, with its own trace on the cells that it sees."""
    background = sprites.WHITE if scene.observer.full else sprites.UNSEEN
    return _draw_centred(scene.game, lay_out_observation(scene), frame_shape, background)


def lay_out_full_state(scene: Scene) -> Layout:
    """Choose the tiles of `draw_full_state`."""
    cells = scene.cells.copy()
    if not scene.observer.full:
        # Each cell's value selects its tile, and the values from this offset up are highlighted.
        cells.ravel()[scene.visible_positions()] += HIGHLIGHT_OFFSET
    return _crop_to_level(scene, cells, scene.overlays())


def lay_out_observation(scene: Scene) -> Layout:
    """Choose the tiles of `draw_observation`."""
    if scene.observer.full:
        picture_indices = {position: position for position in range(scene.cells.size)}
        overlays = _visible_overlays(scene, picture_indices, quarter_turns=0)
        return _crop_to_level(scene, scene.cells, overlays)

    cells, positions = scene.window()
    quarter_turns = 0
    vision = scene.parts.vision
    if scene.focus.heading is not None and vision.window_turns:
        # The picture turns, so that the agent always faces one way.
        heading_in_picture = vision.headings[vision.window_heading]
        quarter_turns = quarter_turns_between(scene.focus.heading, heading_in_picture)
    picture_indices = {
        int(position): index for index, position in enumerate(positions.flat) if position >= 0
    }
    overlays = _visible_overlays(scene, picture_indices, quarter_turns)

    # MiniGrid observes a carried object on the agent's own cell. It is drawn as a badge instead.
    agent_index = picture_indices[scene.focus.position]
    carried = scene.parts.looks.carried(scene.fields)
    if carried and scene.things[cells.flat[agent_index]] == carried:
        empty_value = next(value for value, things in scene.things.items() if not things)
        cells.flat[agent_index] = empty_value
        overlays[agent_index] = overlays[agent_index]._replace(badge=carried[0])

    by_cell = {divmod(index, cells.shape[1]): overlay for index, overlay in overlays.items()}
    return Layout(cells, by_cell)


def _visible_overlays(
    scene: Scene, picture_indices: dict[int, int], quarter_turns: int
) -> dict[int, Overlay]:
    """Collect what the followed agent sees of the agents, the placed things and its own trace.

    Args:
        scene: What is drawn.
        picture_indices: For each visible position, the cell's index in the flattened picture.
        quarter_turns: How far the picture is turned clockwise from the board.

    Returns:
        The overlays, by index in the picture.
    """
    board_width = scene.shape[1]
    overlays = {}
    for position, sides in scene.focus_trace.sides.items():
        if position in picture_indices:
            visible_sides = frozenset(
                rotate_heading((down, across), quarter_turns)
                for down, across in sides
                if position + down * board_width + across in picture_indices
            )
            segment = TraceSegment(scene.focus.colour, visible_sides)
            overlays[picture_indices[position]] = Overlay(segments=(segment,))
    for agent in scene.agents:
        if agent.position in picture_indices:
            index = picture_indices[agent.position]
            overlay = overlays.get(index, NO_OVERLAY)
            agents = (*overlay.agents, agent.sprite().rotated(quarter_turns))
            overlays[index] = Overlay(overlay.segments, agents)
    for position, things in scene.placed_things.items():
        if position in picture_indices:
            index = picture_indices[position]
            overlays[index] = overlays.get(index, NO_OVERLAY)._replace(things=things)
    return overlays


def _crop_to_level(scene: Scene, cells: np.ndarray, overlays: dict[int, Overlay]) -> Layout:
    """Crop any padding from a board's `cells`. `overlays` is keyed by position."""
    rows, columns = scene.bounds()
    board_width = scene.shape[1]
    by_cell = {
        (position // board_width - rows.start, position % board_width - columns.start): overlay
        for position, overlay in overlays.items()
    }
    return Layout(cells[rows, columns], by_cell)


def _draw_centred(game: Game, layout: Layout, frame_shape: Shape, background: Rgb) -> np.ndarray:
    """Draw the cells as large as they fit in the frame."""
    cells, overlays = layout
    frame_height, frame_width = frame_shape
    rows, columns = cells.shape
    tile_size = max(1, min(frame_height // rows, frame_width // columns))
    picture = cached_atlas(game, tile_size, cells.shape).paint(cells, overlays)
    height, width, _ = picture.shape
    if (height, width) == frame_shape:
        return picture
    frame = _blank_frame(frame_shape, background).copy()
    top = (frame_height - height) // 2
    left = (frame_width - width) // 2
    frame[top : top + height, left : left + width] = picture
    return frame


@functools.lru_cache(maxsize=16)
def _blank_frame(frame_shape: Shape, colour: Rgb) -> np.ndarray:
    return np.full((*frame_shape, 3), colour, np.uint8)
