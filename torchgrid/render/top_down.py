"""The two views from above: the whole state, and only what one agent observes."""

import functools

import numpy as np
from PIL import Image, ImageDraw

from torchgrid import sprites
from torchgrid.game import Game, Shape, Thing
from torchgrid.render.scene import GHOST, SIDES, UNSEEN, Heading, Marks, Scene, things_of

_IN_VIEW = (255, 214, 92, 58)
_SHADED = UNSEEN + 1  # added to a cell's value where the agent sees it


def whole_state(scene: Scene, frame: Shape) -> np.ndarray:
    cells = scene.cells.copy()
    if not scene.observer.full:
        positions = scene.window()[1]
        cells.flat[positions[positions >= 0]] += _SHADED
    return _board(scene, cells, scene.marks(), frame)


def observed(scene: Scene, frame: Shape) -> np.ndarray:
    """Built from the agent's window alone. Of the traces it has only its own, where it sees."""
    focus, game = scene.focus, scene.game
    if scene.observer.full:
        marks = _seen_marks(scene, dict(enumerate(range(scene.cells.size))), 0)
        return _board(scene, scene.cells, marks, frame)

    cells, positions = scene.window()
    turns = 0
    if focus.heading is not None:
        turns = SIDES.index(game.headings[game.window_heading]) - SIDES.index(focus.heading)
    places = {int(at): place for place, at in enumerate(positions.flat) if at >= 0}
    marks = _seen_marks(scene, places, turns)
    own = places[focus.position]
    held = game.carried(scene.values)
    if held and scene.things[cells.flat[own]] == held:  # MiniGrid shows it in the agent's place
        cells.flat[own] = next(cell for cell, things in scene.things.items() if not things)
        marks[own] = marks[own]._replace(badge=held[0])
    by_cell = {divmod(place, cells.shape[1]): mark for place, mark in marks.items()}
    return _paint(game, cells, by_cell, frame, sprites.UNSEEN)


def turned(heading: Heading, turns: int) -> Heading:
    """After quarter turns clockwise."""
    return SIDES[(SIDES.index(heading) + turns) % 4]


def _seen_marks(scene: Scene, places: dict[int, int], turns: int) -> dict[int, Marks]:
    """The marks by place in the picture, given the place of each position that is seen."""
    width, marks = scene.shape[1], {}
    for position, sides in scene.own_trace.sides.items():
        if position in places:
            seen = (side for side in sides if position + side[0] * width + side[1] in places)
            path = scene.focus.colour, frozenset(turned(side, turns) for side in seen)
            marks[places[position]] = Marks((path,))
    for position, heading, colour in scene.agents:
        if position in places:
            figure = colour, heading and turned(heading, turns)
            place = places[position]
            marks[place] = marks.get(place, Marks())._replace(figures=(figure,))
    return marks


