"""Running MiniGrid's own BabyAI."""

import contextlib
import io
import signal
from collections.abc import Iterator
from typing import Any

import gymnasium
import minigrid  # noqa: F401


@contextlib.contextmanager
def cut_off(seconds: float) -> Iterator[None]:
    """The original's generator and its bot both loop for ever on some levels."""

    def stop(*_: object) -> None:
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each rejection
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def real(env_id: str, seed: int, **parameters: Any) -> Any:
    env = gymnasium.make(env_id, **parameters).unwrapped
    for attempt in range(5):
        with contextlib.suppress(TimeoutError), cut_off(1):
            env.reset(seed=seed + 10**6 * attempt)
            return env
    raise TimeoutError(env_id)
