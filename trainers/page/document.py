"""The HTML file: the sources in `web/` and a page's data, joined into one text."""

import base64
import hashlib
import html
import os
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2

from torchgrid.errors import InputError
from torchgrid.files.atomic import write_text
from torchgrid.trainers.page.contents import EpisodeData, Index

# Each script may use what those before it define.
_SCRIPTS = (
    "elements.js",
    "data.js",
    "chart.js",
    "runs.js",
    "pictures.js",
    "panel.js",
    "player.js",
    "episodes.js",
    "main.js",
)
_GENERATOR = "torchgrid view"  # A <meta> tag near the start of every page has this.
_HEAD_BYTES = 512
_NOTEBOOK_HEIGHT = 860  # pixels


@dataclass(frozen=True)
class Page:
    """A web page of runs, which needs no server and no network. Get one from `view`.

    A notebook shows it. To log it to wandb, use `wandb.Html(page.html, inject=False)`.

    Attributes:
        html: The whole page.
        notes: A sentence on each run or checkpoint that could not be shown in full. The page has
            them too.
        path: The file that `view` wrote, or None if it wrote none.
    """

    html: str = field(repr=False)
    notes: list[str]
    path: Path | None = None

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page to a file.

        Args:
            path: An .html file. It may replace an earlier page, but no other file.

        Returns:
            The path.

        Raises:
            InputError: The path can't be used.
        """
        checked_path = check_page_path(path)
        checked_path.parent.mkdir(parents=True, exist_ok=True)
        write_text(checked_path, self.html)
        return checked_path

    def _repr_html_(self) -> str:
        """Show the page in a notebook, in a frame that keeps the two from affecting each other."""
        style = f"width: 100%; height: {_NOTEBOOK_HEIGHT}px; border: 0"
        return (
            f'<iframe title="{_GENERATOR}" sandbox="allow-scripts" style="{style}" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def check_page_path(path: str | os.PathLike[str]) -> Path:
    """Return a path to write a page to. Refuse it if something other than a page is there."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"the page must be a file whose name ends in .html, not {path}")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(_HEAD_BYTES)
        if start and f'content="{_GENERATOR}"'.encode() not in start:
            raise InputError(f"{path} is not a page that torchgrid wrote: name another file")
    return path


def render_html(title: str, index: Index, episodes: EpisodeData) -> str:
    """Return a page's HTML. Jinja escapes all data, and leaves the package's own code as it is."""
    style = _read_source("page.css")
    scripts = [_read_source(name) for name in _SCRIPTS]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_read_source("page.html")).render(
        generator=_GENERATOR,
        security_policy=_security_policy(style, scripts),
        title=title.encode(errors="replace").decode(),  # A folder's name need not be valid UTF-8.
        style=style,
        scripts=scripts,
        index=index,
        episodes=episodes.blocks,
        atlas=base64.b64encode(episodes.atlas_png).decode(),
    )


def _read_source(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


def _security_policy(style: str, scripts: list[str]) -> str:
    """Return a policy under which a browser loads nothing, and runs only this very code."""
    directives = [
        "default-src 'none'",
        "img-src data:",
        f"style-src {_allow_by_hash(style)}",
        f"script-src {' '.join(map(_allow_by_hash, scripts))}",
        "base-uri 'none'",
        "form-action 'none'",
    ]
    return "; ".join(directives)


def _allow_by_hash(source: str) -> str:
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