def _board(scene: Scene, cells: np.ndarray, marks: dict[int, Marks], frame: Shape) -> np.ndarray:
    rows, cols = scene.bounds()
    width = scene.shape[1]
    by_cell = {(at // width - rows.start, at % width - cols.start): m for at, m in marks.items()}
    return _paint(scene.game, cells[rows, cols], by_cell, frame, sprites.WHITE)


def _paint(
    game: Game, cells: np.ndarray, marks: dict[Shape, Marks], frame: Shape, margin: sprites.Rgb
) -> np.ndarray:
    """Tiles as large as fit, centred in the frame."""
    height, width = cells.shape
    size = max(1, min(frame[0] // height, frame[1] // width))
    atlas = _atlas(game, size)
    picture = atlas.paint(cells)
    tiles = picture.reshape(height, size, width, size * 3)
    for (row, col), mark in marks.items():
        if 0 <= row < height and 0 <= col < width:
            tiles[row, :, col] = _marked_tile(atlas, cells.item(row, col), mark)
    if picture.shape[:2] == frame:
        return picture
    canvas = _blank(frame, margin).copy()
    top, left = (frame[0] - height * size) // 2, (frame[1] - width * size) // 2
    canvas[top : top + height * size, left : left + width * size] = picture
    return canvas


@functools.lru_cache(maxsize=16)
def _blank(frame: Shape, colour: sprites.Rgb) -> np.ndarray:
    return np.full((*frame, 3), colour, np.uint8)


class _Atlas:
    """The bare tiles of one game at one size, each drawn when it is first needed."""

    def __init__(self, game: Game, size: int) -> None:
        self.things, self.size = things_of(game), size
        self._tiles = np.empty((2 * _SHADED, size, size * 3), np.uint8)
        self._drawn = np.zeros(2 * _SHADED, bool)

    def tile(self, cell: int, marks: Marks) -> np.ndarray:
        image = draw_tile(self.things.get(cell % _SHADED), cell >= _SHADED, marks, self.size)
        return np.asarray(image.convert("RGB")).reshape(self.size, -1)

    def paint(self, cells: np.ndarray) -> np.ndarray:
        for cell in set(cells[~self._drawn[cells]].tolist()):
            self._tiles[cell] = self.tile(cell, Marks())
            self._drawn[cell] = True
        size = self.size
        lines = cells[:, None, :] * size + np.arange(size)[:, None]
        pixels = self._tiles.reshape(-1, size * 3).take(lines, axis=0, mode="clip")
        return pixels.reshape(cells.shape[0] * size, -1, 3)


_atlas = functools.lru_cache(maxsize=16)(_Atlas)
_marked_tile = functools.lru_cache(maxsize=2048)(_Atlas.tile)


def draw_tile(
    things: tuple[Thing, ...] | None, shaded: bool, marks: Marks, size: int
) -> Image.Image:
    image = sprites.tile(None if things is None else (), size)
    things = things or ()
    if shaded:
        image.alpha_composite(Image.new("RGBA", image.size, _IN_VIEW))
    flat = [thing for thing in things if thing.kind in sprites.FLAT]
    for thing in flat:
        image.alpha_composite(sprites.sprite(thing, size))
    for colour, sides in marks.paths:
        image.alpha_composite(_path(colour, sides, size))
    for thing in things:
        if thing not in flat:
            image.alpha_composite(sprites.sprite(thing, size))
    if shaded and any(thing.kind == "wall" for thing in things):
        image.alpha_composite(Image.new("RGBA", image.size, (255, 255, 255, 44)))
    for index, (colour, heading) in enumerate(marks.figures):
        figure = sprites.sprite(sprites.agent_thing(colour, heading), size, heading)
        if index:  # smaller, so that the one beneath still shows
            inner = max(1, size * 3 // 4)
            figure = sprites.sprite(sprites.agent_thing(colour, heading), inner, heading)
        image.alpha_composite(figure, ((size - figure.width) // 2,) * 2)
    if marks.badge is not None and size >= 8:
        image.alpha_composite(_badge(marks.badge, size // 2), (size - size // 2, 0))
    return image


@functools.lru_cache(maxsize=512)
def _path(colour: str, sides: frozenset[Heading], size: int) -> Image.Image:
    large = size * 4
    image = Image.new("RGBA", (large, large))
    draw, middle = ImageDraw.Draw(image), large / 2
    # The ghost's path is wider, so that it shows beside an agent's along the same cells.
    half, alpha = (large * 0.11, 230) if colour == GHOST else (large * 0.045, 150)
    fill = (*sprites.PALETTE[colour], alpha)
    draw.ellipse([middle - half, middle - half, middle + half, middle + half], fill)
    for down, across in sides:
        end = (middle + across * middle, middle + down * middle)
        draw.line([(middle, middle), end], fill, max(1, round(2 * half)))
    return image.reduce(4)


def _badge(thing: Thing, size: int) -> Image.Image:
    disc = Image.new("RGBA", (size * 4, size * 4))
    ImageDraw.Draw(disc).ellipse([0, 0, size * 4 - 1, size * 4 - 1], "white", sprites.STONE, 4)
    image = disc.reduce(4)
    inner = max(1, size * 7 // 8)
    image.alpha_composite(sprites.sprite(thing, inner), ((size - inner) // 2,) * 2)
    return image
