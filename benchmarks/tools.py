"""What the suites share: running peers and fresh processes, and writing a table into the docs."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchgrid.measuring import Case, measure

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
PEER_PYTHON = Path(os.environ.get("PEERS_VENV", ROOT / ".venv-peers"), "bin", "python")
PEERS = {"minigrid": "MiniGrid", "envpool": "EnvPool", "xland": "XLand-MiniGrid", "navix": "NAVIX"}
DOOR_KEY = "MiniGrid-DoorKey-8x8-v0"
ROOM = "GridWorlds-SingleRoomUndirected-v0"


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """This process and its children stay on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def from_peers_venv(script: str, *arguments: object) -> Any:
    """What a script printed, or None, with the reason, if it can't run."""
    command = [str(PEER_PYTHON), str(ROOT / "benchmarks" / script), *map(str, arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or str(error)
        print(f"{script} {arguments} is missing: {reason.splitlines()[-1]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def peer_rates(peer: str, env_id: str, batches: Iterable[int]) -> dict[int, float] | None:
    """Steps per CPU-second by batch size: empty if it lacks the task, None if it can't run."""
    rates = from_peers_venv("peer.py", peer, env_id, *batches)
    return rates and {int(batch): rate for batch, rate in rates.items()}


def our_rates(
    env_id: str, batches: Iterable[int], layer: str = "sim", **options: Any
) -> dict[int, float]:
    return {b: measure(Case(env_id, b, layer), **options)["steps_per_cpu_second"] for b in batches}


def in_new_process(code: str, **variables: str) -> Any:
    """The JSON that `code` prints last."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=os.environ | variables,
    )
    return json.loads(done.stdout.splitlines()[-1])


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(page: str, name: str, text: str) -> None:
    """Replace the part of a docs page between the markers of `name`."""
    path, start, end = ROOT / "docs" / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    pattern = re.compile(f"{start}.*?{end}", re.DOTALL)
    changed, count = pattern.subn(lambda _: f"{start}\n{text}\n{end}", path.read_text())
    if count != 1:
        raise LookupError(f"{page} needs one pair of markers {start} {end}")
    path.write_text(changed)
