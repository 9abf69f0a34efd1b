"""Draws the third-person view, from a pinhole camera behind and above the agent.

The camera is fixed relative to the agent, so a given thing on a given cell near the agent always
looks the same. Each is therefore projected only once, into a patch: a small image and its place in
the frame. A frame pastes the cached patches from far to near.

Points are (right, ahead, up), measured in cells. The faces of a thing are built around the middle
of its own cell, and `_project_faces` moves them to that cell's offset from the agent.

In a multi-agent game the camera always looks up the board, and stands further back. Offsets then
count from a cell behind the agent.

A `Scene` is one environment's state, and its `focus` is the agent to follow. A `Thing` is an object
on a cell, such as a key. A cell's `Overlay` is what else is drawn there: agents, *traces* (lines
that show where an agent has walked), and a *badge* (a small picture of an object that is carried or
is in a box). A heading is a direction, as the (rows, columns) of one step.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from torchgrid.game import Shape, Thing
from torchgrid.game.parts import Rgb
from torchgrid.observe import sprites
from torchgrid.observe.sprites import Heading
from torchgrid.render.scene import (
    NO_OVERLAY,
    AgentSprite,
    Overlay,
    Scene,
    TraceSegment,
    quarter_turns_between,
    rotate_heading,
)
from torchgrid.render.tiles import draw_agent_with_look, draw_badge, draw_tile

Point = tuple[float, float, float]
Corners = tuple[Point, Point, Point, Point]
"""Of a quadrilateral, clockwise from its top left."""
CellOffset = tuple[int, int]
"""How many cells something lies (right, ahead) of the agent."""

_CAMERA = np.array([0.0, -4.1, 7.0])  # from the middle of the agent's cell
_PITCH = math.radians(53)  # below the horizontal
_FOCAL_LENGTH = 1.05  # in frame heights
_MAX_ZOOM = 1.3  # A wide frame zooms in by up to this factor, since its cells would be small.

# How far the view may reach, in cells. Only a very wide frame would show more.
_CELLS_BEHIND = 4
_CELLS_AHEAD = 12
_CELLS_ASIDE = 14

# A camera that does not turn stands so many cells further back, since the agent may face it.
_FIXED_CAMERA_SETBACK = 1

# With distance, things fade into the sky's colour. Both distances are in cells.
_HAZE_START = 7
_HAZE_END = 24
_SKY: Rgb = (214, 223, 235)

# These sizes are in cells. Walls are so low that the floor behind them always shows.
_WALL_HEIGHT = 0.34
_DOOR_HEIGHT = 0.4
_DOORPOST_WIDTH = 0.12
_TABLE_HEIGHT = 0.28
_TALLEST_HEIGHT = 1.0  # of anything that is drawn

_TEXTURE_SIZE = 96  # pixels
_OVERSAMPLING = 2  # A patch is drawn this many times too large and then shrunk, to smooth it.
_UP_THE_BOARD: Heading = (-1, 0)
_SOLID_KINDS = {"wall", "closed door", "locked door"}


class _Face(NamedTuple):
    """A textured quadrilateral in space."""

    corners: Corners
    texture: Image.Image
    brightness: float = 1.0


class _Footprint(NamedTuple):
    """The rectangle that a block stands on: its middle within the cell, and half of each side."""

    right: float
    ahead: float
    half_width: float
    half_depth: float


class _Patch(NamedTuple):
    """A projected thing, ready to paste into a frame."""

    image: Image.Image
    mask: Image.Image
    top_left: tuple[int, int]  # (x, y) in the frame


def draw_perspective(scene: Scene, frame_shape: Shape) -> np.ndarray:
    """Draw the scene from behind its followed agent, as uint8 `[*frame_shape, 3]`."""
    if scene.parts.vision.window_turns:
        forward = scene.focus.heading or _UP_THE_BOARD
        setback = 0
    else:
        forward = _UP_THE_BOARD
        setback = _FIXED_CAMERA_SETBACK
    quarter_turns = quarter_turns_between(forward, _UP_THE_BOARD)
    positions = _positions_in_frame(scene, forward, setback, frame_shape)
    things_at = {offset: scene.things_at(position) for offset, position in positions.items()}

    overlays = scene.overlays()
    ground_patches = []
    standing_patches = []
    for offset, things in things_at.items():
        overlay = overlays.get(positions[offset], NO_OVERLAY)
        if overlay is not NO_OVERLAY:
            overlay = _rotate_overlay(overlay, quarter_turns)
        things, table_things = _split_at_table(things)
        flat_things = tuple(thing for thing in things if sprites.is_flat(thing))
        if not any(thing.kind in _SOLID_KINDS for thing in things):  # Those cover their floor.
            ground_patches.append(_ground_patch(flat_things, overlay.segments, offset, frame_shape))
        for thing in things:
            if thing.kind == "open door":
                is_crosswise = _is_in_crosswise_wall(offset, things_at)
                standing_patches.append(_doorposts_patch(thing, is_crosswise, offset, frame_shape))
            elif thing not in flat_things:
                standing_patches.append(_thing_patch(thing, offset, frame_shape))
        if table_things:
            standing_patches.append(_table_patch(table_things, offset, frame_shape))
        for index, agent in enumerate(overlay.agents):
            is_on_another = index > 0
            standing_patches.append(_agent_patch(agent, is_on_another, offset, frame_shape))
        if overlay.badge is not None:
            standing_patches.append(_badge_patch(overlay.badge, offset, frame_shape))

    frame_height, frame_width = frame_shape
    frame = Image.new("RGB", (frame_width, frame_height), _SKY)
    for patch in ground_patches + standing_patches:
        if patch is not None:
            frame.paste(patch.image, patch.top_left, patch.mask)
    return np.array(frame)


def _split_at_table(things: tuple[Thing, ...]) -> tuple[tuple[Thing, ...], tuple[Thing, ...]]:
    """Split a cell's things into those on the ground, and any table with the things on its top."""
    for index, thing in enumerate(things):
        if sprites.is_table(thing):
            return things[:index], things[index:]
    return things, ()


