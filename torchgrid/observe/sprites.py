"""Draws sprites: the pictures of walls, keys, agents and all other things that lie on a cell.

A sprite is painted from simple shapes on a unit square, with (0, 0) at the top left, so it can have
any size in pixels. Both `rgb` observations and rendered frames are made of sprites.

A `Thing` has a kind, such as "key", and a colour's name. Built-in kinds are painted by the
functions below, whose numbers are coordinates on that square. A user's thing may instead have a
`Look`, with its own colour, its list of shapes, and a `form` such as "flat".
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

from torchgrid.errors import InputError
from torchgrid.game import Thing
from torchgrid.game.parts import Look, Rgb, Shapes
from torchgrid.validation import check_int, suggestion

Point = tuple[float, float]
Heading = tuple[int, int]
"""A direction on the board, as the (rows, columns) of one step: (0, 1) is to the right."""

PALETTE: dict[str, Rgb] = {
    "red": (214, 57, 52),
    "green": (46, 160, 88),
    "blue": (48, 110, 214),
    "purple": (142, 78, 190),
    "yellow": (240, 188, 32),
    "grey": (132, 138, 148),
    "orange": (238, 128, 38),
    "teal": (26, 176, 188),
    "brown": (178, 126, 70),
    "pink": (226, 102, 168),
    "pastel green": (150, 222, 164),
}
_AGENT_COLOURS = ("red", "blue", "purple", "orange", "pink", "brown", "yellow", "grey")
_FURTHER_AGENT_COLOURS: dict[str, Rgb] = {
    "turquoise": (20, 190, 190),
    "lime": (160, 210, 30),
    "navy": (24, 40, 120),
    "maroon": (120, 20, 44),
    "forest green": (14, 104, 58),
    "sky blue": (140, 200, 250),
    "magenta": (236, 30, 226),
    "black": (38, 38, 42),
    "lavender": (204, 170, 250),
    "olive": (116, 112, 14),
    "peach": (255, 196, 166),
}
"""These are not in `PALETTE`, since its length decides the colours of things that have none."""
GROUND: Rgb = (247, 245, 240)
GRID_LINE: Rgb = (220, 217, 210)
STONE: Rgb = (78, 87, 103)
WHITE: Rgb = (255, 255, 255)
INK: Rgb = (24, 26, 32)  # for text and dark details
UNSEEN = INK  # for cells that the agent does not see

_TRANSPARENT = (0, 0, 0, 0)
_FLAT_KINDS = frozenset({"floor", "goal", "lava", "target", "open door"})
_SMALLEST_TILE_WITH_GRID_LINES = 6  # pixels


def is_flat(thing: Thing) -> bool:
    """Return whether a thing lies on the ground, so that everything else is drawn over it."""
    if thing.look and thing.look.shapes:
        return thing.look.form == "flat"
    return thing.kind in _FLAT_KINDS


def is_table(thing: Thing) -> bool:
    """Return whether a thing is a low block, on whose top the cell's later things lie."""
    return thing.look is not None and thing.look.form == "table"


def shade(colour: Rgb, amount: float) -> Rgb:
    """Lighten or darken a colour. An `amount` of 1 gives white, 0 no change, and -1 black."""
    target = 255 if amount > 0 else 0
    red, green, blue = (round(channel + (target - channel) * abs(amount)) for channel in colour)
    return red, green, blue


def colour_of(thing: Thing) -> Rgb:
    """Return the colour that a thing is drawn in."""
    if thing.look is not None:
        return thing.look.rgb
    if thing.kind in ("wall", "masonry") and thing.colour in ("", "grey"):
        return STONE
    if thing.colour in PALETTE:
        return PALETTE[thing.colour]
    # Any other thing gets a colour by its kind. Unlike `hash`, a CRC is the same in every process.
    colours = list(PALETTE.values())
    return colours[zlib.crc32(thing.kind.encode()) % len(colours)]


