"""The docs' two scripts for MiniGrid's users, on torchgrid and as they were."""

import re
import statistics
import time

from benchmarks.harness import ROOT, one_core, table

SCRIPTS = ("sb3_ppo.py", "minigrid_wrappers.py")
_IMPORTS = {
    "sb3_ppo.py": "from minigrid.wrappers import ImgObsWrapper; "
    "from stable_baselines3.common.env_util import make_vec_env",
    "minigrid_wrappers.py": "import minigrid",
}


def source(name: str, on_minigrid: bool) -> str:
    text = (ROOT / "docs" / name).read_text()
    if not on_minigrid:
        return text
    text = re.sub(r"(?m)^(from|import) torchgrid.*$", _IMPORTS[name], text)
    return re.sub(r"(?m)^(\w+ = ).*# was: (.*)$", r"\1\2", text)


def _seconds(name: str, on_minigrid: bool) -> float:
    start = time.process_time()
    exec(source(name, on_minigrid), {})
    return time.process_time() - start


@one_core()
def drop_in() -> str:
    rows = []
    for name in SCRIPTS:
        _, *turns = ([_seconds(name, real) for real in (True, False)] for _ in range(4))
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        rows.append((f"`{name}`", f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.1f}×"))
    return table(("script", "on MiniGrid", "on torchgrid", "speed-up"), rows)