def _positions_in_frame(
    scene: Scene, forward: Heading, setback: int, frame_shape: Shape
) -> dict[CellOffset, int]:
    """Return the index in the flat board of each cell that the frame shows, from far to near.

    The offsets count from the cell that lies `setback` cells behind the agent.
    """
    rightward = rotate_heading(forward, 1)
    board_width = scene.shape[1]
    rows, columns = scene.bounds()  # The level's own cells, without any padding around them.
    agent_row, agent_column = divmod(scene.focus.position, board_width)
    positions = {}
    for right, ahead in _offsets_in_frame(frame_shape):
        ahead_of_agent = ahead - setback
        row = agent_row + ahead_of_agent * forward[0] + right * rightward[0]
        column = agent_column + ahead_of_agent * forward[1] + right * rightward[1]
        if rows.start <= row < rows.stop and columns.start <= column < columns.stop:
            positions[right, ahead] = row * board_width + column
    return positions


@functools.lru_cache(maxsize=16)
def _offsets_in_frame(frame_shape: Shape) -> list[CellOffset]:
    """List the cells that can show in the frame, so that later ones cover earlier ones."""
    frame_height, frame_width = frame_shape
    outermost_first = sorted(range(-_CELLS_ASIDE, _CELLS_ASIDE + 1), key=abs, reverse=True)
    cell_corners = np.array([_horizontal_square(0.5, 0), _horizontal_square(0.5, _TALLEST_HEIGHT)])
    offsets = []
    for ahead in range(_CELLS_AHEAD, -_CELLS_BEHIND - 1, -1):
        for right in outermost_first:
            corners = np.add(cell_corners.reshape(-1, 3), (right, ahead, 0))
            pixels = _project_points(corners, frame_shape)
            if (pixels.max(0) > 0).all() and (pixels.min(0) < (frame_width, frame_height)).all():
                offsets.append((right, ahead))
    return offsets


def _is_in_crosswise_wall(
    offset: CellOffset, things_at: dict[CellOffset, tuple[Thing, ...]]
) -> bool:
    """Return whether a door's wall runs from left to right, rather than away from the camera."""
    right, ahead = offset

    def count_walls(*neighbours: CellOffset) -> int:
        things = [thing for neighbour in neighbours for thing in things_at.get(neighbour, ())]
        return sum(thing.kind == "wall" for thing in things)

    walls_beside = count_walls((right - 1, ahead), (right + 1, ahead))
    walls_in_line = count_walls((right, ahead - 1), (right, ahead + 1))
    return walls_beside >= walls_in_line