def agent_colour(index: int) -> str:
    """Return the name in `PALETTE` of an agent's colour in `rgb` observations. There are eight."""
    return _AGENT_COLOURS[index % len(_AGENT_COLOURS)]


def agent_colour_in_frames(index: int) -> str:
    """Return the name of an agent's colour in frames. The first 8 of 19 are `agent_colour`'s."""
    names = (*_AGENT_COLOURS, *_FURTHER_AGENT_COLOURS)
    return names[index % len(names)]


def agent_rgb(colour: str) -> Rgb:
    """Return the colour that an agent's or a ghost's colour name stands for."""
    return PALETTE.get(colour) or _FURTHER_AGENT_COLOURS[colour]


@functools.lru_cache(maxsize=4096)
def draw_sprite(thing: Thing, size: int, heading: Heading | None = None) -> Image.Image:
    """Draw a thing on a transparent square of `size` pixels, turned to face `heading`.

    The RGBA image is cached, so the caller must not change it.
    """
    oversampling = 8 if size < 24 else 4  # Pillow does not smooth edges, but shrinking does.
    pen = _Pen(size * oversampling)
    if thing.look and thing.look.shapes:
        for shape in thing.look.shapes:
            _paint_checked_shape(pen, shape, thing.look.rgb)
    else:
        paint = _PAINTERS_BY_KIND.get(thing.kind, _paint_token)
        paint(pen, colour_of(thing))
    image = pen.image.reduce(oversampling)
    if heading is not None:
        down, across = heading
        image = image.rotate(math.degrees(math.atan2(-down, across)))
    return image


def draw_agent(colour: str, heading: Heading | None, size: int, shapes: Shapes = ()) -> Image.Image:
    """Draw an agent from its `shapes`. The image is cached.

    With no shapes it is an arrow, or a face if it has no heading.
    """
    kind = "face" if heading is None else "arrow"
    return draw_sprite(Thing(kind, colour, Look(agent_rgb(colour), shapes)), size, heading)


def label_thing(text: str) -> Thing:
    """Return a thing that shows a short text on a white disc."""
    shapes = (
        ("disc", 0.5, 0.5, 0.48),
        ("disc", 0.5, 0.5, 0.42, WHITE),
        ("text", text, 0.5, 0.5, 0.72 if len(text) == 1 else 0.56),
    )
    return Thing("label", look=Look(INK, shapes))


def draw_cell(things: Sequence[Thing] | None, size: int) -> Image.Image:
    """Draw a new RGBA image of a cell with `things` on it. None is a cell that is not seen."""
    if things is None:
        return Image.new("RGBA", (size, size), UNSEEN)
    image = Image.new("RGBA", (size, size), GROUND)
    if size >= _SMALLEST_TILE_WITH_GRID_LINES:
        ImageDraw.Draw(image).line([(0, size), (0, 0), (size, 0)], GRID_LINE)
    for thing in things:
        image.alpha_composite(draw_sprite(thing, size))
    return image


def parse_sprite(sprite: Any) -> Shapes:
    """Check a user's sprite, and return it as a hashable tuple of shapes.

    Args:
        sprite: One shape, or a list of shapes with the lowest first. A shape is a key of
            `NAMED_SPRITES`, or a tuple such as `("disc", x, y, radius)`.

    Raises:
        InputError: A shape can't be drawn.
    """
    shapes = _as_tuples(sprite if _is_list_of_shapes(sprite) else [sprite])
    for shape in shapes:
        _paint_checked_shape(_Pen(size=8), shape, WHITE)  # Drawing it is the surest check.
    return shapes


def parse_colour(colour: Any) -> Rgb:
    """Check a user's colour: a name in `PALETTE` or in CSS, or (red, green, blue)."""
    try:
        if isinstance(colour, str):
            colour = PALETTE.get(colour) or ImageColor.getrgb(colour)
        red, green, blue = (check_int("a channel", channel, 0, 255) for channel in colour)
    except (ValueError, TypeError):
        raise InputError(
            f"{colour!r} is no colour: give a name of CSS, or a dict such as "
            '{"sand": (220, 200, 150)}'
        ) from None
    return red, green, blue


