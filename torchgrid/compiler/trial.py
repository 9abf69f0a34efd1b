"""A trial call of a user's code, which finds out whether a trace of it would be true to it.

It is so if the code is tensor ops alone: it changes nothing in Python, reads no tensor's value,
and calls nothing that has an effect. The trial itself leaves nothing behind.
"""

import contextlib
import dis
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchgrid.compiler.gc_pause import gc_paused
from torchgrid.compiler.python_state import (
    Executed,
    PythonState,
    has_hooks,
    is_foreign,
    is_standard,
    names_in,
    package_of,
)
from torchgrid.compiler.reporting import first_line
from torchgrid.errors import InputError

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__format__"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__repr__", "__contains__"}
_HOOKS = {"backward", "grad", "register_hook", "retain_grad"}
_HARMLESS = {"torch", "builtins", "math", "operator", "_operator", "functools", "_functools"}
_HARMLESS |= {"itertools", "collections", "_collections", "_abc", "_typing"}
_EFFECTS = {"print", "input", "breakpoint", "exec", "eval", "manual_seed"}
_UNSEEN = ("<frozen importlib",)  # torch imports some modules at their first use


class Untraceable(BaseException):
    """Code must run eager. It is no `Exception`, so that the code's own handlers let it pass."""


class Trial:
    """Calls `function`, which may run whatever `roots` holds by name. If it `learns`, it
    returns a loss, whose backward pass is tried too.

    Attributes:
        state: The Python state that the call depends on.
        tensors: Those of that state which it used, such as weights.
        changed: Those which it changed in place, such as running statistics.
        trained: Those which the loss has a gradient for.
        draws: Whether it drew random numbers on the CPU.
        executed: What it ran.

    Raises:
        Untraceable: With the cause and the place.
    """

    def __init__(self, roots: Mapping[str, Any], function: Callable[[], Any], learns: bool) -> None:
        before, self.executed = PythonState(roots), Executed(set(), set())
        for path in before.lazy:
            raise Untraceable(f"{path} has no shape yet: call the network once before training")
        self._obstacles = before.obstacles
        self._seen: set[types.CodeType] = set()
        watcher, random = _TensorWatcher(before.tensors), torch.get_rng_state()
        of_numpy = np.random.get_state()
        try:
            with as_plain_ops(), gc_paused(), _profiled(self._note):
                with torch.set_grad_enabled(learns), watcher:
                    loss = function()
                weights = [x for x, _ in watcher.used.values() if learns and x.requires_grad]
                found = torch.autograd.grad(loss, weights, allow_unused=True) if learns else ()
        except InputError:
            raise
        except Exception as error:
            raise Untraceable(f"a trial call failed with {described(error)}") from None
        finally:
            changed = before.change()
            before.restore()
            np.random.set_state(of_numpy)
            self.changed = [x for x, value in watcher.used.values() if not torch.equal(x, value)]
            for tensor in self.changed:
                tensor.data.copy_(watcher.used[id(tensor)][1])
        if changed:
            raise Untraceable(f"it changes {changed}{self._place_of(changed)}")
        self.state = PythonState(roots, self.executed)
        for path, reason in self.state.obstacles.items():
            raise Untraceable(f"{path} {reason}{self._place_of(path)}")
        self.tensors = [tensor for key, tensor in self.state.tensors.items() if key in watcher.used]
        reached = {x for x, gradient in zip(weights, found, strict=True) if gradient is not None}
        self.trained = [tensor for tensor in self.tensors if tensor in reached]
        self.draws = not torch.equal(random, torch.get_rng_state())
        for tensor in (x for x in self.tensors if learns and (has_hooks(x) or not x.is_leaf)):
            path = self.state.paths[id(tensor)]
            raise Untraceable(f"{path} has a hook or a history for its gradient")

    def _note(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "call" and (code := frame.f_code) not in self._seen:
            self._seen.add(code)
            self.executed.names.update(names_in(code))
            if is_foreign(frame.f_globals.get("__name__")) and not _is_unseen(frame):
                self.executed.foreign.add(code)
                for path, reason in self._obstacles.items():  # a change there could not be undone
                    if path.rpartition(".")[2] in names_in(code):
                        raise Untraceable(f"{path} {reason}{self._place_of(path)}")
        elif event == "c_call" and _is_for_foreign_code(frame):
            owner = called.__module__ or type(called.__self__).__module__
            harmless = package_of(owner) in _HARMLESS or isinstance(called.__self__, Tensor | dict)
            if (not harmless or called.__name__ in _EFFECTS) and not _is_unseen(frame):
                raise Untraceable(f"it calls {called.__qualname__}{_place(_stack(frame))}")

    def _place_of(self, path: str) -> str:
        """Find the first line of the user's code that mentions the end of an attribute's path."""
        places = [
            (code.co_filename, each.positions.lineno)
            for code in self.executed.foreign
            for each in dis.get_instructions(code)
            if each.argval == path.rpartition(".")[2] and each.positions and each.positions.lineno
        ]
        return _at(*min(places)) if places else ""


class _TensorWatcher(TorchFunctionMode):
    """Refuses reads of a tensor's value, and keeps a copy of each known tensor that is used."""

    def __init__(self, known: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._known, self.used = known, dict[int, tuple[Tensor, Tensor]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS or name in _HOOKS:
            what = "reads a tensor's value with" if name in _READS else "calls"
            raise Untraceable(f"it {what} {name.strip('_')}{_place(_stack(sys._getframe()))}")
        if name == "__set__":
            raise Untraceable(f"it sets an attribute of a tensor{_place(_stack(sys._getframe()))}")
        if kwargs.get("generator") is not None:
            raise Untraceable(f"it draws from its own generator{_place(_stack(sys._getframe()))}")
        for value in tensors_in([args, [*kwargs.values()]]):
            if id(value) in self._known and id(value) not in self.used:
                self.used[id(value)] = value, value.detach().clone()
        return func(*args, **kwargs)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def described(error: Exception) -> str:
    """Return an error's first line, and the place in the user's code."""
    return first_line(error) + _place(reversed([*traceback.walk_tb(error.__traceback__)]))


@contextlib.contextmanager
def as_plain_ops() -> Iterator[None]:
    """Meanwhile `torch.distributions` does not read its arguments' values to check them, and what
    `torch.compile` has wrapped runs as written.
    """
    kind = torch.distributions.Distribution
    before = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        kind.set_default_validate_args(before)


@contextlib.contextmanager
def _profiled(note: Callable[[types.FrameType, str, Any], None]) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # as cProfile has


def _stack(frame: types.FrameType) -> Iterator[tuple[types.FrameType, int]]:
    """The frames within the trial, from the innermost."""
    for each, line in traceback.walk_stack(frame):
        if each.f_code is Trial.__init__.__code__:
            return
        yield each, line


def _is_for_foreign_code(frame: types.FrameType) -> bool:
    """Whether the nearest frame outside Python's own library is foreign."""
    modules = (each.f_globals.get("__name__") for each, _ in _stack(frame))
    return is_foreign(
        next((name for name in modules if not is_standard(package_of(name))), "torch")
    )


def _is_unseen(frame: types.FrameType) -> bool:
    files = (each.f_code.co_filename for each, _ in _stack(frame))
    return any(file.startswith(_UNSEEN) for file in files)


def _place(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    own = (each for each in frames if is_foreign(each[0].f_globals.get("__name__")))
    return next((_at(frame.f_code.co_filename, line) for frame, line in own), "")


def _at(file: str, line: int) -> str:
    return f", at {Path(file).name}:{line}"