def _rotate_overlay(overlay: Overlay, quarter_turns: int) -> Overlay:
    """Turn the traces and agents on a cell clockwise, to match the camera."""
    segments = tuple(
        TraceSegment(colour, frozenset(rotate_heading(side, quarter_turns) for side in sides))
        for colour, sides in overlay.segments
    )
    agents = tuple(agent.rotated(quarter_turns) for agent in overlay.agents)
    return overlay._replace(segments=segments, agents=agents)


@functools.lru_cache(maxsize=2048)
def _ground_patch(
    flat_things: tuple[Thing, ...],
    segments: tuple[TraceSegment, ...],
    offset: CellOffset,
    frame_shape: Shape,
) -> _Patch | None:
    """Project a cell's floor, with the flat things and the traces on it."""
    # An open door's floor has its colour, and `_doorposts_patch` draws the rest of it.
    flat_things = tuple(
        thing._replace(kind="floor") if thing.kind == "open door" else thing
        for thing in flat_things
    )
    texture = draw_tile(flat_things, Overlay(segments), _TEXTURE_SIZE // 2)
    if not flat_things and not segments:
        # A tile has grid lines on two sides only, which a neighbour's overlap could cover.
        last_pixel = texture.width - 1
        ImageDraw.Draw(texture).rectangle((0, 0, last_pixel, last_pixel), outline=sprites.GRID_LINE)
    corners = _horizontal_square(half_width=0.51, height=0)  # Neighbours overlap, to leave no seam.
    return _project_faces([_Face(corners, texture)], offset, frame_shape)


@functools.lru_cache(maxsize=2048)
def _doorposts_patch(
    door: Thing, is_crosswise: bool, offset: CellOffset, frame_shape: Shape
) -> _Patch | None:
    """Project the two posts of an open door, each of which stands against the door's wall."""
    right, _ = offset
    colour = sprites.colour_of(door)
    side = _plain_texture(colour, lighter_by=-0.25)
    top = _plain_texture(colour, lighter_by=0)
    half_post = _DOORPOST_WIDTH / 2
    middle = 0.5 - half_post
    if is_crosswise:
        footprints = [_Footprint(x, 0, half_post, 0.5) for x in (-middle, middle)]
    else:
        footprints = [_Footprint(0, y, 0.5, half_post) for y in (middle, -middle)]
    faces = []
    for footprint in footprints:
        faces += _block_faces(footprint, _DOOR_HEIGHT, side, top, right)
    return _project_faces(faces, offset, frame_shape)


@functools.lru_cache(maxsize=2048)
def _thing_patch(thing: Thing, offset: CellOffset, frame_shape: Shape) -> _Patch | None:
    """Project a thing that stands on a cell."""
    right, _ = offset
    sprite = sprites.draw_sprite(thing, _TEXTURE_SIZE)
    colour = sprites.colour_of(thing)

    if thing.kind == "wall":
        side, top = _wall_textures(thing)
        faces = _block_faces(_centred_square(0.505), _WALL_HEIGHT, side, top, right)
    elif thing.kind in _SOLID_KINDS or (thing.look and thing.look.form):
        # A user-defined thing has a `look`. Its `form` is "block" here, since flat things and
        # tables are drawn elsewhere. The sprite goes on top, the one face that always shows.
        side = _plain_texture(colour, lighter_by=-0.3)
        top = Image.new("RGBA", sprite.size, sprites.shade(colour, 0.25))
        top.alpha_composite(sprite)
        faces = _block_faces(_centred_square(0.5), _DOOR_HEIGHT, side, top, right)
    elif thing.kind in ("box", "crate", "body"):
        opaque = Image.new("RGBA", sprite.size, sprites.shade(colour, -0.2))
        opaque.alpha_composite(sprite)
        side = ImageOps.crop(opaque, round(_TEXTURE_SIZE * 0.14))  # without the sprite's margin
        if thing.kind == "body":  # a segment of a snake, which is wide and low
            faces = _block_faces(_centred_square(0.42), 0.25, side, side, right)
        else:
            front = _plain_texture(colour, lighter_by=-0.35)
            faces = _block_faces(_centred_square(0.33), 0.45, front, side, right)
    else:
        faces = [_shadow_face(0.27), _billboard_face(sprite, half_width=0.48, bottom=0.12)]
    return _project_faces(faces, offset, frame_shape)


@functools.lru_cache(maxsize=2048)
def _table_patch(
    things: tuple[Thing, ...], offset: CellOffset, frame_shape: Shape
) -> _Patch | None:
    """Project a table, which is the first of `things`, with the others drawn on its top."""
    table = things[0]
    colour = sprites.colour_of(table)
    top = Image.new("RGBA", (_TEXTURE_SIZE, _TEXTURE_SIZE), colour)
    for thing in things:
        top.alpha_composite(sprites.draw_sprite(thing, _TEXTURE_SIZE))
    # The block is as wide as the table's sprite, without the margin around that.
    sprite_box = sprites.draw_sprite(table, _TEXTURE_SIZE).getbbox()
    margin = 0 if sprite_box is None else min(sprite_box[0], _TEXTURE_SIZE // 4)
    footprint = _centred_square(0.505 - margin / _TEXTURE_SIZE)
    side = _plain_texture(colour, lighter_by=-0.3)
    faces = _block_faces(footprint, _TABLE_HEIGHT, side, ImageOps.crop(top, margin), offset[0])
    return _project_faces(faces, offset, frame_shape)


@functools.lru_cache(maxsize=512)
def _agent_patch(
    agent: AgentSprite, is_on_another: bool, offset: CellOffset, frame_shape: Shape
) -> _Patch | None:
    """Project an agent. One that is on top of another is smaller, so that both show."""
    half_width = 0.42 if is_on_another else 0.55
    sprite = sprites.draw_agent(agent.colour, agent.heading, _TEXTURE_SIZE, agent.look.shapes)
    # The front face also shows what the agent holds, and its label.
    front = draw_agent_with_look(agent, _TEXTURE_SIZE)
    if agent.heading is None:
        faces = [_shadow_face(0.3), _billboard_face(front, half_width, bottom=0)]
        return _project_faces(faces, offset, frame_shape)
    # The sprite is given thickness by stacking copies of it, darker towards the floor.
    faces = [_shadow_face(0.33)]
    for layer in range(10):
        corners = _horizontal_square(half_width, height=0.1 + 0.02 * layer)
        faces.append(_Face(corners, sprite, brightness=0.55 + 0.015 * layer))
    faces.append(_Face(_horizontal_square(half_width, height=0.3), front))
    return _project_faces(faces, offset, frame_shape)


@functools.lru_cache(maxsize=256)
def _badge_patch(thing: Thing, offset: CellOffset, frame_shape: Shape) -> _Patch | None:
    """Project a carried or hidden object, which floats above its cell."""
    face = _billboard_face(draw_badge(thing, _TEXTURE_SIZE // 2), half_width=0.26, bottom=0.6)
    # It is moved to the right, so that it does not cover the tip of an agent's arrow.
    corners = np.add(face.corners, (0.32, 0, 0)).tolist()
    return _project_faces([face._replace(corners=corners)], offset, frame_shape)


@functools.lru_cache(maxsize=64)
def _wall_textures(wall: Thing) -> tuple[Image.Image, Image.Image]:
    """Return the textures of a wall's side, which has two rows of bricks, and of its top."""
    bricks = sprites.draw_sprite(wall._replace(kind="masonry"), _TEXTURE_SIZE)
    side = bricks.resize(bricks.size, box=(0, 0, _TEXTURE_SIZE, _TEXTURE_SIZE * 2 // 3))
    sprite = sprites.draw_sprite(wall, _TEXTURE_SIZE)
    top = Image.blend(sprite, Image.new("RGBA", sprite.size, sprites.WHITE), 0.33)
    return side, top


def _centred_square(half_width: float) -> _Footprint:
    return _Footprint(0, 0, half_width, half_width)


def _plain_texture(colour: Rgb, lighter_by: float) -> Image.Image:
    return Image.new("RGBA", (8, 8), sprites.shade(colour, lighter_by))


def _horizontal_square(half_width: float, height: float) -> Corners:
    return (
        (-half_width, half_width, height),
        (half_width, half_width, height),
        (half_width, -half_width, height),
        (-half_width, -half_width, height),
    )


def _shadow_face(radius: float) -> _Face:
    texture = sprites.draw_sprite(Thing("shadow"), _TEXTURE_SIZE)
    return _Face(_horizontal_square(radius, height=0), texture)


def _billboard_face(texture: Image.Image, half_width: float, bottom: float) -> _Face:
    """Return a square picture that stands on the cell, and leans back to face the camera."""
    near = -0.85 * half_width
    far = near + 2 * half_width * math.sin(_PITCH)
    top = bottom + 2 * half_width * math.cos(_PITCH)
    corners = (
        (-half_width, far, top),
        (half_width, far, top),
        (half_width, near, bottom),
        (-half_width, near, bottom),
    )
    return _Face(corners, texture)


def _block_faces(
    footprint: _Footprint, height: float, side: Image.Image, top: Image.Image, right: int
) -> list[_Face]:
    """Return the visible faces of a block on the cell that lies `right` cells to the right.

    `side` and `top` are textures.
    """
    left_x = footprint.right - footprint.half_width
    right_x = footprint.right + footprint.half_width
    near = footprint.ahead - footprint.half_depth
    far = footprint.ahead + footprint.half_depth
    faces = []
    # The camera also sees the side that is towards the middle of the frame.
    if right + left_x > 0 or right + right_x < 0:
        x = left_x if right + left_x > 0 else right_x
        inner_side = (x, far, height), (x, near, height), (x, near, 0), (x, far, 0)
        faces.append(_Face(inner_side, side, brightness=0.8))
    front = (left_x, near, height), (right_x, near, height), (right_x, near, 0), (left_x, near, 0)
    faces.append(_Face(front, side))
    top_corners = (
        (left_x, far, height),
        (right_x, far, height),
        (right_x, near, height),
        (left_x, near, height),
    )
    faces.append(_Face(top_corners, top))
    return faces


def _project_faces(faces: list[_Face], offset: CellOffset, frame_shape: Shape) -> _Patch | None:
    """Draw faces in order on the cell at `offset`. Return None if all lie outside the frame."""
    right, ahead = offset
    frame_height, frame_width = frame_shape
    outlines = [
        _project_points(np.add(face.corners, (right, ahead, 0)), frame_shape) for face in faces
    ]
    points = np.concatenate(outlines)
    top_left = np.maximum(np.floor(points.min(0)), 0).astype(int)
    bottom_right = np.minimum(np.ceil(points.max(0)), (frame_width, frame_height)).astype(int)
    if (bottom_right <= top_left).any():
        return None

    size = tuple(((bottom_right - top_left) * _OVERSAMPLING).tolist())
    image = Image.new("RGBA", size)
    for face, outline in zip(faces, outlines, strict=True):
        coefficients = _homography((outline - top_left) * _OVERSAMPLING, face.texture.width)
        warped = face.texture.transform(size, Image.Transform.PERSPECTIVE, coefficients)
        if face.brightness != 1:
            warped = _darken(warped, face.brightness)
        image.alpha_composite(warped)
    image = image.reduce(_OVERSAMPLING)

    haze = (math.hypot(right, ahead) - _HAZE_START) / (_HAZE_END - _HAZE_START)
    sky = Image.new("RGB", image.size, _SKY)
    hazy = Image.blend(image.convert("RGB"), sky, min(1.0, max(0.0, haze)))
    return _Patch(hazy, image.getchannel("A"), (int(top_left[0]), int(top_left[1])))


def _darken(image: Image.Image, brightness: float) -> Image.Image:
    """Scale an RGBA image's colours, and keep its opacity."""
    colour_table = [round(value * brightness) for value in range(256)]
    opacity_table = list(range(256))
    return image.point(colour_table * 3 + opacity_table)


def _project_points(points: np.ndarray, frame_shape: Shape) -> np.ndarray:
    """Return the pixels' (x, y) `[K, 2]` of points `[K, 3]` relative to the agent's cell."""
    frame_height, frame_width = frame_shape
    right, ahead, up = (points - _CAMERA).T
    depth = ahead * math.cos(_PITCH) - up * math.sin(_PITCH)
    above_axis = ahead * math.sin(_PITCH) + up * math.cos(_PITCH)
    zoom = min(_MAX_ZOOM, math.sqrt(max(1, frame_width / frame_height)))
    scale = zoom * _FOCAL_LENGTH * frame_height / depth
    return np.stack([frame_width / 2 + right * scale, frame_height / 2 - above_axis * scale], 1)


def _homography(outline: np.ndarray, texture_size: int) -> list[float]:
    """Solve for Pillow's eight coefficients that map `outline` `[4, 2]` to a texture's corners."""
    texture_corners = (0, 0), (texture_size, 0), (texture_size, texture_size), (0, texture_size)
    equations = []
    targets = []
    for (x, y), (u, v) in zip(outline, texture_corners, strict=True):
        equations += [[x, y, 1, 0, 0, 0, -x * u, -y * u], [0, 0, 0, x, y, 1, -x * v, -y * v]]
        targets += [u, v]
    return np.linalg.solve(equations, targets).tolist()
