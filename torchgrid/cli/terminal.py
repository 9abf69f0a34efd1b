"""A game on a text terminal: its picture in characters, and keys read one at a time."""

import contextlib
import os
import select
import shutil
import signal
import sys
from collections.abc import Iterator

from torchgrid.errors import InputError
from torchgrid.game import Thing
from torchgrid.observe import sprites
from torchgrid.render.scene import Scene

_GLYPHS = {
    "wall": "##",
    "floor": "::",
    "goal": "GG",
    "lava": "~~",
    "open door": "/ ",
    "closed door": "[]",
    "locked door": "[L",
    "key": "o-",
    "ball": "()",
    "box": "[=",
    "crate": "$$",
    "target": "<>",
    "gem": "**",
    "obstacle": "xx",
    "body": "oo",
    "food": "%%",
}
_ARROWS = {(0, 1): ">>", (1, 0): "vv", (0, -1): "<<", (-1, 0): "^^"}
_ESCAPES = {"A": "up", "B": "down", "C": "right", "D": "left"}
_NAMES = {" ": "space", "\n": "return", "\r": "return", "\x04": "q"}


def picture(scene: Scene, spare_lines: int) -> list[str]:
    """Two characters for each cell. A board larger than the terminal scrolls with the agent."""
    width, (rows, cols) = scene.shape[1], scene.bounds()
    space = shutil.get_terminal_size()
    row, col = divmod(scene.focus.position, width)
    figures = {agent.position: agent for agent in scene.agents}

    def cell(position: int) -> str:
        things = scene.things[scene.cells.item(position)]
        glyphs = [_GLYPHS.get(thing.kind, thing.kind[:2].ljust(2)) for thing in things]
        colour = things[-1] if things else None
        if agent := figures.get(position):
            number = scene.agents.index(agent) + 1
            plain = "@@" if len(figures) == 1 else f"@{number % 10}"
            glyphs.append(_ARROWS[agent.heading] if agent.heading else plain)
            colour = Thing("agent", agent.colour)
        if colour is None:
            return " ."
        text = glyphs[-1] if len(glyphs) == 1 else glyphs[-1][0] + glyphs[0][1]
        return text if os.environ.get("NO_COLOR") else _coloured(text, colour)

    return [
        "".join(cell(r * width + c) for c in _near(col, cols, space.columns // 2))
        for r in _near(row, rows, space.lines - spare_lines)
    ]


def _near(middle: int, bounds: slice, length: int) -> range:
    length = max(3, length)
    start = max(bounds.start, min(middle - length // 2, bounds.stop - length))
    return range(start, min(start + length, bounds.stop))


def _coloured(text: str, thing: Thing) -> str:
    red, green, blue = (round(part / 51) for part in sprites.colour_of(thing))
    return f"\x1b[1;38;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"


class Terminal:
    def show(self, lines: list[str]) -> None:
        sys.stdout.write("\x1b[H" + "".join(f"{line}\x1b[K\n" for line in lines) + "\x1b[J")
        sys.stdout.flush()

    def next_key(self) -> str | None:
        """Wait for a key and return its name, or None at the end of input."""
        key = self._byte()
        if key == "\x1b" and select.select([sys.stdin], [], [], 0.05)[0]:
            self._byte()
            while (last := self._byte()) and last in "0123456789;":
                pass
            return _ESCAPES.get(last, "")
        return "escape" if key == "\x1b" else _NAMES.get(key, key.lower()) or None

    def _byte(self) -> str:
        return os.read(sys.stdin.fileno(), 1).decode("latin-1")


@contextlib.contextmanager
def terminal() -> Iterator[Terminal]:
    """Take over the screen, and give it back however the block ends."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        raise InputError(
            "this needs a Unix terminal to read keys from: run it in one, or use --window"
        )
    import termios
    import tty

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt

    def leave_screen() -> None:
        with contextlib.suppress(OSError, termios.error):  # after a hang-up there is no terminal
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, modes)
            print("\x1b[?25h\x1b[?1049l", end="", flush=True)

    modes = termios.tcgetattr(sys.stdin)
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            undo.callback(signal.signal, number, signal.signal(number, interrupt))
        undo.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, signal.SIG_IGN))
        undo.callback(leave_screen)
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        print("\x1b[?1049h\x1b[?25l", end="")
        yield Terminal()