def _is_list_of_shapes(sprite: Any) -> bool:
    """Return whether a sprite is a list of shapes, and not one shape written as a list."""
    if not isinstance(sprite, list | tuple):
        return False
    if len(sprite) > 1 and sprite[0] in ("polygon", "line"):
        return False
    return all(isinstance(item, str | list | tuple) for item in sprite)


def _as_tuples(value: Any) -> Any:
    """Replace lists by tuples at every depth."""
    if isinstance(value, list | tuple):
        return tuple(_as_tuples(item) for item in value)
    return value


class _Pen:
    """Draws shapes on a new RGBA `image`, in coordinates from 0 to 1.

    A `fill` of None cuts a transparent hole.
    """

    def __init__(self, size: int) -> None:
        self.image = Image.new("RGBA", (size, size))
        self._draw = ImageDraw.Draw(self.image)
        self._size = size

    def square(self, margin: float, fill: Rgb | None, corner_radius: float = 0) -> None:
        """Fill the image, apart from a margin on each side."""
        self.rectangle(margin, margin, 1 - margin, 1 - margin, fill, corner_radius)

    def rectangle(
        self,
        left: float,
        top: float,
        right: float,
        bottom: float,
        fill: Rgb | None,
        corner_radius: float = 0,
    ) -> None:
        corners = self._in_pixels([(left, top), (right, bottom)])
        self._draw.rounded_rectangle(corners, corner_radius * self._size, fill or _TRANSPARENT)

    def disc(self, x: float, y: float, radius: float, fill: Rgb | None) -> None:
        corners = self._in_pixels([(x - radius, y - radius), (x + radius, y + radius)])
        self._draw.ellipse(corners, fill or _TRANSPARENT)

    def polygon(self, points: Sequence[Point], fill: Rgb) -> None:
        self._draw.polygon(self._in_pixels(points), fill)

    def line(self, points: Sequence[Point], fill: Rgb, width: float) -> None:
        pixel_width = max(1, round(width * self._size))
        self._draw.line(self._in_pixels(points), fill, pixel_width, joint="curve")

    def text(self, text: str, x: float, y: float, font_size: float, fill: Rgb) -> None:
        """Write bold text, centred on (x, y)."""
        font_pixels = max(1, round(font_size * self._size))
        font = ImageFont.load_default(font_pixels)
        (centre,) = self._in_pixels([(x, y)])
        self._draw.text(centre, text, fill, font, anchor="mm", stroke_width=font_pixels // 28)

    def _in_pixels(self, points: Sequence[Point]) -> list[Point]:
        return [(x * self._size, y * self._size) for x, y in points]


_Painter = Callable[[_Pen, Rgb], None]


def _paint_checked_shape(pen: _Pen, shape: Any, colour: Rgb) -> None:
    """Paint one shape of a user's sprite, or raise an `InputError` if it is malformed."""
    if isinstance(shape, str) and shape not in NAMED_SPRITES:
        raise InputError(
            f"there is no sprite {shape!r}.{suggestion(shape, NAMED_SPRITES)} There are: "
            f"{', '.join(NAMED_SPRITES)}."
        )
    try:
        _paint_shape(pen, shape, colour)
    except (TypeError, ValueError):
        raise InputError(
            f"can't draw {shape!r}: a shape is ('disc', x, y, radius), ('box', left, top, right, "
            "bottom), ('rounded box', left, top, right, bottom, radius), ('polygon', points), "
            "('line', points, width) or ('text', text, x, y, size), and then any shade from -1 to "
            "1, or a (red, green, blue)"
        ) from None


def _paint_shape(pen: _Pen, shape: Any, colour: Rgb) -> None:
    """Paint one shape. A tuple may end with an amount for `shade`, or with another colour."""
    match shape:
        case str():
            NAMED_SPRITES[shape](pen, colour)
        case ("disc", x, y, radius, *tint):
            pen.disc(x, y, radius, _fill_colour(colour, *tint))
        case ("box", left, top, right, bottom, *tint):
            pen.rectangle(left, top, right, bottom, _fill_colour(colour, *tint))
        case ("rounded box", left, top, right, bottom, radius, *tint):
            pen.rectangle(left, top, right, bottom, _fill_colour(colour, *tint), radius)
        case ("polygon", points, *tint):
            pen.polygon(points, _fill_colour(colour, *tint))
        case ("line", points, width, *tint):
            pen.line(points, _fill_colour(colour, *tint), width)
        case ("text", str(text), x, y, font_size, *tint):
            pen.text(text, x, y, font_size, _fill_colour(colour, *tint))
        case _:
            raise ValueError(shape)


def _fill_colour(colour: Rgb, tint: float | Rgb = 0) -> Rgb:
    """Return a shape's colour: the thing's `colour` shaded by `tint`, or `tint` if it is an Rgb."""
    if isinstance(tint, tuple):
        return parse_colour(tint)
    if abs(tint) > 1:
        raise ValueError(tint)
    return shade(colour, tint)


def _paint_wall(pen: _Pen, colour: Rgb) -> None:
    pen.square(0, shade(colour, -0.12))
    pen.square(0.025, colour)


def _paint_floor(pen: _Pen, colour: Rgb) -> None:
    pen.square(0.02, shade(colour, 0.68))


def _paint_goal(pen: _Pen, colour: Rgb) -> None:
    pen.square(0.04, colour, 0.1)
    pen.line([(0.36, 0.24), (0.36, 0.78)], WHITE, 0.06)
    pen.polygon([(0.36, 0.23), (0.74, 0.38), (0.36, 0.53)], WHITE)


def _paint_lava(pen: _Pen, _colour: Rgb) -> None:
    pen.square(0, (236, 98, 30))
    for y in (0.22, 0.5, 0.78):
        wave = [(x / 24, y + 0.055 * math.sin(x * math.pi / 6)) for x in range(-1, 26)]
        pen.line(wave, (255, 200, 84), 0.06)


def _paint_open_door(pen: _Pen, colour: Rgb) -> None:
    pen.square(0, colour)
    pen.square(0.08, None)
    pen.rectangle(0, 0, 0.22, 1, colour)


def _paint_closed_door(pen: _Pen, colour: Rgb) -> None:
    pen.square(0, shade(colour, -0.15))
    pen.square(0.09, shade(colour, 0.55))
    pen.disc(0.72, 0.52, 0.075, shade(colour, -0.3))


def _paint_locked_door(pen: _Pen, colour: Rgb) -> None:
    pen.square(0, shade(colour, -0.3))
    pen.square(0.07, colour)
    pen.disc(0.5, 0.41, 0.115, INK)
    pen.polygon([(0.5, 0.38), (0.61, 0.73), (0.39, 0.73)], INK)


def _paint_key(pen: _Pen, colour: Rgb) -> None:
    # The key is drawn twice: first dark and slightly larger, which leaves an outline.
    for fill, grow in ((shade(colour, -0.4), 0.025), (colour, 0)):
        pen.disc(0.48, 0.29, 0.18 + grow, fill)
        pen.rectangle(0.43 - grow, 0.4, 0.53 + grow, 0.88 + grow, fill)
        for y in (0.63, 0.79):
            pen.rectangle(0.5, y - grow, 0.68 + grow, y + 0.08 + grow, fill)
    pen.disc(0.48, 0.29, 0.09, shade(colour, -0.4))
    pen.disc(0.48, 0.29, 0.065, None)


def _paint_ball(pen: _Pen, colour: Rgb) -> None:
    pen.disc(0.5, 0.5, 0.33, shade(colour, -0.35))
    pen.disc(0.5, 0.5, 0.305, colour)
    pen.disc(0.4, 0.39, 0.075, shade(colour, 0.55))


def _paint_box(pen: _Pen, colour: Rgb) -> None:
    pen.square(0.15, shade(colour, -0.35), 0.06)
    pen.square(0.18, colour, 0.04)
    pen.rectangle(0.17, 0.38, 0.83, 0.42, shade(colour, -0.35))
    pen.rectangle(0.44, 0.33, 0.56, 0.52, shade(colour, 0.7), 0.02)


def _paint_crate(pen: _Pen, colour: Rgb) -> None:
    pen.square(0.14, shade(colour, -0.35), 0.05)
    pen.square(0.21, shade(colour, 0.2))
    pen.line([(0.2, 0.2), (0.8, 0.8)], shade(colour, -0.3), 0.06)
    pen.line([(0.8, 0.2), (0.2, 0.8)], shade(colour, -0.3), 0.06)


def _paint_target(pen: _Pen, colour: Rgb) -> None:
    pen.square(0.03, shade(colour, 0.5), 0.1)
    for radius, fill in ((0.3, colour), (0.21, WHITE), (0.12, colour)):
        pen.disc(0.5, 0.5, radius, fill)


def _paint_gem(pen: _Pen, colour: Rgb) -> None:
    pen.polygon([(0.32, 0.24), (0.68, 0.24), (0.85, 0.44), (0.5, 0.84), (0.15, 0.44)], colour)
    pen.polygon([(0.32, 0.24), (0.68, 0.24), (0.85, 0.44), (0.15, 0.44)], shade(colour, 0.4))
    pen.polygon([(0.64, 0.44), (0.85, 0.44), (0.5, 0.84)], shade(colour, -0.25))


def _paint_obstacle(pen: _Pen, colour: Rgb) -> None:
    corners = []
    for index in range(16):
        angle = index * math.pi / 8
        radius = 0.26 if index % 2 else 0.41
        corners.append((0.5 + radius * math.cos(angle), 0.5 + radius * math.sin(angle)))
    pen.polygon(corners, colour)
    pen.disc(0.5, 0.5, 0.11, shade(colour, -0.45))


def _paint_body(pen: _Pen, colour: Rgb) -> None:
    """Paint one segment of a snake."""
    pen.square(0.05, shade(colour, 0.1), 0.24)
    pen.square(0.17, shade(colour, 0.4), 0.18)


def _paint_food(pen: _Pen, colour: Rgb) -> None:
    pen.disc(0.41, 0.56, 0.24, colour)
    pen.disc(0.59, 0.56, 0.24, colour)
    pen.polygon([(0.49, 0.36), (0.54, 0.17), (0.72, 0.14), (0.66, 0.3)], PALETTE["green"])


def _paint_arrow(pen: _Pen, colour: Rgb) -> None:
    """Paint an agent that faces right."""
    corners = [(0.86, 0.5), (0.18, 0.82), (0.32, 0.5), (0.18, 0.18)]
    # The outline repeats two points, so that it is closed and its first corner is rounded too.
    pen.line(corners + corners[:2], shade(colour, -0.4), 0.055)
    pen.polygon(corners, colour)


def _paint_face(pen: _Pen, colour: Rgb) -> None:
    """Paint an agent that has no direction."""
    pen.disc(0.5, 0.5, 0.35, shade(colour, -0.4))
    pen.disc(0.5, 0.5, 0.32, colour)
    for x in (0.38, 0.62):
        pen.disc(x, 0.44, 0.09, WHITE)
        pen.disc(x, 0.45, 0.042, INK)


def _paint_masonry(pen: _Pen, colour: Rgb) -> None:
    """Paint a brick wall from the side, for the perspective view."""
    pen.square(0, shade(colour, -0.12))
    brick_edges_by_row = (0, 0.5, 1), (-0.25, 0.25, 0.75, 1.25), (0, 0.5, 1)
    for row, brick_edges in enumerate(brick_edges_by_row):
        top = row / 3
        for left, right in itertools.pairwise(brick_edges):
            pen.rectangle(left + 0.012, top + 0.014, right - 0.012, top + 0.32, shade(colour, 0.08))


def _paint_doorway(pen: _Pen, colour: Rgb) -> None:
    """Paint an open door from the side."""
    pen.square(0, colour)
    pen.rectangle(0.1, 0.12, 0.9, 1, None)


def _paint_shadow(pen: _Pen, _colour: Rgb) -> None:
    pen.disc(0.5, 0.5, 0.5, INK)
    pen.image.putalpha(pen.image.getchannel("A").point(lambda alpha: alpha // 6))


def _paint_token(pen: _Pen, colour: Rgb) -> None:
    """Paint a thing whose kind has no sprite of its own."""
    pen.polygon([(0.5, 0.12), (0.88, 0.5), (0.5, 0.88), (0.12, 0.5)], colour)
    pen.disc(0.5, 0.5, 0.1, WHITE)


def _paint_ring(pen: _Pen, colour: Rgb) -> None:
    pen.disc(0.5, 0.5, 0.34, shade(colour, -0.4))
    pen.disc(0.5, 0.5, 0.31, colour)
    pen.disc(0.5, 0.5, 0.16, shade(colour, -0.4))


def _make_polygon_painter(corners: int, radii: Sequence[float], rotation: float = 0) -> _Painter:
    """Make a painter of an outlined polygon whose corners are at equal angles around the middle.

    Args:
        corners: How many corners it has.
        radii: Their distances from the middle, which repeat. Two distances give a star.
        rotation: How far to turn it clockwise, as a fraction of the angle between two corners.
    """
    points = []
    for index in range(corners):
        angle = 2 * math.pi * (index + rotation) / corners
        radius = radii[index % len(radii)]
        points.append((0.5 + radius * math.sin(angle), 0.52 - radius * math.cos(angle)))

    def paint(pen: _Pen, colour: Rgb) -> None:
        pen.line(points + points[:2], shade(colour, -0.4), 0.055)
        pen.polygon(points, colour)

    return paint


_PAINTERS_BY_KIND: dict[str, _Painter] = {
    "wall": _paint_wall,
    "floor": _paint_floor,
    "goal": _paint_goal,
    "lava": _paint_lava,
    "open door": _paint_open_door,
    "closed door": _paint_closed_door,
    "locked door": _paint_locked_door,
    "key": _paint_key,
    "ball": _paint_ball,
    "box": _paint_box,
    "crate": _paint_crate,
    "target": _paint_target,
    "gem": _paint_gem,
    "obstacle": _paint_obstacle,
    "body": _paint_body,
    "food": _paint_food,
    "arrow": _paint_arrow,
    "face": _paint_face,
    "masonry": _paint_masonry,
    "doorway": _paint_doorway,
    "shadow": _paint_shadow,
}
_GEOMETRIC_PAINTERS: dict[str, _Painter] = {
    "triangle": _make_polygon_painter(3, [0.38]),
    "diamond": _make_polygon_painter(4, [0.36]),
    "square": _make_polygon_painter(4, [0.38], rotation=0.5),
    "hexagon": _make_polygon_painter(6, [0.34], rotation=0.5),
    "circle": _make_polygon_painter(32, [0.31]),
    "star": _make_polygon_painter(10, [0.4, 0.18]),
    "cross": _make_polygon_painter(12, [0.36, 0.15, 0.36], rotation=0.5),
    "ring": _paint_ring,
}
"""These are only used if a `Look` lists them among its shapes. A thing of the kind "star" with no
such `Look` is drawn by `_paint_token`, like any other unknown kind."""

NAMED_SPRITES = _PAINTERS_BY_KIND | _GEOMETRIC_PAINTERS
"""The shapes that a user's sprite can name."""
